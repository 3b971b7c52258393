"""Moves a recording's files aside, so that a new recording can take their names."""

import os
from collections.abc import Callable
from pathlib import Path

from persist.system.atomic_file import sync_directory

_MAX_STEM_BYTES = 200  # leaves space for the suffixes within the usual limit of 255 bytes


def keep_earlier_recording(array_path: Path, list_files: Callable[[Path], list[Path]]) -> list[Path]:
    """Renames the files of OUT.npy to those of OUT.earlier-ID.npy, and returns the new paths.

    `list_files` returns every file that an array at a given path may have, in a fixed order.
    """
    while True:
        tag = f"earlier-{os.urandom(4).hex()}"
        new_paths = list_files(_insert_tag(array_path, tag))
        if not any(map(os.path.lexists, new_paths)):
            break
    kept_paths = []
    for path, new_path in zip(list_files(array_path), new_paths, strict=True):
        if not path.is_file():
            continue
        if path.is_symlink() and path.suffix == ".npy":
            # The new array replaces the link's target, which may be on another file system.
            target = path.resolve()
            new_path.symlink_to(target.rename(_insert_tag(target, tag)))
        else:
            path.rename(new_path)
        kept_paths.append(new_path)
    if kept_paths:
        sync_directory(array_path.parent)
    return kept_paths


def _insert_tag(path: Path, tag: str) -> Path:
    stem = os.fsencode(path.name.removesuffix(".npy"))[:_MAX_STEM_BYTES].decode(errors="ignore")
    return path.with_name(f"{stem}.{tag}.npy")
