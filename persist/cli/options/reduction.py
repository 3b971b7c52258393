"""`--reduce`, which is written as the Python call that makes the reduction. Only literals are evaluated."""

import ast
import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from persist.errors import InputError

if TYPE_CHECKING:
    from persist.reductions import Reduction

EXAMPLES = '"nearest(k=3)", "gate(-1, 1)" or "histogram((240, 180), [(0, 240), (0, 180)], window_size=30000)"'
_NAMED_VALUES = {
    "inf": math.inf,
    "true": True,
    "false": False,
    "peak": "peak",
    "sum_of_squares": "sum_of_squares",
}

Reduce = Annotated[
    str | None,
    typer.Option("--reduce", metavar="CALL", help=f"Write this reduction's results, such as {EXAMPLES}."),
]


class _SubstituteNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_NAMED_VALUES[node.id]) if node.id in _NAMED_VALUES else node  # type: ignore[arg-type]


def parse_reduction(text: str) -> "Reduction":
    """`offsets` may be the quoted path of a .npy file."""
    from persist.reductions import Gate, Histogram, Nearest

    kinds = {kind.__name__.lower(): kind for kind in (Nearest, Gate, Histogram)}
    name, parenthesis, rest = text.strip().partition("(")
    try:
        kind = kinds[name.strip().lower()]
        call = _SubstituteNames().visit(ast.parse(f"call({rest if parenthesis else ')'}", mode="eval")).body
        if not isinstance(call.func, ast.Name):
            raise ValueError
        arguments = [ast.literal_eval(argument) for argument in call.args]
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (KeyError, SyntaxError, ValueError, TypeError, AttributeError):
        raise InputError(
            f"--reduce {text!r} is not a reduction; write a call such as {EXAMPLES}, with any path in quotes"
        ) from None
    if isinstance(keywords.get("offsets"), str):
        keywords["offsets"] = _load_offsets(keywords["offsets"])
    try:
        return kind(*arguments, **keywords)
    except (InputError, TypeError) as error:
        raise InputError(f"--reduce: {str(error).replace('.__init__', '')}") from None


def _load_offsets(path: str) -> Any:
    import numpy as np

    try:
        return np.load(path)
    except (ValueError, EOFError):
        raise InputError(f"--reduce: offsets={path!r} is not a .npy file of numbers") from None
