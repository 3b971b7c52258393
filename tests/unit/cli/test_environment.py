"""Which options are bound to PERSIST_* variables."""

import re

import pytest

from persist.cli.app import build_root_command
from persist.cli.options import environment
from tests.support.paths import REPOSITORY_ROOT


@pytest.fixture
def variables():
    """Maps (command, flag) to the option's variable, or to None."""
    root = build_root_command()
    environment.bind_variables(root, [])
    return {(command, option.opts[0]): option.envvar for command, option in environment.iterate_options(root)}


def test_every_serve_option_has_variable(variables):
    assert all(variable for (command, _), variable in variables.items() if command == "serve")


def test_manual_lists_every_variable(variables):
    manual = (REPOSITORY_ROOT / "docs/commands.md").read_text()
    assert set(variables.values()) - {None} <= set(re.findall(r"PERSIST_[A-Z_]+", manual))


def test_unsafe_options_have_no_variable_outside_serve(variables):
    bound_flags = {flag for (command, flag), variable in variables.items() if variable and command != "serve"}
    assert bound_flags.isdisjoint({"--output", "--count", "--insecure", "--lossy", "--t0", "--wait"})
    assert variables["push", "--key"] == "PERSIST_CLIENT_KEY"
    assert variables["motion", "--transforms"] is None
