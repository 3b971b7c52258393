"""What a consumer may acknowledge across reconnections, under an injected clock."""

import pytest

from persist.protocol import codec, messages
from tests.support.in_process_service import InProcessService
from tests.support.oracle import make_particles
from tests.support.raw_peers import encode_consume, encode_message, encode_produce

GRACE_SECONDS = 10


def exchange_frames(connection, *frames):
    """Returns the messages that the service sends in response."""
    connection.to_client.clear()
    connection.to_service.extend(frames)
    connection.deliver()
    return [codec.decode_message(frame, 1 << 16)[0] for frame in connection.to_client]


@pytest.mark.parametrize(
    ("name", "taken", "expected_class"),
    [("c", 3, messages.Welcome), ("c", 4, messages.Refusal), ("unknown", 3, messages.Refusal)],
)
def test_expired_consumer_may_acknowledge_only_what_it_was_sent(name, taken, expected_class):
    service = InProcessService(grace=GRACE_SECONDS)
    consumer = service.connect()
    producer = service.connect()
    epoch = exchange_frames(consumer, encode_consume("c"))[0].epoch
    exchange_frames(
        producer, encode_produce("p"), encode_message(messages.Push(0, 3, False), make_particles(0, 3))
    )
    consumer.interrupt()
    exchange_frames(producer, encode_message(messages.Push(3, 2, False), make_particles(3, 2)))
    service.advance_time(GRACE_SECONDS)
    assert service.control.get_status()["consumers"] == []

    assert type(exchange_frames(consumer, encode_consume(name, 2, epoch, taken))[0]) is expected_class
    assert service.control.get_status()["undelivered"] == (2 if expected_class is messages.Welcome else 5)
