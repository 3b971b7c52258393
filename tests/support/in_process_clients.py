"""The clients' real logic on in-memory transports, run by a driver that advances a manual clock to wait."""

from persist.clients.operations.connect import generate_client_id
from persist.clients.operations.consumer import connect_consumer, parse_subscription
from persist.clients.operations.producer import ProducerStream
from persist.clients.session.base import ServiceInfo
from persist.clients.transports.zeromq import PROBE_FRAME
from persist.clients.waiting import Wait
from persist.limits import MIB


class ManualClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds

    def run(self, steps):
        """Runs `steps`, which may be None, to completion. Every wait takes its whole time."""
        if steps is None:
            return None
        try:
            while True:
                request = next(steps)
                assert isinstance(request, Wait)
                self.advance(request.seconds and max(request.seconds, 1e-6))
        except StopIteration as stop:
            return stop.value


class InProcessTransport:
    """Has the interface of `ShardTransport`. The service runs in `receive` only while `is_flowing()`."""

    address = "ipc:///in-process"
    keys = None
    is_local = True
    silence = 0.0
    spin_seconds = 0.0

    def __init__(self, service, clock, is_flowing=lambda: True):
        self.clock = clock
        self.connection = None
        self.connection_count = 0
        self._service = service
        self._is_flowing = is_flowing

    def open(self, first_frame, timeout):
        self._connect(first_frame)
        yield from ()

    def open_without_waiting(self):
        if self.connection is None:
            self._connect(PROBE_FRAME)
        return True

    def follow_shard(self):
        return False

    def reset_silence(self):
        pass

    def send(self, frame):
        self.connection.to_service.append(frame)
        return True

    def receive(self):
        if self._is_flowing() and not self.connection.to_client:
            self.connection.deliver()
        return memoryview(self.connection.to_client.popleft()) if self.connection.to_client else None

    def fileno(self):
        return -1

    def close(self):
        if self.connection is not None:
            self.connection.close()

    def _connect(self, first_frame):
        self.connection = self._service.connect()
        self.connection_count += 1
        self.send(first_frame)


class InProcessDirectory:
    """Has the interface of `Directory`. Each client has its own, with its own clock."""

    address = InProcessTransport.address

    def __init__(self, shards, is_flowing):
        self.clock = ManualClock()
        self.matrix_ranges = [shard.matrix_range for shard in shards]
        self.service_info = ServiceInfo("float64", self.matrix_ranges[-1].stop, "bank")
        self._shards = shards
        self._is_flowing = is_flowing

    def create_transport(self, index):
        return InProcessTransport(self._shards[index], self.clock, self._is_flowing)

    def close(self):
        pass


def create_stream(**options):
    defaults = {"t0": None, "sensor": None, "time_unit": None, "replay_bytes": 256 * MIB, "transport": "zmq"}
    return ProducerStream(**defaults | options)


def connect_stream(transport, **options):
    stream = create_stream(**options)
    transport.clock.run(stream.connect(transport, 1))
    return stream


def connect_source(transport, reduction=None, on_lag="block"):
    subscription = parse_subscription(on_lag, None, "zmq", reduction)
    return transport.clock.run(connect_consumer(transport, generate_client_id(), subscription, "zmq", 1))


def receive_available_block(source, clock, limit=None):
    """Does what `Consumer.receive(0)` does, but returns None in place of a timeout."""
    has_progress = True
    while (block := source.poll_block(True, limit)) is None and has_progress:
        has_progress = clock.run(source.wait(clock()))
    return block
