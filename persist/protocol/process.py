"""Identifies a client's process in the service's status. The client states it, and the service cannot verify it."""

import os
import sys
from typing import NamedTuple

MAX_TEXT_LENGTH = 64  # the longest host name on Linux


class ProcessInfo(NamedTuple):
    """Every field is None for a client that sends none."""

    pid: int | None = None
    host: str | None = None
    program: str | None = None


def get_current_process() -> tuple[int, str, str]:
    """Returns the `process` field of a handshake. It omits the program's arguments, which may hold secrets."""
    return os.getpid(), _sanitize_text(os.uname().nodename), _sanitize_text(_get_program_name())


def parse_process(field: tuple[object, ...]) -> ProcessInfo:
    """A malformed field counts as absent, as every optional field does."""
    match field:
        case (int(pid), str(host), str(program), *_) if pid > 0 and not isinstance(pid, bool):
            return ProcessInfo(pid, _sanitize_text(host), _sanitize_text(program))
    return ProcessInfo()


def _get_program_name() -> str:
    """Returns the module of `python -m`, the script's file name, or else the interpreter's."""
    if module_spec := getattr(sys.modules.get("__main__"), "__spec__", None):
        return str(module_spec.name).removesuffix(".__main__")
    script = sys.argv[0] if sys.argv else ""
    return os.path.basename(sys.executable or "python" if script in ("", "-", "-c") else script)


def _sanitize_text(text: str) -> str:
    """Replaces control codes, and the surrogates of a file name that is not UTF-8, which msgpack rejects."""
    return "".join(char if char.isprintable() else "?" for char in text[:MAX_TEXT_LENGTH])
