"""Encodes images as an H.264 video, through the ffmpeg program."""

import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np

from persist.array_types import Array
from persist.errors import Error, InputError
from persist.motion.display.images import compute_full_scale

FRAMES_PER_SECOND = 30
# Players need even sides, and this pixel format.
_OUTPUT_OPTIONS = ("-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2:color=white", "-pix_fmt", "yuv420p", "-crf", "18")


def find_ffmpeg() -> str:
    if program := shutil.which("ffmpeg"):
        return program
    raise InputError(
        "a video needs the ffmpeg program, which is not on PATH; install it, or write a .npy file"
    )


class VideoWriter:
    """Each frame has its own scale, with events dark on white, or on grey if `is_signed`."""

    def __init__(self, path: Path, shape: tuple[int, ...], is_signed: bool) -> None:
        height, width = shape
        self._is_signed = is_signed
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        source = f"-f rawvideo -pix_fmt gray -s {width}x{height} -r {FRAMES_PER_SECOND} -i -".split()
        command = [find_ffmpeg(), "-loglevel", "error", *source, *_OUTPUT_OPTIONS, f"file:{path}"]
        # In its own process group it does not get Ctrl-C, which ends a live run normally.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=self._log, process_group=0)

    def write(self, images: Array) -> None:
        assert self._process.stdin
        for image in images:
            darkness = image / compute_full_scale(image)
            if self._is_signed:
                darkness = (darkness + 1) / 2
            try:
                self._process.stdin.write(np.rint(255 * (1 - darkness.clip(0, 1))).astype(np.uint8).tobytes())
            except BrokenPipeError:
                raise self._create_error() from None

    def _create_error(self) -> Error:
        status = self._process.wait()
        self._log.seek(0)
        message = " ".join(self._log.read().decode(errors="replace").split())[:300]
        return Error(f"ffmpeg ended with status {status}: {message}")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, exception_type: type[BaseException] | None, exception: object, traceback: TracebackType | None
    ) -> None:
        assert self._process.stdin
        with self._log:
            if exception_type:
                self._process.kill()
            with suppress(BrokenPipeError):
                self._process.stdin.close()
            if self._process.wait() and not exception_type:
                raise self._create_error()
