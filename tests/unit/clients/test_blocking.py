"""The blocking driver."""

import os

import pytest

from persist.clients.blocking import run_blocking
from persist.clients.waiting import Spin, Wait


def test_wait_reports_readable_descriptor():
    read_end, write_end = os.pipe()

    def wait_before_and_after_write():
        before = yield Wait(0, [read_end])
        os.write(write_end, b"x")
        return before, (yield Wait(60, [read_end]))

    try:
        assert run_blocking(wait_before_and_after_write()) == (False, True)
    finally:
        os.close(read_end)
        os.close(write_end)


def test_interrupt_is_thrown_into_steps_whose_cleanup_may_wait():
    events = []

    def interrupt():
        raise KeyboardInterrupt

    def wait_with_cleanup():
        try:
            yield Spin(interrupt)
        except KeyboardInterrupt:
            yield Wait(0)
            events.append("cleanup")
            raise

    with pytest.raises(KeyboardInterrupt):
        run_blocking(wait_with_cleanup())
    assert events == ["cleanup"]
