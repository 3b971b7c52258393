"""The user's cache directory. Its files only save time, so callers ignore any failure to read or write them."""

import os
import tempfile
from pathlib import Path


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "persist")


def store_cache_file(path: Path, content: bytes, max_file_count: int) -> None:
    """Write `path` atomically, and keep only the `max_file_count` most recently modified files with its suffix."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # With this suffix, a temporary file that a crash leaves behind is eventually evicted too.
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=path.suffix, delete=False) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)
    for evicted_path in sorted(path.parent.glob(f"*{path.suffix}"), key=os.path.getmtime)[:-max_file_count]:
        evicted_path.unlink(missing_ok=True)
