"""Worker processes that run one task after another, and never outlive the run."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

from bench.harness.processes import DEFAULT_INTERPRETER, REPOSITORY_ROOT, Interpreter, stop_process
from bench.harness.rows import format_error

REPLY_TIMEOUT_SECONDS = 180  # includes a first compile
CLEANUP_TIMEOUT_SECONDS = 20  # for a suite to stop its services, Ray included

# The source tree may be another commit with a `bench` of its own, so this one is imported by its location.
_BOOTSTRAP = f"""
import sys
sys.path.insert(0, {str(REPOSITORY_ROOT)!r})
import bench
del sys.path[0]
from bench.harness.workers import serve_tasks
serve_tasks(int(sys.argv[1]))
"""


class WorkerError(Exception):
    """A worker raised an exception, exited or timed out."""


class Worker:
    """With `is_group_leader`, closing the worker also ends every process that it started."""

    def __init__(self, interpreter: Interpreter = DEFAULT_INTERPRETER, is_group_leader: bool = False) -> None:
        self._connection, child_connection = multiprocessing.Pipe()
        self._is_group_leader = is_group_leader
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = interpreter.start_process(
                "-c",
                _BOOTSTRAP,
                descriptor,
                pass_fds=[descriptor],
                stdin=subprocess.PIPE,
                start_new_session=is_group_leader,
            )
        self.process_id = self._process.pid

    def start_task(self, task: Callable[..., Any], *arguments: Any) -> None:
        """Runs `task(connection, *arguments)`. `receive` returns what it sends, and then what it returns."""
        self.send((task, arguments))

    def run_task(self, task: Callable[..., Any], *arguments: Any) -> Any:
        self.start_task(task, *arguments)
        return self.receive()

    def send(self, message: Any) -> None:
        self._connection.send(message)

    def poll(self, timeout: float) -> bool:
        return self._connection.poll(max(timeout, 0))

    def receive(self, timeout: float = REPLY_TIMEOUT_SECONDS) -> Any:
        if not self.poll(timeout):
            raise WorkerError(f"worker {self.process_id} did not reply within timeout={timeout:g} s")
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"worker {self.process_id} exited without a reply") from None
        if isinstance(message, WorkerError):
            raise message
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        stop_process(self._process, CLEANUP_TIMEOUT_SECONDS if self._is_group_leader else 0)
        if self._is_group_leader:
            with contextlib.suppress(ProcessLookupError):  # the group is already empty
                os.killpg(self.process_id, signal.SIGKILL)
        self._connection.close()


def serve_tasks(descriptor: int) -> None:
    """The main function of a worker process."""
    connection = Connection(descriptor)
    if os.getpgid(0) == os.getpid():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the task stops its services
        threading.Thread(target=_stop_group_after_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            task, arguments = connection.recv()
            try:
                connection.send(task(connection, *arguments))
            except Exception as error:
                connection.send(WorkerError(format_error(error)))


def _stop_group_after_parent() -> None:
    os.read(0, 1)  # the parent never writes to stdin, so this returns when it exits
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(CLEANUP_TIMEOUT_SECONDS)
    os.killpg(0, signal.SIGKILL)


class WorkerPool(contextlib.ExitStack):
    """Starts workers on demand. Worker n uses `interpreters[n % len(interpreters)]`."""

    def __init__(self, *interpreters: Interpreter) -> None:
        super().__init__()
        self._interpreters = interpreters or (DEFAULT_INTERPRETER,)
        self._workers: list[Worker] = []

    def get_workers(self, count: int) -> list[Worker]:
        while len(self._workers) < count:
            interpreter = self._interpreters[len(self._workers) % len(self._interpreters)]
            self._workers.append(self.enter_context(Worker(interpreter)))
            self.callback(self._workers.pop)
        return self._workers[:count]
