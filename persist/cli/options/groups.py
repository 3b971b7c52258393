"""Option groups: options that several commands share, declared once as the parameters of a factory function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter whose default is a function with that function's parameters.

    `command` receives the function with its arguments bound, and calls it after its own validation.
    """
    exposed_parameters: list[inspect.Parameter] = []
    factories: dict[str, Callable[..., object]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if inspect.isfunction(parameter.default):
            factories[name] = parameter.default
            exposed_parameters += inspect.signature(parameter.default).parameters.values()
        else:
            exposed_parameters.append(parameter)

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, factory in factories.items():
            group_arguments = {
                option: arguments.pop(option) for option in inspect.signature(factory).parameters
            }
            arguments[name] = functools.partial(factory, **group_arguments)
        command(**arguments)

    run_command.__signature__ = inspect.Signature(exposed_parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in exposed_parameters}
    return run_command
