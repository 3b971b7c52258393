"""A client's CURVE keys."""

import os
from typing import NamedTuple

from persist.errors import InputError
from persist.protocol.keys import KeyPath, KeyReader


class CurveKeys(NamedTuple):
    service_public_key: bytes
    public_key: bytes
    secret_key: bytes


def read_curve_keys(key: KeyPath | None, service_key: KeyPath | None) -> CurveKeys | None:
    """Returns None if neither file is given."""
    if key is None and service_key is None:
        return None
    if key is None or service_key is None:
        raise InputError("CURVE needs both this client's key and the service's (--key and --service-key)")
    for name, path in ("key", key), ("service_key", service_key):
        if not isinstance(path, str | os.PathLike):
            # Only the type is shown, since the value may be the secret key itself.
            raise InputError(f"{name} must be the path of a key file, not of type {type(path).__name__}")

    # Imported here, so that clients without keys start sooner.
    from zmq.auth import load_certificate
    from zmq.utils import z85

    reader = KeyReader(load_certificate, z85.decode)
    return CurveKeys(reader.read_public_key(service_key), *reader.read_key_pair(key))
