"""Consumers with a reduction, on both transports."""

import asyncio
import contextlib

import numpy as np
import pytest

import persist
from persist.clients import AsyncConsumer, Consumer, Producer, set_bank, status
from persist.reductions import Gate, Histogram, Nearest
from tests.support import reduction_oracle as oracle
from tests.support.reduced_streams import (
    BANK,
    GRID,
    PARTICLES,
    REDUCTIONS,
    ResultChecker,
    push_particles,
    receive_checked,
)
from tests.support.services import (
    ENDLESS_SECONDS,
    ServiceManager,
    SimulatedFailure,
    acknowledge_last_block,
    receive_gap,
)


@pytest.fixture(scope="module")
def service():
    with ServiceManager() as services:
        yield services.start(BANK, store=4, grace=0.5)


@pytest.fixture
def client_args(service, transport):
    yield {"address": service.address, "transport": transport}
    with Consumer(service.address, transforms=[]) as consumer:
        while (report := status(service.address))["waiting_for"] or report["producers"]:
            with contextlib.suppress(TimeoutError, persist.Gap):
                consumer.receive(0.05)
    set_bank(service.address, BANK)


def receive_closed_window(consumer, checker):
    block = consumer.receive(10)
    checker.check_block(block)
    assert (len(block), block.result.best_index) == (0, None)
    (window,) = block.result.windows
    return window.start_position, window.particle_count, window.is_complete


@pytest.mark.parametrize("name", REDUCTIONS)
def test_results_match_reference_for_any_push_size(client_args, name):
    checker = ResultChecker(REDUCTIONS[name])
    with Consumer(**client_args, reduction=REDUCTIONS[name]) as consumer:
        assert consumer.transport == client_args["transport"]
        with Producer(**client_args) as producer:
            first = 0
            for count in [1] * 300 + [2, 3, 17, 1000, 1, 1, 9000, 5]:
                push_particles(producer, first, count)
                receive_checked(consumer, checker, count)
                first += count
        if isinstance(REDUCTIONS[name], Histogram):
            receive_closed_window(consumer, checker)
            assert checker.count_open_particles() == 0
            assert all(window.is_complete for window in checker.windows[producer.id])
        acknowledge_last_block(consumer)


@pytest.mark.parametrize("name", ["nearest", "gate", "histogram", "peak"])
def test_limit_splits_results(client_args, name):
    checker = ResultChecker(REDUCTIONS[name])
    with Consumer(**client_args, reduction=REDUCTIONS[name]) as consumer, Producer(**client_args) as producer:
        push_particles(producer, 0, 700)
        for _ in range(20):
            receive_checked(consumer, checker, 35, limit=35)
        assert checker.count_open_particles() < 200


def test_float32_results_equal_engine_bits(serve, transport, rng):
    bank = rng.normal(size=(300, 3, 3))
    particles = rng.normal(size=(2000, 3)).astype(np.float32)
    client_args = {"address": serve(bank, dtype="float32").address, "transport": transport}
    for reduction in Nearest(2), Gate(-0.5, 0.5):
        with (
            persist.Engine(bank, dtype="float32", backend="cpu", reduction=reduction) as engine,
            Consumer(**client_args, reduction=reduction) as consumer,
            Producer(**client_args) as producer,
        ):
            position = 0
            for end in 1, 2, len(particles):
                producer.push(particles[position:end])
                while position < end:
                    block = consumer.receive(60)
                    expected = engine.reduce(particles[position:][: len(block)])
                    assert [array.dtype for array in block.result] == [array.dtype for array in expected]
                    assert [array.tobytes() for array in block.result] == [
                        array.tobytes() for array in expected
                    ]
                    position += len(block)


@pytest.mark.parametrize("name", ["gate", "histogram"])
def test_async_consumer_receives_results(client_args, name):
    checker = ResultChecker(REDUCTIONS[name])

    async def stream_particles():
        async with AsyncConsumer(**client_args, reduction=checker.reduction) as consumer:
            with Producer(**client_args) as producer:
                for first in range(100):
                    push_particles(producer, first, 1)
                    checker.check_block(await consumer.receive(60))

    asyncio.run(stream_particles())
    assert list(checker.positions.values()) == [100]


def test_each_consumer_gets_own_output(client_args):
    checkers = [ResultChecker(reduction) for reduction in REDUCTIONS.values()]
    with contextlib.ExitStack() as stack:
        consumers = [stack.enter_context(Consumer(**client_args, reduction=c.reduction)) for c in checkers]
        projecting = stack.enter_context(Consumer(**client_args))
        producers = [stack.enter_context(Producer(**client_args)) for _ in range(2)]
        for first in range(0, 600, 30):
            for producer in producers:
                push_particles(producer, first, 30)
                producer.flush()
        for consumer, checker in zip(consumers, checkers, strict=True):
            receive_checked(consumer, checker, 1200)
            assert checker.positions == {producer.id: 600 for producer in producers}
        block = projecting.receive(10)
        assert block.result is None
        assert np.array_equal(block.projections, oracle.compute_q(Nearest(), BANK, PARTICLES[: len(block)]))


