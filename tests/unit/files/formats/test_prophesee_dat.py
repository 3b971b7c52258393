"""DAT, against the encoded events and against faery."""

import numpy as np
import pytest

from persist import InputError
from tests.support.event_files import DAT_HEADER, encode_dat, make_events, read_rows


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("event_type", [0, 12])
@pytest.mark.parametrize(("start_time", "max_step"), [(0x25, 50), (2**32 - 3000, 50), (0, 2**30)])
def test_versions_and_wraps_agree_with_faery(
    write_file, block_size, version, event_type, start_time, max_step
):
    events = make_events(start_time=start_time, max_step=max_step)
    path = write_file("a.dat", f"% Version {version}\n".encode() + encode_dat(events, version, event_type))
    file, rows = read_rows(path)
    assert (rows, file.count, file.sensor) == (events.tolist(), len(events), None)
    packets = pytest.importorskip("faery.extension").dat.Decoder(path, (240, 180), None)
    assert rows == np.concatenate(list(packets))[["x", "y", "t", "payload"]].tolist()


def test_disorder_at_wrap_and_pixels_outside_sensor_are_kept(write_file, block_size):
    events = make_events(9, sensor=(16_384, 16_384))
    events["t"] = [5, 2**32 - 9, *(2**32 + step for step in (-3, -5, -4, -2, 1, -1, 2))]
    file, rows = read_rows(write_file("a.dat", DAT_HEADER + encode_dat(events)))
    assert (rows, file.sensor) == (events.tolist(), (240, 180))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DAT_HEADER + encode_dat(make_events(), event_type=14), "external triggers"),
        (DAT_HEADER + encode_dat(make_events(), event_type=1), "its event type is 1"),
        (DAT_HEADER + b"\x0c\x10" + bytes(16), "record size 16"),
        (b"% Version 3\n" + encode_dat(make_events()), "DAT version '3'"),
    ],
    ids=["triggers", "type", "size", "version"],
)
def test_other_content_is_rejected(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_file("a.dat", content))


def test_text_with_percent_comments_stays_text(write_file):
    assert read_rows(write_file("a.dat", "% Data file containing hits\n1 2 3\n"))[1] == [(1, 2, 3)]
