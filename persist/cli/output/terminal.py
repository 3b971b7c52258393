"""Prints results to stdout, and diagnostics to stderr."""

import os
import sys

from persist.cli.output.formatting import escape_unprintable, format_error
from persist.errors import Error


def write_stdout(text: str) -> None:
    """Write and flush `text`, escaping what the encoding lacks.

    A failure is raised as `Error`: on a broken pipe typer would exit silently, and drop the exception's notes.
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the flush at exit would fail too
        raise Error(f"cannot write to stdout: {format_error(error)}") from None


def print_stdout(*lines: str) -> None:
    write_stdout("".join(f"{escape_unprintable(line)}\n" for line in lines))


def print_stderr(line: str) -> None:
    print(escape_unprintable(line), file=sys.stderr, flush=True)
