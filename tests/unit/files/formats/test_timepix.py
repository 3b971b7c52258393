"""Timepix3 .tpx3 and .t3pa, against the encoded hits and against rustpix."""

import numpy as np
import pytest
from numpy.lib.recfunctions import repack_fields

from persist import InputError
from persist.files import open_particles
from tests.support.event_files import encode_tpx3_chunks, encode_tpx3_hits, format_t3pa, read_rows


def make_hits(count=200, start_toa=1000, max_step=5000, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 256, (2, count))
    toa = start_toa + np.cumsum(rng.integers(1, max_step, count))
    return x, y, toa, rng.integers(0, 16, count), rng.integers(1, 1024, count)


def compute_expected_rows(x, y, toa, fine_toa, tot):
    return list(
        zip(x.tolist(), y.tolist(), (25 * toa - 25 / 16 * fine_toa).tolist(), tot.tolist(), strict=True)
    )


def encode_chips(suffix, hits_by_chip):
    if suffix == "tpx3":
        return b"".join(
            encode_tpx3_chunks(encode_tpx3_hits(*hits), chip) for chip, hits in hits_by_chip.items()
        )
    return format_t3pa(
        (chip << 16 | y << 8 | x, toa, tot, fine_toa, chip)
        for chip, hits in hits_by_chip.items()
        for x, y, toa, fine_toa, tot in zip(*hits, strict=True)
    )


@pytest.mark.parametrize("suffix", ["tpx3", "t3pa"])
@pytest.mark.parametrize(("start_toa", "max_step"), [(1000, 5000), (2**30 - 100_000, 5000), (0, 2**28)])
def test_hits_have_exact_times_across_wraps_and_tot(write_file, block_size, suffix, start_toa, max_step):
    hits = make_hits(start_toa=start_toa, max_step=max_step)
    with open_particles(write_file(f"a.{suffix}", encode_chips(suffix, {2: hits}))) as file:
        records = np.concatenate(list(file))
    assert records.tolist() == compute_expected_rows(*hits)
    assert repack_fields(records.dtype) == [("x", "u2"), ("y", "u2"), ("t", "f8"), ("tot", "u2")]
    assert (file.sensor, file.time_unit, file.time_unit_assumed) == ((256, 256), "ns", False)


@pytest.mark.parametrize("suffix", ["tpx3", "t3pa"])
def test_chips_are_streams(write_file, block_size, suffix):
    hits_by_chip = {0: make_hits(), 1: make_hits(seed=1)}
    expected = {chip: compute_expected_rows(*hits) for chip, hits in hits_by_chip.items()}
    path = write_file(f"a.{suffix}", encode_chips(suffix, hits_by_chip))
    assert read_rows(path, stream="chip1")[1] == expected[1]
    assert read_rows(path, stream="all")[1] == [(*row, chip) for chip in expected for row in expected[chip]]
    with pytest.raises(InputError, match="several chips: 'chip0', 'chip1'; choose one with --stream"):
        read_rows(path)
    with pytest.raises(InputError, match=r"no hits in stream 'chip3'.*'chip0', 'chip1', 'all'"):
        read_rows(path, stream="chip3")


def test_tpx3_agrees_with_rustpix(write_file):
    rustpix = pytest.importorskip("rustpix")
    hits = make_hits(start_toa=70_000_000, max_step=1000)
    tdc_packet = 0x6F << 56 | 70_000_000 << 12  # rustpix returns only hits that follow one
    path = write_file("a.tpx3", encode_tpx3_chunks([tdc_packet, *encode_tpx3_hits(*hits).tolist()]))
    identity = '{"chip_id": 0, "matrix": [[1, 0, 0], [0, 1, 0]]}'
    config = rustpix.DetectorConfig.from_json(f'{{"detector": {{"chip_transformations": [{identity}]}}}}')
    reference = rustpix.read_tpx3_hits(str(path), config).to_numpy()
    rows = [(x, y, -(-t // 25), tot) for x, y, t, tot in read_rows(path)[1]]  # it has no fine time
    assert rows == list(
        zip(*(reference[name].tolist() for name in ("x", "y", "timestamp", "tot")), strict=True)
    )


def test_tpx3_disorder_at_wrap(write_file, block_size):
    x, y, _, fine_toa, tot = make_hits(8)
    hits = (x, y, 2**30 + np.array([-9, -7, -8, -5, -4, 3, -2, 4]), fine_toa, tot)
    assert read_rows(write_file("a.tpx3", encode_chips("tpx3", {0: hits})))[1] == compute_expected_rows(*hits)


def test_tpx3_global_time_reveals_wraps_between_hits(write_file):
    first, last = encode_tpx3_hits(1, 2, np.array([40, 3 * 2**30 + 80]), 0, 5).tolist()
    clock = [0x44 << 56 | ticks << 16 for ticks in range(40_000_000, 3 * 2**30, 40_000_000)]
    rows = read_rows(write_file("a.tpx3", encode_tpx3_chunks([first, *clock, last])))[1]
    assert rows == [(1, 2, 1000, 5), (1, 2, 25 * (3 * 2**30 + 80), 5)]


def test_tpx3_hit_that_contains_magic_is_not_a_header(write_file):
    packet = 0xB << 60 | int.from_bytes(b"TPX3", "little")
    assert len(read_rows(write_file("a.tpx3", encode_tpx3_chunks([packet] * 3)))[1]) == 3


def test_tpx3_cut_between_packets_is_reported(write_file):
    hits = make_hits()
    file, rows = read_rows(write_file("a.tpx3", encode_chips("tpx3", {0: hits})[:88]))
    assert rows == compute_expected_rows(*hits)[:10]
    assert "cut at byte 88" in file.reading


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_tpx3_chunks([0xA << 60]), "counting mode"),
        (encode_tpx3_chunks([0xB << 60]) + bytes(16), "no chunk header at byte 16"),
    ],
)
def test_invalid_tpx3_is_rejected(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_file("a.tpx3", content))


def test_t3pa_markers_are_not_hits(write_file):
    rows = [(0x74, 4, 7, 0, 0), (0x74, 5, 0, 0, 1), (0x75, 99, 0, 0, 1), (0, 6, 0, 0, 10), (258, 8, 3, 16, 0)]
    assert read_rows(write_file("a.t3pa", format_t3pa(rows)))[1] == [(116, 0, 100, 7), (2, 1, 175, 3)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((5, 6, 7, 0, 3), "line 3: Overflow=3 is unknown"),
        ((5, 6, 70_000, 0, 0), "line 3: '70000' in column 4 is not an integer of type uint16"),
    ],
)
def test_invalid_t3pa_row_is_rejected(write_file, row, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_file("a.t3pa", format_t3pa([(1, 2, 3, 0, 0), row])))


def test_t3pa_columns_are_read_by_name(write_file):
    content = "Run 7\nTOT,toa,note,matrix_index,ftoa,overflow\n3,8,a,258,16,0\n"
    assert read_rows(write_file("a.t3pa", content))[1] == [(2, 1, 175, 3)]
    with pytest.raises(InputError, match=r"must name these columns of a \.t3pa file once: FToA"):
        read_rows(write_file("a.t3pa", content.replace("ftoa", "fine")))
