"""Compiles functions for the CPU, and obtains their entry points."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from numba import types

from persist.jit.cache import DIGEST_LENGTH, Dispatcher

_PACKAGE_ROOT = Path(__file__).parent.parent
# No compiled code outside one of these packages can use it: the contracts in .importlinter ensure that.
_TOP_LAYER_PACKAGES = frozenset({"cli", "clients", "cluster", "engine", "files", "motion", "service"})


def compute_source_digest(module_name: str) -> str:
    """Return a hash of every source file that compiled code in the module `module_name` may depend on."""
    return _hash_sources(_PACKAGE_ROOT, module_name.removeprefix("persist.").partition(".")[0])


@functools.cache
def _hash_sources(root: Path, subpackage: str) -> str:
    digest = hashlib.sha256()
    for entry in sorted(root.iterdir()):
        if entry.name == subpackage or entry.name not in _TOP_LAYER_PACKAGES:
            # `rglob` does not descend into a symbolic link, such as `service`, unless it starts there.
            for path in [entry] if entry.suffix == ".py" else sorted(entry.rglob("*.py")):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:DIGEST_LENGTH]


def compiled[F: Callable[..., Any]](
    *, nogil: bool = False, inline: bool = False, by_address: bool = False
) -> Callable[[F], F]:
    """Like `njit`, cached on disk, for code that allocates nothing and so needs no reference counts.

    `by_address` also generates a C entry point, for `get_function_address`.
    """

    def decorate(function: F) -> F:
        # numba's cache detects edits only in the function's own file, and names its files after `__qualname__`.
        function.__qualname__ += f"_{compute_source_digest(function.__module__)}"
        options = {"nogil": nogil, "forceinline": inline, "no_cfunc_wrapper": not by_address}
        return cast(F, Dispatcher(function, error_model="numpy", _nrt=False, **options))

    return decorate


def compile_entry_point(function: Any, *arguments: Any) -> Callable[..., Any]:
    """Compile now, and skip numba's dispatch on each call. The caller must pass exactly these types."""
    return cast(Callable[..., Any], function.compile(arguments))


def get_function_address(function: Any, *arguments: Any) -> int:
    """Compile a function that is `by_address` now, for `call_address`. Its callers then need no copy of it."""
    function.compile(arguments)
    result = function.overloads[arguments]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))


def get_array_type(dtype: Any, dimensions: int) -> Any:
    """Return the numba type that accepts every array of `dtype`, whatever its strides or flags."""
    return types.Array(numba.from_dtype(dtype), dimensions, "A", readonly=True)
