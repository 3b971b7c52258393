"""Reads CURVE keys from ZeroMQ's certificate files."""

import os
import stat
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from persist.errors import InputError

KeyPath = str | os.PathLike[str]

KEY_BYTES = 32
MAX_KEY_FILE_BYTES = 1 << 16


class KeyReader(NamedTuple):
    """Takes pyzmq's `load_certificate` and `z85.decode`, so that this package does not import pyzmq."""

    load: Callable[[KeyPath], tuple[bytes, bytes | None]]
    decode: Callable[[bytes], bytes]

    def read_public_key(self, path: KeyPath) -> bytes:
        return self._read(path)[0]

    def read_key_pair(self, path: KeyPath) -> tuple[bytes, bytes]:
        public, secret = self._read(path)
        if secret is None:
            raise InputError(f"{path} holds only a public key; give the .key_secret file")
        return public, secret

    def read_allowed_keys(self, paths: Iterable[Path]) -> set[bytes]:
        """Returns the public keys in these files, and in the .key files of these directories."""
        allowed = set()
        for path in map(Path, paths):
            files = sorted(path.glob("*.key")) if path.is_dir() else [path]
            if not files:
                raise InputError(f"{path} holds no .key file, so no client could connect")
            allowed |= {self.read_public_key(file) for file in files}
        return allowed

    def _read(self, path: KeyPath) -> tuple[bytes, bytes | None]:
        try:
            metadata = Path(path).stat()
            # `load` reads the whole file, which must therefore be finite and small.
            if metadata.st_size <= MAX_KEY_FILE_BYTES and not stat.S_ISCHR(metadata.st_mode):
                keys = self.load(path)
                if all(key is None or len(self.decode(key)) == KEY_BYTES for key in keys):
                    return keys
        except OSError as error:
            raise InputError(f"cannot read the key {path}: {error.strerror or 'it is not a file'}") from None
        except (ValueError, LookupError, struct.error):
            pass
        raise InputError(f"{path} is not a key file; make one with `persist keygen`")
