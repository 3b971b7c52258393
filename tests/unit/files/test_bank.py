"""Banks from .npy and text."""

import numpy as np
import pytest

from persist import InputError
from persist.files import bank, read_bank
from persist.files.bank import write_bank

BANK = np.random.default_rng(3).normal(size=(5, 3, 3))


def format_rows(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in np.reshape(rows, (-1, 9)).tolist())


@pytest.fixture
def save_file(tmp_path):
    def save_file(content):
        if isinstance(content, str):
            (path := tmp_path / "bank.csv").write_text(content, encoding="utf-8")
        else:
            np.save(path := tmp_path / "bank.npy", content)
        return path

    return save_file


BANK_FILES = {
    "npy": BANK,
    "rows": BANK.reshape(5, 9),
    "fortran": np.asfortranarray(BANK),
    "big-endian": BANK.astype(">f8"),
    "csv": format_rows(BANK),
    "spaces": "# bank\n" + format_rows(BANK, " "),
    "spreadsheet": "\ufeffMy bank\na;b;c;d;e;f;g;h;i\n\n" + format_rows(BANK, ";").replace(".", ","),
    "named column-major": "m11,m21,m31,m12,m22,m32,m13,m23,m33\n" + format_rows(BANK.transpose(0, 2, 1)),
}


@pytest.mark.parametrize("name", BANK_FILES)
def test_all_file_layouts_yield_same_bank(save_file, name):
    result = read_bank(save_file(BANK_FILES[name]))
    np.testing.assert_array_equal(result, BANK, strict=True)
    assert result.flags.c_contiguous


@pytest.mark.parametrize(
    "content", [np.arange(9).reshape(3, 3), "0 1 2 3 4 5 6 7 8", "# H\n0 1 2\n3 4 5\n6 7 8"]
)
def test_single_matrix(save_file, content):
    assert read_bank(save_file(content)).tolist() == [[[0, 1, 2], [3, 4, 5], [6, 7, 8]]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.zeros((4, 3)), r"shape \(4, 3\)"),
        (np.zeros((0, 3, 3)), "no matrices"),
        (BANK.astype(complex), "complex128"),
        (BANK.astype(object), "pickled"),
        (np.stack([BANK[0], BANK[1] * np.inf]), "matrix 1 holds NaN or infinity"),
        ("", "no matrices"),
        ("1 0 0\n0 1 0\n0 0 1\n" * 2, "line 1: has 3 columns"),
        ("x y t\n1 0 0\n0 1 0\n0 0 1\n", "line 2: has 3 columns"),
        ("1 0 0\n0 nan 0\n0 0 1\n", "holds NaN"),
        ("# bank\n1 0 0 0 1 0 0 0 1\n\n1 0 0 0 nan 0 0 0 1\n", "line 4: holds NaN"),
        ("1 0 0 0 1 0 0 0 1\n1 0 0 0 1 0 0 0\n", "line 2: expected 9 columns but found 8"),
    ],
)
def test_invalid_bank_is_rejected(save_file, content, message):
    with pytest.raises(InputError, match=message):
        read_bank(save_file(content))


@pytest.mark.parametrize("name", ["npy", "csv"])
def test_matrix_count_limit(save_file, monkeypatch, name):
    monkeypatch.setattr(bank, "MAX_MATRICES", 5)
    assert len(read_bank(save_file(BANK_FILES[name]))) == 5
    monkeypatch.setattr(bank, "MAX_MATRICES", 4)
    with pytest.raises(InputError, match="more than the limit"):
        read_bank(save_file(BANK_FILES[name]))


@pytest.mark.parametrize("row", ["1,-0,0,0,1,0,0,0,1", "1;-0;0,5;0;1;0;0;0;1"])
def test_negative_zero_keeps_its_sign(save_file, row):
    assert np.signbit(read_bank(save_file(row))).ravel().tolist() == [False, True] + [False] * 7


@pytest.mark.parametrize("matrix_count", [1, 100_000])
def test_written_bank_keeps_time_unit(tmp_path, matrix_count):
    path = tmp_path / "bank.npy"
    bank = np.arange(9.0 * matrix_count).reshape(-1, 3, 3)
    write_bank(path, bank, "us")
    assert read_bank(path).time_unit == "us"
    for loaded in (read_bank(path), np.load(path), np.load(path, mmap_mode="r")):
        np.testing.assert_array_equal(loaded, bank, strict=True)
    np.save(tmp_path / "plain.npy", read_bank(path))
    assert type(read_bank(tmp_path / "plain.npy")) is np.ndarray


def test_unknown_bank_time_unit_is_refused(tmp_path):
    write_bank(tmp_path / "bank.npy", np.ones((1, 3, 3)), "ps")
    with pytest.raises(InputError, match="unknown time unit 'ps'"):
        read_bank(tmp_path / "bank.npy")
