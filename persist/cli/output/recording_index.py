"""Writes a recording's index, which maps its rows to producers and positions."""

import json
import os
from pathlib import Path
from typing import Any

from persist.clients import Block
from persist.errors import InputError
from persist.system.atomic_file import report_errors_as, sync_directory

_RESERVE_BYTES = 8192  # far more than the two lines that one block can add
_RUN_EXTENT_KEYS = {"row", "first", "count"}


class IndexWriter:
    """JSON lines in a temporary file. A run of consecutive particles has one line, rewritten as the run grows."""

    def __init__(self, path: Path) -> None:
        if path.is_dir():  # otherwise the rename would fail, after the whole recording
            raise InputError(f"{path} is a directory, but the index needs that name; give -o another name")
        self._path = path
        self._temporary_path = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
        with report_errors_as(path):
            self._descriptor = os.open(self._temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._last_record: dict[str, Any] = {}
        self._last_record_offset = 0
        self._used_bytes = 0
        self._allocated_bytes = 0
        self._reserve_bytes = _RESERVE_BYTES

    def reserve_space(self) -> None:
        """Allocate disk space ahead, so that a block's line can be written even if the block fills the disk."""
        self._allocate(self._used_bytes + self._reserve_bytes)

    def grow_reserve(self, size_bytes: int) -> None:
        """Keep `size_bytes` more allocated from now on, for a line that is written at the end."""
        self._reserve_bytes += size_bytes
        self.reserve_space()

    def append_record(self, **record: object) -> None:
        self._write_record(record, self._used_bytes)

    def append_block(self, row: int, block: Block) -> None:
        if block.missed:
            self.append_record(
                kind="missed", row=row, producer=block.producer, first=None, count=block.missed
            )
        run: dict[str, Any] = {
            "kind": "particles",
            "row": row,
            "producer": block.producer,
            "first": block.first,
            "count": len(block),
            "t0": block.t0,
            "bank_version": block.bank_version,
            "time_unit": block.time_unit,
            "sensor": block.sensor,
        }
        previous = self._last_record
        has_same_metadata = all(previous.get(key) == run[key] for key in run.keys() - _RUN_EXTENT_KEYS)
        if has_same_metadata and previous["first"] + previous["count"] == block.first:
            merged_run = previous | {"count": previous["count"] + run["count"]}
            self._write_record(merged_run, self._last_record_offset)
        else:
            self._write_record(run, self._used_bytes)

    def commit(self, path: Path) -> None:
        """Sync the index, and rename it to `path`."""
        with report_errors_as(path):
            os.ftruncate(self._descriptor, self._used_bytes)
            os.fsync(self._descriptor)
            self._temporary_path.replace(path)
        sync_directory(path.parent)  # otherwise a power loss could leave an old index beside the new array
        os.close(self._descriptor)

    def discard(self) -> None:
        self._temporary_path.unlink()
        os.close(self._descriptor)

    def _allocate(self, size_bytes: int) -> None:
        """Pads with spaces, so that the temporary file is still readable after a crash."""
        with report_errors_as(self._path):
            while self._allocated_bytes < size_bytes:
                padding = b" " * _RESERVE_BYTES
                self._allocated_bytes += os.pwrite(self._descriptor, padding, self._allocated_bytes)

    def _write_record(self, record: dict[str, Any], offset: int) -> None:
        line = f"{json.dumps(record)}\n".encode()
        self._allocate(offset + len(line))  # a selection can be longer than the reserve
        os.pwrite(self._descriptor, line, offset)
        self._last_record = record
        self._last_record_offset = offset
        self._used_bytes = offset + len(line)
