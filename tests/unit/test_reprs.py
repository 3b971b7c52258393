import persist
from persist.motion import Scorer
from tests.support.oracle import make_scaling_bank


def test_engine_repr_shows_backend_bank_and_state():
    with persist.Engine(make_scaling_bank(4), "cpu", "float32") as engine:
        assert repr(engine) == "<Engine backend='cpu', matrices=4, float32>"
    assert repr(engine) == "<Engine backend='cpu', matrices=4, float32, closed>"


def test_scorer_repr_shows_backend_bank_and_state():
    description = "Scorer backend='cpu', matrices=4, sensor=(8, 6), voting='nearest'"
    with Scorer(make_scaling_bank(4), (8, 6), "cpu") as scorer:
        assert repr(scorer) == f"<{description}>"
    assert repr(scorer) == f"<{description}, closed>"
