import pytest

from persist.files.decoding import fixed_records


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture(params=[56, 1 << 18], ids=["small blocks", "one block"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(fixed_records, "BLOCK_BYTES", request.param)
