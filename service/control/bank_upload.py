"""Assembling a new bank from its parts, and preparing it without stalling the stream."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from persist.array_types import Array
from persist.compute.bank import Bank
from persist.data.matrices import as_matrices, attach_time_unit, compute_bank_version, hash_matrices
from persist.data.time_units import TIME_UNITS
from persist.errors import Error, InputError
from persist.limits import MATRIX_BYTES, MAX_MATRICES
from persist.protocol import messages
from persist.service.dispatch.dispatcher import Dispatcher

# Between the steps of a swap while particles stream, so that the loop is back in compiled code and needs no GIL.
SWAP_STEP_SECONDS = 0.00025
UPLOAD_TIMEOUT_SECONDS = 5.0  # without a part, after which another client may replace an unfinished upload


class CompletedUpload(NamedTuple):
    route: bytes
    result: Bank | Error


@dataclass
class _Upload:
    route: bytes
    matrix_count: int
    dtype: str
    time_unit: str | None
    data: memoryview  # space for all the matrices, in their `dtype`
    received_at: float = 0.0
    received_count: int = 0
    hashed_count: int = 0  # the matrices that are in `digest`
    digest: Any = None
    result: Future[Bank | Error] | Bank | Error | None = None


class BankUploader:
    """Handles one upload at a time. `wake_loop` is called from a worker thread when a result is ready."""

    def __init__(self, dispatcher: Dispatcher, wake_loop: Callable[[], None]) -> None:
        self._dispatcher = dispatcher
        self._wake_loop = wake_loop
        self._upload: _Upload | None = None
        self._worker = ThreadPoolExecutor(1, "persist-banks")

    def handle_part(
        self, route: bytes, part: messages.BankPart, payload: memoryview, now: float, is_streaming: bool
    ) -> None:
        """Unless particles are streaming, each part is processed at once, on the caller's thread."""
        upload = self._upload
        if upload and (
            upload.result or (upload.route != route and now - upload.received_at < UPLOAD_TIMEOUT_SECONDS)
        ):
            raise InputError("another bank is being set; try again")
        if part.first == 0:
            upload = _start_upload(route, part, payload)
        self._upload = None  # an invalid part cancels the upload
        if not upload or (upload.route, upload.received_count, upload.dtype) != (
            route,
            part.first,
            part.dtype,
        ):
            raise InputError(f"a part of the bank is missing before first={part.first}; set it again")
        matrix_bytes = MATRIX_BYTES[part.dtype]
        count, extra_bytes = divmod(len(payload), matrix_bytes)
        if extra_bytes or not 0 < count <= upload.matrix_count - upload.received_count:
            raise InputError(
                f"a part of a bank is whole matrices, within the number announced; got {len(payload):,} bytes"
            )
        if upload.data is not payload:
            upload.data[part.first * matrix_bytes :][: len(payload)] = payload
        upload.received_count += count
        upload.received_at = now
        if count == upload.matrix_count and not is_streaming:
            upload.result = self._prepare_bank(upload, is_streaming)
        elif upload.received_count == upload.matrix_count:
            upload.result = self._worker.submit(self._prepare_bank, upload, is_streaming)
            upload.result.add_done_callback(lambda _: self._wake_loop())
        elif upload.hashed_count == part.first and not is_streaming:  # while the next part is in flight
            upload.digest = hash_matrices(self._convert_matrices(payload, part.dtype), upload.digest)
            upload.hashed_count = upload.received_count
        self._upload = upload

    def pop_completed(self) -> CompletedUpload | None:
        upload = self._upload
        if upload is None:
            return None
        result = upload.result
        if isinstance(result, Future):
            result = result.result() if result.done() else None
        if result is None:
            return None
        self._upload = None
        return CompletedUpload(upload.route, result)

    def close(self) -> None:
        self._worker.shutdown()

    def _convert_matrices(self, data: memoryview, dtype: str) -> Array:
        return as_matrices(np.frombuffer(data, dtype).reshape(-1, 3, 3), self._dispatcher.projector.dtype)

    def _prepare_bank(self, upload: _Upload, is_streaming: bool) -> Bank | Error:
        if is_streaming:
            time.sleep(SWAP_STEP_SECONDS)
        try:
            matrices = self._convert_matrices(upload.data, upload.dtype)
            bank = self._dispatcher.prepare_bank(attach_time_unit(matrices, upload.time_unit))
            # The version is computed lazily, which would otherwise happen on the loop's thread.
            bank.version = compute_bank_version(matrices[upload.hashed_count :], upload.digest)
        except Error as error:
            return error
        return bank


def _start_upload(route: bytes, part: messages.BankPart, payload: memoryview) -> _Upload:
    if not 1 <= part.matrices <= MAX_MATRICES:
        raise InputError(f"the bank must hold 1 to {MAX_MATRICES:,} matrices, not {part.matrices:,}")
    if part.dtype not in MATRIX_BYTES:
        raise InputError(f"a bank's dtype is float64 or float32, not {part.dtype[:16]!r}")
    if part.time_unit not in (None, *TIME_UNITS):
        raise InputError(f"a bank's time_unit is one of {', '.join(TIME_UNITS)}, not {part.time_unit!r:.16}")
    size_bytes = part.matrices * MATRIX_BYTES[part.dtype]
    data = payload if len(payload) == size_bytes else np.empty(size_bytes, np.uint8).data
    return _Upload(route, part.matrices, part.dtype, part.time_unit, data)
