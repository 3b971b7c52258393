"""The demo's verification of its results."""

import numpy as np
import pytest

import persist
from persist import scene
from persist.cli.runtime.demo_workers import verify_projections
from tests.support.oracle import project_with_einsum


@pytest.mark.parametrize("error", [1e-9, np.nan])
def test_verify_projections_detects_single_wrong_value(error):
    bank = scene.velocity_bank(4)
    particles = scene.moving_circle(50)
    projections = project_with_einsum(bank, particles)
    verify_projections(projections, bank, particles)
    projections[7, 3, 1] += error
    with pytest.raises(persist.Error, match="differ from NumPy"):
        verify_projections(projections, bank, particles)
