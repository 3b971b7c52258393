"""Two CPU shards on a Ray with two nodes, while nothing fails."""

import asyncio
import contextlib
import http.client
import os
import re
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zmq
from numpy.testing import assert_array_equal

import persist
from persist.clients import Consumer, Producer, set_bank, status
from persist.protocol import messages
from persist.reductions import Gate, Histogram, Nearest
from tests.support.cancellation import stream_with_cancelled_calls
from tests.support.client_scripts import FORK_SCRIPT
from tests.support.cluster_streams import (
    BANK,
    PARTICLES,
    POLARITY,
    STORE_CAPACITY,
    compute_reference,
    push_all_and_close,
    receive_and_close,
    verify_blocks,
)
from tests.support.clusters import ClusterHarness, list_node_processes, requires_ray
from tests.support.commands import read_index, wait_for_exit
from tests.support.oracle import make_scaling_bank
from tests.support.raw_peers import (
    connect_socket,
    encode_message,
    open_zmq_context,
    receive_message,
)
from tests.support.scripts import run_script
from tests.support.services import (
    SimulatedFailure,
    acknowledge_last_block,
    receive_blocks,
    suspend_process,
    wait_until,
    wait_until_in_call,
)

pytestmark = [requires_ray, pytest.mark.slow]


def test_shards_are_spread_over_nodes_and_share_cores(ray, cluster, find_shard_process):
    shards = cluster.get_status()["shards"]
    assert [(shard["start"], shard["stop"]) for shard in shards] == [(0, 18), (18, 37)]
    assert {shard["device"] for shard in shards} == {"CPU, 1 threads"}
    head_processes = list_node_processes(ray.head_leader)
    assert sum(find_shard_process(index) in head_processes for index in (0, 1)) == 1


@pytest.mark.parametrize(
    "transforms", [None, range(3, 30, 4), [36, 0, 20, 20, 17], range(20, 25), []], ids=str
)
def test_blocks_equal_those_of_single_engine(cluster, transport, transforms):
    with cluster.connect_consumer(transforms=transforms, transport=transport) as consumer:
        with cluster.connect_producer(transport=transport, t0=0, sensor=(64, 48), time_unit="us") as producer:
            assert isinstance(producer, Producer)
            assert isinstance(consumer, Consumer)
            assert (consumer.matrices, consumer.bank_version) == (37, compute_reference().bank_version)
            assert producer.transport == transport
            producer.push(PARTICLES[:900], polarity=POLARITY[:900])
            blocks = receive_blocks(consumer, 900)
        acknowledge_last_block(consumer)
    verify_blocks(blocks, transforms)
    assert_array_equal(np.concatenate([block.polarity for block in blocks]), POLARITY[:900])
    metadata = {(block.producer, block.t0, block.sensor, block.time_unit) for block in blocks}
    assert metadata == {(producer.id, 0, (64, 48), "us")}


@pytest.mark.parametrize(
    "reduction",
    [
        Nearest(),
        Nearest(16, offsets=BANK[:, 0]),
        Gate(-1, 1),
        Histogram(6, [(-3, 3), (-3, 3)], window_size=250, score="peak", return_counts=True),
    ],
    ids=["nearest", "nearest-16", "gate", "histogram"],
)
def test_merged_results_equal_those_of_single_engine(cluster, reduction):
    with (
        persist.Engine(BANK, backend="cpu", reduction=reduction) as engine,
        cluster.connect_consumer(reduction=reduction) as consumer,
    ):
        with cluster.connect_producer() as producer:
            producer.push(PARTICLES[:900], polarity=POLARITY[:900])
        position = 0
        while position < 900:
            block = consumer.receive(60, limit=400)
            assert (block.first, block.bank_version) == (position, engine.bank_version)
            assert_array_equal(block.polarity, POLARITY[position:][: len(block)])
            np.testing.assert_equal(block.result, engine.reduce(PARTICLES[position:][: len(block)]))
            position += len(block)
        if isinstance(reduction, Histogram):
            np.testing.assert_equal(consumer.receive(60).result.windows, [engine.close_window()])
        acknowledge_last_block(consumer)


