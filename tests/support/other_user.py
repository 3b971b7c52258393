"""Runs Python source in a child process of another user."""

import os
import textwrap

import pytest

from tests.support.scripts import run_script

OTHER_UID = 54321

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process of another user")

STATUS_SCRIPT = """
    try:
        print(status(sys.argv[1], timeout=20)["matrices"])
    except persist.Error as error:
        print(type(error).__name__, error)
"""

# The imports come first, since the other user may be unable to read the environment.
_PROLOGUE = f"import zmq\nfrom persist.clients import status\nos.setuid({OTHER_UID})\n"


def run_as_other_user(source, *arguments):
    """Returns its output. It has `zmq` and `status`, besides the names of `run_script`."""
    return run_script(_PROLOGUE + textwrap.dedent(source), *arguments)
