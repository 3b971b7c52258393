"""How a cluster's consumer distinguishes its own gaps from those of one shard."""

import pytest

from persist.clients.cluster.gap_tracker import ClusterGapTracker, ShardGapTracker
from persist.protocol import messages


def send_welcome(shard, *streams):
    shard.handle_welcome(messages.Welcome(1, "epoch", "float64", 1, "bank", 0, False, False, streams, "", ""))


def create_trackers(*stream_states):
    """Returns the cluster's tracker, and a shard's for each position and state of the stream "p"."""
    shards = [ShardGapTracker() for _ in stream_states]
    for shard, (position, state) in zip(shards, stream_states, strict=True):
        send_welcome(shard, ("p", position, state))
    return ClusterGapTracker(shards), *shards


def collect_gaps(cluster, **options):
    cluster.update(**options)
    return [gap.args for gap in cluster.gaps]


def test_particles_delivered_on_any_shard_are_skipped():
    cluster, _, lagging = create_trackers((10, "finished"), (4, "open"))
    assert cluster.admit_block(lagging, "p", 4) == 6
    assert collect_gaps(cluster) == []


def test_gap_covers_only_what_every_shard_lost():
    cluster, first, second = create_trackers((3, "open"), (0, "open"))
    send_welcome(first, ("p", 7, "open"))
    assert collect_gaps(cluster) == []
    send_welcome(second, ("p", 9, "open"))
    assert collect_gaps(cluster) == [("p", 3, 4)]
    assert cluster.admit_block(second, "p", 9) == 0
    assert not cluster.is_block_due("p", 9)
    assert cluster.is_block_due("p", 7)


@pytest.mark.parametrize("is_shut_down", [False, True])
def test_gap_is_reported_once_last_shard_cannot_supply_particles(is_shut_down):
    cluster, first, second = create_trackers((3, "open"), (3, "open"))
    send_welcome(first, ("p", 7, "finished"))
    assert collect_gaps(cluster) == []
    if not is_shut_down:
        send_welcome(second)
    assert collect_gaps(cluster, is_shut_down=is_shut_down) == [("p", 3, 4)]


@pytest.mark.parametrize(
    ("streams", "expected"), [([("q", 0, "open")], []), ([], [("q", 0, 7), ("q", 7, None)])]
)
def test_welcome_is_requested_from_shard_that_has_not_mentioned_stream(streams, expected):
    cluster, first, second = create_trackers((3, "finished"), (3, "finished"))
    send_welcome(first, ("q", 7, "broken"))
    assert collect_gaps(cluster) == []
    assert second.needs_welcome
    send_welcome(second, *streams)
    assert collect_gaps(cluster) == expected


def test_block_directly_after_welcome_does_not_hide_gap():
    cluster, *shards = create_trackers((3, "finished"), (3, "finished"))
    for shard in shards:
        send_welcome(shard, ("q", 5, "open"))
        cluster.admit_block(shard, "q", 5)
    assert collect_gaps(cluster) == [("q", 0, 5)]


def test_shards_with_early_blocks_do_not_deadlock():
    cluster, first, second = create_trackers((0, "open"), (0, "open"))
    send_welcome(first, ("p", 5, "open"), ("q", 0, "open"))
    send_welcome(second, ("p", 0, "open"), ("q", 5, "open"))
    assert cluster.admit_block(first, "p", 5) == 0
    assert cluster.admit_block(second, "q", 5) == 0
    assert collect_gaps(cluster) == [("p", 0, 5)]


@pytest.mark.parametrize(("is_clean", "expected"), [(True, []), (False, [("p", 5, None)])])
def test_stream_is_truncated_only_if_no_shard_has_clean_end(is_clean, expected):
    cluster, restarted, other = create_trackers((5, "open"), (5, "open"))
    send_welcome(restarted)
    restarted.end_missing_streams()
    assert collect_gaps(cluster) == []
    other.end_stream("p", 5, is_clean=is_clean)
    assert collect_gaps(cluster) == expected


def test_stream_ended_before_connecting_can_reopen_and_be_truncated():
    cluster, *shards = create_trackers((5, "broken"), (5, "broken"))
    assert collect_gaps(cluster) == []
    for shard in shards:
        cluster.admit_block(shard, "p", 5)
        cluster.expected["p"] = 9
        shard.expected["p"] = 9
        shard.end_stream("p", 9, is_clean=False)
    assert collect_gaps(cluster) == [("p", 9, None)]


@pytest.mark.parametrize(("streams", "expected"), [([("q", 0, "open")], []), ([], [("q", 0, None)])])
def test_stream_is_not_truncated_while_its_messages_may_be_queued(streams, expected):
    cluster, restarted, other = create_trackers((3, "finished"), (3, "finished"))
    restarted.open_stream("q", 0)
    send_welcome(restarted)
    restarted.end_missing_streams()
    assert collect_gaps(cluster) == []
    assert other.needs_welcome
    send_welcome(other, *streams)
    assert collect_gaps(cluster) == expected
