"""Failures of shards, of the directory and of nodes. The tests dismantle one cluster, in file order."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import persist
from persist.clients import status
from persist.cluster import local_ray, process_sessions
from persist.reductions import Histogram
from tests.support.cluster_streams import (
    BANK,
    GRACE_SECONDS,
    PARTICLES,
    push_all_and_close,
    receive_and_close,
    verify_blocks,
)
from tests.support.clusters import list_node_processes, requires_ray
from tests.support.commands import wait_for_exit
from tests.support.services import receive_blocks, wait_until

pytestmark = [requires_ray, pytest.mark.slow]


def assert_streams_survive(cluster, inject_failure):
    """Two producers and two consumers run on both transports. `inject_failure` runs after the first block."""
    shm_consumer = cluster.connect_consumer()
    zmq_consumer = cluster.connect_consumer(transport="zmq")
    producers = [cluster.connect_producer(), cluster.connect_producer(transport="zmq")]
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(receive_and_close, shm_consumer, 2 * len(PARTICLES), inject_failure),
            pool.submit(receive_and_close, zmq_consumer, 2 * len(PARTICLES)),
        ]
        list(pool.map(push_all_and_close, producers, (100, 333)))
    for future in futures:
        assert verify_blocks(future.result()) == {producer.id: len(PARTICLES) for producer in producers}


def test_streams_survive_loss_of_node(ray, cluster, find_shard_process):
    assert any(find_shard_process(index) in list_node_processes(ray.worker_leader) for index in (0, 1))
    assert_streams_survive(cluster, lambda: local_ray.kill_node(ray.worker_leader))
    assert all(find_shard_process(index) in list_node_processes(ray.head_leader) for index in (0, 1))


def test_closed_stream_survives_killed_shard_and_directory(ray, cluster, find_shard_process):
    addresses_before = [cluster.get_shard_address(index) for index in (0, 1)]
    processes_to_kill = [find_shard_process(0), ray.find_listening_process(cluster.address)]
    with cluster.connect_producer() as producer:  # once closed it cannot replay, so only shard 1 has a copy
        producer.push(PARTICLES[:300])
    # Shard 0's columns come to 39 MB, more than it can send ahead before it is killed.
    selection = list(range(37)) * 300
    with cluster.connect_consumer(transport="zmq", transforms=selection) as consumer:
        blocks = receive_blocks(consumer, 1, limit=1)
        for process in processes_to_kill:
            process.kill()
        blocks += receive_blocks(consumer, 299, timeout=60)
        with pytest.raises(TimeoutError):  # no Gap follows, even after the grace period
            consumer.receive(GRACE_SECONDS + 0.6)
    assert verify_blocks(blocks, selection) == {producer.id: 300}
    assert cluster.get_shard_address(0) != addresses_before[0]
    assert cluster.get_shard_address(1) == addresses_before[1]
    assert status(cluster.get_shard_address(0), **cluster.key_args)["particles"] > 0


def test_histogram_survives_killed_shard_with_one_incomplete_window(cluster, find_shard_process):
    reduction = Histogram(6, [(-3, 3), (-3, 3)], window_size=100)
    with persist.Engine(BANK, backend="cpu", reduction=reduction) as engine:
        expected = engine.reduce(PARTICLES[:300]).windows
    windows = []
    with cluster.connect_consumer(reduction=reduction) as consumer, cluster.connect_producer() as producer:
        producer.push(PARTICLES[:300])
        producer.flush()
        while not windows:
            windows += consumer.receive(60, limit=75).result.windows
        find_shard_process(1).kill()
        while len(windows) < 3:
            windows += consumer.receive(60).result.windows
    assert (windows[1].start_position, windows[1].particle_count, windows[1].is_complete) == (100, 100, False)
    np.testing.assert_equal(windows[::2], expected[::2])


def test_streams_survive_killed_shard(cluster, find_shard_process):
    assert_streams_survive(cluster, find_shard_process(1).kill)


def test_consumer_that_misses_grace_period_recovers_from_other_shard(cluster, find_shard_process):
    """Over ZeroMQ, the other shard's announcement of the second stream is queued behind a block of the first."""
    idle_consumer_args = [{}, {"transport": "zmq", "transforms": range(5)}]
    idle_consumers = [cluster.connect_consumer(**args) for args in idle_consumer_args]
    with (
        cluster.connect_consumer(transport="zmq") as active_consumer,
        cluster.connect_producer() as first_producer,
        ThreadPoolExecutor() as pool,
    ):
        first_producer.push(PARTICLES[:10])
        early_blocks = [receive_blocks(consumer, 3, limit=3) for consumer in idle_consumers]
        active_future = pool.submit(receive_and_close, active_consumer, 300)
        find_shard_process(0).kill()
        first_producer.push(PARTICLES[10:200])
        first_producer.flush(timeout=60)
        with cluster.connect_producer() as second_producer:
            second_producer.push(PARTICLES[:100])
        active_future.result()
        first_producer.flush(delivered=True, timeout=60)
        first_producer.push(
            PARTICLES[200:250]
        )  # the restarted shard sends these before the missed ones arrive
        first_producer.flush()
        futures = [pool.submit(receive_and_close, consumer, 347) for consumer in idle_consumers]
        for blocks, future, args in zip(early_blocks, futures, idle_consumer_args, strict=True):
            positions = verify_blocks(blocks + future.result(), args.get("transforms"))
            assert positions == {first_producer.id: 250, second_producer.id: 100}


def test_down_drains_ends_iteration_and_keeps_external_ray(ray, cluster, find_shard_process):
    actor_processes = {
        find_shard_process(0),
        find_shard_process(1),
        ray.find_listening_process(cluster.address),
    }
    with cluster.connect_consumer() as consumer, cluster.connect_consumer(on_lag="drop") as viewer:
        with cluster.connect_producer() as producer:
            producer.push(PARTICLES[:2000])
        down = cluster.start_command("cluster", "down")
        wait_until(lambda: "shutting down" in cluster.get_status()["waiting_for"], 30)
        assert verify_blocks(list(consumer)) == {producer.id: 2000}
        list(viewer)
    assert wait_for_exit(down) == ("stopped with none undelivered\n", "")
    wait_until(lambda: actor_processes.isdisjoint(ray.list_processes()))
    assert any(process.name() == "raylet" for process in ray.list_processes())
    assert cluster.state.load_record() is None


def test_local_node_exits_completely_when_one_process_dies(ray):
    next(process for process in list_node_processes(ray.head_leader) if process.name() == "raylet").kill()
    wait_until(lambda: not process_sessions.list_session_pids(ray.head_leader.pid), 3)
