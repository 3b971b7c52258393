"""Clients of a persist service. They load neither numba nor CUDA."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from persist.clients.admin.bank import set_bank
    from persist.clients.admin.status import status
    from persist.clients.aio import AsyncConsumer, AsyncProducer
    from persist.clients.block import Block
    from persist.clients.consumer import Consumer
    from persist.clients.producer import Producer

__all__ = ["AsyncConsumer", "AsyncProducer", "Block", "Consumer", "Producer", "set_bank", "status"]

# Imported on first use: most of these load NumPy, which `persist status` and `persist keygen` do not need.
_EXPORT_MODULES = {
    "AsyncConsumer": "persist.clients.aio",
    "AsyncProducer": "persist.clients.aio",
    "Block": "persist.clients.block",
    "Consumer": "persist.clients.consumer",
    "Producer": "persist.clients.producer",
    "set_bank": "persist.clients.admin.bank",
    "status": "persist.clients.admin.status",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'persist.clients' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORT_MODULES[name]), name)
