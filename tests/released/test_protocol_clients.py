"""A mock service plays the golden service messages to the Python clients, and checks what they send."""

import numpy as np
import pytest

import persist
from persist.clients import Consumer, Producer, set_bank, status

from .protocol import GOLDEN, run_mock_service
from .support import (
    BANK,
    PARTICLES,
    TIMEOUT_SECONDS,
    assert_array_identical,
    assert_contains,
    compute_bank_version,
    compute_projections,
)

OPTIONS = {"transport": "zmq", "connect_timeout": TIMEOUT_SECONDS}
DESCRIPTION = {"t0": 1605537493718345, "sensor": (240, 180), "time_unit": "us"}
PROJECTIONS = compute_projections(BANK, PARTICLES)
LEAVE_AFTER_BLOCK = (GOLDEN["leave"].replace_fields(sequence=2), ["done"])


@pytest.fixture
def address(workspace):
    return workspace.address


def test_producer_stream(address):
    script = [("produce", ["welcome", "ack"]), ("push", ["ack_delivered"]), ("finish", ["done"])]
    with run_mock_service(address, script) as service, Producer(address, **OPTIONS) as producer:
        producer.push(PARTICLES)
        producer.flush(delivered=True)
        assert (producer.position, producer.accepted, producer.delivered) == (2, 2, 2)
    assert service.received[0].fields["id"] == producer.id


def test_producer_description_and_polarity(address):
    script = [
        ("produce_described", ["welcome", "ack"]),
        ("push_polarity", ["ack_delivered"]),
        ("finish", ["done"]),
    ]
    with run_mock_service(address, script), Producer(address, **DESCRIPTION, **OPTIONS) as producer:
        producer.push(np.add(PARTICLES, [0, 0, DESCRIPTION["t0"]]), polarity=[True, False])


def test_producer_replays_after_reset(address):
    script = [
        ("produce", ["welcome", "ack"]),
        ("push", ["ack_accepted", "reset"]),
        ("produce_replay", ["welcome_restarted", "ack"]),
        ("push", ["ack_delivered"]),
        ("finish", ["done"]),
    ]
    with run_mock_service(address, script), Producer(address, **OPTIONS) as producer:
        producer.push(PARTICLES)
        producer.flush(delivered=True)


def test_producer_reports_discarded_particles(address):
    script = [("produce", ["welcome", "ack"]), ("push", ["ack_discarded"]), ("finish", ["done"])]
    with run_mock_service(address, script), Producer(address, **OPTIONS) as producer:
        producer.push(PARTICLES)
        with pytest.raises(persist.Discarded):
            producer.flush(delivered=True)


def test_consumer_stream(address):
    script = [
        ("consume", ["welcome", "beat", "opened", "block"]),
        ("taken", ["ended", "block_described"]),
        (GOLDEN["leave"].replace_fields(sequence=5), ["done"]),
    ]
    with run_mock_service(address, script) as service, Consumer(address, **OPTIONS) as consumer:
        plain = consumer.receive(TIMEOUT_SECONDS)
        described = consumer.receive(TIMEOUT_SECONDS)
    assert service.received[0].fields["id"] == service.received[-1].fields["id"] == consumer.id
    for block in plain, described:
        assert_array_identical(block.projections, PROJECTIONS)
        assert (block.first, block.missed, block.bank_version) == (0, 0, compute_bank_version(BANK))
    assert (plain.producer, described.producer) == ("producer-1", "producer-2")
    assert (plain.t0, plain.sensor, plain.time_unit, plain.polarity) == (None, None, None, None)
    assert {name: getattr(described, name) for name in DESCRIPTION} == DESCRIPTION
    assert_array_identical(described.polarity, np.array([1, -1], np.int8))


