"""How shards are fitted to Ray's resources."""

import pytest

import persist
from persist.cluster.placement import ClusterConfig, compute_placement, derive_shard_settings
from persist.options import Options
from persist.service import Settings

GPU_NODE = {"CPU": 16, "GPU": 4}
CPU_NODE = {"CPU": 16}


def test_default_is_one_shard_per_gpu():
    placement = compute_placement(ClusterConfig(), 10, GPU_NODE, GPU_NODE)
    assert (placement.resource, placement.options.backend) == ("GPU", "auto")
    assert placement.matrix_ranges == [range(2), range(2, 5), range(5, 7), range(7, 10)]


@pytest.mark.parametrize(("backend", "resources"), [("cpu", GPU_NODE), ("auto", CPU_NODE)])
def test_cpu_shards_share_cores(backend, resources):
    placement = compute_placement(ClusterConfig(2, options=Options(backend)), 10, resources, resources)
    assert (placement.resource, placement.options.backend, placement.options.threads) == ("CPU", "cpu", 8)


def test_too_few_free_gpus_is_rejected():
    with pytest.raises(persist.InputError, match="need 2, but Ray has 1 free; give fewer"):
        compute_placement(ClusterConfig(2), 10, GPU_NODE, GPU_NODE | {"GPU": 1})


def test_gpu_backend_without_gpus_is_rejected():
    expected_message = "needs a GPU, so these need 1, but Ray has 0; use --backend cpu"
    with pytest.raises(persist.InputError, match=expected_message):
        compute_placement(ClusterConfig(options=Options("gpu")), 10, CPU_NODE, CPU_NODE)


@pytest.mark.parametrize(
    ("metrics", "expected"), [(9000, "127.0.0.1:9003"), (0, "127.0.0.1:0"), (None, None)]
)
def test_metrics_port_is_offset_by_shard_index(metrics, expected):
    assert derive_shard_settings(Settings(metrics=metrics), 3).metrics == expected
