"""The state that `cluster up` saves for `cluster down`: one private directory for each cluster address."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from persist.cluster.process_sessions import ProcessIdentity
from persist.errors import InputError
from persist.protocol.address import create_runtime_directory, validate_address


@dataclass
class ClusterRecord:
    """Saved before each step of the start, so that `cluster down` can undo a `cluster up` that was killed.

    The field names are the keys of record.json, which an earlier release may have written.
    """

    namespace: str  # Ray's namespace for this cluster's actors and banks
    shards: int
    drain: float  # seconds
    keys: str = ""  # the key directory, if clients must pass keys
    ray_address: str = ""
    ray_process: ProcessIdentity | None = None  # the session leader of a local Ray


class StateDirectory:
    """Always under /tmp, so that any shell finds it, and Ray's socket paths are short and need no quoting.

    TMPDIR guarantees neither. XDG_RUNTIME_DIR is removed at logout, which a cluster outlives.
    """

    def __init__(self, address: str | None) -> None:
        self.address = validate_address(address)
        address_hash = hashlib.sha256(os.fsencode(self.address)).hexdigest()[:8]
        self.path = create_runtime_directory("/tmp") / f"cluster-{address_hash}"
        self.run_directory = self.path / "run"  # everything that is deleted when the cluster stops
        self.default_key_directory = self.path / "keys"
        self._record_path = self.run_directory / "record.json"

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory itself, without waiting. On release, it is removed if it is empty."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                descriptor = os.open(self.path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The previous holder may have removed the directory after it was opened here.
                is_locked = os.path.samestat(os.fstat(descriptor), self.path.stat())
            except (BlockingIOError, FileNotFoundError):
                is_locked = False
            if not is_locked:
                raise InputError(
                    f"a cluster at {self.address} is starting or stopping; wait until it is done"
                )
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    self.path.rmdir()

    def load_record(self) -> ClusterRecord | None:
        if not self._record_path.exists():
            return None
        record = ClusterRecord(**json.loads(self._record_path.read_text()))
        if record.ray_process:
            record.ray_process = ProcessIdentity(*record.ray_process)  # JSON has it as a list
        return record

    def save_record(self, record: ClusterRecord) -> None:
        self.run_directory.mkdir(mode=0o700, exist_ok=True)
        temporary_path = self._record_path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(dataclasses.asdict(record)))
        temporary_path.replace(self._record_path)

    def remove_run_directory(self) -> None:
        """The keys remain, so that clients can use them with the next cluster at this address."""
        shutil.rmtree(self.run_directory, ignore_errors=True)
