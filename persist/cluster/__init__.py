"""Services on ranges of one bank, placed and restarted by Ray. Importing this package does not load Ray."""

from persist.cluster.lifecycle import RunningCluster, find_client_keys, start_cluster, stop_cluster
from persist.cluster.placement import ClusterConfig
from persist.cluster.state import StateDirectory

__all__ = [
    "ClusterConfig",
    "RunningCluster",
    "StateDirectory",
    "find_client_keys",
    "start_cluster",
    "stop_cluster",
]
