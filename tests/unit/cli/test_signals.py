"""Conversion of signals to exceptions."""

import multiprocessing
import operator
import signal
from multiprocessing.context import SpawnProcess

import pytest

from persist.cli.runtime import processes, signals


def test_unexpected_error_without_signal_propagates():
    with pytest.raises(RuntimeError), signals.attribute_errors_to_interrupt():
        raise RuntimeError


def test_unexpected_error_after_signal_becomes_interrupted(monkeypatch):
    monkeypatch.setattr(signals, "_received_signals", [signal.SIGINT])
    with pytest.raises(signals.Interrupted), signals.attribute_errors_to_interrupt():
        raise RuntimeError("no compiled object yet")


@pytest.fixture
def sigint_handler(monkeypatch):
    monkeypatch.setattr(signals, "_received_signals", [])
    previous_handler = signal.signal(signal.SIGINT, signals._handle_signal)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_sigint_during_worker_start_is_not_lost(sigint_handler, monkeypatch):
    start_process = SpawnProcess.start

    def start_after_sigint(process):
        signal.raise_signal(signal.SIGINT)
        start_process(process)

    monkeypatch.setattr(SpawnProcess, "start", start_after_sigint)
    with pytest.raises(signals.Interrupted), processes.WorkerGroup() as workers:
        workers.start_worker("worker", operator.call, "result")
    assert multiprocessing.active_children() == []
