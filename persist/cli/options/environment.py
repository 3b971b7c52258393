"""Binds options to PERSIST_* variables. The command line takes precedence, and an empty variable is unset.

An exported variable reaches every later command. So, except in `serve`, an option has a variable only if it
means the same in every command, and never if it names an output, limits a run, or disables a safeguard.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from typer.core import TyperGroup, TyperOption

_FLAGS_OF_ALL_COMMANDS = {
    "--address",
    "--backend",
    "--dtype",
    "--lease",
    "--log-level",
    "--max-sms",
    "--pause",
    "--ray-address",
    "--service-key",
    "--transport",
}
_EXTRA_FLAGS_BY_COMMAND = {
    "project": {"--transforms"},
    "cluster up": {
        "--drain",
        "--grace",
        "--idle",
        "--keys",
        "--metrics",
        "--shards",
        "--store",
        "--transforms",
    },
}


def iterate_options(group: TyperGroup) -> Iterator[tuple[str, TyperOption]]:
    """Yield every option under `group` with the full name of its command, such as "cluster up"."""
    for name, command in group.commands.items():
        if isinstance(command, TyperGroup):
            yield from ((f"{name} {subcommand}", option) for subcommand, option in iterate_options(command))
        else:
            yield from ((name, option) for option in command.params if isinstance(option, TyperOption))


def bind_variables(root: TyperGroup, arguments: Sequence[str]) -> dict[str, str]:
    """Set each option's `envvar`. Returns the variables that supply a value to this invocation, by flag."""
    explicit_flags = {argument.partition("=")[0] for argument in arguments}
    variables_by_flag = {}
    for command_name, option in iterate_options(root):
        flag = option.opts[0]
        # typer names an option's variable in its errors, which would mislead about an explicit flag.
        is_explicit = not explicit_flags.isdisjoint([*option.opts, *option.secondary_opts])
        variable = None if is_explicit else _get_variable_name(command_name, flag)
        option.envvar = variable
        command_words = command_name.split()
        if variable and os.environ.get(variable) and command_words == arguments[: len(command_words)]:
            variables_by_flag[flag] = variable
    return variables_by_flag


def append_variable_notes(message: str, variables_by_flag: Mapping[str, str]) -> str:
    """Name each variable whose flag or value the error `message` mentions, since the user did not type it."""
    notes = []
    for flag, variable in variables_by_flag.items():
        value = os.environ[variable]
        values = value.split(os.pathsep) if flag == "--allow" else [value]
        terms = [flag, f"the {flag.removeprefix('--')}", *values, *map(os.path.normpath, values)]
        pattern = "|".join(re.escape(term) for term in terms if term)
        if re.search(rf"(?<![\w.-])({pattern})(?![\w.-])", message) and variable not in message:
            notes.append(f"{flag} comes from {variable}")
    return "; ".join([message, *notes])


def _get_variable_name(command_name: str, flag: str) -> str | None:
    extra_flags = _EXTRA_FLAGS_BY_COMMAND.get(command_name, ())
    if command_name == "serve" or flag in _FLAGS_OF_ALL_COMMANDS or flag in extra_flags:
        return "PERSIST_" + flag.removeprefix("--").replace("-", "_").upper()
    if flag == "--key":
        return "PERSIST_CLIENT_KEY"  # PERSIST_KEY is the service's secret key
    return None
