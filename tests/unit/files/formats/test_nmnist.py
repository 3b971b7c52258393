"""N-MNIST, which has no signature."""

import numpy as np
import pytest

from persist import InputError
from tests.support.event_files import encode_nmnist, make_events, read_rows


def test_every_first_byte(write_file):
    events = make_events(sensor=(34, 34), max_step=40_000)
    for x in range(256):
        events["x"][0] = x
        assert read_rows(write_file("a.bin", encode_nmnist(events)))[1] == events.tolist()


def test_overflow_record_advances_later_times(write_file, block_size):
    events = make_events()
    events["y"][[30, 90]] = 240
    path = write_file("a.bin", encode_nmnist(events))
    events["t"][30:] += 2**13
    events["t"][90:] += 2**13
    assert read_rows(path)[1] == np.delete(events, [30, 90]).tolist()


@pytest.mark.parametrize(
    "array", [np.arange(500.0), np.arange(500), np.zeros(500), make_events(500)], ids=range(4)
)
def test_other_binary_data_is_rejected(write_file, array):
    with pytest.raises(InputError, match="binary file of an unknown kind"):
        read_rows(write_file("a.bin", array.tobytes()))
