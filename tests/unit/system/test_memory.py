"""Memory limits of cgroups, and kernels without the write seal."""

import errno
from unittest import mock

import pytest

import persist
from persist.limits import MIB
from persist.system import memory

V2_MOUNT = "30 1 0:26 {root} {path} rw shared:4 - cgroup2 cgroup2 rw"
V1_MOUNT = "31 1 0:27 {root} {path} rw - cgroup cgroup rw,memory"


@pytest.mark.parametrize("limited_directory", ["", "slice", "slice/job"])
@pytest.mark.parametrize("mount_root", ["/", "/container"])
@pytest.mark.parametrize(
    ("membership", "mount", "limit_file", "unlimited", "stat"),
    [
        ("0::", V2_MOUNT, "memory.max", "max", "anon {0}\nfile 999999\nshmem {0}\n"),
        (
            "4:memory:",
            V1_MOUNT,
            "memory.limit_in_bytes",
            2**63 - 4096,
            "rss 9\ntotal_rss {0}\ntotal_shmem {0}\n",
        ),
    ],
    ids=["v2", "v1"],
)
def test_limit_of_own_cgroup_or_ancestor_applies(
    tmp_path, monkeypatch, limited_directory, mount_root, membership, mount, limit_file, unlimited, stat
):
    cgroups = tmp_path / "cgroup"
    for name in ("", "slice", "slice/job", "slice/sibling"):
        limit = {limited_directory: 100 * MIB, "slice/sibling": MIB}.get(name, unlimited)
        (cgroups / name).mkdir()
        (cgroups / name / limit_file).write_text(f"{limit}\n")
        (cgroups / name / "memory.stat").write_text(stat.format(10 * MIB))
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text(f"7:cpu:/other\n{membership}{mount_root.rstrip('/')}/slice/job\n")
    (tmp_path / "self/mountinfo").write_text(mount.format(root=mount_root, path=cgroups) + "\n")
    (tmp_path / "meminfo").write_text("MemFree: 1024 kB\nMemAvailable: 1048576 kB\n")
    monkeypatch.setattr(memory, "PROCFS", tmp_path)
    assert memory.get_available_memory() == 80 * MIB
    with pytest.raises(persist.InputError, match="81 MiB, but only 80 MiB"):
        memory.require_memory(81 * MIB, "the result", "use less")
    (tmp_path / "self/cgroup").unlink()
    assert memory.get_available_memory() == 1024 * MIB


def test_missing_write_seal_names_required_linux_version(monkeypatch):
    monkeypatch.setattr("fcntl.fcntl", mock.Mock(side_effect=OSError(errno.EINVAL, "Invalid argument")))
    with pytest.raises(persist.Error, match=r"Linux 5\.1 or newer"):
        memory.allocate_shared_array((8,), "u1")
