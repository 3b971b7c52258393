import pytest
from hypothesis import given
from hypothesis import strategies as st

from persist.compute.kernels.build import BULK_STAGED_PARTICLES
from persist.limits import MAX_MATRICES

bulk_projector = pytest.importorskip("persist.compute.bulk_projector")


@given(st.integers(1, 3000) | st.integers(1, MAX_MATRICES), st.integers(1, 10**9), st.integers(1, 200))
def test_tiles_cover_whole_rows_within_the_kernels_limits(matrix_count, particle_count, multiprocessor_count):
    element_count = 3 * matrix_count
    tiling = bulk_projector.compute_tiling(element_count, particle_count, multiprocessor_count)
    assert tiling.tile_count * tiling.tile_elements >= tiling.tile_rows * element_count
    assert tiling.tile_elements <= bulk_projector.MAX_TILE_ELEMENTS
    assert 0 < tiling.block_rows <= BULK_STAGED_PARTICLES
    assert tiling.block_rows % tiling.tile_rows == 0
    assert tiling.tile_rows == 1 or tiling.tile_count == 1
