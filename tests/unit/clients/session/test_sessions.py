"""The session state machines: messages and the time in, frames and events out."""

import numpy as np
import pytest

import persist
from persist.clients.session.base import HANDSHAKES_PER_ATTEMPT, KEEPALIVE_SECONDS, Event, State
from persist.clients.session.consumer import ConsumerSession, Subscription
from persist.clients.session.producer import ProducerSession
from persist.clients.session.replay_buffer import ReplayBuffer
from persist.clients.session.replies import decode_reply
from persist.data.stream_description import StreamDescription
from persist.protocol import messages

WELCOME = messages.Welcome(1, "epoch", "float64", 1, "bank", 0, False, False, (), "", "")
ACK = messages.Ack(accepted=0, delivered=0, limit=100, discarded=0, bank="bank", bank_since=0, waiting_for="")
NO_PAYLOAD = memoryview(b"")


def create_producer(transport="zmq", buffer=None, **options):
    return ProducerSession(StreamDescription("p"), buffer or ReplayBuffer(1 << 20), transport, **options)


def create_consumer(transport="zmq", **options):
    return ConsumerSession("c", Subscription(**options), transport)


def decode(frame):
    return decode_reply(frame)[0]


def send_welcome(session, now=0.0, **fields):
    welcome = WELCOME._replace(attempt=session.attempt, **fields)
    assert session.receive_message(welcome, NO_PAYLOAD) is Event.WELCOMED
    session.accept_welcome(welcome, now)
    return session


def send_ack(session, **fields):
    session.receive_message(ACK._replace(**fields), NO_PAYLOAD)


def send_block(session, sequence, first, count):
    """Each particle's projection holds its position."""
    header = messages.Block(sequence, "p", first, count, 1, "float64", "bank", False, None, None, None)
    session.receive_message(header, np.arange(first, first + count, dtype=float).repeat(3).data.cast("B"))


def deliver_positions(session, limit=None):
    block = session.deliver_entry(*session.pending_entry, limit)
    return None if block is None else block.projections[:, 0, 0].tolist()


def push_and_send(session, count):
    session.buffer.append(bytes(24 * count), None)
    while batch := session.peek_batch(1000):
        session.window.sent += batch.particle_count


@pytest.fixture(params=[create_producer, create_consumer])
def create_session(request):
    return request.param


def test_handshake_repeats_unchanged_until_attempt_expires(create_session):
    session = create_session()
    attempts = []
    for index in range(HANDSHAKES_PER_ATTEMPT + 1):
        now = index * KEEPALIVE_SECONDS
        attempts.append(decode(session.poll_keepalive(now)).attempt)
        assert session.poll_keepalive(now + KEEPALIVE_SECONDS / 2) is None
    assert attempts == [1] * HANDSHAKES_PER_ATTEMPT + [2]


def test_welcome_of_earlier_attempt_is_ignored(create_session):
    session = create_session()
    session.restart_handshake()
    assert session.receive_message(WELCOME, NO_PAYLOAD) is None
    assert session.state is State.HANDSHAKING


def test_keepalive_follows_welcome_after_interval():
    for session, expected in (create_producer(), messages.Sync), (create_consumer(), messages.Taken):
        send_welcome(session, now=5.0)
        assert session.poll_keepalive(5.0 + KEEPALIVE_SECONDS / 2) is None
        assert type(decode(session.poll_keepalive(5.0 + KEEPALIVE_SECONDS))) is expected


def test_shm_session_is_established_only_with_channel(create_session):
    session = create_session("auto")
    session.select_transport(is_local=True, is_shm_supported=True)
    assert decode(session.encode_handshake()).lane
    assert send_welcome(session).state is State.WELCOMED
    session.confirm_shm()
    assert session.state is State.ESTABLISHED


def test_auto_falls_back_to_zmq_after_two_shm_failures_in_one_epoch(create_session):
    session = create_session("auto")
    session.select_transport(is_local=True, is_shm_supported=True)
    requests_shm = []
    for epoch in "first", "second", "second":
        send_welcome(session, epoch=epoch).reject_shm("no memory")
        requests_shm.append(decode(session.poll_keepalive(0.0)).lane)
    assert requests_shm == [True, True, False]


def test_required_shm_is_refused_after_two_failures(create_session):
    session = create_session("shm")
    session.select_transport(is_local=False, is_shm_supported=True)
    send_welcome(session).reject_shm("no memory")
    with pytest.raises(persist.Refused, match=r"transport shm.*no memory"):
        send_welcome(session).reject_shm("no memory")


