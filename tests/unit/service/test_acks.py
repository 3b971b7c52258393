"""Which producers the service acknowledges, and the work that takes."""

from persist.protocol import codec, messages
from tests.support.in_process_service import InProcessService
from tests.support.oracle import make_particles
from tests.support.raw_peers import encode_message, encode_produce


def test_python_handles_only_producer_whose_positions_changed(monkeypatch):
    service = InProcessService()
    connections = [service.connect() for _ in range(20)]
    for number, connection in enumerate(connections):
        connection.to_service.extend([encode_produce(f"p{number}"), encode_message(messages.Sync())])
        connection.deliver()
        connection.to_client.clear()
    service.advance_time(0.01)

    producers = service.control.producers
    get_positions = producers.get_positions
    handled_names = []

    def record_get_positions(producer):
        handled_names.append(producer.name)
        return get_positions(producer)

    monkeypatch.setattr(producers, "get_positions", record_get_positions)
    connections[7].to_service.append(encode_message(messages.Push(0, 3, False), make_particles(0, 3)))
    connections[7].deliver()
    assert handled_names == ["p7"]
    (frame,) = connections[7].to_client
    assert codec.decode_message(frame, 1 << 16)[0].accepted == 3
