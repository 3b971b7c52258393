"""Files that release 0.1.0 wrote still open. data/README.md says how each was made."""

import json
import shutil
from unittest.mock import ANY

import numpy as np
import pytest
import zmq.auth

import persist
from persist.clients import Consumer, Producer, set_bank, status
from persist.files import read_bank

from .protocol import RawClient
from .support import (
    BANK,
    DATA_DIRECTORY,
    PARTICLES,
    TIMEOUT_SECONDS,
    assert_array_identical,
    assert_contains,
    compute_bank_version,
    compute_projections,
)

PROJECTIONS = compute_projections(BANK, PARTICLES)
VELOCITY_BANK = np.array(
    [[[1, 0, -vx], [0, 1, -vy], [0, 0, 1]] for vx in (-100, 0, 100) for vy in (0, 50)], np.float64
)
RECOVER_PROGRAM = "import sys, persist.files; print(persist.files.recover(sys.argv[1]))"


@pytest.fixture
def directory(workspace):
    """The working directory, with a copy of the stored files."""
    for path in DATA_DIRECTORY.iterdir():
        copy = shutil.copyfile(path, workspace.directory / path.name)
        copy.chmod(0o600)  # as keygen leaves a secret key; git does not store this mode
    return workspace.directory


def read_index(name):
    return [json.loads(line) for line in (DATA_DIRECTORY / f"{name}.index.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "expected_kinds", "expected_runs"),
    [
        (
            "recording",
            ["particles", "particles", "gap", "file"],
            [PROJECTIONS, compute_projections(BANK, PARTICLES + 1)],
        ),
        ("recording.2", ["particles"], [PROJECTIONS[:, 1:]]),
        ("selection", ["selection", "particles"], [PROJECTIONS[:, [1, 0, 1]]]),
    ],
)
def test_recording_opens_with_index(name, expected_kinds, expected_runs):
    path = DATA_DIRECTORY / f"{name}.npy"
    assert_array_identical(np.load(path), np.concatenate(expected_runs))
    records = read_index(name)
    assert [record["kind"] for record in records] == expected_kinds
    rows = np.load(path, mmap_mode="r")
    runs = [record for record in records if record["kind"] == "particles"]
    for run, expected in zip(runs, expected_runs, strict=True):
        assert_array_identical(rows[run["row"] : run["row"] + run["count"]], expected)


def test_stored_index_names_current_bank_version():
    with persist.Engine(BANK, "cpu") as engine:
        assert read_index("recording")[0]["bank_version"] == engine.bank_version


@pytest.mark.parametrize(("truncated_bytes", "row_count"), [(0, 2), (5, 1)])
def test_interrupted_recording_recovers(workspace, directory, truncated_bytes, row_count):
    (path,) = directory.glob("interrupted.????????.tmp")
    path.write_bytes(path.read_bytes()[: path.stat().st_size - truncated_bytes])
    with pytest.raises(ValueError):
        np.load(path)
    output = workspace.run_python("-c", RECOVER_PROGRAM, path.name).stdout
    (recovered,) = directory.glob("interrupted.partial-*.npy")
    assert directory / output.strip() == recovered
    assert_array_identical(np.load(recovered), PROJECTIONS[:row_count])
    assert not path.exists()


def test_bank_opens_in_python():
    for load in np.load, read_bank:
        assert_array_identical(load(DATA_DIRECTORY / "velocity_bank.npy"), VELOCITY_BANK)


def test_bank_make_reproduces_stored_bank(workspace, directory):
    """The comparison is of bits, because they determine the bank's version."""
    workspace.run_command("bank make --vx=-100:100:100 --vy=0:50:50 -o new.npy")
    assert np.load(directory / "new.npy").tobytes() == np.load(directory / "velocity_bank.npy").tobytes()


def test_bank_opens_in_file_commands(workspace, directory):
    workspace.run_command("project particles.npy --transforms velocity_bank.npy -o out.npy")
    assert_array_identical(np.load(directory / "out.npy"), compute_projections(VELOCITY_BANK, PARTICLES))
    times = np.arange(200) / 2000
    np.save(directory / "events.npy", np.c_[20 + 100 * times, 90 + 50 * times, times])
    result = workspace.run_command("motion events.npy --transforms velocity_bank.npy --sensor 240x180 --json")
    assert_contains(json.loads(result.stdout), {"vx": 100, "vy": 50})


def test_keys_and_bank_open_in_service(workspace, directory):
    """The Python clients are allowed by a file. The raw client reuses the service's pair, from a directory."""
    (directory / "clients").mkdir()
    shutil.copy(directory / "test-only-service.key", directory / "clients")
    service = workspace.start_command(
        "serve --transforms velocity_bank.npy --address tcp://127.0.0.1:0 "
        "--key test-only-service.key_secret --allow test-only-client.key --allow clients"
    )
    address = service.read_line().split()[2].rstrip(",")
    keys = {
        "key": directory / "test-only-client.key_secret",
        "service_key": directory / "test-only-service.key",
    }
    with (
        Consumer(address, transport="zmq", connect_timeout=TIMEOUT_SECONDS, **keys) as consumer,
        Producer(address, transport="zmq", connect_timeout=TIMEOUT_SECONDS, **keys) as producer,
    ):
        producer.push(PARTICLES)
        block = consumer.receive(TIMEOUT_SECONDS)
    assert_array_identical(block.projections, compute_projections(VELOCITY_BANK, PARTICLES))
    assert set_bank(address, BANK, **keys) == compute_bank_version(BANK)

    flags = f"--address {address} --key test-only-client.key_secret --service-key test-only-service.key"
    assert block.bank_version in workspace.run_command(f"bank set velocity_bank.npy {flags}").stdout
    assert status(address, timeout=TIMEOUT_SECONDS, **keys)["bank_version"] == block.bank_version

    public_key, secret_key = zmq.auth.load_certificate(directory / "test-only-service.key_secret")
    service_key, _ = zmq.auth.load_certificate(keys["service_key"])
    client = RawClient(
        workspace,
        address,
        curve_publickey=public_key,
        curve_secretkey=secret_key,
        curve_serverkey=service_key,
    )
    client.send_message("consume")
    client.expect_message("welcome", matrices=6, bank=block.bank_version, sequence=ANY, streams=ANY)
