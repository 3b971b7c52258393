"""Generates CURVE keys. `persist.protocol.keys` reads them."""

import os
from pathlib import Path

from zmq.auth import create_certificates

from persist.errors import InputError
from persist.system.atomic_file import create_staging_directory


def generate_key_pair(stem: Path) -> tuple[Path, Path]:
    """Writes STEM.key and STEM.key_secret, the latter readable by this user only."""
    public_path = Path(f"{stem}.key")
    secret_path = Path(f"{stem}.key_secret")
    for path in public_path, secret_path:
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and a key is never overwritten; choose another name")
    if not public_path.parent.is_dir():
        raise InputError(f"the directory {public_path.parent} does not exist; create it first")
    with create_staging_directory(secret_path) as staging_directory:
        staged_public, staged_secret = create_certificates(staging_directory, "new")
        os.chmod(staged_secret, 0o600)
        os.rename(staged_secret, secret_path)
        os.rename(staged_public, public_path)
    return public_path, secret_path
