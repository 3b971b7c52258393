import re
import shlex

import pytest

from persist.files.bank import write_bank
from tests.support.cluster_streams import BANK, GRACE_SECONDS, STORE_MIB
from tests.support.clusters import ClusterHarness, TwoNodeRay, find_free_port


@pytest.fixture(scope="module")
def ray():
    with TwoNodeRay() as ray:
        yield ray


@pytest.fixture(scope="module")
def cluster(ray):
    """Two CPU shards on `ray`, with keys, metrics and small stores."""
    with ClusterHarness(BANK, f"tcp://127.0.0.1:{find_free_port()}", ray.environment) as cluster:
        write_bank(cluster.directory / "bank.npy", BANK, "us")
        flags = ("--store", STORE_MIB, "--grace", GRACE_SECONDS, "--drain", 1, "--metrics", 0)
        result = cluster.run_up("--shards", 2, "--ray-address", ray.address, *flags)
        assert (result.returncode, result.stderr) == (0, "")
        ready_line = f"ready at {cluster.address}, 2 shards, backend cpu, 37 matrices, float64\n"
        assert result.stdout.startswith(ready_line)
        cluster.key_flags = shlex.split(re.search(r"--key .*", result.stdout)[0])
        cluster.key_args = {"key": cluster.key_flags[1], "service_key": cluster.key_flags[3]}
        cluster.metrics_urls = re.findall(r"metrics at (\S+)", result.stdout)
        yield cluster


@pytest.fixture
def find_shard_process(ray, cluster):
    return lambda index: ray.find_listening_process(cluster.get_shard_address(index))