def test_viewer_receives_merged_results(cluster):
    with (
        persist.Engine(BANK, backend="cpu", reduction=Nearest(2)) as engine,
        cluster.connect_consumer(reduction=Nearest(2), on_lag="drop") as viewer,
        cluster.connect_consumer(transforms=[]) as consumer,
        cluster.connect_producer() as producer,
    ):
        producer.push(PARTICLES[:5])
        receive_blocks(consumer, 5)
        block = viewer.receive(60)
        np.testing.assert_equal(block.result, engine.reduce(PARTICLES[block.first :][: len(block)]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": Nearest(offsets=np.zeros((18, 3)))}, "offsets has 18 rows, but the bank has 37"),
        ({"reduction": Nearest(), "transport": "shm"}, "uses ZeroMQ only"),
        ({"reduction": Histogram(2, (0, 1), axes=0), "on_lag": "drop"}, 'use on_lag="block"'),
    ],
)
def test_unsupported_reduction_is_refused(cluster, options, message):
    with pytest.raises(persist.Refused, match=message):
        cluster.connect_consumer(**options)


def test_particles_selection_with_first_t0(cluster):
    t0 = 1605537493718345
    with (
        cluster.connect_consumer(transforms="particles") as consumer,
        cluster.connect_producer(t0="first") as producer,
    ):
        producer.push([[1, 2, t0], [3, 4, t0 + 5]])
        (block,) = receive_blocks(consumer, 2)
    assert block.projections.tolist() == [[[1, 2, 0]], [[3, 4, 5]]]
    assert (block.t0, block.bank_version) == (t0, compute_reference().bank_version)


def test_concurrent_producers_and_consumers_through_small_stores(cluster):
    consumer_args = [{}, {"transport": "zmq"}, {"transforms": range(5)}, {"transforms": [30, 2]}]
    consumers = [cluster.connect_consumer(**args) for args in consumer_args]
    producers = [cluster.connect_producer(transport=transport) for transport in ("shm", "zmq") * 2]
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(receive_and_close, consumer, 4 * len(PARTICLES)) for consumer in consumers]
        list(pool.map(push_all_and_close, producers, (50, 170, 999, 5000)))
    expected_positions = {producer.id: len(PARTICLES) for producer in producers}
    for future, args in zip(futures, consumer_args, strict=True):
        assert verify_blocks(future.result(), args.get("transforms")) == expected_positions


def read_shard_order(cluster, shard_address, particle_count):
    """Returns the producer of each particle that a shard stores, in that shard's order."""
    client_args = {
        "address": shard_address,
        "transport": "zmq",
        "transforms": "particles",
        **cluster.key_args,
    }
    with Consumer(**client_args), Consumer(**client_args) as reader:  # the first keeps the particles stored
        return [block.producer for block in receive_blocks(reader, particle_count) for _ in block.projections]


def test_shards_with_different_producer_order(cluster, find_shard_process, transport):
    """One shard interleaves two streams, and the other has them in sequence. The consumer changes midway."""
    shard_addresses = [cluster.get_shard_address(index) for index in (0, 1)]

    def get_accepted_count():
        return status(shard_addresses[0], **cluster.key_args)["accepted"]

    with cluster.connect_producer() as first_producer, cluster.connect_producer() as second_producer:
        for producer in (first_producer, second_producer):  # obtains credit from both shards
            producer.push(PARTICLES[:5])
            producer.flush()
        with suspend_process(find_shard_process(1).pid):
            for first in range(5, 100, 5):
                for producer in (second_producer, first_producer):
                    expected_count = get_accepted_count() + 5
                    producer.push(PARTICLES[first : first + 5])
                    wait_until(lambda count=expected_count: get_accepted_count() == count)
    first_order, second_order = (read_shard_order(cluster, address, 200) for address in shard_addresses)
    assert first_order != second_order

    blocks = []
    for _ in range(4):
        with cluster.connect_consumer(transport=transport) as consumer:
            blocks += [consumer.receive(10, limit=1) for _ in range(50)]
    assert verify_blocks(blocks) == {first_producer.id: 100, second_producer.id: 100}
    with cluster.connect_consumer() as consumer, pytest.raises(TimeoutError):
        consumer.receive(0.1)


def test_block_is_acknowledged_only_at_next_receive(cluster, transport):
    with cluster.connect_producer(transport=transport) as producer:
        producer.push(PARTICLES[:10])
        with pytest.raises(SimulatedFailure), cluster.connect_consumer(transport=transport) as consumer:
            receive_blocks(consumer, 4, limit=4)
            consumer.receive(5)
            raise SimulatedFailure
        with pytest.raises(TimeoutError, match=r"6 particles were not delivered.*no blocking consumer"):
            producer.flush(delivered=True, timeout=0.1)
        with cluster.connect_consumer(transport=transport) as consumer:
            verify_blocks(receive_blocks(consumer, 6), first=4)
        producer.flush(delivered=True, timeout=5)
        assert producer.delivered == 10


