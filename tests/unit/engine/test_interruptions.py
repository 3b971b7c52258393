"""Signal handlers, other threads and forks can intervene between any two lines, and must not corrupt a result."""

import contextlib
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import persist
from tests.support.oracle import compute_expected_projections, make_particles, make_scaling_bank


def run_with_interruption(call, line_count, handler):
    """Run `handler` after `line_count` of the package's lines. Returns whether `call` ran that many."""
    remaining_lines = itertools.count(line_count, -1)

    def trace(frame, event, _):
        # A tracer, unlike a signal, can come between a block and the release of its lock.
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("persist.") or module.startswith("persist.compute.backends."):
            return None
        if event == "line" and not next(remaining_lines):
            handler()
        return trace

    sys.settrace(trace)
    try:
        call()
    except (KeyboardInterrupt, TimeoutError):
        pass
    finally:
        sys.settrace(None)
    return next(remaining_lines) < 0


def make_raising_handler(error_type):
    def handler():
        raise error_type

    return handler


def assert_in_order(blocks):
    """Return the particle count. Each block may come from a different `make_scaling_bank`."""
    particle_count = 0
    for block in blocks:
        assert np.array_equal(
            block, compute_expected_projections(make_particles(particle_count, len(block)), block.shape[1])
        )
        particle_count += len(block)
    return particle_count


def test_ctrl_c_at_any_line_corrupts_neither_next_call_nor_stream(execution_path):
    particles = make_particles(0, 24)
    with persist.Engine(make_scaling_bank(3), execution_path, buffer_bytes=8 * 72) as engine:
        for call in (
            lambda: engine.project(particles[:2].astype("i4"), copy=False),
            lambda: engine.project(particles[:20]),
            lambda: list(engine.stream([particles[:10], particles[10:12].astype("f4")])),
            lambda: engine.set_bank(make_scaling_bank(5 - engine.matrices)),
        ):
            for line_count in itertools.count():
                stream = engine.stream(np.split(particles, 6))
                blocks = [next(stream)]
                was_interrupted = run_with_interruption(
                    call, line_count, make_raising_handler(KeyboardInterrupt)
                )
                for copy in (False, True):
                    result = engine.project(particles[5:7], copy)
                    assert np.array_equal(
                        result, compute_expected_projections(particles[5:7], engine.matrices)
                    )
                assert assert_in_order([*blocks, *stream]) == 24
                if not was_interrupted:
                    break
            assert line_count > 20


def test_ctrl_c_leaves_no_pending_write_to_reused_memory(execution_path):
    particles = make_particles(0, 24)
    with persist.Engine(make_scaling_bank(1000), execution_path, buffer_bytes=8 * 24_000) as engine:
        for call in (
            lambda: engine.project(-particles[:8]),
            lambda: engine.project(-particles),
            lambda: list(engine.stream([-particles[:12]])),
        ):
            for line_count in itertools.count():
                was_interrupted = run_with_interruption(
                    call, line_count, make_raising_handler(KeyboardInterrupt)
                )
                results = [engine.project(particles[:4]), *engine.stream([particles[4:9]])]
                assert assert_in_order(results) == 9
                if not was_interrupted:
                    break


def test_error_at_any_line_of_stream_skips_no_block(execution_path):
    batches = np.split(make_particles(0, 24), [2, 4, 6, 18, 20])
    with persist.Engine(make_scaling_bank(3), execution_path, buffer_bytes=8 * 72) as engine:
        for line_count in itertools.count():
            blocks = []
            was_interrupted = run_with_interruption(
                lambda blocks=blocks: blocks.extend(engine.stream(batches)),
                line_count,
                make_raising_handler(TimeoutError),
            )
            particle_count = assert_in_order(blocks)
            if not was_interrupted:
                break
        assert particle_count == 24


