"""`persist project --reduce`, and the syntax of that option."""

import numpy as np
import pytest

from persist import InputError
from persist.cli.options.reduction import parse_reduction
from persist.reductions import Gate, Histogram, Nearest
from tests.support import reduction_oracle as oracle
from tests.support.commands import BANK, make_sensor_events, run_command


def project_with_reduction(text):
    """Return the table that the command wrote, the reduction and its expected q."""
    result = run_command("project", "in.npy", "--transforms", "bank.npy", "-o", "out.npy", "--reduce", text)
    assert (result.returncode, result.stderr) == (0, "")
    reduction = parse_reduction(text)
    return np.load("out.npy"), reduction, oracle.compute_q(reduction, BANK, make_sensor_events(5000))


def test_nearest_table(working_directory):
    np.save("offsets.npy", np.arange(24.0).reshape(8, 3))
    table, reduction, q = project_with_reduction("nearest(k=2, offsets='offsets.npy')")
    indices, distances = oracle.find_nearest(reduction, q)
    assert table[["particle", "rank"]].tolist() == [(n, rank) for n in range(5000) for rank in (0, 1)]
    assert table[["matrix", "squared_distance"]].tolist() == list(
        zip(indices.flat, distances.flat, strict=True)
    )


def test_gate_table(working_directory):
    table, reduction, q = project_with_reduction("gate((0, -inf, -inf), 9000)")
    particle_indices, matrix_indices, projections = oracle.find_hits(reduction, q)
    assert table.tolist() == list(zip(particle_indices, matrix_indices, *projections.T, strict=True)) != []


def test_histogram_table_and_arrays(working_directory):
    text = "histogram(6, (-9000, 9000), axes=2, window_size=3000, score=peak, return_counts=true)"
    table, reduction, q = project_with_reduction(text)
    counts = np.array([oracle.count_votes(reduction, part) for part in (q[:3000], q[3000:])])
    np.testing.assert_array_equal(np.load("out.counts.npy"), counts)
    np.testing.assert_array_equal(np.load("out.scores.npy"), counts.max(axis=2))
    np.testing.assert_array_equal(np.load("out.peak_bins.npy")[..., 0], counts.argmax(axis=2))
    best = [(scores.argmax(), scores.max()) for scores in counts.max(axis=2)]
    assert table.tolist() == [(0, 3000, *best[0], True), (3000, 2000, *best[1], True)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("nearest", Nearest()),
        (" Nearest(3, axis_weights=[1, 1, 0]) ", Nearest(3, axis_weights=(1, 1, 0))),
        ("gate(-inf, upper=(1, 2, inf))", Gate(-np.inf, (1, 2, np.inf))),
        (
            "histogram(4, [(0, 1), (0, 2)], relative_time=True)",
            Histogram(4, [(0, 1), (0, 2)], relative_time=True),
        ),
    ],
)
def test_parse_reduction(text, expected):
    assert parse_reduction(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("farthest", "is not a reduction"),
        ("nearest(k=", "is not a reduction"),
        ("nearest(print(1))", "is not a reduction"),
        ("nearest(1)(2)", "is not a reduction"),
        ("nearest(1) + 2", "is not a reduction"),
        ("nearest(q=1)", "unexpected keyword argument 'q'"),
        ("nearest(99)", "k must be"),
        ("gate", "'lower' and 'upper'"),
    ],
)
def test_invalid_reduction_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_reduction(text)
