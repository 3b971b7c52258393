"""The service's side of reductions, without sockets: memory, invalid messages, and late GPU jobs."""

import math
import threading

import numpy as np
import pytest

import persist
from persist.clients.reduced_block import ResultDecoder
from persist.protocol import codec, messages
from persist.protocol.reductions import HISTOGRAM_HEADER, encode_parameters
from persist.reductions import Histogram
from persist.service.dispatch.reductions.reducer_pool import estimate_reducer_bytes
from tests.support.in_process_clients import (
    InProcessTransport,
    ManualClock,
    connect_source,
    connect_stream,
    receive_available_block,
)
from tests.support.in_process_service import InProcessService
from tests.support.reduced_streams import BANK, GRID, PARTICLES, REDUCTIONS, ResultChecker, slice_bank

NEAREST = {"kind": "nearest"}
HISTOGRAM = Histogram(**GRID)


@pytest.fixture
def service():
    return InProcessService(len(BANK), make_bank=slice_bank)


def connect_consumer(service, reduction):
    return connect_source(InProcessTransport(service, ManualClock()), reduction)


def connect_producer(service):
    return connect_stream(InProcessTransport(service, ManualClock()))


def push(producer, count):
    producer.sink.clock.run(producer.start_push(PARTICLES[producer.buffer.position :][:count], 0, None))
    producer.sink.transport.connection.deliver()


def receive(consumer):
    return receive_available_block(consumer, consumer.clock)


def exchange_message(connection, message, payload=b""):
    """Returns the last reply and its payload."""
    connection.to_service.append(codec.Encoder().encode(message, payload))
    connection.deliver()
    return codec.decode_message(connection.to_client.pop(), 1 << 20)


def make_consume(transforms, **fields):
    return messages.Consume("c", 1, "", 0, False, transforms, False)._replace(**fields)


def test_histograms_share_one_memory_budget(service):
    pool = service.control.reducers
    pool.max_bytes = 2 * estimate_reducer_bytes(HISTOGRAM, service.store.banks.current)
    consumers = [connect_consumer(service, HISTOGRAM) for _ in range(2)]
    with pytest.raises(
        persist.Refused, match="only 0 of the service's 2 MiB of memory for reductions are free"
    ):
        connect_consumer(service, HISTOGRAM)
    consumers[1].clock.run(consumers[1].leave(acknowledge_last_block=True))

    for _ in range(2):
        push(connect_producer(service), 1)
        assert len(receive(consumers[0])) == 1
    push(connect_producer(service), 1)
    with pytest.raises(persist.Refused, match="that much for each open stream"):
        receive(consumers[0])
    assert (pool.used_bytes, service.control.consumers.by_name) == (0, {})
    assert service.store.state.undelivered_count > 0


def test_successive_streams_reuse_one_reducer(service):
    consumer = connect_consumer(service, HISTOGRAM)
    used_bytes = service.control.reducers.used_bytes
    checker = ResultChecker(HISTOGRAM)
    for count in range(1, 5):
        producer = connect_producer(service)
        push(producer, count)
        assert producer.sink.clock.run(producer.sink.finish_stream(1))
        while block := receive(consumer):
            checker.check_block(block)
        assert checker.list_spans(producer.description.producer) == [(0, count, True)]
        assert service.control.reducers.used_bytes == used_bytes


def send_handshake_while_worker_is_busy(service):
    """Returns the connection, once the reducer is ready. The service has not yet noticed that."""
    connection = service.connect()
    is_released = threading.Event()
    service.control.reducers._worker.submit(is_released.wait)
    service.receive(connection.route, codec.Encoder().encode(make_consume(encode_parameters(HISTOGRAM))))
    is_released.set()
    service.control.reducers.wait_until_idle()
    assert codec.decode_message(connection.to_client.pop(), 1 << 20)[0] == messages.Preparing(0)
    assert service.control.reducers.used_bytes > 0
    return connection


def test_handshake_that_is_not_repeated_releases_its_reducer(service):
    send_handshake_while_worker_is_busy(service)
    service.advance_time(6)
    assert service.control.reducers.used_bytes == 0


def test_client_that_disconnects_while_preparing_never_joins(service):
    send_handshake_while_worker_is_busy(service).close()
    service.send_pending()
    assert (service.control.reducers.used_bytes, service.control.consumers.by_name) == (0, {})


def test_reconnection_without_loss_keeps_counts(service):
    checker = ResultChecker(REDUCTIONS["histogram"])
    consumer = connect_consumer(service, checker.reduction)
    producer = connect_producer(service)
    for _ in range(2):
        push(producer, 35)
        checker.check_block(receive(consumer))
        consumer.restart_handshake()
        assert receive(consumer) is None
    assert checker.list_spans(producer.description.producer) == [(0, 70, True)]