@pytest.mark.parametrize("name", ["histogram", "peak", "weighted"])
def test_flush_returns_while_window_is_open(client_args, name):
    checker = ResultChecker(REDUCTIONS[name])
    with Consumer(**client_args, reduction=REDUCTIONS[name]) as consumer, Producer(**client_args) as producer:
        for first in range(30):
            push_particles(producer, first, 1)
            block = consumer.receive(60)
            checker.check_block(block)
            checker.assert_best_matrix(block)
        acknowledge_last_block(consumer)
        producer.flush(delivered=True, timeout=10)
        assert checker.count_open_particles() == 30


def test_bank_swap_closes_window_with_earlier_bank(client_args):
    reduction = Histogram(**GRID, window_size=70)
    checker = ResultChecker(reduction)
    with Consumer(**client_args, reduction=reduction) as consumer, Producer(**client_args) as producer:
        push_particles(producer, 0, 100)
        producer.flush()
        version = set_bank(client_args["address"], BANK[:5])
        push_particles(producer, 100, 70)
        receive_checked(consumer, checker, 100)
        assert receive_closed_window(consumer, checker) == (70, 30, True)
        checker.bank = BANK[:5]
        receive_checked(consumer, checker, 70)
        assert checker.list_spans(producer.id)[-1] == (100, 70, True)
        push_particles(producer, 170, 1)
        assert consumer.receive(10).bank_version == version


def test_bank_that_does_not_match_offsets_is_refused(client_args):
    with pytest.raises(persist.Refused, match="offsets has 2 rows, but the bank has 37"):
        Consumer(**client_args, reduction=Nearest(offsets=np.zeros((2, 3))))
    with (
        Consumer(**client_args, reduction=REDUCTIONS["nearest"]) as consumer,
        pytest.raises(persist.Refused, match=f"{consumer.id} cannot reduce with it .*37 rows"),
    ):
        set_bank(client_args["address"], BANK[:5])


def test_truncated_stream_ends_with_incomplete_window(client_args):
    checker = ResultChecker(REDUCTIONS["histogram"])
    with Consumer(**client_args, reduction=checker.reduction) as consumer:
        with contextlib.suppress(SimulatedFailure), Producer(**client_args) as producer:
            push_particles(producer, 0, 100)
            producer.flush()
            raise SimulatedFailure
        receive_checked(consumer, checker, 100)
        assert receive_closed_window(consumer, checker) == (70, 30, False)
        assert checker.windows[producer.id][-1].scores.any()
        assert receive_gap(consumer) == (producer.id, 100, None)


@pytest.mark.parametrize("name", ["nearest", "histogram"])
def test_viewer_receives_results(client_args, name):
    checker = ResultChecker(REDUCTIONS[name])
    with Consumer(**client_args, reduction=checker.reduction, on_lag="drop") as viewer:
        with Producer(**client_args) as producer:
            for first in range(0, 100, 10):
                push_particles(producer, first, 10)
                receive_checked(viewer, checker, 10)
        if name == "histogram":
            assert receive_closed_window(viewer, checker) == (70, 30, True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduction": "nearest"}, persist.InputError, "reduction must be one of Nearest, Gate, Histogram"),
        (
            {"reduction": Nearest(), "transforms": [0]},
            persist.InputError,
            "transforms or reduction, not both",
        ),
        ({"reduction": Histogram(**GRID, weight_field="tot")}, persist.InputError, "weight_field='tot'"),
        (
            {"reduction": Histogram(4096, GRID["range"], return_counts=True)},
            persist.Refused,
            "omit return_counts",
        ),
    ],
)
def test_invalid_reduction_is_refused(client_args, options, error, message):
    with pytest.raises(error, match=message):
        Consumer(**client_args, **options)
    assert status(client_args["address"])["consumers"] == []


def test_failed_reduction_removes_only_its_consumer(client_args):
    with (
        Consumer(**client_args, reduction=REDUCTIONS["weighted"]) as weighted,
        Consumer(**client_args, reduction=REDUCTIONS["gate"]) as other,
        Producer(**client_args) as producer,
    ):
        producer.push(PARTICLES[:10])
        receive_checked(other, ResultChecker(REDUCTIONS["gate"]), 10)
        acknowledge_last_block(other)
        producer.flush(delivered=True, timeout=10)
        with pytest.raises(
            persist.Refused, match=f"needs a polarity, but producer {producer.id} pushes none"
        ):
            weighted.receive(10)


