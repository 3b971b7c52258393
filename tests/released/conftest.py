import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from .support import CURRENT_SOURCE, Workspace


@pytest.fixture
def create_workspace():
    with ExitStack() as stack:

        def create_for_source(source):
            # Not tmp_path, which can exceed the length limit of a Unix socket's path.
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="persist-"))
            return stack.enter_context(Workspace(Path(directory), source))

        yield create_for_source


@pytest.fixture
def workspace(create_workspace):
    return create_workspace(CURRENT_SOURCE)
