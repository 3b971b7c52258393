"""`persist doctor`: its advice, its diagnoses, and what it reports with and without a GPU."""

import json
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from persist import Engine, diagnostics
from persist.cli.commands.doctor import format_report
from persist.errors import BackendFailure
from tests.support.commands import BANK, run_command


def timings(**costs):
    """Each backend's microseconds for one particle, for a batch, and for a particle of a stream."""
    return [
        diagnostics.Timing(name, single, batch, 1e6 / each, 0, 0)
        for name, (single, batch, each) in costs.items()
    ]


@pytest.mark.parametrize(
    ("measured", "backend", "why"),
    [
        (timings(cpu=(1, 9, 1)), "cpu", "the only one"),
        (timings(cpu=(1, 9, 1), gpu=(3, 9, 1), hybrid=(0.9, 9, 1)), "cpu", "hybrid does as well"),
        (
            timings(cpu=(1, 30, 1), gpu=(3, 20, 0.2), hybrid=(1, 21, 0.2)),
            "hybrid",
            "gpu, takes 3.0x as long as",
        ),
        (
            timings(cpu=(90, 900, 9), launch=(30, 70, 1), gpu=(20, 60, 1), hybrid=(20, 59, 1)),
            "gpu",
            "fastest",
        ),
        (timings(cpu=(1, 20, 1), gpu=(3, 20, 0.5)), "cpu", "2.0x as long as gpu for a sustained stream"),
    ],
)
def test_recommendation_minimizes_worst_slowdown(measured, backend, why):
    advice = diagnostics.recommend_backend(measured)
    assert advice.backend == backend
    assert why in advice.why


def test_missing_gpu_reports_cause_and_hint(tmp_path):
    np.save(tmp_path / "bank.npy", BANK)
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = run_command(
        "doctor", "--transforms", tmp_path / "bank.npy", "--dtype", "float32", "--json", env=hidden
    )
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    [problem], [timing] = report["problems"], report["timings"]
    assert (report["matrices"], report["card"], report["advice"]["backend"]) == (8, None, "cpu")
    assert problem["backends"] == ["launch", "gpu", "hybrid"]
    assert problem["cure"] != diagnostics.HINTS[BackendFailure.OTHER]
    assert timing["gb_per_s"] == pytest.approx(timing["particles_per_s"] * 8 * 12 / 1e9)


@pytest.fixture
def short_measurements(monkeypatch):
    monkeypatch.setattr(diagnostics, "MEASURE_SECONDS", 0)


def test_missing_extra_is_named(short_measurements, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.delitem(sys.modules, "persist.gpu.driver", raising=False)
    monkeypatch.delattr("persist.gpu.driver", raising=False)
    assert 'pip install ".[cu12]"' in format_report(diagnostics.run_diagnostics(BANK))


def test_gpu_is_described_and_faulty_backends_are_not_recommended(short_measurements, monkeypatch, tmp_path):
    class FakeEngine(Engine):
        """On the CPU: launch is right, gpu is wrong in its last bits, and hybrid does not start."""

        def __init__(self, bank, backend, dtype, reduction=None):
            if backend == "hybrid":
                raise RuntimeError("no such function")
            self.name = backend
            bank = np.nextafter(bank, 99) if backend == "gpu" else bank
            super().__init__(bank, "cpu", buffer_bytes=5000, reduction=reduction)

        def stats(self):
            return super().stats() | {"backend": self.name}

    facts = {"name": "T4", "capability": (7, 5), "driver_version": 12080, "bus_id": "0000:3B:00.0"}
    fake_gpu = SimpleNamespace(**facts, has_watchdog=True, get_attribute=lambda name: 40, close=lambda: None)
    monkeypatch.setitem(sys.modules, "persist.gpu.driver", SimpleNamespace(Gpu=lambda: fake_gpu))
    monkeypatch.setattr(diagnostics, "Engine", FakeEngine)
    monkeypatch.setattr(diagnostics, "SYSFS", tmp_path)
    assert diagnostics.query_gpu_info().link is None
    (device := tmp_path / "bus/pci/devices/0000:3b:00.0").mkdir(parents=True)
    for which, width in (("current", 8), ("max", 16)):
        (device / f"{which}_link_speed").write_text("8.0 GT/s PCIe\n")
        (device / f"{which}_link_width").write_text(f"{width}\n")

    report = diagnostics.run_diagnostics(BANK)
    assert report.wrong == ["gpu"]
    assert report.advice.backend in ("cpu", "launch")
    nearest = [
        (timing.backend, timing.is_right) for timing in report.reductions if timing.reduction == "Nearest"
    ]
    assert nearest == [("cpu", True), ("gpu", False)]
    for words in (
        "for CUDA up to 12.8",
        "T4, compute capability 7.5, 40 SMs",
        "watchdog  yes",
        "PCIe 8.0 GT/s x8 (at most 8.0 GT/s x16); measured ",
        "hybrid: RuntimeError: no such function",
        "WRONG",
    ):
        assert words in format_report(report)


def test_all_backends_are_measured_and_agree_on_gpu(gpu, rng):
    report = diagnostics.run_diagnostics(rng.normal(size=(1024, 3, 3)), "float32")
    print(format_report(report))
    assert (report.problems, report.wrong) == ([], [])
    assert tuple(timing.backend for timing in report.timings) == diagnostics.BACKENDS
    assert report.card.multiprocessors > 0
    assert float(report.card.capability) >= 7
    assert all(min(timing.single_us, timing.batch_us, timing.gb_per_s) > 0 for timing in report.timings)