def test_producer_sends_only_within_credit():
    session = send_welcome(create_producer())
    push_and_send(session, 10)
    assert session.window.sent == 0
    send_ack(session, limit=4)
    assert session.peek_batch(1000).particle_count == 4


def test_producer_replays_undelivered_particles_with_their_banks_after_reset():
    session = send_welcome(create_producer())
    send_ack(session)
    push_and_send(session, 10)
    send_ack(session, accepted=8, delivered=2, bank="new", bank_since=5)
    assert session.receive_message(messages.Reset(), NO_PAYLOAD) is Event.DISCONNECTED
    handshake = decode(session.poll_keepalive(0.0))
    assert (handshake.attempt, handshake.epoch, handshake.delivered) == (2, "epoch", 2)
    assert handshake.banks == ((5, "bank"), (8, "new"))
    send_welcome(session, epoch="restarted", sequence=2)
    assert session.peek_batch(1000) is None
    send_ack(session, accepted=2, delivered=2)
    batch = session.peek_batch(1000)
    assert (batch.first, batch.particle_count) == (2, 8)


def test_producer_does_not_release_unsent_particles():
    session = send_welcome(create_producer())
    send_ack(session, limit=4)
    push_and_send(session, 10)
    send_ack(session, accepted=10, delivered=10)
    assert session.buffer.delivered == 4


def test_shard_session_rejects_welcome_before_released_particles():
    buffer = ReplayBuffer(1 << 20)
    buffer.append(bytes(24 * 10), None)
    session = create_producer(buffer=buffer, is_shard=True)
    buffer.release(6)
    assert send_welcome(session, sequence=3).state is State.HANDSHAKING
    assert decode(session.poll_keepalive(0.0)).delivered == 6


def test_consumer_acknowledges_last_block_only_on_request():
    session = send_welcome(create_consumer())
    send_block(session, sequence=0, first=0, count=3)
    assert deliver_positions(session, limit=2) == [0, 1]
    assert deliver_positions(session) == [2]
    assert session.pending_entry is None
    assert decode(session.encode_keepalive()).sequence == 0
    assert decode(session.encode_leave(acknowledge_last_block=False)).sequence == 0
    assert decode(session.encode_leave(acknowledge_last_block=True)).sequence == 3


def test_consumer_skips_replayed_particles():
    session = send_welcome(create_consumer())
    send_block(session, sequence=0, first=0, count=3)
    deliver_positions(session)
    session.receive_message(messages.Reset(), NO_PAYLOAD)
    session.finish_draining()
    send_welcome(session, epoch="restarted")
    send_block(session, sequence=0, first=0, count=2)
    assert deliver_positions(session) is None
    send_block(session, sequence=2, first=2, count=3)
    assert deliver_positions(session) == [3, 4]
    assert not session.tracker.gaps


def test_consumer_reports_gap_before_following_block():
    session = send_welcome(create_consumer(), streams=(("p", 0, "open"),))
    send_block(session, sequence=0, first=5, count=1)
    assert deliver_positions(session) is None
    assert session.tracker.gaps.popleft().args == ("p", 0, 5)
    assert deliver_positions(session) == [5]


def test_consumer_restarts_handshake_after_lost_message():
    session = send_welcome(create_consumer())
    send_block(session, sequence=1, first=1, count=1)
    assert deliver_positions(session) is None
    assert session.state is State.HANDSHAKING
    send_welcome(session)
    assert session.receive_message(messages.Beat(1, False, ""), NO_PAYLOAD) is Event.DISCONNECTED


def test_viewer_counts_skipped_and_overwritten_particles():
    session = send_welcome(create_consumer(is_viewer=True))
    send_block(session, sequence=4, first=4, count=2)
    assert session.deliver_entry(*session.pending_entry, prepare=lambda block: False) is None
    send_block(session, sequence=6, first=6, count=1)
    assert session.deliver_entry(*session.pending_entry).missed == 6


def test_consumer_is_closed_only_after_gaps_of_shutdown():
    session = send_welcome(create_consumer(), streams=(("p", 0, "open"),))
    session.receive_message(messages.Shutdown((("p", 4, "finished"),)), NO_PAYLOAD)
    session.finish_draining()
    assert session.tracker.gaps.popleft().args == ("p", 0, 4)
    with pytest.raises(persist.Closed, match="shut down"):
        session.finish_draining()


def test_truncated_block_raises_protocol_error():
    session = send_welcome(create_consumer())
    header = messages.Block(0, "p", 0, 2, 1, "float64", "bank", False, None, None, None)
    with pytest.raises(persist.ProtocolError, match=r"24 bytes.*count=2"):
        session.receive_message(header, memoryview(bytes(24)))
