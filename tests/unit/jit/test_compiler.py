"""The source digest, which keeps stale machine code from being loaded."""

import shutil

from persist.jit import cache, compiler

COMPILED_CODE_MARKERS = ("@compiled", "device_function", "compile_ptx(")


def test_edit_in_any_package_with_compiled_code_changes_its_digest(tmp_path, monkeypatch):
    root = tmp_path / "persist"
    shutil.copytree(compiler._PACKAGE_ROOT, root, ignore=shutil.ignore_patterns("__pycache__"))
    paths = [path for path in root.rglob("*.py") if any(map(path.read_text().count, COMPILED_CODE_MARKERS))]
    (root / "service").rename(tmp_path / "service")
    (root / "service").symlink_to(tmp_path / "service")  # as in the repository
    monkeypatch.setattr(compiler, "_PACKAGE_ROOT", root)
    monkeypatch.setattr(compiler, "_hash_sources", compiler._hash_sources.__wrapped__)

    def changes_digest(path, module_name):
        digest = compiler.compute_source_digest(module_name)
        path.write_text(path.read_text() + "# edited\n")
        return compiler.compute_source_digest(module_name) != digest

    packages = set()
    for path in {path.parent: path for path in paths}.values():
        package = path.relative_to(root).parts[0]
        packages.add(package)
        assert changes_digest(path, f"persist.{package}.module"), path
    assert packages >= {"compute", "engine", "gpu", "jit", "motion", "service"}
    for package in packages:
        for dependency in ("limits.py", "protocol/shm_layout.py", "compute/kernels/cpu_projection.py"):
            assert changes_digest(root / dependency, f"persist.{package}.module"), (package, dependency)
    assert not changes_digest(root / "cli/__init__.py", "persist.compute.ring")


def test_saving_removes_cache_files_of_other_digests(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path))

    def get_answer():
        return 42

    cache_directory = cache._open_cache(get_answer).cache_path
    stale_names = [f"ring.is_drained_{'0' * 16}-7.py314{suffix}" for suffix in (".nbi", ".1.nbc")]
    for name in (*stale_names, "other.function-7.py314.nbi"):
        (tmp_path / cache_directory / name).touch()
    assert compiler.compiled()(get_answer)() == 42
    names = {path.name for path in (tmp_path / cache_directory).iterdir()}
    assert names.isdisjoint(stale_names)
    assert "other.function-7.py314.nbi" in names
    assert sum("get_answer" in name for name in names) == 2
