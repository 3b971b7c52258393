"""The import-time checks of the offsets at which compiled code reads objects."""

import pytest

from persist.jit import cpython_abi, numpy_abi


def test_layouts_of_this_interpreter_are_supported():
    assert cpython_abi.IS_LAYOUT_SUPPORTED
    assert numpy_abi.IS_LAYOUT_SUPPORTED


@pytest.mark.parametrize(
    ("module", "offset_name"),
    [(cpython_abi, name) for name in ("FIRST_SLOT", "TUPLE_LENGTH", "TUPLE_ITEMS")]
    + [(numpy_abi, name) for name in ("TYPE", "DATA", "DIMENSIONS", "DTYPE", "STRIDES", "NAMES")],
)
def test_wrong_offset_is_detected(monkeypatch, module, offset_name):
    monkeypatch.setattr(module, offset_name, getattr(module, offset_name) - 1)
    assert not module.check_layout()
