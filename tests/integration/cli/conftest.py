"""The commands under test find their service at the default address, which is private to each test."""

import re
from functools import partial

import pytest

from tests.support.commands import BANK


@pytest.fixture
def address(private_default_address):
    return private_default_address


@pytest.fixture
def start_service(working_directory, serve, address):
    """Starts a CPU service with `BANK`. Keyword arguments become its flags."""
    return partial(serve, BANK, address, backend="cpu")


@pytest.fixture
def start_subscriber(start_command, address):
    """Starts `persist subscribe`, and returns its process once it has connected."""

    def start_subscriber(*arguments, **options):
        process = start_command("subscribe", *arguments, **options)
        assert re.match("connected over (shm|zmq): 8 matrices, float64", process.stdout.readline())
        return process

    return start_subscriber
