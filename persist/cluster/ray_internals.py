"""The only user of Ray's private API. Test it before changing the version range in pyproject.toml."""

import os
from typing import Any

_OBJECT_STORE_BYTES = 200 << 20  # small, because banks go through the key-value store


def put_value(namespace: str, key: str, value: bytes) -> None:
    """Write to the head's key-value store, whose entries outlive the process that wrote them."""
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, value, namespace=namespace)


def get_value(namespace: str, key: str) -> bytes:
    from ray.experimental.internal_kv import _internal_kv_get

    value: bytes = _internal_kv_get(key, namespace=namespace)
    return value


def delete_value(namespace: str, key: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(key, namespace=namespace)


def start_node(overrides: dict[str, Any]) -> Any:
    """Start a node on loopback that contacts no other host. Returns Ray's `Node`, which must stay referenced.

    `overrides` are arguments of `RayParams`. With `gcs_address` the node joins that head; otherwise it is one.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # Even with the dashboard and usage reports disabled, the API server queries cloud metadata addresses.
    Node.start_api_server = lambda *arguments, **options: None
    parameters = {
        "node_ip_address": "127.0.0.1",
        "num_cpus": len(os.sched_getaffinity(0)),
        "resources": {"TPU": 0},  # TPU detection also queries a metadata address
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
        "session_name": "session",  # keeps socket paths short
        "min_worker_port": 0,
        "max_worker_port": 0,
        "dashboard_agent_listen_port": 0,
    } | overrides
    is_head = "gcs_address" not in overrides
    if is_head:
        system_config = {"enable_worker_prestart": False, "enable_metrics_collection": False}
        parameters["_system_config"] = system_config | overrides.get("_system_config", {})
    return Node(RayParams(**parameters), head=is_head)