@pytest.mark.parametrize(
    ("options", "handshake", "block", "expected"),
    [
        ({"on_lag": "drop"}, "consume_viewer", "block", PROJECTIONS),
        ({"transforms": range(1, 2)}, "consume_range", "block_range", PROJECTIONS[:, 1:]),
        ({"transforms": [1, 0, 1]}, "consume_indices", "block_indices", PROJECTIONS[:, [1, 0, 1]]),
        ({"transforms": "particles"}, "consume_particles", "block_particles", PARTICLES[:, None]),
    ],
)
def test_consumer_options(address, options, handshake, block, expected):
    script = [(handshake, ["welcome", block]), LEAVE_AFTER_BLOCK]
    with run_mock_service(address, script), Consumer(address, **options, **OPTIONS) as consumer:
        assert_array_identical(consumer.receive(TIMEOUT_SECONDS).projections, expected)


def test_consumer_float32_block(address):
    script = [("consume", ["welcome_float32", "block_float32"]), LEAVE_AFTER_BLOCK]
    with run_mock_service(address, script), Consumer(address, **OPTIONS) as consumer:
        block = consumer.receive(TIMEOUT_SECONDS)
    assert_array_identical(block.projections, PROJECTIONS.astype(np.float32))
    assert block.t0 == 0.25


def test_consumer_resumes_after_reset(address):
    script = [
        ("consume", ["welcome", "block"]),
        ("taken", ["reset"]),
        ("consume_resume", ["welcome_resumed", "block_integers"]),
        (GOLDEN["leave"].replace_fields(sequence=4), ["done"]),
    ]
    with run_mock_service(address, script), Consumer(address, **OPTIONS) as consumer:
        assert [consumer.receive(TIMEOUT_SECONDS).first for _ in range(2)] == [0, 2]


@pytest.mark.parametrize(
    ("replies", "expected_gap"),
    [
        (["block", "ended_broken", "shutdown"], ("producer-1", 2, None)),
        (
            [
                "block",
                "ended",
                GOLDEN["opened"].replace_fields(producer="producer-2"),
                "shutdown_undelivered",
            ],
            ("producer-2", 0, 2),
        ),
    ],
)
def test_consumer_gap_and_shutdown(address, replies, expected_gap):
    script = [("consume", ["welcome", *replies])]
    with run_mock_service(address, script), Consumer(address, **OPTIONS) as consumer:
        consumer.receive(TIMEOUT_SECONDS)
        with pytest.raises(persist.Gap) as raised:
            consumer.receive(TIMEOUT_SECONDS)
        assert (raised.value.producer, raised.value.first, raised.value.count) == expected_gap
        with pytest.raises(persist.Closed):
            consumer.receive(TIMEOUT_SECONDS)
        assert list(consumer) == []


@pytest.mark.parametrize(("client_type", "handshake"), [(Producer, "produce"), (Consumer, "consume")])
@pytest.mark.parametrize(
    ("reply", "error_type"), [("refusal", persist.Refused), ("fault", persist.BackendError)]
)
def test_error_replies(address, client_type, handshake, reply, error_type):
    reason = GOLDEN[reply].fields["reason"]
    with run_mock_service(address, [(handshake, [reply])]), pytest.raises(error_type, match=reason):
        client_type(address, **OPTIONS)


def test_status_request(address):
    with run_mock_service(address, [("status", ["report"])]):
        assert_contains(status(address, timeout=TIMEOUT_SECONDS), GOLDEN["report"].fields["status"])


@pytest.mark.parametrize(
    ("request_name", "dtype"), [("bankpart", "float64"), ("bankpart_float32", "float32")]
)
def test_bank_request(address, request_name, dtype):
    with run_mock_service(address, [(request_name, ["done_bank"])]):
        assert set_bank(address, BANK[1:].astype(dtype)) == compute_bank_version(BANK[1:])


def test_consumer_follows_shards_reply(address):
    shard_address = f"{address}-shard"
    ((start, stop, _, host),) = GOLDEN["shards"].fields["shards"]
    shards = GOLDEN["shards"].replace_fields(shards=[[start, stop, shard_address, host]])
    with (
        run_mock_service(address, [("consume", [shards])], sync_reply=shards),
        run_mock_service(shard_address, [("consume", ["welcome", "block"]), LEAVE_AFTER_BLOCK]),
        Consumer(address, **OPTIONS) as consumer,
    ):
        assert_array_identical(consumer.receive(TIMEOUT_SECONDS).projections, PROJECTIONS)
