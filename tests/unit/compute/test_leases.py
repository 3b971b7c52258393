"""The resident backend's launch thread, on a mock GPU."""

import contextlib
import itertools
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import persist
from persist.compute.bank import Bank
from persist.compute.layout import LEASE_ENDED, LEASE_QUEUED, STOP_LEASE
from persist.compute.ring import Ring
from persist.errors import BackendFailure
from persist.options import Options
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank
from tests.support.services import wait_until

resident = pytest.importorskip("persist.compute.backends.resident")

BANK = Bank(np.eye(3), np.dtype("f8"))


def install_mock_gpu(monkeypatch):
    gpu = mock.Mock(has_watchdog=False)
    gpu.name = "Mock GPU"
    gpu.get_attribute.return_value = 4
    gpu.allocate.return_value = 256
    gpu.load_cubin.return_value = SimpleNamespace(arguments={}, call_table_address=0)
    monkeypatch.setattr("persist.compute.backends.cuda_base.Gpu", lambda: gpu)
    monkeypatch.setattr("persist.compute.backends.require_gpu", lambda: None)
    return gpu


@pytest.fixture
def start_backend(monkeypatch):
    """Returns a parked backend, its GPU and its ring. A lease ends only when it is stopped."""

    def start():
        ring = Ring(np.dtype("f8"), 4096, 2, 0, False)

        def is_idle():
            ring.write_word(LEASE_ENDED, ring.read_word(STOP_LEASE))
            return backend.is_parked

        gpu = install_mock_gpu(monkeypatch)
        backend = resident.ResidentBackend(ring, Options(lease=0.001))
        backend._has_bank = True
        backend._launch_lease = lambda *_: ring.write_word(LEASE_QUEUED, backend.launch_count + 1)
        wait_until(lambda: gpu.is_idle.called)
        gpu.is_idle.side_effect = is_idle
        return backend, gpu, ring

    monkeypatch.setattr(resident, "PARK_SECONDS", 0)  # so that only the caller launches
    return start


def terminates(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(10)
    return not thread.is_alive()


def test_close_at_any_line_neither_deadlocks_nor_races_with_upload(start_backend):
    def wake_and_prepare():
        sys.settrace(trace)
        with contextlib.suppress(persist.Closed):
            backend.process_pending()
            backend.prepare_bank(BANK)
        sys.settrace(None)

    def trace(frame, event, _):
        if frame.f_globals["__name__"] not in (resident.__name__, "threading"):
            return None
        if event == "line" and not next(remaining_lines):
            backend.close()
        return trace

    def upload(*_):  # a closed GPU would reject the upload, but one that is closing would not
        races.append(backend._is_closing and backend._launch_thread.is_alive())

    for line_count in range(100):
        backend, gpu, _ = start_backend()
        remaining_lines = itertools.count(line_count, -1)
        races = []
        gpu.upload_bytes.side_effect = upload
        gpu.close.side_effect = lambda: threading.Event().wait(0.002)  # a real close is slow
        assert terminates(wake_and_prepare)
        assert terminates(backend.close)
        assert not any(races)
        gpu.close.assert_called_once()


def test_kernel_death_during_lease_replacement_is_detected(start_backend, monkeypatch):
    sleeps_indefinitely = threading.Event()

    class ObservedLock:
        def __init__(self):
            self._lock = threading.Lock()
            self.release = self._lock.release

        def acquire(self, timeout=None):
            if timeout == -1:
                sleeps_indefinitely.set()
            return self._lock.acquire(timeout=timeout or -1)

    backend, gpu, ring = start_backend()
    original_signal = backend._wake_signal
    backend._wake_signal = ObservedLock()
    backend._wake_signal.acquire()
    original_signal.release()
    assert sleeps_indefinitely.wait(10)
    # The last lease ends, and the launch thread sleeps, just after the caller has seen that lease running.
    ring.write_word(LEASE_QUEUED, 1)
    gpu.is_idle.side_effect = persist.BackendError("the GPU kernel died")

    def prepare():
        with contextlib.suppress(persist.BackendError):
            backend.prepare_bank(BANK)

    assert terminates(prepare)
    assert not gpu.upload_bytes.called


@pytest.mark.parametrize(
    ("failure", "message"),
    [("cooperative", "cooperative launches"), ("upload", "upload failed"), ("launch", "launch failed")],
)
def test_only_auto_falls_back_after_gpu_startup_failure(monkeypatch, failure, message):
    gpu = install_mock_gpu(monkeypatch)
    if failure == "cooperative":
        gpu.get_attribute.side_effect = lambda name: 0 if name == "COOPERATIVE_LAUNCH" else 4
    elif failure == "upload":
        gpu.upload_bytes.side_effect = persist.BackendError("the upload failed")
    else:
        error = persist.BackendError("the launch failed")
        monkeypatch.setattr(resident.ResidentBackend, "_enqueue_launches", mock.Mock(side_effect=error))
    particles = make_particles(0, 5000)
    with persist.Engine(make_scaling_bank(30)) as engine:
        assert np.array_equal(engine.project(particles), compute_expected_projections(particles, 30))
        stats = engine.stats()
    assert (stats["backend"], stats["particles"]) == ("cpu", 5000)
    assert message in stats["reason"]
    with pytest.raises(persist.BackendError, match=message) as caught:
        persist.Engine(np.eye(3), "gpu")
    assert (caught.value.reason is BackendFailure.NO_COOPERATIVE_LAUNCH) == (failure == "cooperative")
