"""Invalid arguments raise `InputError` on every path, and timeouts say what happened."""

import decimal
import fractions
import functools
import math

import numpy as np
import pytest

import persist
from persist.clients import Consumer, Producer, set_bank, status
from persist.clients.waiting import parse_timeout
from tests.support.in_process_clients import InProcessTransport, ManualClock, connect_stream
from tests.support.in_process_service import InProcessService
from tests.support.oracle import make_particles, make_scaling_bank

INVALID_TIMEOUTS = ["5", b"5", -1, math.nan, 1j, [5], np.array([1, 2]), decimal.Decimal(5)]


@pytest.fixture
def unused_address(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('a')}/socket"


@pytest.mark.parametrize(
    ("timeout", "expected"),
    [(None, math.inf), (0, 0), (np.float32(0.5), 0.5), (np.int64(2), 2), (fractions.Fraction(1, 4), 0.25)],
)
def test_parse_timeout_accepts_real_numbers(timeout, expected):
    assert parse_timeout(timeout) == expected


def test_parse_timeout_clamps_huge_integer():
    assert 1e300 < parse_timeout(10**400) < math.inf


@pytest.mark.slow
def test_invalid_timeout_is_rejected_by_every_method(serve):
    address = serve().address
    for first, transport in enumerate(["shm", "zmq"]):
        with (
            Consumer(address, transport=transport) as consumer,
            Producer(address, transport=transport) as producer,
        ):
            producer.push(make_particles(first, 1))
            producer.flush()  # there is now credit for the fast path, and a block for `receive`
            calls = [
                functools.partial(producer.push, make_particles(9, 1)),
                functools.partial(producer.push, [[1, 2, 3]]),
                functools.partial(producer.set_bank, make_scaling_bank(4)),
                producer.flush,
                producer.close,
                consumer.receive,
            ]
            for timeout in INVALID_TIMEOUTS:
                for call in calls:
                    with pytest.raises(persist.InputError, match=r"^timeout must be"):
                        call(timeout=timeout)
            assert producer.position == 1
            assert consumer.receive(10).producer == producer.id


@pytest.mark.parametrize("timeout", INVALID_TIMEOUTS, ids=repr)
def test_invalid_timeout_is_rejected_before_connecting(unused_address, timeout):
    for client_type in Producer, Consumer:
        with pytest.raises(persist.InputError, match=r"^connect_timeout must be"):
            client_type(unused_address, connect_timeout=timeout)
    with pytest.raises(persist.InputError, match=r"^timeout must be"):
        status(unused_address, timeout=timeout)
    with pytest.raises(persist.InputError, match=r"^timeout must be"):
        set_bank(unused_address, make_scaling_bank(1), timeout=timeout)


@pytest.mark.parametrize(
    ("client_type", "options", "message"),
    [
        (Producer, {"transport": np.array(["shm", "zmq"])}, "transport must be"),
        (Consumer, {"transport": np.array(["shm", "zmq"])}, "transport must be"),
        (Consumer, {"on_lag": np.array(["block", "drop"])}, "on_lag must be"),
        (Consumer, {"transforms": [0.5]}, r"transforms must be .* not \[0.5\]"),
        (Producer, {"key": 5, "service_key": "service.key"}, "^key must be the path"),
        (Consumer, {"key": "client.key_secret", "service_key": b"key"}, "^service_key must be the path"),
        (Producer, {"key": "", "service_key": ""}, "key"),
    ],
)
def test_invalid_option_is_rejected_before_connecting(unused_address, client_type, options, message):
    with pytest.raises(persist.InputError, match=message):
        client_type(unused_address, **options)


def test_push_timeout_does_not_call_buffered_particles_accepted():
    clock = ManualClock()
    transport = InProcessTransport(InProcessService(), clock)
    stream = connect_stream(transport)
    clock.run(stream.start_push(make_particles(0, 1), 1, None))
    clock.run(stream.flush(False, 1))
    transport.send = lambda frame: False  # the socket's queue is full
    with pytest.raises(persist.Timeout, match=r"^5 of 5 particles entered the stream within 1 s") as raised:
        clock.run(stream.start_push(make_particles(1, 5), 1, None))
    assert raised.value.accepted == 5
    assert stream.sink.window.accepted == 1
