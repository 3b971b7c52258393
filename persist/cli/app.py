"""Builds the command tree, runs one command, and maps its exceptions to an error line and an exit status."""

import gc
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Annotated, NoReturn, cast

import typer
from typer.core import TyperGroup

from persist.cli import commands
from persist.cli.options import environment
from persist.cli.output import logs
from persist.cli.output.formatting import format_error
from persist.cli.output.terminal import print_stderr, print_stdout, write_stdout
from persist.cli.runtime import signals
from persist.errors import Error

# The modules of `commands`, in the order of `--help`. Each defines a `typer.Typer` named `app`.
COMMAND_NAMES = (
    "demo",
    "project",
    "serve",
    "push",
    "subscribe",
    "status",
    "motion",
    "view",
    "doctor",
    "keygen",
    "bank",
    "cluster",
)


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit. An expected error is printed as one line."""
    signals.install_handlers()
    logs.add_stderr_handler()
    # No command uses BLAS threads, which NumPy would start at import and leave spinning on every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    exit_status = _run_command(sys.argv[1:])
    with suppress(Error):
        write_stdout("")  # discards help text that could not be written, so the flush at exit succeeds
    gc.freeze()  # interpreter shutdown would otherwise scan every imported object several times
    sys.exit(exit_status)


def build_root_command(command_names: Iterable[str] = COMMAND_NAMES) -> TyperGroup:
    """Returns the `persist` group with the given commands. Only their modules are imported."""
    app = typer.Typer(
        help="Multiply a stream of [x, y, t] particles by a bank of 3x3 matrices.",
        callback=_declare_root_options,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in command_names:
        app.add_typer(import_module(f"{commands.__name__}.{name}").app)
    return cast(TyperGroup, typer.main.get_command(app))


def _run_command(arguments: list[str]) -> int | None:
    """Returns the exit status, as `sys.exit` takes it."""
    if arguments in ([], ["bank"], ["cluster"]):
        arguments = [*arguments, "--help"]
    variables_by_flag: dict[str, str] = {}
    try:
        with signals.attribute_errors_to_interrupt():
            root = build_root_command(arguments[:1] if arguments[0] in COMMAND_NAMES else COMMAND_NAMES)
            variables_by_flag = environment.bind_variables(root, arguments)
            return cast(int | None, root(arguments, prog_name="persist", standalone_mode=False))
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command_path = context.command_path if context else "persist"
        message = " ".join(error.format_message().split()).rstrip(".")
        message = environment.append_variable_notes(message, variables_by_flag)
        print_stderr(f"error: {message} (see `{command_path} --help`)")
        return error.exit_code
    except (Error, OSError, MemoryError) as error:
        print_stderr(f"error: {environment.append_variable_notes(format_error(error), variables_by_flag)}")
        return 1
    except signals.Interrupted as interruption:
        print_stderr(format_error(interruption))
        return 128 + interruption.signal_number


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_stdout(f"persist {version('persist-gpu')}")
        raise typer.Exit


def _declare_root_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass
