"""CURVE authentication, and validation of key files."""

import contextlib
import re
import stat
from pathlib import Path
from typing import NamedTuple

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

import persist
from persist.clients import Producer, status
from persist.protocol import messages
from tests.support.commands import run_command
from tests.support.oracle import make_particles
from tests.support.raw_peers import (
    connect_socket,
    create_socket,
    encode_message,
    receive_message,
)
from tests.support.services import assert_round_trip, create_cpu_service, wait_until

ANY_PORT = "tcp://127.0.0.1:*"
HANDSHAKE_RESULT_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_DISCONNECTED
)


class KeyPair(NamedTuple):
    public: Path
    secret: Path


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    pairs = {}
    for name in ("service", "allowed", "unknown"):
        assert run_command("keygen", directory / name).returncode == 0
        pairs[name] = KeyPair(directory / f"{name}.key", directory / f"{name}.key_secret")
    return pairs


def get_key_args(keys, client_name, service_name="service"):
    return {"key": keys[client_name].secret, "service_key": keys[service_name].public}


def encode_particle(producer_name, position):
    return encode_message(messages.Particles(producer_name, position, "float64"), make_particles(position, 1))


def connect_and_assert_rejection(peer, address, queued_frame=None):
    """Returns once the handshake has failed. `queued_frame` would be sent if the handshake succeeded."""
    with peer.get_monitor_socket(HANDSHAKE_RESULT_EVENTS) as monitor:
        peer.connect(address)
        if queued_frame:
            with contextlib.suppress(zmq.Again):  # the handshake has already failed
                peer.send(queued_frame, zmq.DONTWAIT)
        event = recv_monitor_message(monitor)["event"]
        peer.disable_monitor()
    assert event != zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_secret_key_file_is_private(keys):
    assert stat.S_IMODE(keys["allowed"].secret.stat().st_mode) == 0o600


def test_curve_protects_every_socket(serve, keys, zmq_context):
    service = serve(
        address=ANY_PORT,
        pull=ANY_PORT,
        pub=ANY_PORT,
        key=keys["service"].secret,
        allow=keys["allowed"].public,
    )
    main_address, pull_address, pub_address = re.findall(r"tcp://[\d.:]+", service.ready_line)
    allowed_args = get_key_args(keys, "allowed")
    unknown_args = get_key_args(keys, "unknown")
    for transport in "zmq", "shm":
        assert_round_trip(main_address, 100_000, transport=transport, **allowed_args)
    for key_args, expected_message in (
        (unknown_args, "does not allow"),
        ({}, "need keys"),
        (get_key_args(keys, "allowed", service_name="unknown"), "key"),
    ):
        with pytest.raises(persist.Refused, match=expected_message):
            Producer(main_address, **key_args)

    rejected_pushers = [create_socket(zmq_context, zmq.PUSH, **key_args) for key_args in (unknown_args, {})]
    rejected_subscribers = [
        create_socket(zmq_context, zmq.SUB, **key_args) for key_args in (unknown_args, {})
    ]
    for pusher in rejected_pushers:
        connect_and_assert_rejection(pusher, pull_address, encode_particle("rejected", 0))
    for subscriber in rejected_subscribers:
        subscriber.subscribe(b"")
        connect_and_assert_rejection(subscriber, pub_address)

    allowed_pusher = connect_socket(zmq_context, zmq.PUSH, pull_address, **allowed_args)
    allowed_subscriber = connect_socket(zmq_context, zmq.SUB, pub_address, **allowed_args)
    allowed_subscriber.subscribe(b"")
    for position in range(200):  # PUB drops messages until the subscription has reached it
        allowed_pusher.send(encode_particle("allowed", position))
        if allowed_subscriber.poll(50):
            break
    assert receive_message(allowed_subscriber).producer.startswith("allowed.")
    assert not any(subscriber.poll(100) for subscriber in rejected_subscribers)
    wait_until(lambda: status(main_address, **allowed_args)["accepted"] == 200_000 + position + 1)


def test_curve_fails_closed_without_authenticator(keys, zmq_context, monkeypatch):
    monkeypatch.setattr("zmq.auth.thread.ThreadAuthenticator.start", lambda self: None)
    settings = {"address": ANY_PORT, "key": keys["service"].secret, "allow": (keys["allowed"].public,)}
    with create_cpu_service(**settings) as service:
        peer = create_socket(zmq_context, zmq.DEALER, **get_key_args(keys, "unknown"))
        connect_and_assert_rejection(peer, service.address)


def test_invalid_key_settings_are_rejected(keys, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "corrupt").write_bytes(b'public-key = "\xff"\n')
    valid_settings = {
        "address": f"ipc://{tmp_path}/s",
        "key": keys["service"].secret,
        "allow": (keys["allowed"].public,),
    }
    for override, expected_message in [
        ({"allow": ()}, "both"),
        ({"allow": (tmp_path / "empty",)}, "no client could connect"),
        ({"allow": (tmp_path / "corrupt",)}, "not a key file"),
        ({"key": keys["service"].public}, "only a public key"),
        ({"key": tmp_path / "missing"}, "cannot read"),
    ]:
        with pytest.raises(persist.InputError, match=expected_message):
            create_cpu_service(**valid_settings | override)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("", id="empty"),
        pytest.param("public-key", id="no value"),
        pytest.param(f"public-key = {'0' * 35}", id="too short"),
        pytest.param(f"public-key = {'0' * 39}~", id="not Z85"),
        pytest.param(f"public-key = {'#' * 40}", id="word above 32 bits"),
        pytest.param(f"public-key = {'0' * 40}\nsecret-key =", id="empty secret"),
        pytest.param(f"public-key = {'0' * 40}" + "\n" * 70_000, id="file too large"),
    ],
)
def test_client_names_corrupt_key_file(keys, tmp_path, text):
    (tmp_path / "corrupt").write_text(text)
    with pytest.raises(persist.InputError, match="corrupt is not a key file"):
        Producer(f"ipc://{tmp_path}/s", key=keys["allowed"].secret, service_key=tmp_path / "corrupt")