def test_push_timeout_reports_accepted_count(cluster):
    with cluster.connect_producer() as producer:
        with pytest.raises(persist.Timeout, match="the store is full, since no blocking consumer") as caught:
            producer.push(PARTICLES, timeout=0.3)
        accepted_count = caught.value.accepted
        producer.flush()
        assert 0 < accepted_count == producer.position == producer.accepted <= STORE_CAPACITY
        report = cluster.get_status()
        assert report["store_full"]
        assert [row["accepted"] for row in report["producers"]] == [accepted_count]
    with cluster.connect_consumer() as consumer:
        verify_blocks(receive_blocks(consumer, accepted_count))
        acknowledge_last_block(consumer)


def test_failed_producer_causes_exactly_one_gap(cluster):
    with cluster.connect_consumer() as consumer:
        with contextlib.suppress(SimulatedFailure), cluster.connect_producer() as producer:
            producer.push(PARTICLES[:7])
            raise SimulatedFailure
        verify_blocks(receive_blocks(consumer, 7))
        with pytest.raises(persist.Gap) as caught:
            consumer.receive(10)
        assert caught.value.args == (producer.id, 7, None)
        with pytest.raises(TimeoutError):
            consumer.receive(0.2)


@pytest.mark.parametrize("transforms", [None, [30, 2], "particles"], ids=str)
def test_stalled_viewer_skips_and_blocks_no_client(cluster, transforms):
    with (
        cluster.connect_consumer(on_lag="drop", transforms=transforms) as viewer,
        ThreadPoolExecutor() as pool,
    ):
        blocks_future = pool.submit(receive_and_close, cluster.connect_consumer(), len(PARTICLES))
        with cluster.connect_producer() as producer:
            producer.push(PARTICLES[:-1])
            time.sleep(0.25)  # the stall must exceed the lag at which a viewer skips
            position = 0
            missed_count = 0
            while position < len(PARTICLES):
                has_pushed_all = producer.position == len(PARTICLES)
                try:
                    block = viewer.receive(10 if has_pushed_all else 0.1)
                except TimeoutError:
                    assert not has_pushed_all
                    producer.push(PARTICLES[-1:])
                    continue
                position = verify_blocks([block], transforms, position + block.missed)[producer.id]
                missed_count += block.missed
        assert missed_count > 0
        assert verify_blocks(blocks_future.result()) == {producer.id: len(PARTICLES)}


def test_each_shard_serves_metrics(cluster):
    assert len(set(cluster.metrics_urls)) == 2
    for url in cluster.metrics_urls:
        with contextlib.closing(http.client.HTTPConnection(url.split("/")[2], timeout=10)) as connection:
            connection.request("GET", "/metrics")
            assert b"persist_delivery_latency_seconds_count" in connection.getresponse().read()


def test_bank_swap_missing_keys_and_invalid_selection_are_refused(cluster):
    for address in cluster.address, cluster.get_shard_address(0):
        with pytest.raises(persist.Refused, match="a cluster keeps its bank"):
            set_bank(address, make_scaling_bank(37), **cluster.key_args)
        with pytest.raises(persist.Refused, match="keys"):
            Consumer(address)
    with pytest.raises(persist.Refused, match="names matrix 37, but the bank has only 37"):
        cluster.connect_consumer(transforms=[0, 37])
    assert stat.S_IMODE(Path(cluster.key_args["key"]).stat().st_mode) == 0o600
    assert cluster.get_status()["consumers"] == []


def test_shard_validates_and_bounds_fetch_and_project_requests(cluster):
    particles = PARTICLES[:2000]
    with open_zmq_context() as context:
        peer = connect_socket(context, zmq.DEALER, cluster.get_shard_address(0), **cluster.key_args)
        peer.send(encode_message(messages.Fetch(1, "another epoch", 0, 5)))
        assert receive_message(peer) == messages.Rows(1, 0, 1)
        for invalid_request in (
            messages.Project(2, 2001, None),
            messages.Project(3, -1, None),
            messages.Project(4, 2000, (0, 19, 1)),
        ):
            peer.send(encode_message(invalid_request, particles))
            assert receive_message(peer).reason
        peer.send(encode_message(messages.Project(5, 2000, None), particles, np.zeros(100_000, "<u4")))
        assert receive_message(peer) == messages.Rows(5, 1, 100_000)


