"""The reduction kernels compile and assemble without a GPU, and keep their operands in registers."""

import types

import pytest

from persist.compute.reductions import kernel_variants
from persist.gpu.compiler import assemble_ptx

dispatcher = pytest.importorskip("numba.cuda.dispatcher")

KERNELS = [
    kernel_variants.RESIDENT_REDUCTION_KERNEL,
    kernel_variants.select_nearest_kernel(is_single=True, has_offsets=False, is_weighted=True),
    kernel_variants.select_nearest_kernel(is_single=False, has_offsets=True, is_weighted=False),
    kernel_variants.select_gate_kernel(has_offsets=True),
    kernel_variants.select_histogram_kernel(axis_count=2, has_exact_widths=True, is_peak=False),
    kernel_variants.select_histogram_kernel(axis_count=3, has_exact_widths=False, is_peak=True),
]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize(
    ("dtype", "capability"), [("float32", (7, 5)), ("float32", (9, 0)), ("float64", (12, 0))], ids=str
)
def test_compiles_and_assembles(monkeypatch, kernel, dtype, capability):
    monkeypatch.setattr(
        dispatcher, "get_current_device", lambda: types.SimpleNamespace(compute_capability=capability)
    )
    ptx = kernel.compile_ptx(dtype, capability)
    assert assemble_ptx(ptx, capability).startswith(b"\x7fELF")
    assert ".local" not in ptx
    assert ".ftz" not in ptx
    assert ("fma.rn.f64" in ptx) == (dtype == "float64")
    assert ("fma.rn.f32" in ptx) == (dtype == "float32")