def test_particles_counted_by_late_job_are_not_counted_again(service):
    """As after COUNTED: the histogram has the next particles, and no result for them is staged."""
    checker = ResultChecker(REDUCTIONS["histogram"])
    consumer = connect_consumer(service, checker.reduction)
    producer = connect_producer(service)
    push(producer, 10)
    checker.check_block(receive(consumer))
    (session,) = service.control.consumers.by_name.values()
    session.output.streams[producer.description.producer].poll().reduce(PARTICLES[10:13])
    push(producer, 60)
    block = receive(consumer)
    checker.check_block(block)
    assert len(block) == 3
    checker.assert_best_matrix(block)
    while block := receive(consumer):
        checker.check_block(block)
    assert checker.list_spans(producer.description.producer) == [(0, 70, True)]


@pytest.mark.parametrize(
    ("handshake", "payload", "reason"),
    [
        (make_consume({"kind": "median"}), b"", "kind is one of nearest, gate, histogram, not 'median'"),
        (make_consume({"kind": "gate"}), b"", "unknown or a missing parameter"),
        (make_consume(NEAREST | {"offsets": 1}), b"", "unknown or a missing parameter"),
        (make_consume(NEAREST | {"k": 17}), b"", "k must"),
        (make_consume(NEAREST | {"k": {"a": 1}}), b"", "k must"),
        (make_consume(encode_parameters(HISTOGRAM) | {"weight_field": "tot"}), b"", "weight_field='tot'"),
        (make_consume(NEAREST), bytes(8), "whole rows of three float64"),
        (make_consume(NEAREST), bytes(48), "whole rows of three float64"),
        (make_consume(NEAREST), np.full(3, np.nan).tobytes(), "offsets must be finite"),
        (make_consume(NEAREST, offset_rows=1 << 21), b"", "offset_rows=2097152"),
        (make_consume(NEAREST, offset_rows=37, offset_first=-1), b"", "offset_first=-1"),
        (make_consume(NEAREST, windows=(("p", "", 1),)), b"", "windows is a list"),
        (make_consume(NEAREST, windows=(("p", "", 1, 2, 0.0),)), b"", "start_position <= position"),
        (make_consume(NEAREST, windows=(("p", "", 1 << 40, 0, 0.0),)), b"", "2**31"),
        (make_consume(NEAREST, on_request=True), b"", "on_request is for a viewer"),
    ],
)
def test_invalid_handshake_is_refused(service, handshake, payload, reason):
    reply, _ = exchange_message(service.connect(), handshake, payload)
    assert reason in reply.reason
    assert (service.control.reducers.used_bytes, service.control.consumers.by_name) == (0, {})


def test_repeated_request_counts_once_and_invalid_one_is_refused(service):
    connection = service.connect()
    request = messages.Reduce(1, "p", 0, 5, False, 0, math.nan, False)
    assert exchange_message(connection, request, PARTICLES[:5])[0] == messages.Reset()
    exchange_message(connection, make_consume(encode_parameters(HISTOGRAM), viewer=True, on_request=True))
    reply = exchange_message(connection, request, PARTICLES[:5])
    assert exchange_message(connection, request, PARTICLES[:5])[1] == reply[1]
    for changes, reason in [
        ({"count": 6}, "count=6 and 0 bytes"),
        ({"count": 0, "producer": "q"}, "there is none"),
        ({"count": 0, "window_start": 1}, "start_position <= position"),
    ]:
        assert reason in exchange_message(connection, request._replace(ticket=2, **changes))[0].reason
    _, payload = exchange_message(connection, messages.Reduce(2, "p", 5, 0, False, 0, math.nan, True))
    assert np.frombuffer(payload, np.int64, 4, HISTOGRAM_HEADER.size)[[0, 1, 3]].tolist() == [0, 5, 1]


@pytest.mark.parametrize("name", ["nearest", "gate", "histogram"])
def test_truncated_result_raises_protocol_error(service, name):
    consumer = connect_consumer(service, REDUCTIONS[name])
    push(connect_producer(service), 1)
    with pytest.raises(persist.ProtocolError, match="a result of 9 bytes"):
        ResultDecoder(REDUCTIONS[name], "float64").decode(receive(consumer), bytes(9), False)


def test_service_without_reductions_gives_clear_error(service, monkeypatch):
    """This is the refusal of release 0.1.0, whose `transforms` cannot be a map."""
    refusal = messages.Refusal(
        "a consume message takes the fields consumer, attempt, epoch, taken, viewer, transforms, lane"
    )
    monkeypatch.setattr(service, "receive", lambda route, _: service.control.sessions.reply(route, refusal))
    with pytest.raises(persist.Refused, match="is a release without reductions; upgrade it"):
        connect_consumer(service, HISTOGRAM)
