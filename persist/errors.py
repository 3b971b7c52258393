"""Every exception that persist raises on purpose, and the hints that several messages share."""

import enum
import errno
import shlex
import sys

_HINTS = {
    errno.ENOENT: "check the path",
    errno.ENOTDIR: "check the path",
    errno.EISDIR: "name a file, not a directory",
    errno.ENAMETOOLONG: "choose a shorter name",
    errno.EACCES: "check its permissions, or choose another path",
    errno.EPERM: "check its permissions, or choose another path",
    errno.EROFS: "choose a path that can be written",
    errno.ENOSPC: "free some space, or write to another disk",
    errno.EDQUOT: "free some space, or write to another disk",
    errno.EFBIG: "raise the limit on file size (ulimit -f), or write to another disk",
    errno.EPIPE: "let the program that reads it run to the end",
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
}


def describe_os_error(error: OSError) -> str:
    """Return the cause, followed by a hint if there is one for the errno."""
    return "; ".join(filter(None, (error.strerror or str(error), _HINTS.get(error.errno or 0))))


def format_install_hint(name: str) -> str:
    """Return how to install the extra `name`. It names this interpreter, since `pip` on PATH may be another's."""
    return f"install the {name} extra: in a clone, run `{shlex.quote(sys.executable)} -m pip install '.[{name}]'`"


class Error(Exception):
    """The base of all our exceptions. The message names the cause and, where there is one, the remedy."""


class InputError(Error, ValueError):
    """The caller's particles, bank, file or option cannot be used. The call had no effect."""


class BackendFailure(enum.Enum):
    """The cause of a BackendError, from which `persist doctor` selects its advice."""

    NO_CUDA_PACKAGES = enum.auto()
    NO_DRIVER = enum.auto()
    NO_DEVICE = enum.auto()
    DEVICE_TOO_OLD = enum.auto()
    NO_COOPERATIVE_LAUNCH = enum.auto()
    COMPILATION_FAILED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    OTHER = enum.auto()


class BackendError(Error, RuntimeError):
    """The backend cannot start, or its kernel has died or is stuck."""

    def __init__(self, *args: object, reason: BackendFailure = BackendFailure.OTHER) -> None:
        super().__init__(*args)
        self.reason = reason


class ProtocolError(Error):
    """A peer sent something that is not a message of this protocol."""


class Unreachable(Error, ConnectionError):
    """No service answers at the address."""


class Refused(Error):
    """The service rejected this client, or an engine is in the middle of another call."""


class Closed(Error):
    """This object was closed, or the service has shut down cleanly."""


class Discarded(Error):
    """A lossy service dropped particles, because no blocking consumer was connected."""


class Timeout(Error, TimeoutError):
    """A timeout expired. After `push`, `accepted` counts that call's particles which entered the stream."""

    def __init__(self, message: str, accepted: int = 0) -> None:
        super().__init__(message)
        self.accepted = accepted


class Gap(Error):
    """A blocking consumer has lost `count` particles of `producer`, from position `first` on.

    `count` is None when the length is unknown. All three are None when the consumer was disconnected for so long
    that the service no longer records whose particles it missed.
    """

    def __init__(self, producer: str | None, first: int | None, count: int | None) -> None:
        super().__init__(producer, first, count)
        self.producer = producer
        self.first = first
        self.count = count

    def __str__(self) -> str:
        if self.producer is None:
            return "particles were delivered to others while this consumer was away"
        if self.count is None:
            return (
                f"producer {self.producer} went away without ending its stream: "
                f"whatever it pushed from position {self.first} on is missing"
            )
        return f"lost {self.count} particles of producer {self.producer}, from position {self.first} on"
