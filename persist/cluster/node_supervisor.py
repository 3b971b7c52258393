"""The script that starts a local Ray node, and leads the session that contains all of the node's processes.

Its argument is a JSON object for `ray_internals.start_node`. It prints the head's address once the node is up.
"""

import json
import os
import sys

from persist.cluster import ray_internals
from persist.cluster.process_sessions import kill_session


def supervise_node() -> None:
    address_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # none of Ray's processes may inherit the pipe, or the parent would not see its end
    node = ray_internals.start_node(json.loads(sys.argv[1]))
    with address_pipe:
        print(node.gcs_address, file=address_pipe)
    # A node that has lost any process is unusable, and Ray's agents and workers would keep running.
    os.wait()
    kill_session(os.getpid())


if __name__ == "__main__":
    supervise_node()
