"""Bare pyzmq over ipc, which moves the service's bytes in single frames and computes nothing.

The relay has the service's topology: one socket in, another out. The round trip uses one socket.
"""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import zmq

from bench.harness import timing
from bench.harness.config import DEFAULT_CASE, MIB, SOCKET_ARRIVAL_RATE, Case, RunConfig
from bench.harness.rows import Recorder, WrongResult
from bench.harness.timing import Project
from bench.harness.workers import Worker
from bench.harness.workload import Array

type Socket = zmq.Socket[bytes]

ZERO_COPY_BYTES = MIB // 4  # below this size, a copy is faster
BULK_MESSAGE_SIZES = (MIB // 16, MIB // 4, MIB, 4 * MIB, 16 * MIB)
MAX_QUEUED_BYTES = 64 * MIB
TIMEOUT_MS = 10_000
MAX_POLLS = 10_000_000  # seconds of spinning; a blocking receive with its timeout follows
# The client's socket types.
RELAY = (zmq.PUSH, zmq.PULL)
ROUND_TRIP = (zmq.DEALER,)
PEER_TYPES = {zmq.PUSH: zmq.PULL, zmq.PULL: zmq.PUSH, zmq.DEALER: zmq.DEALER}
RECEIVE_MODES = ("blocking", "spinning on EVENTS", "spinning on NOBLOCK")


class Echo(NamedTuple):
    """What the two ends of an echo agree on."""

    socket_types: tuple[zmq.SocketType, ...]
    directory: str
    case: Case
    receive_mode: str


def run(recorder: Recorder, config: RunConfig) -> None:
    with Worker() as server:
        for topology, socket_types in {"pyzmq relay": RELAY, "pyzmq round trip": ROUND_TRIP}.items():
            for receive_mode in RECEIVE_MODES:
                subject = topology if receive_mode == "blocking" else f"{topology}, {receive_mode}"
                with (
                    run_echo_server(server, socket_types, DEFAULT_CASE, receive_mode) as echo,
                    connect_echo_client(echo) as project,
                ):
                    with recorder.record_row("call", subject, DEFAULT_CASE) as row:
                        row |= timing.measure_back_to_back(
                            project, DEFAULT_CASE, config.get_duration(DEFAULT_CASE)
                        )
                    timing.record_irregular_arrivals(recorder, config, subject, project, SOCKET_ARRIVAL_RATE)
        with recorder.record_row("bandwidth", "pyzmq socket") as row:
            rates = {
                size: _measure_bulk_rate(server, size, 5 * config.base_seconds) for size in BULK_MESSAGE_SIZES
            }
            row["message_bytes"] = max(rates, key=rates.__getitem__)
            row["gb_per_s"] = rates[row["message_bytes"]]


@contextlib.contextmanager
def run_echo_server(
    server: Worker, socket_types: tuple[zmq.SocketType, ...], case: Case, receive_mode: str
) -> Iterator[Echo]:
    """The body must run one `connect_echo_client`, which stops the server when it closes."""
    with tempfile.TemporaryDirectory() as directory:
        echo = Echo(socket_types, directory, case, receive_mode)
        server.start_task(_serve_echo, echo)
        server.receive()
        yield echo
        server.receive()


@contextlib.contextmanager
def connect_echo_client(echo: Echo) -> Iterator[Project]:
    reply = np.zeros(3 * echo.case.matrix_count, echo.case.dtype)
    with _open_sockets(echo.socket_types, echo.directory, reply.nbytes, is_server=False) as sockets:
        send = sockets[0].send
        receive = _make_receiver(sockets[-1], reply, echo.receive_mode)

        def project(particles: Array, copy: bool) -> Array:
            send(particles)
            receive()
            return reply

        send(reply[:3])
        if (size_bytes := receive()) != reply.nbytes:
            raise WrongResult(f"the reply has {size_bytes} bytes; expected {reply.nbytes}")
        yield project
        send(b"")


def _make_receiver(socket: Socket, buffer: Array, receive_mode: str) -> Callable[[], int]:
    """Returns a function that receives one frame into `buffer` and returns its size."""
    receive_into = socket.recv_into
    # The backend's method and plain integers avoid pyzmq's enum conversions in the loop.
    get_option: Callable[[int], Any] = partial(zmq.backend.Socket.get, socket)
    events_option = int(zmq.EVENTS)
    readable_mask = int(zmq.POLLIN)
    nonblocking = int(zmq.NOBLOCK)

    def spin_on_events() -> int:
        for _ in range(MAX_POLLS):
            if get_option(events_option) & readable_mask:
                break
        return receive_into(buffer)

    def spin_on_noblock() -> int:
        for _ in range(MAX_POLLS):
            try:
                return receive_into(buffer, flags=nonblocking)
            except zmq.Again:
                continue
        return receive_into(buffer)

    receivers: list[Callable[[], int]] = [partial(receive_into, buffer), spin_on_events, spin_on_noblock]
    return receivers[RECEIVE_MODES.index(receive_mode)]


@contextlib.contextmanager
def _open_sockets(
    socket_types: tuple[zmq.SocketType, ...], directory: str, message_bytes: int, is_server: bool
) -> Iterator[list[Socket]]:
    context = zmq.Context()
    try:
        sockets = [context.socket(PEER_TYPES[kind] if is_server else kind) for kind in socket_types]
        for index, socket in enumerate(sockets):
            socket.rcvtimeo = TIMEOUT_MS
            socket.sndtimeo = TIMEOUT_MS
            socket.hwm = MAX_QUEUED_BYTES // message_bytes
            attach = socket.bind if is_server else socket.connect
            attach(f"ipc://{directory}/{index}")
        yield sockets
    finally:
        context.destroy(linger=TIMEOUT_MS)


def _serve_echo(connection: Connection, echo: Echo) -> None:
    """Replies to each frame until an empty one arrives."""
    reply = np.random.default_rng(4).bytes(echo.case.bytes_per_particle)
    with (
        _open_sockets(echo.socket_types, echo.directory, len(reply), is_server=True) as sockets,
        timing.disable_gc(),
    ):
        receive = _make_receiver(sockets[0], np.zeros(3, echo.case.dtype), echo.receive_mode)
        send = sockets[-1].send
        connection.send("bound")
        while receive():
            send(reply)


def _measure_bulk_rate(server: Worker, message_bytes: int, seconds: float) -> float:
    """Returns GB/s."""
    should_copy = message_bytes < ZERO_COPY_BYTES
    received_bytes = 0
    with tempfile.TemporaryDirectory() as directory:
        server.start_task(_send_bulk, directory, message_bytes, seconds)
        server.receive()
        with (
            _open_sockets((zmq.PULL,), directory, message_bytes, is_server=False) as (socket,),
            timing.disable_gc(),
        ):
            socket.recv()
            start_time = time.perf_counter()
            while len(block := np.frombuffer(socket.recv(copy=should_copy), np.uint8)):  # type: ignore[arg-type]
                block.item(0)
                block.item(-1)
                received_bytes += len(block)
            elapsed_seconds = time.perf_counter() - start_time
        server.receive()
    return round(received_bytes / elapsed_seconds / 1e9, 3)


def _send_bulk(connection: Connection, directory: str, message_bytes: int, seconds: float) -> None:
    message = np.random.default_rng(4).bytes(message_bytes)
    with _open_sockets((zmq.PULL,), directory, message_bytes, is_server=True) as (socket,):
        connection.send("bound")
        socket.send(message)  # blocks until the reader connects
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            socket.send(message, 0, copy=message_bytes < ZERO_COPY_BYTES)
        socket.send(b"")
