"""numba's dispatcher and disk cache, modified for faster startup. No other module uses those internals."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.caching import CompileResultCacheImpl, FunctionCache, NullCache
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys

log = logging.getLogger("persist")

DIGEST_LENGTH = 16  # hexadecimal digits of the source digest that `compiled` appends to a function's name
_CACHE_FILE_NAME = re.compile(rf"_([0-9a-f]{{{DIGEST_LENGTH}}})-\d+\.py\w+(?:\.\d+\.nbc|\.nbi)$")


class _CacheImpl(CompileResultCacheImpl):  # type: ignore[misc]
    def reduce(self, result: Any) -> Any:
        """An environment holds a function's Python objects. Loading even an empty one imports its module."""
        *payload, environments = super().reduce(result)
        needed = (
            environment
            for environment in environments
            if environment.consts or not environment.globals["__name__"].startswith("numba.")
        )
        return *payload, tuple(needed)

    def rebuild(self, target_context: Any, payload: Any) -> Any:
        _, _, (machine_code, _) = payload[0]
        if b"NRT_" in machine_code:  # numba's runtime is compiled at each start, so only on demand
            rtsys.initialize(target_context)
        return super().rebuild(target_context, payload)


class _Cache(FunctionCache):  # type: ignore[misc]
    _impl_class = _CacheImpl

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """The base method would first import all of numba's implementations, and SciPy."""
        result = self._load_overload(sig, target_context)
        # Processes that compile at once can both choose the same file name for different signatures.
        return result if result and result.signature.args == tuple(sig) else None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except OSError:  # a full disk
            _warn_cache_unwritable()
        else:
            if match := _CACHE_FILE_NAME.search(f"{self._impl.filename_base}.nbi"):
                _remove_stale_files(self.cache_path, match[1])


@functools.cache
def _remove_stale_files(directory: str, current_digest: str) -> None:
    """A cache directory serves one source directory, so files with another digest are from older sources."""
    with contextlib.suppress(OSError):
        for name in os.listdir(directory):
            if (match := _CACHE_FILE_NAME.search(name)) and match[1] != current_digest:
                with contextlib.suppress(FileNotFoundError):  # another process removed it
                    os.unlink(os.path.join(directory, name))


class Dispatcher(CPUDispatcher):  # type: ignore[misc]
    _cache: Any

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        super().__init__(function, locals={}, targetoptions={"nopython": True} | options)

    def compile(self, sig: Any) -> Any:
        """Opening a cache probes its directory with a temporary file, so that is deferred to the first use."""
        if isinstance(self._cache, NullCache):
            self._cache = _open_cache(self.py_func)
        return super().compile(sig)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """numba would recompile a callee, and all of its callees, for each constant that it is passed."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


def _open_cache(function: Callable[..., Any]) -> Any:
    try:
        return _Cache(function)
    except RuntimeError:  # neither the package nor the home directory can be written
        _warn_cache_unwritable()
        return NullCache()


@functools.cache
def _warn_cache_unwritable() -> None:
    log.warning(
        "compiled code cannot be cached, so every start is slow; set NUMBA_CACHE_DIR to a writable directory"
    )
