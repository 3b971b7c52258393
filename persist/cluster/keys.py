"""A cluster's CURVE keys: one pair for the directory and all shards, and one pair for their clients."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from persist.clients import keygen
from persist.service import Settings


class ClientKeyPaths(NamedTuple):
    """The `key` and `service_key` arguments of a client."""

    key: Path
    service_key: Path


class ServiceKeyData(NamedTuple):
    """The contents of a service's key files, for transfer to another node."""

    secret_key: bytes
    allowed_key: bytes


@dataclass(frozen=True)
class ClusterKeys:
    directory: Path

    def generate_missing_keys(self) -> None:
        self.directory.mkdir(mode=0o700, exist_ok=True)
        for name in ("cluster", "client"):
            if not (self.directory / f"{name}.key_secret").exists():
                keygen.generate_key_pair(self.directory / name)

    @property
    def client_paths(self) -> ClientKeyPaths:
        return ClientKeyPaths(self.directory / "client.key_secret", self.directory / "cluster.key")

    def apply_to_settings(self, settings: Settings) -> Settings:
        """Returns `settings` with the service's key files, for a listener on this machine."""
        return dataclasses.replace(settings, key=self._secret_key_path, allow=(self._allowed_key_path,))

    def read_service_keys(self) -> ServiceKeyData:
        return ServiceKeyData(self._secret_key_path.read_bytes(), self._allowed_key_path.read_bytes())

    @property
    def _secret_key_path(self) -> Path:
        return self.directory / "cluster.key_secret"

    @property
    def _allowed_key_path(self) -> Path:
        return self.directory / "client.key"


@contextlib.contextmanager
def write_temporary_keys(settings: Settings, key_data: ServiceKeyData | None) -> Iterator[Settings]:
    """Yield `settings` with key files that exist only inside the block, in which the sockets must be created."""
    if key_data is None:
        yield settings
        return
    with tempfile.TemporaryDirectory() as directory:
        secret_key_path = Path(directory, "key")
        secret_key_path.write_bytes(key_data.secret_key)
        allowed_key_path = Path(directory, "allowed")
        allowed_key_path.write_bytes(key_data.allowed_key)
        yield dataclasses.replace(settings, key=secret_key_path, allow=(allowed_key_path,))
