"""The `persist` command.

Each command imports its libraries when it runs, so that `--help` loads neither NumPy, numba nor CUDA, and
the client commands load neither numba nor CUDA.
"""

from persist.cli.app import main

__all__ = ["main"]
