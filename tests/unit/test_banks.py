"""Speed ranges and velocity grids."""

import numpy as np
import pytest

from persist.banks import VelocityGrid, extract_velocity, speeds
from persist.errors import InputError

GRID = VelocityGrid([-10, 0, 10], [1, 2, 3, 4])


def test_range_includes_stop_and_exact_zero():
    assert speeds(-0.3, 0.3, 0.1).tolist() == [-0.3, -0.2, -0.1, 0, 0.1, 0.2, 0.3]
    assert speeds(0, 11, 5).tolist() == [0, 5, 10]


@pytest.mark.parametrize("arguments", [(1, 0, 1), (0, 1, 0), (0, np.inf, 1), (0, 1e9, 1)])
def test_invalid_range_is_rejected(arguments):
    with pytest.raises(InputError):
        speeds(*arguments)


def test_invalid_axis_error_names_axis_and_values():
    with pytest.raises(InputError, match=r"vy must .* not \[2\. 1\.\]"):
        VelocityGrid(0, [2, 1])


def test_each_matrix_undoes_its_velocity():
    for index, matrix in enumerate(GRID.bank()):
        vx, vy = GRID.velocity(index)
        assert (matrix @ [5 + 2 * vx, 7 + 2 * vy, 2]).tolist() == [5, 7, 2]
        assert extract_velocity(matrix) == (vx, vy)
    assert extract_velocity(2 * GRID.bank()[0]) is None


def test_on_edge():
    assert [index for index in range(12) if not GRID.on_edge(index)] == [5, 6]
    assert not VelocityGrid([-1, 0, 1], 0).on_edge(1)


def test_from_bank_accepts_only_grids():
    bank = GRID.bank()
    assert np.array_equal(VelocityGrid.from_bank(bank).bank(), bank)
    assert VelocityGrid.from_bank(bank[::-1]) is None
    assert VelocityGrid.from_bank(2 * bank) is None
