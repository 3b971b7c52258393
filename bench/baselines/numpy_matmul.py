"""NumPy, with its default number of BLAS threads."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bench.baselines.variants import Variants, record_baseline
from bench.harness.config import Case, RunConfig
from bench.harness.rows import Recorder
from bench.harness.timing import Project
from bench.harness.workload import Array, make_bank, make_bank_columns
from persist.system.memory import allocate_aligned_array


def run(recorder: Recorder, config: RunConfig) -> None:
    record_baseline(recorder, config, "numpy", open_variants)


@contextlib.contextmanager
def open_variants(case: Case) -> Iterator[Variants]:
    bank = make_bank(case.dtype, case.matrix_count)
    columns = make_bank_columns(case.dtype, case.matrix_count)
    shape = (3 * case.matrix_count,) if case.batch_size == 1 else (case.batch_size, 3 * case.matrix_count)
    output = allocate_aligned_array(shape, case.dtype)  # on huge pages, like the engine's output
    output_rows = output.reshape(-1, 3)

    def build_product(multiply: Callable[..., Array], operand: Array) -> Project:
        return lambda particles, copy: multiply(particles, operand, out=output)

    def build_stacked_product() -> Project:
        return lambda particles, copy: np.matmul(bank, particles, out=output_rows)

    variants: Variants = {
        "matmul, bank as (3, 3M)": partial(build_product, np.matmul, columns),
        "dot, bank as (3, 3M)": partial(build_product, np.dot, columns),
        "matmul, bank as given": partial(build_product, np.matmul, bank.reshape(-1, 3).T),
    }
    if case.batch_size == 1:
        variants["matmul(bank, p)"] = build_stacked_product
    yield variants
