"""Each text dialect yields the same particles as the plain file, or an error that names the cause."""

import os
import threading

import numpy as np
import pytest

from persist import Closed, InputError
from persist.files import open_particles
from persist.files.text import chunks

ROWS = [(96.5, 133.0, 0.25, 0), (-127.0, 17.25, 0.5, 1), (4.0, 160.0, 1.75, 1)]
BODY = "96.5,133,0.25,0\n-127,17.25,0.5,1\n4,160,1.75,1\n"
CLEAN = "x,y,t,p\n" + BODY
EPOCH_NS = 1_605_537_493_718_345_123


@pytest.fixture
def save_file(tmp_path):
    def save_file(content):
        path = tmp_path / "events.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save_file


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 257)


def read_particles(path, **options):
    with open_particles(path, **options) as file:
        return [row for batch in file for row in batch.tolist()]


def format_lines(content, pattern):
    return "".join(pattern.format(line) + "\n" for line in content.splitlines())


DIALECTS = {
    "clean": CLEAN,
    "no header": BODY,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "double tabs": CLEAN.replace(",", "\t\t"),
    "bars": CLEAN.replace(",", " | "),
    "aligned": format_lines(CLEAN.replace(",", "   "), "  {} "),
    "comma and space": CLEAN.replace(",", ", "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": BODY.replace(",", " ").replace(".", ","),
    "quoted": format_lines(CLEAN.replace(",", '", "'), '"{}"'),
    "quoted decimal commas": format_lines(CLEAN.replace(",", '","').replace(".", ","), '"{}"'),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "no final newline": CLEAN.rstrip(),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "trailing separators": format_lines(CLEAN, "{},,"),
    "empty first column": format_lines(BODY, ",{}"),
    "titles": "Run 12, bench 3\nwidth,240\n2024-03-01 12:00:00\n\n" + CLEAN,
    "title without header": "Events of run 12\n" + BODY.replace(",", " "),
    "comments": "# 1,2,3,4\n" + CLEAN.replace("0\n", "0  # first\n% 5,6,7,8\n// note\n"),
    "ruler": CLEAN.replace("p\n", "p\n-------\n"),
    "header case and units": " X (px),Y_pos,Time Stamp [s],POLARITY\n" + BODY,
    "joined files": CLEAN.replace("0\n", "0\n\ufeffx,y,t,p\n"),
    "true and false": CLEAN.replace(",0\n", ",False\n").replace(",1\n", ",TRUE\n"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "index and remarks": ',x,y,t,p,note\n0,96.5,133,0.25,0,"a, b"\n#9,1,1,1,1,\n'
    '1,-127,17.25,0.5,1\n2,4,160,1.75,1,5" disk\n',
}


@pytest.mark.parametrize("name", DIALECTS)
def test_dialect_yields_same_particles(save_file, name):
    assert read_particles(save_file(DIALECTS[name])) == ROWS


@pytest.mark.parametrize(
    "header",
    ["y x t", "# y, x, t", "% columns: y x t", "y pos   x pos   time", "y [px] x [px] t [s]", "row col ts"],
)
def test_header_with_other_separator_is_used(save_file, header):
    assert read_particles(save_file(f"{header}\n1 2 3\n")) == [(2, 1, 3)]


@pytest.mark.parametrize(
    ("header", "unit"),
    [
        ("x,y,T [us]", "us"),
        ("x,y,time (µs)", "us"),
        ("x,y,timestamp_ns", "ns"),
        ("x,y,timeMs", "ms"),
        ("x,y,t/s", "s"),
        ("x,y,time in seconds", "s"),
        ("x,y,t\npx,px,ms", "ms"),
        ("x,y,t [ms]\n-,-,ms", "ms"),
        ("x,y,t_ns\npx,px,-", "ns"),
    ],
)
def test_unit_comes_from_the_header(save_file, header, unit):
    with open_particles(save_file(f"{header}\n1,2,3\n")) as file:
        assert (file.time_unit, file.time_unit_assumed) == (unit, False)
        assert next(file).tolist() == [(1, 2, 3)]


@pytest.mark.parametrize(("time", "unit"), [("3", "us"), ("3.000e+00", "us"), ("3.5", "s")])
def test_unit_is_assumed_from_the_values(save_file, time, unit):
    with open_particles(save_file(f"1,2,{time}\n")) as file:
        assert (file.time_unit, file.time_unit_assumed) == (unit, True)


@pytest.mark.parametrize(("stated", "option", "unit"), [("ms", "ns", "ns"), ("ticks", None, "us")])
def test_ignored_header_unit_is_reported(save_file, stated, option, unit):
    with open_particles(save_file(f"x,y,t [{stated}]\n1,2,3\n"), time_unit=option) as file:
        assert (file.time_unit, file.time_unit_assumed) == (unit, option is None)
        assert f"'{stated}' is not used" in file.reading


@pytest.mark.parametrize(
    "times",
    [
        [EPOCH_NS + n for n in range(60)],
        [2**63 - 30 + n for n in range(60)],
        [-EPOCH_NS, 2**64 - 1],
        [*range(60), 60.5, 61],
        [*(EPOCH_NS + n for n in range(60)), 0.5],
        [0.5, *(EPOCH_NS + n for n in range(60))],
        [EPOCH_NS, float("inf"), EPOCH_NS + 1, 1e300, 2**53 + 1],
    ],
)
def test_integer_times_stay_exact(save_file, small_chunks, times):
    path = save_file("x,y,t\n" + "".join(f"{n},2,{t}\n" for n, t in enumerate(times)))
    assert read_particles(path) == [(n, 2, t) for n, t in enumerate(times)]


def test_integer_times_with_a_zero_fraction_stay_exact(save_file):
    assert read_particles(save_file(f"1,2,{EPOCH_NS}.0\n1,2,{EPOCH_NS + 1}.000\n")) == [
        (1, 2, EPOCH_NS),
        (1, 2, EPOCH_NS + 1),
    ]


@pytest.mark.parametrize("mark", ".,")
def test_fractional_last_time_implies_seconds(save_file, small_chunks, mark):
    with open_particles(save_file("1;2;0\n" * 200 + f"1;2;0{mark}5\n")) as file:
        assert file.time_unit == "s"
        assert np.concatenate(list(file))["t"].tolist() == [0] * 200 + [0.5]


def test_nan_and_infinity_are_values(save_file):
    np.testing.assert_array_equal(
        read_particles(save_file("NaN,inf,1\n-Infinity,2,nan\n")), [(np.nan, np.inf, 1), (-np.inf, 2, np.nan)]
    )


@pytest.mark.parametrize("content", ["", "\n\n", "\ufeff", "# nothing\n", "x,y,t\n", "Run one\nt x y p\n"])
def test_file_without_rows_yields_no_batches(save_file, content):
    with open_particles(save_file(content)) as file:
        assert (list(file), file.count, file.fraction) == ([], 0, 1)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,abc,3,1", "'abc' in column 2 is not a number"),
        ("#N/A,2,3,1", "'#N/A' in column 1 is not a number"),
        ("1,,3,1", "column 2 is empty"),
        ("1,2,3", "column 4 is empty"),
        ("1,2,3,1,5", "expected 4 columns but found 5"),
        ("1,2,3,7", "7 is not a polarity"),
        (f"1,2,{2**64},1", f"the time {2**64} does not fit"),
        ('1,2,3,"1', "a quote is not closed"),
    ],
)
def test_invalid_row_error_has_line_number(save_file, small_chunks, newline, row, cause):
    content = "x,y,t,p\n" + "1,2,3,1\n\n# note\n" * 100 + row + "\n1,2,3,1\n"
    with pytest.raises(InputError, match=f"events.csv, line 302: {cause}"):
        read_particles(save_file(content.replace("\n", newline)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,oops,oops\n4,5,6\n7,8,9\n", "line 1: 'oops'"),
        ("1,2\n4,5,6\n7,8,9\n", "line 1: column 3 is empty"),
        ("1;2;3\n4,5,6\n7,8,9\n", "line 1"),
        ("x,y,t\na,b,c\n4,5,6\n", "line 2: 'a'"),
        ("x,y,t\n1,5,2,5,3\n", "header names 3 columns, but its rows have 5"),
        ("0,1,2\n0.5,1.5,2.5\n", "line 1: may be a header of column numbers"),
        ("x;y;t\n1;2;987\n1;2;1.234\n", "line 3: the '.' in '1.234' may mark decimals or thousands"),
        ("x;y;t\n1;2;1.000\n1;2;1.037\n", "line 2: the '.' in '1.000' may mark decimals or .* as 1.0000"),
        ("x;y;t;p\n1.200;2;1.000;1\n", "line 2: the '.' in '1.200' may mark decimals or thousands"),
        ("x;y;t\n1;2;1.000.037\n", "line 2: '1.000.037' has thousands separators"),
        ("x\ty\tt\n1\t2\t1,234\n", "line 2: the ',' in '1,234' may mark decimals or thousands"),
        ("x;y;t\n0,5;2;3\n0,5;2;1.234\n", "line 3: '1.234'.*no thousands separators"),
        ("x;y;t\n1;2;1 605 537 493 718\n", "line 2: .*no thousands separators"),
        ('x,y,t,note\n1,2,3,"open\n4,5,6,\n', "line 2: a quote is not closed"),
        ("1,2\n3,4\n", "only 2 of the columns.*between commas"),
        ("Dear reader,\nthis is a letter.\n", "no rows of numbers"),
        pytest.param("1," * 2**20, "line 1: the line is over 1 MiB", id="endless line"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        ("# run\nx,y,t [µs]\n1,2,3\n".encode("cp1252"), "line 2: is not UTF-8"),
        ("x,y,t [ms]\npx,px,us\n1,2,3\n", "line 2: the unit 'us' contradicts the name"),
        ("x,y\n", "its header names no time column"),
        (b"PK\x03\x04", "zip archive"),
    ],
)
def test_error_is_one_line_with_path_and_cause(save_file, content, message):
    with pytest.raises(InputError, match=f"events.csv.*{message}") as caught:
        read_particles(save_file(content))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("12.345;7.000;1.250\n13.345;5.000;2.500\n", (13.345, 5, 2.5)),
        ("x;y;t;p\n12.345;7.000;1.250;1\n", (12.345, 7, 1.25, 1)),
        ("1;2;1.0000\n1;2;1.037\n", (1, 2, 1.037)),
        ("1;2;1.000\n1;2;0.999\n" + "1;2;1.037\n" * 999, (1, 2, 1.037)),
        ("1.5;2;1.037\n", (1.5, 2, 1.037)),
        ("1;2;1,037\n", (1, 2, 1.037)),
        ("1,2,1.037\n", (1, 2, 1.037)),
    ],
    ids=["fixed", "fixed and polarity", "suggested fix", "one in many", "another column", "comma", "csv"],
)
def test_three_decimals_are_not_mistaken_for_thousands(save_file, content, last):
    assert read_particles(save_file(content))[-1] == last


