"""Masks that list no pixel. The motion command's tests cover the other forms."""

import numpy as np
import pytest

from persist import InputError
from persist.files import read_mask


@pytest.mark.parametrize("content", ["x,y\n", "y;x;count\r\n\r\n", "# x y\n", "Hot pixels\nx\ty"])
def test_header_without_rows_masks_nothing(write_file, content):
    mask = read_mask(write_file("mask.csv", content))
    assert (mask.sensor, mask.image((3, 2)).tolist()) == (None, [[False] * 3] * 2)


@pytest.mark.parametrize("shape", [(0,), (0, 2)])
def test_empty_array_masks_nothing(tmp_path, shape):
    np.save(tmp_path / "mask.npy", np.empty(shape))
    assert read_mask(tmp_path / "mask.npy").image((3, 2)).tolist() == [[False] * 3] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "since it is empty"), (b"PAR1\0", "Parquet file; save a bank or a mask as")],
)
def test_invalid_file_is_rejected(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_mask(write_file("mask", content))
