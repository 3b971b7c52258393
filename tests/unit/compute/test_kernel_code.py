"""The kernels compile and assemble without a GPU, and contain the accesses that their protocol depends on."""

import re
import types

import pytest

from persist.compute.kernels import build
from persist.gpu import compiler

dispatcher = pytest.importorskip("numba.cuda.dispatcher")
pytest.importorskip("cuda.bindings.nvjitlink")


@pytest.fixture
def compile_ptx_for(monkeypatch):
    def compile_for(kernel, dtype, capability):
        device = types.SimpleNamespace(compute_capability=capability)
        monkeypatch.setattr(dispatcher, "get_current_device", lambda: device)
        return kernel.compile_ptx(dtype, capability)

    return compile_for


def split_basic_blocks(ptx):
    """Return each block's text and successors."""
    texts = re.split(r"(?m)(?=^\$L\w+:)|(?<=;)(?<!\n)$(?=\n\n)", ptx[ptx.index(".entry") :])
    labels = {match[1]: n for n, text in enumerate(texts) if (match := re.match(r"(\$L\w+):", text))}
    successors = []
    for n, text in enumerate(texts):
        targets = {labels[label] for label in re.findall(r"bra(?:\.uni)?\s+(\$L\w+);", text)}
        leaves = re.search(r"(?m)^\s*(bra(\.uni)?\s+\S+|ret);\s*\Z", text)
        successors.append(targets | ({n + 1} if not leaves and n + 1 < len(texts) else set()))
    return texts, successors


def is_in_loop_without_barrier(ptx, instruction):
    """Whether the instruction is in a loop that contains no barrier."""
    texts, successors = split_basic_blocks(ptx)
    for start in (n for n, text in enumerate(texts) if instruction in text):
        seen, frontier = set(), set(successors[start])
        while frontier:
            seen |= frontier
            frontier = {
                target for n in frontier if "bar.sync" not in texts[n] for target in successors[n]
            } - seen
        if start in seen and "bar.sync" not in texts[start]:
            return True
    return False


@pytest.mark.parametrize(
    "kernel", [build.RESIDENT_KERNEL, build.ONE_SHOT_KERNEL], ids=lambda kernel: kernel.name
)
@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)])
@pytest.mark.slow
def test_compiles_and_assembles(compile_ptx_for, kernel, dtype, capability):
    ptx = compile_ptx_for(kernel, dtype, capability)
    assert compiler.assemble_ptx(ptx, capability).startswith(b"\x7fELF")
    bits, other = ("32", "64") if dtype == "float32" else ("64", "32")
    assert ptx.count(f"fma.rn.f{bits}") == 2 * len(re.findall(rf"mul(\.rn)?\.f{bits}", ptx)) > 0
    assert f".f{other}" not in ptx and ".ftz" not in ptx
    assert ".local" not in ptx, "the bank's coefficients have left the registers"
    assert re.search(r"fence\.acq_rel\.sys;(?:(?!bar\.sync).)*?st\.relaxed\.sys", ptx, re.S)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)])
def test_bulk_kernel_compiles_and_assembles(compile_ptx_for, dtype, capability):
    ptx = compile_ptx_for(build.BULK_KERNEL, dtype, capability)
    assert compiler.assemble_ptx(ptx, capability).startswith(b"\x7fELF")
    bits = dtype.removeprefix("float")
    assert ptx.count(f"fma.rn.f{bits}") == 2 * len(re.findall(rf"mul(\.rn)?\.f{bits}", ptx)) > 0
    assert ".local" not in ptx and ".ftz" not in ptx


@pytest.mark.slow
def test_system_scope_load_is_inside_poll_loop(compile_ptx_for, dtype):
    ptx = compile_ptx_for(build.RESIDENT_KERNEL, dtype, (9, 0))
    assert ptx.count("ld.acquire.sys") == 2  # the doorbell, and the bank
    assert is_in_loop_without_barrier(ptx, "ld.acquire.sys")
    assert is_in_loop_without_barrier(ptx, "%globaltimer")
    assert not is_in_loop_without_barrier(ptx, "fence.acq_rel.sys")  # shows that the check can fail
    # Both halves of the bank descriptor are shuffled from one lane before the job is queued.
    after_loads = [text.partition("fence.acq_rel.gpu")[0] for text in ptx.split("ld.acquire.sys")[1:]]
    assert any(text.count("shfl.sync.idx") == 2 and "vote" not in text for text in after_loads)
