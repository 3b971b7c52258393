"""Selects one of a file's cameras, topics or groups."""

from collections.abc import Collection

from persist.files.input_file import InputFile


def select_stream(file: InputFile, names: Collection[str], requested: str | None) -> str:
    """Returns the name that `requested` equals, or the only one of which it is a part between slashes."""
    if requested is None:
        matches = list(names)
    else:
        matches = [name for name in names if name.strip("/") == requested.strip("/")]
        matches = matches or [name for name in names if f"/{requested.strip('/')}/" in f"/{name}/"]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise file.make_error(
            f"has {len(matches)} event streams: {format_names(matches)}; choose one with --stream"
        )
    raise file.make_error(f"has no event stream {requested!r}; give --stream one of {format_names(names)}")


def format_names(names: Collection[str], max_count: int = 20) -> str:
    listed = ", ".join(repr(name) for name in list(names)[:max_count])
    return listed if len(names) <= max_count else f"{listed} and {len(names) - max_count:,} more"