@pytest.mark.parametrize("inner", ["project", "stream", "set_bank"])
def test_call_from_signal_handler_is_correct_or_refused(execution_path, inner):
    particles, others, refusals = make_particles(0, 20), make_particles(0, 8, "i8")[::-1], []

    def handler():
        try:
            if inner == "set_bank":
                engine.set_bank(make_scaling_bank(2))
            for _ in range(2):  # both buffers
                result = next(engine.stream([others])) if inner == "stream" else engine.project(others)
                assert np.array_equal(result, compute_expected_projections(others, result.shape[1]))
        except persist.Refused as error:
            refusals.append(error)

    def swap_and_project():
        engine.set_bank(make_scaling_bank(1))
        return [engine.project(particles)]

    with persist.Engine(make_scaling_bank(3), execution_path, buffer_bytes=8 * 72) as engine:
        for call in (
            lambda: [engine.project(particles[:2]), engine.project(particles[2:].astype("i4"))],
            lambda: engine.stream([particles[:2], particles[2:4], particles[4:].astype("f4")]),
            swap_and_project,
        ):
            for line_count in itertools.count():
                engine.set_bank(make_scaling_bank(3))
                blocks = []
                was_interrupted = run_with_interruption(
                    lambda b=blocks, call=call: b.extend(call()), line_count, handler
                )
                assert assert_in_order(blocks) == 20
                if not was_interrupted:
                    break
    assert "signal handler" in str(refusals[0])


def test_close_at_any_line_gives_correct_result_or_closed(execution_path):
    particles = make_particles(0, 12)
    for line_count in itertools.count(0, 7):
        with persist.Engine(make_scaling_bank(1000), execution_path, buffer_bytes=8 * 24_000) as engine:
            results = [engine.project(particles[:3])]

            def call(engine=engine, results=results):
                with contextlib.suppress(persist.Closed):
                    results.append(engine.project(particles[3:]))

            was_interrupted = run_with_interruption(call, line_count, engine.close)
        particle_count = assert_in_order(results)
        if not was_interrupted:
            break
    assert particle_count == 12


def test_second_thread_is_refused_only_during_call(execution_path):
    has_entered, may_return = threading.Event(), threading.Event()

    class BlockingArray:
        def __array__(self, dtype=None, copy=None):
            has_entered.set()
            assert may_return.wait(10)
            return make_particles(0, 2)

    with persist.Engine(make_scaling_bank(3), execution_path) as engine:
        started_stream = engine.stream([make_particles(0, 2)] * 9)
        next(started_stream)
        results = []
        thread = threading.Thread(target=lambda: results.append(engine.project(BlockingArray())))
        thread.start()
        assert has_entered.wait(10)
        try:
            for call in (
                lambda: engine.project(make_particles(0, 2)),
                lambda: engine.set_bank(make_scaling_bank(2)),
                lambda: next(engine.stream([make_particles(0, 2)])),
                lambda: next(started_stream),
            ):
                with pytest.raises(persist.Refused, match="thread"):
                    call()
        finally:
            may_return.set()
            thread.join()
        assert assert_in_order([*results, engine.project(make_particles(2, 2))]) == 4


def test_stream_source_may_use_engine(execution_path):
    def batches():
        for first in range(0, 12, 2):
            engine.set_bank(make_scaling_bank(first + 1))
            for block in engine.stream([engine.project(make_particles(first, 2))[:, 0]]):
                yield block[:, 0]

    with persist.Engine(make_scaling_bank(3), execution_path) as engine:
        assert assert_in_order(engine.stream(batches(), ahead=True)) == 12


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("taken", [1, 2, 3])
def test_forked_child_cannot_resume_stream(execution_path, taken):
    with persist.Engine(make_scaling_bank(3), execution_path, buffer_bytes=8 * 72) as engine:
        stream = engine.stream(np.split(make_particles(0, 40), [2, 4, 6, 30]))
        blocks = list(itertools.islice(stream, taken))
        if (child := os.fork()) == 0:
            try:
                next(stream)
            except persist.Closed:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert assert_in_order([*blocks, *stream]) == 40


def test_concurrent_calls_are_correct_or_refused(execution_path):
    """On a free-threaded interpreter, this fails unless the busy flag is acquired atomically."""

    def run_calls(first):
        particles = make_particles(first, 2)
        for index in range(3000):
            with contextlib.suppress(persist.Refused):
                if index % 100 == 99:
                    engine.set_bank(make_scaling_bank(index % 7 + 1))
                result = engine.project(particles)
                assert np.array_equal(result, compute_expected_projections(particles, result.shape[1]))

    with persist.Engine(make_scaling_bank(3), execution_path) as engine, ThreadPoolExecutor(2) as executor:
        list(executor.map(run_calls, (0, 100)))
        assert assert_in_order([engine.project(make_particles(0, 2))]) == 2