def test_thousands_separator_in_later_chunk_is_rejected(save_file, small_chunks):
    with pytest.raises(InputError, match=r"line 201: .*'1\.000' may mark decimals or thousands"):
        read_particles(save_file("1;2;999\n" * 200 + "1;2;1.000\n" * 200))


def test_row_labels_of_pandas_and_r_can_be_skipped(save_file):
    assert read_particles(save_file(",0,1,2\n0,4,5,6\n"), columns="_,x,y,t") == [(4, 5, 6)]
    assert read_particles(save_file('"x" "y" "t"\n"1" 4 5 6\n'), columns="_,x,y,t") == [(4, 5, 6)]


def test_missing_file_and_directory(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        open_particles(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="Is a directory"):
        open_particles(tmp_path)


def test_batches_are_bounded_and_fraction_increases(save_file, small_chunks):
    with open_particles(save_file("".join(f"1 2 {n}\n" for n in range(1000)))) as file:
        sizes, fractions = zip(*((len(batch), file.fraction) for batch in file), strict=True)
    assert sum(sizes) == 1000 and max(sizes) < 50
    assert fractions[0] < 0.1 and fractions[-1] == 1 and list(fractions) == sorted(fractions)
    with pytest.raises(Closed):
        next(file)


def test_text_is_read_from_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_text, args=(CLEAN,), daemon=True)
    writer.start()
    assert read_particles(pipe) == ROWS
    writer.join()


@pytest.mark.parametrize(
    "content",
    [
        "t,x@240,y@180,on\n10,170,43,1\n542,239,179,0\n",
        "240 180\n10 170 43 1\n542 239 179 0\n",
        "240,180,,\r\nx,y,t,p\r\n170,43,10,1\r\n239,179,542,0\r\n",
    ],
)
def test_stated_sensor_size(save_file, content):
    with open_particles(save_file(content), "t,x,y,p" if content.startswith("240 ") else None) as file:
        assert (file.sensor, next(file).tolist()) == ((240, 180), [(170, 43, 10, 1), (239, 179, 542, 0)])


def test_polarity_encoding_cannot_change(save_file, small_chunks):
    with pytest.raises(InputError, match=r"line 202: 0 is not a polarity \(1/2 so far\)"):
        read_particles(save_file("x,y,t,p\n" + "1,2,3,1\n1,2,3,2\n" * 100 + "1,2,3,0\n"))
