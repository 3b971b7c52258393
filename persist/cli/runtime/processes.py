"""Worker processes that each send one result to their parent, and never outlive it."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self

from persist.cli.output.formatting import format_error
from persist.cli.runtime import signals
from persist.errors import Error

_RESULT_TIMEOUT_SECONDS = 300  # allows for a first compilation on a slow machine
_EXIT_TIMEOUT_SECONDS = 5


class WorkerGroup:
    """Named worker processes, which are terminated in reverse order when the `with` block ends."""

    def __init__(self) -> None:
        self._workers: dict[str, BaseProcess] = {}
        self._names_by_pipe: dict[Connection, str] = {}
        self._results: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with signals.defer_interrupts():
            for worker in reversed(self._workers.values()):
                worker.terminate()
                worker.join(_EXIT_TIMEOUT_SECONDS)
                worker.kill()
                worker.join()

    def start_worker(self, name: str, target: Callable[..., None], *arguments: object) -> None:
        """Run `target(send_result, *arguments)` in a new process. It must call `send_result(value)` once."""
        context = multiprocessing.get_context("spawn")  # a CUDA context does not survive a fork
        reader, writer = context.Pipe(duplex=False)
        worker = context.Process(target=_run_worker, args=(writer, target, arguments))
        # Ctrl-C goes to the whole process group. The worker inherits the mask, so only the parent reacts.
        with writer, signals.defer_interrupts(), _block_sigint():
            worker.start()
            self._workers[name] = worker
        self._names_by_pipe[reader] = name
        signals.raise_if_interrupted()

    def wait_for_result(self, name: str) -> Any:
        """Returns the result of worker `name`. Raises as soon as any worker fails."""
        while name not in self._results:
            signals.raise_if_interrupted()
            ready_pipes = wait(list(self._names_by_pipe), _RESULT_TIMEOUT_SECONDS)
            if not ready_pipes:
                raise Error(
                    f"the {name} did not answer within {_RESULT_TIMEOUT_SECONDS} s: check the machine's load"
                )
            # In start order, so that a failed service is reported before the clients that it took down.
            self._read_message(next(pipe for pipe in self._names_by_pipe if pipe in ready_pipes))
        return self._results[name]

    def _read_message(self, pipe: Connection) -> None:
        name = self._names_by_pipe[pipe]
        try:
            message = pipe.recv()
        except EOFError:
            del self._names_by_pipe[pipe]
            worker = self._workers[name]
            worker.join(_EXIT_TIMEOUT_SECONDS)
            if worker.exitcode != 0 or name not in self._results:
                raise Error(f"the {name} exited early, with status {worker.exitcode}") from None
            return
        if isinstance(message, Error):
            raise Error(f"the {name} failed: {message}")
        self._results[name] = message


@contextmanager
def _block_sigint() -> Iterator[None]:
    """A blocked signal stays pending until the block ends, whereas an ignored one would be lost."""
    resource_tracker.ensure_running()  # on some Python releases, starting it unblocks SIGINT
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _run_worker(pipe: Connection, target: Callable[..., None], arguments: tuple[object, ...]) -> None:
    threading.Thread(target=_terminate_after_parent_exit, daemon=True).start()
    try:
        target(pipe.send, *arguments)
    except (Error, OSError) as error:
        pipe.send(Error(format_error(error)))


def _terminate_after_parent_exit() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
