"""Everything is compiled before the first particle, and only once."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import persist
from tests.support.paths import REPOSITORY_ROOT

# In a fresh process, since other tests have compiled their signatures in this one. numba takes its compiler's
# lock both to compile and to load from its cache, so this sees either, whatever state the cache is in.
# It also goes without the names that conda's Python lacks.
FIRST_PARTICLES = """
import fcntl, mmap, os
for module in (fcntl, mmap, os):
    for name in dir(module):
        if "SEAL" in name or name.startswith(("memfd", "MFD_", "MADV_FREE")):
            delattr(module, name)
import re, sys, threading
import numpy as np, zmq
from numba.core import event
from persist import Engine
from persist.protocol import codec, messages
from persist.clients import Consumer, Producer, set_bank
from persist.options import Options
from persist.data.particles import as_batch
from persist.service import Service, Settings
from tests.support.services import receive_blocks as read
from urllib.request import ProxyHandler, build_opener

backend, dtype, directory = sys.argv[1:]
bank, rows = np.ones((300, 3, 3)), np.ones((6, 3), dtype)
inputs = [
    rows, rows[0], rows[::2], np.asfortranarray(rows), np.broadcast_to(rows[0], (4, 3)), rows.tolist(),
    rows.astype(">f4"), rows.astype(np.int32), np.ones((5000, 3), dtype),
    np.frombuffer(b"." + rows.tobytes(), dtype, offset=1).reshape(-1, 3),
    np.ones(4, [("t", "i8"), ("x", "u2"), ("y", "u2"), ("p", "?")]),
]
settings = Settings(f"ipc://{directory}/s", pull=f"ipc://{directory}/in", metrics=0)

with Engine(bank, backend, dtype) as engine, event.install_recorder("numba:compiler_lock") as recorder:
    for particles in inputs:
        engine.project(particles)
        for copy in True, False:
            list(engine.stream([particles], copy=copy))
    engine.project(rows, copy=False)
    engine.set_bank(bank[:7])
    engine.project(rows[0], copy=False)
assert not recorder.buffer, "the engine compiled late"

with Service(bank, settings, dtype, Options(backend)) as service:
    with event.install_recorder("numba:compiler_lock") as recorder, zmq.Context() as context:
        loop = threading.Thread(target=service.run, daemon=True)
        loop.start()
        for transport in "zmq", "shm":
            at = {"address": service.address, "transport": transport}
            with Consumer(**at) as consumer, Consumer(on_lag="drop", transforms=[1], **at) as viewer:
                with Producer(**at) as producer, context.socket(zmq.PUSH) as plain:
                    for particles in inputs:
                        producer.push(particles)
                        read(consumer, len(as_batch(particles)[0]))
                    viewer.receive(10)
                    set_bank(service.address, 2 * bank)
                    plain.connect(service.pull)
                    plain.send(codec.Encoder().encode(messages.Particles("p", 0, "int32")) + bytes(12))
                    read(consumer, 1)
        metrics = build_opener(ProxyHandler({})).open(f"{service.metrics}/metrics", timeout=10).read().decode()
        assert float(re.search(r"(?m)^persist_particles_delivered_total\\S* (\\S+)", metrics)[1])
        service.stop()
        loop.join()
assert not recorder.buffer, "the service compiled late"
"""

ONE_FUNCTION = """
import logging, numpy as np
logging.basicConfig()
from persist.jit import intrinsics
word = np.array([7])
print(intrinsics.read_word(word.ctypes.data, 0), sum(intrinsics.read_word.stats.cache_hits.values()))
"""


def run_python(script, *arguments, **options):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=110, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_nothing_compiles_after_startup(backend, dtype, tmp_path_factory):
    run_python(FIRST_PARTICLES, backend, dtype, tmp_path_factory.mktemp("s"), cwd=REPOSITORY_ROOT)


WITH_RUNTIME = """
import numpy as np
from persist.jit.cache import Dispatcher

@Dispatcher
def total(count):
    return np.arange(count).cumsum()[-1]

print(total(5), sum(total.stats.cache_hits.values()))
"""


def test_cached_allocating_code_initializes_numba_runtime(tmp_path):
    (tmp_path / "allocates.py").write_text(WITH_RUNTIME)
    assert [run_python("import allocates", cwd=tmp_path).stdout for _ in range(2)] == ["10 0\n", "10 1\n"]


TWO_TYPES = """
import numpy as np
from numba import types
from persist.jit.compiler import compiled, compile_entry_point

@compiled()
def first(numbers):
    return numbers[0]

first_float32 = compile_entry_point(first, types.float32[:])
first_float64 = compile_entry_point(first, types.float64[:])
print(first_float32(np.ones(2, "f4")), first_float64(np.ones(2)))
print(sum(first.stats.cache_hits.values()))
"""


def test_cached_code_with_wrong_signature_is_not_run(tmp_path):
    """Two processes that compile at once can each take the same file for their own signature."""

    def start():
        return run_python(
            "import two", cwd=tmp_path, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        ).stdout

    (tmp_path / "two.py").write_text(TWO_TYPES)
    assert start() == "1.0 1.0\n0\n"
    shutil.copy(*tmp_path.rglob("*.nbc"))
    assert [start(), start()] == ["1.0 1.0\n1\n", "1.0 1.0\n2\n"]


def test_full_cache_directory_warns_once(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    result = run_python(full + ONE_FUNCTION, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert result.stdout == "7 0\n" and result.stderr.count("NUMBA_CACHE_DIR") == 1


def test_read_only_install_uses_user_cache_or_warns(tmp_path):
    package = tmp_path / "persist"
    shutil.copytree(Path(persist.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "jit/__pycache__").touch()  # a file in place of the directory blocks even root
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}

    def start(cache):
        return run_python(ONE_FUNCTION, cwd=tmp_path, env=environment | {"XDG_CACHE_HOME": str(cache)})

    assert [start(tmp_path / "cache").stdout for _ in range(2)] == ["7 0\n", "7 1\n"]
    without = start(package / "jit/__pycache__")
    assert without.stdout == "7 0\n" and without.stderr.count("NUMBA_CACHE_DIR") == 1
