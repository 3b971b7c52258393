"""Gzipped text."""

import gzip

import pytest

from persist import InputError
from persist.files import open_particles
from persist.files.text import chunks
from tests.support.event_files import format_csv, make_events, read_rows

EVENTS = make_events(2000)
TEXT = format_csv(EVENTS).encode()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)


def test_concatenated_members(write_file):
    path = write_file("a.csv.gz", gzip.compress(TEXT[:999]) + gzip.compress(TEXT[999:]))
    assert read_rows(path)[1] == EVENTS.tolist()


def test_fractional_last_time_implies_seconds(write_file):
    assert read_rows(write_file("a.gz", gzip.compress(TEXT + b"1,2,99999.5,1\n")))[0].time_unit == "s"


def test_damage_is_rejected_before_first_batch(write_file):
    content = gzip.compress(TEXT, compresslevel=0)
    last_line = TEXT.splitlines()[-1]
    with pytest.raises(InputError, match="CRC check failed"):
        open_particles(write_file("a.csv.gz", content.replace(last_line, last_line[::-1])))


def test_binary_content_is_rejected(write_file):
    with pytest.raises(InputError, match="binary data, not of text; unpack it"):
        open_particles(write_file("a.npy.gz", gzip.compress(EVENTS.tobytes())))