def test_subclassed_clients_work_and_load_no_ray(cluster):
    script = f"""
import sys
from persist.clients import Consumer, Producer

class ShapeConsumer(Consumer):
    def receive(self):
        return super().receive(5).projections.shape

client_args = {{"address": {cluster.address!r}, **{cluster.key_args}}}
with ShapeConsumer(**client_args) as consumer, Producer(**client_args) as producer:
    producer.push([1, 2, 3])
    print(consumer.receive(), [name for name in ("ray", "numba", "persist.cluster") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=30) == "(1, 37, 3) []\n"


def test_push_subscribe_and_status_commands(cluster):
    reference = compute_reference()
    np.save(cluster.directory / "events.npy", PARTICLES)
    subscriber = cluster.start_command(
        "subscribe", "-o", "out.npy", "--count", len(PARTICLES), *cluster.key_flags
    )
    assert cluster.run_command("push", "events.npy", "--time-unit", "us", *cluster.key_flags).returncode == 0
    wait_for_exit(subscriber)
    assert np.load(cluster.directory / "out.npy").tobytes() == reference.projections.tobytes()
    assert [run["bank_version"] for run in read_index(cluster.directory / "out.npy")] == [
        reference.bank_version
    ]
    result = cluster.run_command("cluster", "status")
    assert result.returncode == 0
    assert f"37 matrices, float64, version {reference.bank_version}" in result.stdout
    assert re.search(r"\n1 +18:37 ", result.stdout)


def test_failed_up_prints_one_line_and_removes_its_actors(ray, cluster):
    bank = make_scaling_bank(37)
    with (
        ClusterHarness(bank, environment=ray.environment) as oversized_store_cluster,
        ClusterHarness(bank, environment=ray.environment) as four_shard_cluster,
        ThreadPoolExecutor() as pool,
    ):
        four_shard_future = pool.submit(
            four_shard_cluster.run_up, "--shards", 4, "--ray-address", ray.address
        )
        result = oversized_store_cluster.run_up("--store", 1e9, "--ray-address", ray.address)
        assert (result.returncode, result.stdout) == (1, "")
        assert re.fullmatch(
            r"error: shard 0 could not start: the store would take .*; lower --store\n", result.stderr
        )
        assert oversized_store_cluster.state.load_record() is None

        result = four_shard_future.result()
        assert result.returncode == 1
        assert re.fullmatch(r"error: .* these need 4, but Ray has 3; .*\n", result.stderr)
        assert four_shard_cluster.state.load_record() is None
        wait_until(
            lambda: sum(process.name().startswith("ray::Dir") for process in ray.list_processes()) == 1
        )


def test_producer_in_other_time_unit_is_refused(cluster):
    assert cluster.get_status()["bank_time_unit"] == "us"
    with pytest.raises(persist.Refused, match="bank make --time-unit ns"):
        cluster.connect_producer(time_unit="ns")


def test_forked_child_gets_closed_and_parent_continues(cluster, transport):
    client_args = {"address": cluster.address, "transport": transport, **cluster.key_args}
    assert run_script(FORK_SCRIPT, repr(client_args)) == "ok\n"


def test_close_from_another_thread_interrupts_waiting_consumer(cluster, transport):
    with cluster.connect_consumer(transport=transport) as consumer, ThreadPoolExecutor(1) as executor:
        assert [row["pid"] for row in cluster.get_status()["consumers"]] == [os.getpid()]
        block = executor.submit(consumer.receive)
        wait_until_in_call(consumer)
        with pytest.raises(persist.Refused, match="in the middle of another call"):
            consumer.receive(0)
        consumer.close()
        assert isinstance(block.exception(10), persist.Closed)
    assert cluster.get_status()["consumers"] == []


def test_cancelled_asyncio_calls_lose_and_repeat_nothing(cluster, transport):
    client_args = {"address": cluster.address, "transport": transport, **cluster.key_args}
    blocks = asyncio.run(stream_with_cancelled_calls(client_args, PARTICLES))
    assert list(verify_blocks(blocks).values()) == [len(PARTICLES)]
