"""Flow control for producers. A stream's credit is space in the store that is reserved for it."""

from persist.jit.compiler import compiled
from persist.limits import MAX_PRODUCERS
from persist.service.store.tables import StoreTables, Stream

FAIR_SHARE_DIVISOR = 2 * MAX_PRODUCERS  # so that idle producers can never hold all the credit


@compiled(inline=True)
def compute_target_credit(store: StoreTables, stream: Stream) -> int:
    state = store.state[0]
    reserved_by_others = state.reserved_count - (stream.limit - stream.accepted)
    if reserved_by_others + stream.max_credit > state.capacity // 4:
        return min(stream.max_credit, max(state.capacity // FAIR_SHARE_DIVISOR, 1))
    return stream.max_credit


@compiled(inline=True)
def is_credit_low(store: StoreTables, stream: Stream) -> bool:
    return 2 * (stream.limit - stream.accepted) <= compute_target_credit(store, stream)


@compiled(inline=True)
def grant_credit(store: StoreTables, stream_index: int) -> bool:
    """Replenish a stream's credit if it is low. Returns whether any was granted."""
    state = store.state[0]
    stream = store.streams[stream_index]
    if (
        state.end_run - state.first_run > state.max_runs
        or state.is_closing
        or not is_credit_low(store, stream)
    ):
        return False
    count = compute_target_credit(store, stream) - (stream.limit - stream.accepted)
    count = min(count, state.capacity - state.stored_count - state.reserved_count)
    if stream.replay_until:  # no message may span two banks
        count = min(count, stream.replay_until - stream.limit)
    if count <= 0:
        return False
    stream.limit += count
    state.reserved_count += count
    return True


@compiled(inline=True)
def revoke_credit(store: StoreTables, stream_index: int) -> None:
    stream = store.streams[stream_index]
    store.state[0].reserved_count -= stream.limit - stream.accepted
    stream.limit = stream.accepted
