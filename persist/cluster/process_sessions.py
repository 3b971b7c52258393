"""Lists and kills the processes of a POSIX session, through /proc."""

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

_KILL_TIMEOUT_SECONDS = 10

# Indices among the fields of /proc/PID/stat that follow the command name; see proc_pid_stat(5).
_STATE_FIELD = 0
_SESSION_FIELD = 3
_START_TIME_FIELD = 19


class ProcessIdentity(NamedTuple):
    """A pid alone may have been reused by another process."""

    pid: int
    start_time: int  # clock ticks since boot


def get_process_identity(pid: int) -> ProcessIdentity | None:
    """Returns None if no process has this pid. A zombie still has one."""
    fields = _read_stat_fields(pid)
    return ProcessIdentity(pid, int(fields[_START_TIME_FIELD])) if fields else None


def list_session_pids(session_id: int) -> list[int]:
    """Zombies are excluded."""
    session_pids = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        fields = _read_stat_fields(pid)
        if fields and int(fields[_SESSION_FIELD]) == session_id and fields[_STATE_FIELD] != "Z":
            session_pids.append(pid)
    return session_pids


def kill_session(session_id: int) -> None:
    """Kill every process of the session except the caller. It repeats, because a process may fork meanwhile."""
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while (pids := set(list_session_pids(session_id)) - {os.getpid()}) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _read_stat_fields(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return []
