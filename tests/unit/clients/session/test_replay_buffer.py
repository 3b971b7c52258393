"""The replay buffer returns what was pushed, however that is split into chunks."""

import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from persist.clients.session.replay_buffer import CHUNK_BYTES, MAX_APPEND_BYTES, ReplayBuffer

PARTICLE_BYTES = 24
LONG_COUNT = MAX_APPEND_BYTES // PARTICLE_BYTES + 1  # the shortest push that becomes its own chunk
STREAM = np.random.default_rng(0).bytes(30 * 2 * LONG_COUNT * PARTICLE_BYTES)
push_counts = st.sampled_from([1, 5, LONG_COUNT - 1, LONG_COUNT, 2 * LONG_COUNT])


def get_stream_bytes(first, count):
    return STREAM[first * PARTICLE_BYTES : (first + count) * PARTICLE_BYTES]


def assert_replay_matches_stream(buffer, max_count):
    position = buffer.delivered
    while position < buffer.position:
        batch = buffer.read_batch(position, max_count)
        assert batch.first == position
        assert bytes(batch.particles) == get_stream_bytes(position, batch.particle_count)
        position += batch.particle_count
    assert position == buffer.position


@given(st.lists(st.tuples(push_counts, st.floats(0, 1)), max_size=30))
def test_replay_returns_every_undelivered_byte(steps):
    buffer = ReplayBuffer(len(STREAM))
    for count, delivered_fraction in steps:
        buffer.append(get_stream_bytes(buffer.position, count), None)
        assert_replay_matches_stream(buffer, 1000)
        buffer.release(int(delivered_fraction * buffer.position))
    buffer.release(buffer.position)
    assert not buffer.tail
    assert not buffer.chunks


def test_backlog_of_short_pushes_is_freed_on_delivery():
    buffer = ReplayBuffer(len(STREAM))
    tracemalloc.start()
    try:
        for count in [LONG_COUNT - 1] * 55 + [LONG_COUNT]:
            buffer.append(get_stream_bytes(buffer.position, count), None)
        assert_replay_matches_stream(buffer, 7000)
        buffer.release(buffer.position - LONG_COUNT - 1)
        assert tracemalloc.get_traced_memory()[0] < 2 * CHUNK_BYTES
    finally:
        tracemalloc.stop()


def test_batch_ends_where_polarity_begins_or_ends():
    buffer = ReplayBuffer(len(STREAM))
    for count, polarity in (2, None), (3, b"\x01\xff\x01"), (1, None):
        buffer.append(get_stream_bytes(buffer.position, count), polarity)
    buffer.release(1)
    batches = [buffer.read_batch(first, 6 - first) for first in (1, 2, 5)]
    assert [batch.particle_count for batch in batches] == [1, 3, 1]
    assert [batch.polarity for batch in batches] == [None, b"\x01\xff\x01", None]