def test_results_larger_than_ring_are_streamed(client_args):
    """Each window's counts take 37 MiB."""
    reduction = Histogram(512, GRID["range"], window_size=50, return_counts=True)
    with Consumer(**client_args, reduction=reduction) as consumer, Producer(**client_args) as producer:
        push_particles(producer, 0, 150)
        windows = []
        while len(windows) < 3:
            block = consumer.receive(60)
            assert len(block.result.windows) <= 1
            windows += block.result.windows
    for window, first in zip(windows, (0, 50, 100), strict=True):
        q = oracle.compute_q(reduction, BANK, PARTICLES[first : first + 50])
        assert np.array_equal(window.counts, oracle.count_votes(reduction, q))


def test_hits_of_every_pair_are_streamed_in_bounded_blocks(client_args):
    """Together they take 42 MiB, so the ring of results wraps."""
    checker = ResultChecker(Gate(-np.inf, np.inf))
    with (
        Consumer(**client_args, reduction=checker.reduction) as consumer,
        Producer(**client_args) as producer,
    ):
        push_particles(producer, 0, len(PARTICLES))
        while checker.positions.get(producer.id, 0) < len(PARTICLES):
            block = consumer.receive(60)
            checker.check_block(block)
            assert sum(array.nbytes for array in block.result) <= 4 << 20


@pytest.mark.slow
def test_large_bank_with_offsets_and_oversized_histograms(serve, rng):
    """The offsets take three handshakes. The histograms would take 100 TiB."""
    bank, particles, offsets = oracle.make_integer_case(rng, 3, 100_000)
    address = serve(bank).address
    with pytest.raises(persist.Refused, match="memory for reductions"):
        Consumer(address, reduction=Histogram(16384, GRID["range"]))
    reduction = Nearest(4, offsets=offsets)
    with Consumer(address, reduction=reduction) as consumer, Producer(address) as producer:
        producer.push(particles)
        expected = oracle.find_nearest(reduction, oracle.compute_q(reduction, bank, particles))
        np.testing.assert_array_equal(consumer.receive(60).result, expected)


@pytest.mark.slow
def test_slow_reduction_does_not_starve_other_consumers(serve, transport, rng):
    """The slow consumer's backlog is 10**11 pairs, and its window of unacknowledged blocks stays open."""
    client_args = {
        "address": serve(rng.normal(size=(100_000, 3, 3)), backend="cpu").address,
        "transport": transport,
    }
    with (
        Consumer(**client_args, reduction=Nearest(16)) as slow,
        Consumer(**client_args | {"transport": "zmq"}, transforms=[0]) as quick,
        Producer(**client_args) as producer,
    ):
        producer.push(rng.normal(size=(10**6, 3)))
        counts = {slow: 0, quick: 0}
        while counts[quick] < 10**6:
            for consumer in counts:
                with contextlib.suppress(TimeoutError):
                    counts[consumer] += len(consumer.receive(0.01))
        assert 0 < counts[slow] < 10**5


@pytest.mark.slow
def test_window_open_at_restart_is_incomplete_and_keeps_boundaries(serve, transport):
    service = serve(BANK, grace=ENDLESS_SECONDS)
    client_args = {"address": service.address, "transport": transport}
    checkers = [ResultChecker(REDUCTIONS[name]) for name in ("histogram", "peak", "nearest")]
    with contextlib.ExitStack() as stack:
        consumers = [stack.enter_context(Consumer(**client_args, reduction=c.reduction)) for c in checkers]
        producer = stack.enter_context(Producer(**client_args))
        push_particles(producer, 0, 150)
        for consumer, checker in zip(consumers, checkers, strict=True):
            receive_checked(consumer, checker, 150)
        service.restart()
        push_particles(producer, 150, 250)
        producer.flush()
        for consumer, checker in zip(consumers, checkers, strict=True):
            receive_checked(consumer, checker, 250)
    assert checkers[0].list_spans(producer.id) == [(first, 70, first != 140) for first in range(0, 350, 70)]
    with persist.Engine(BANK, backend="cpu", reduction=checkers[1].reduction) as engine:
        spans = [window[:2] for window in engine.reduce(PARTICLES[:400]).windows]
    assert checkers[1].list_spans(producer.id) == [
        (first, n, not first < 150 <= first + n) for first, n in spans
    ]


@pytest.mark.slow
def test_shutdown_sends_open_window_as_incomplete(serve, transport):
    service = serve(BANK)
    client_args = {"address": service.address, "transport": transport}
    checker = ResultChecker(REDUCTIONS["histogram"])
    with (
        Consumer(**client_args, reduction=checker.reduction) as consumer,
        Producer(**client_args) as producer,
    ):
        push_particles(producer, 0, 30)
        receive_checked(consumer, checker, 30)
        acknowledge_last_block(consumer)
        producer.flush(delivered=True)
        assert service.stop() == 0
        (block,) = consumer
        q = oracle.compute_q(checker.reduction, BANK, PARTICLES[:30])
        oracle.assert_window(checker.reduction, block.result.windows[0], 0, q, is_complete=False)
