"""The service: producers in, consumers out, and one projector between them."""

from typing import TYPE_CHECKING, Any

from persist.service.settings import Settings

if TYPE_CHECKING:
    from persist.service.server import Service

__all__ = ["Service", "Settings"]


def __getattr__(name: str) -> Any:
    if name == "Service":  # it loads numba
        from persist.service.server import Service

        return Service
    raise AttributeError(f"module 'persist.service' has no attribute {name!r}")
