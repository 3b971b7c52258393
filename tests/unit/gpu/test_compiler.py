"""The kernel cache's key and eviction."""

import os

import pytest

from persist.gpu import compiler


@pytest.fixture
def is_cached(tmp_path, monkeypatch):
    """Returns a function that requests a cubin, and reports whether it came from the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "assemble_ptx", lambda ptx, capability: ptx.encode())
    monkeypatch.setattr(compiler, "get_compiler_versions", lambda: "1")

    def request(name="a", module_name="persist.compute.backends", capability=(9, 0), driver_version=12080):
        compilations = []

        def generate_ptx():
            compilations.append(name)
            return name

        cubin = compiler.get_cached_cubin(module_name, name, generate_ptx, capability, driver_version)
        assert cubin == name.encode()
        return not compilations

    return request


def test_key_includes_package_capability_driver_and_compiler(is_cached, monkeypatch):
    assert [is_cached(), is_cached()] == [False, True]
    assert not is_cached(module_name="persist.motion.backends")
    assert not is_cached(capability=(7, 5))
    assert not is_cached(driver_version=13000)
    monkeypatch.setattr(compiler, "get_compiler_versions", lambda: "2")
    assert not is_cached()


def test_least_recently_used_entry_is_evicted(is_cached, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "MAX_CACHED_CUBINS", 2)
    for mtime, name in enumerate("ab"):
        is_cached(name)
        os.utime(*tmp_path.glob(f"persist/{name}-*"), (mtime, mtime))
    assert [is_cached("a"), is_cached("c")] == [True, False]
    assert sorted(path.name[0] for path in (tmp_path / "persist").iterdir()) == ["a", "c"]


def test_compiler_versions_name_numba_cuda_and_the_linker():
    numba_cuda = pytest.importorskip("numba_cuda")
    assert f"numba-cuda {numba_cuda.__version__}" in compiler.get_compiler_versions()
    assert "nvjitlink (1" in compiler.get_compiler_versions()
