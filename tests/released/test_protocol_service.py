"""Raw ZeroMQ sockets send the golden client messages to `persist serve`."""

from unittest.mock import ANY

import pytest
import zmq

from .protocol import ENTRIES, GOLDEN, RawClient, assert_message_matches
from .support import assert_contains, wait_until

CLIENT_KINDS = "produce push sync finish consume taken leave status bankpart fetch project particles"
SERVICE_KINDS = "welcome ack block opened ended beat reset done report refusal fault shutdown rows shards"


def wait_for_ack(producer, name):
    """Repeat `sync` until an ack has the golden positions. The credit and the explanation may vary."""
    expected = GOLDEN[name].replace_fields(limit=ANY, waiting_for=ANY)

    def check_next_ack():
        producer.send_message("sync")
        ack = producer.receive_message("ack")
        assert_message_matches(ack, expected.replace_fields(accepted=ANY, delivered=ANY))
        assert ack.fields["limit"] > ack.fields["accepted"]
        return ack == expected

    wait_until(check_next_ack)


def connect_client(workspace, handshake, **fields):
    client = RawClient(workspace)
    client.send_message(handshake, **fields)
    client.expect_message("welcome")
    return client


def test_golden_file_covers_every_kind():
    assert {message.kind for message in GOLDEN.values()} == {*CLIENT_KINDS.split(), *SERVICE_KINDS.split()}


def test_reference_encoder_reproduces_golden_bytes():
    for name, entry in ENTRIES.items():
        assert GOLDEN[name].encode_frame() == bytes.fromhex(entry["hex"]), name
    assert GOLDEN["sync"].encode_frame() == bytes.fromhex("07000000 9201a473796e63 0000000000")


def test_stream_lifecycle(workspace):
    service = workspace.start_service("--drain 0")
    consumer = connect_client(workspace, "consume")
    consumer.expect_message("beat", settled=ANY)
    expected_blocks = {
        "consume_viewer": "block",
        "consume_range": "block_range",
        "consume_indices": "block_indices",
        "consume_particles": "block_particles",
    }
    other_consumers = {name: connect_client(workspace, name, id=name) for name in expected_blocks}

    producer = connect_client(workspace, "produce")
    producer.expect_message("ack", limit=ANY)
    consumer.expect_message("opened")
    producer.send_message("push")
    consumer.expect_message("block")
    wait_for_ack(producer, "ack_accepted")
    for name, client in other_consumers.items():
        client.expect_message(expected_blocks[name])
        client.send_message("leave", id=name, sequence=2)
        client.expect_message("done")

    consumer.send_message("fetch")
    consumer.expect_message("rows")
    consumer.send_message("taken")
    wait_for_ack(producer, "ack_delivered")
    producer.send_message("finish")
    producer.expect_message("done")
    consumer.expect_message("ended")
    consumer.send_message("taken", sequence=3)

    # The second stream stays open and untaken, so the shutdown message lists it.
    producer = connect_client(workspace, "produce_described")
    producer.send_message("push_polarity")
    consumer.expect_message("block_described")
    assert service.stop_with_signal() == 0
    shutdown = consumer.expect_message("shutdown", streams=ANY)
    assert GOLDEN["shutdown_undelivered"].fields["streams"][0] in shutdown.fields["streams"]
    producer.expect_message("shutdown")


def test_reconnection(workspace):
    workspace.start_service()
    consumer = connect_client(workspace, "consume")
    producer = connect_client(workspace, "produce")
    producer.send_message("push")
    consumer.expect_message("block")
    wait_for_ack(producer, "ack_accepted")

    producer.send_message("produce_replay")
    producer.expect_message("welcome_resumed", streams=[])
    consumer.send_message("consume_resume")
    consumer.expect_message("welcome_resumed", streams=ANY)
    consumer.send_message("leave", sequence=2)
    consumer.expect_message("done")


def test_requests_without_handshake(workspace):
    workspace.start_service()
    client = RawClient(workspace)
    client.send_message("status")
    report = client.receive_message("report").fields["status"]
    variable_items = {"device": ANY, "reason": ANY, "store_bytes": pytest.approx(256 << 20, rel=1e-3)}
    assert_contains(report, GOLDEN["report"].fields["status"] | variable_items)

    for request, reply in [
        ("sync", "reset"),
        ("push", "reset"),
        ("taken", "reset"),
        ("finish", "reset"),
        ("leave", "done"),
        ("project", "rows_projected"),
        ("project_range", "rows_range"),
        ("project_indices", "rows_indices"),
        ("bankpart", "done_bank"),
        ("bankpart_float32", "done_bank"),
    ]:
        client.send_message(request)
        client.expect_message(reply)
    client.send_message("fetch")
    client.expect_message("rows_empty")
    client.send_message("particles")
    client.expect_message("refusal", reason=ANY)


def test_plain_sockets(workspace):
    pull_address = f"ipc://{workspace.directory}/pull"
    pub_address = f"ipc://{workspace.directory}/pub"
    workspace.start_service(f"--pull {pull_address} --pub {pub_address}")
    subscriber = RawClient(workspace, pub_address, zmq.SUB, subscribe=b"")
    consumer = connect_client(workspace, "consume")
    sender = RawClient(workspace, pull_address, zmq.PUSH)
    sender.send_message("particles")
    block = consumer.expect_message("block", producer=ANY)
    assert block.fields["producer"].startswith("sender-1")
    sender.send_message("particles_int32")
    consumer.expect_message("block_integers", producer=block.fields["producer"])

    # A SUB socket misses whatever is published before its subscription arrives.
    positions = iter(range(4, 1 << 20, 2))

    def publish_and_poll():
        sender.send_message("particles", first=next(positions))
        return subscriber.socket.poll(200)

    wait_until(publish_and_poll)
    published = subscriber.receive_message("block")
    while published.fields["first"] < 4:
        sender.send_message("particles", first=next(positions))
        published = subscriber.receive_message("block")
    assert_contains(published.fields, block.fields | {"sequence": ANY, "first": ANY, "count": ANY})
    assert published.payload == block.payload * (published.fields["count"] // 2)
