"""The programs in examples/, run as a reader would run them."""

import importlib.util
import json
import queue
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from persist.clients import Consumer, Producer
from persist.reductions import Nearest
from tests.support import reduced_streams
from tests.support.oracle import compute_expected_projections, make_particles
from tests.support.paths import REPOSITORY_ROOT
from tests.support.reduction_oracle import compute_q, find_nearest

EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"
MATRIX_COUNT = 4

requires_node = pytest.mark.skipif(
    not shutil.which("node") or not (EXAMPLES_DIRECTORY / "node_modules").is_dir(),
    reason="needs node, and `npm install` in examples/",
)


class ExampleProcess:
    def __init__(self, name, *arguments):
        runner = "node" if name.endswith(".mjs") else sys.executable
        command = [runner, EXAMPLES_DIRECTORY / name, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.lines = queue.Queue()
        threading.Thread(target=self._read_output, daemon=True).start()

    def _read_output(self):
        with self.process.stdout as output:
            for line in output:
                self.lines.put(line)

    def read_line(self, timeout=20):
        return self.lines.get(timeout=timeout)


@pytest.fixture
def start_example():
    started = []

    def start(*arguments):
        started.append(ExampleProcess(*arguments))
        return started[-1]

    yield start
    for example in started:
        example.process.kill()
        example.process.wait()


@pytest.fixture
def plain_address(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('p')}/socket"


def assert_printed_blocks(node, first, end):
    """The next lines must cover exactly these positions, in order, with the right numbers."""
    while first < end:
        block = json.loads(node.read_line())
        assert (block["first"], block.get("gap")) == (first, None)
        assert (
            block["sum"]
            == compute_expected_projections(make_particles(first, block["count"]), MATRIX_COUNT).sum()
        )
        first += block["count"]
    assert first == end


def test_plain_producer(serve, start_example, plain_address):
    service = serve(MATRIX_COUNT, pull=plain_address)
    assert start_example("plain_producer.py", plain_address).process.wait(20) == 0
    blocks = []
    with Consumer(service.address) as consumer:
        while sum(map(len, blocks)) < 1000:
            blocks.append(consumer.receive(timeout=10).projections)
    positions = np.arange(1000.0)
    sent = np.stack([positions % 640, positions % 480, positions], axis=1)
    np.testing.assert_array_equal(np.concatenate(blocks), compute_expected_projections(sent, MATRIX_COUNT))


def test_plain_consumer(serve, start_example, plain_address, dtype):
    service = serve(MATRIX_COUNT, pub=plain_address, dtype=dtype)
    viewer = start_example("plain_consumer.py", plain_address)
    with Producer(service.address) as producer:
        # Nothing says when a SUB socket has joined, so push until it prints.
        for first in range(0, 2000, 5):
            producer.push(make_particles(first, 5), timeout=10)
            producer.flush(timeout=10)
            try:
                lines = [viewer.read_line(timeout=0.05)]
                break
            except queue.Empty:
                continue
        else:
            pytest.fail("the viewer printed nothing")
    while lines[-1].split()[1:3] != [str(first + 4), str(MATRIX_COUNT - 1)]:
        lines.append(viewer.read_line())
    for line in lines:
        _, position, matrix, *numbers = line.split()
        expected = compute_expected_projections(make_particles(int(position), 1), MATRIX_COUNT)[
            0, int(matrix)
        ]
        assert list(map(float, numbers)) == expected.tolist()


@requires_node
def test_node_consumer_acknowledges_blocks_and_disconnects(serve, start_example, dtype):
    service = serve(MATRIX_COUNT, dtype=dtype, grace=60)
    node = start_example("consumer.mjs", service.address, 200_000)
    with Producer(service.address) as producer:
        producer.push(make_particles(0, 200_000), timeout=10)
        producer.flush(delivered=True, timeout=20)
        assert_printed_blocks(node, 0, 200_000)
        assert node.process.wait(10) == 0
        # Without its leave message, this delivery would wait for the grace period.
        with Consumer(service.address) as consumer:
            producer.push(make_particles(200_000, 1), timeout=10)
            assert consumer.receive(timeout=10).first == 200_000
        producer.flush(delivered=True, timeout=10)


@requires_node
def test_node_consumer_receives_nearest_matrices(serve, start_example, dtype):
    service = serve(reduced_streams.BANK, dtype=dtype)
    particles = reduced_streams.PARTICLES[:500]
    node = start_example("consumer.mjs", service.address, len(particles), "--nearest", 3)
    with Producer(service.address) as producer:
        producer.push(particles)
        producer.flush(delivered=True, timeout=90)
    blocks = [json.loads(node.read_line())]
    while blocks[-1]["first"] + blocks[-1]["count"] < len(particles):
        blocks.append(json.loads(node.read_line()))
    expected = find_nearest(Nearest(3), compute_q(Nearest(), reduced_streams.BANK, particles))
    for key, array in zip(("indices", "squaredDistances"), expected, strict=True):
        assert [value for block in blocks for value in block[key]] == array.ravel().tolist()


@requires_node
@pytest.mark.slow
def test_node_consumer_skips_replay_after_restart(serve, start_example):
    service = serve(MATRIX_COUNT, grace=3)
    node = start_example("consumer.mjs", service.address)
    with Producer(service.address) as producer:
        producer.push(make_particles(0, 10), timeout=10)
        assert_printed_blocks(node, 0, 10)
        # A consumer that takes nothing keeps these undelivered, so the producer must replay them.
        with Consumer(service.address):
            producer.push(make_particles(10, 1000), timeout=10)
            producer.flush(timeout=10)
            assert_printed_blocks(node, 10, 1010)
            service.restart()
        producer.push(make_particles(1010, 1000), timeout=10)
        producer.flush(delivered=True, timeout=30)
    assert_printed_blocks(node, 1010, 2010)
    assert service.stop() == 0
    assert node.process.wait(10) == 0
    assert node.lines.empty()


@requires_node
@pytest.mark.slow
def test_node_consumer_reports_gap_for_producer_killed_with_service(serve, start_example):
    service = serve(MATRIX_COUNT, grace=1)
    node = start_example("consumer.mjs", service.address)
    script = (
        "import sys; from persist.clients import Producer; from tests.support.oracle import make_particles;"
        "p = Producer(sys.argv[1]); p.push(make_particles(0, 10)); p.flush(); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, service.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=EXAMPLES_DIRECTORY.parent) as producer:
        assert_printed_blocks(node, 0, 10)
        service.kill()
        producer.send_signal(signal.SIGKILL)
    service.start()
    gap = json.loads(node.read_line())
    assert (gap["gap"], gap["first"], gap["count"]) == (True, 10, None)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.slow
def test_pytorch_model_learns_from_projections(start_example):
    example = start_example("feed_pytorch.py")
    assert float(example.read_line(timeout=120).split()[-1]) > 0.85
    assert example.process.wait(20) == 0
