"""AEDAT 2.0, against the encoded events and against eventcv."""

import numpy as np
import pytest

from persist import InputError
from tests.support.event_files import AEDAT2_HEADER, encode_aedat2, make_events, read_rows


@pytest.mark.parametrize(("chip", "sensor"), [("DAVIS240C", (240, 180)), ("Davis346B", (346, 260))])
@pytest.mark.parametrize("start_time", [10, 2**31 - 3000, 2**32 - 3000])
def test_davis_agrees_with_eventcv(write_file, block_size, chip, sensor, start_time):
    events = make_events(start_time=start_time, sensor=sensor)
    other_samples = np.array([[1 << 31 | 5, start_time], [1 << 10, start_time]], ">u4").tobytes()
    header = AEDAT2_HEADER.replace(b"DAVIS240C", chip.encode()) + b"#End Of ASCII Header\r\n"
    path = write_file("a.aedat", header + other_samples + encode_aedat2(events, sensor))
    file, rows = read_rows(path)
    assert (rows, file.sensor, file.time_unit) == (events.tolist(), sensor, "us")
    reference = pytest.importorskip("eventcv").load(str(path)).numpy().tolist()
    assert rows == [
        (sensor[0] - 1 - x, y, t, p) for x, y, t, p in reference
    ]  # it does not undo the mirroring


def test_every_first_address(write_file):
    events = make_events(5)
    for y in range(180):
        for x in (0, 79, 239):
            events[0] = (x, y, 10, 1)
            assert (
                read_rows(write_file("a.aedat", AEDAT2_HEADER + encode_aedat2(events)))[1] == events.tolist()
            )


def test_dvs128(write_file):
    records = np.array([[5 << 8 | 7 << 1, 10], [0x8000, 11], [127 << 8 | 1, 12]], ">u4")
    header = b"#!AER-DAT2.0\r\n# AEChip: ch.unizh.ini.jaer.chip.retina.DVS128\r\n"
    file, rows = read_rows(write_file("a.aedat", header + records.tobytes()))
    assert (rows, file.sensor) == ([(120, 122, 10, 1), (127, 0, 12, 0)], (128, 128))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"#!AER-DAT2.0\r\n", "names no chip"),
        (b"#!AER-DAT2.0\r\n# AEChip: chip.CochleaLP\r\n", "the chip CochleaLP"),
        (AEDAT2_HEADER, "outside its 240x180 chip"),
        (b"#!AER-DAT3.1\r\n", "AEDAT 1 or 3 recording, not a format we read"),
    ],
)
def test_unknown_address_layout_is_rejected(write_file, header, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_file("a.aedat", header + encode_aedat2(make_events(), (346, 260))))
