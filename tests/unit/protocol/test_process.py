import pytest

from persist.protocol.process import ProcessInfo, parse_process


@pytest.mark.parametrize(
    "field", [(), (1, "a"), ("1", "a", "b"), (True, "a", "b"), (-1, "a", "b"), (1, b"a", "b")]
)
def test_malformed_process_counts_as_absent(field):
    assert parse_process(field) == ProcessInfo(None, None, None)


def test_process_text_is_printable_and_bounded():
    assert parse_process((7, "\x1b[2J\n", "é" * 1000)) == ProcessInfo(7, "?[2J?", "é" * 64)
