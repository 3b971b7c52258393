"""Which addresses a service binds and a client accepts."""

import socket
import stat

import pytest

import persist
from persist.clients import Consumer, Producer
from persist.protocol.address import get_default_address, get_ipc_path
from tests.support.services import assert_round_trip, create_cpu_service


def test_ipc_socket_is_private_and_exclusive(serve):
    address = serve().address
    assert stat.S_IMODE(get_ipc_path(address).stat().st_mode) == 0o600
    with pytest.raises(persist.InputError, match="another service"):
        create_cpu_service(address=address)
    assert_round_trip(address)


def test_ipc_address_never_replaces_regular_file(tmp_path):
    (tmp_path / "data").write_text("original")
    with pytest.raises(persist.InputError, match="not a socket"):
        create_cpu_service(address=f"ipc://{tmp_path}/data")
    assert (tmp_path / "data").read_text() == "original"
    assert not (tmp_path / "data.lock").exists()


def test_ipc_address_never_replaces_listening_socket(tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        with pytest.raises(persist.InputError, match="already listening"):
            create_cpu_service(address=f"ipc://{tmp_path}/s")


def test_default_address_requires_private_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    directory = get_ipc_path(get_default_address()).parent
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    directory.chmod(0o755)
    with pytest.raises(persist.InputError, match="private"):
        get_default_address()


@pytest.mark.parametrize("setting", ["address", "pull", "pub"])
@pytest.mark.parametrize("address", ["tcp://*:*", "tcp://0.0.0.0:*", "tcp://[::]:*"])
def test_non_loopback_address_requires_keys(tmp_path, setting, address):
    with pytest.raises(persist.InputError, match=r"--key.*--insecure"):
        create_cpu_service(**{"address": f"ipc://{tmp_path}/s", setting: address})


@pytest.mark.parametrize(
    "address",
    [
        pytest.param("localhost:5555", id="no scheme"),
        pytest.param("tcp://127.0.0.1", id="no port"),
        pytest.param("tcp://127.0.0.1:99999", id="port out of range"),
        pytest.param("ipc://@persist-test", id="abstract socket"),
        pytest.param("ipc:///" + "x" * 200, id="path too long"),
    ],
)
def test_malformed_address_is_rejected(address):
    with pytest.raises(persist.InputError):
        Producer(address)


@pytest.mark.parametrize("client_class", [Producer, Consumer])
def test_missing_service_raises_unreachable(tmp_path, client_class):
    with pytest.raises(persist.Unreachable, match="persist serve"):
        client_class(f"ipc://{tmp_path}/none", connect_timeout=0.1)
