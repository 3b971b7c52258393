"""Fetch and Project: requests for rows outside any stream, with which a cluster's client aligns its shards."""

import numpy as np

from persist.errors import InputError
from persist.protocol import codec, messages
from persist.service.control.sessions import SessionTable
from persist.service.dispatch.dispatcher import Dispatcher
from persist.service.dispatch.outputs import parse_output
from persist.service.store.store import Store


def handle_fetch(sessions: SessionTable, store: Store, route: bytes, request: messages.Fetch) -> None:
    """Reply with the particles from a sequence number to the end of their run; with none if they are not stored."""
    particles = store.get_particles(request.sequence if request.epoch == sessions.epoch else -1)
    particles = particles[: max(min(request.count, store.shm_credit), 0)]
    sessions.send_frame(route, sessions.encode(messages.Rows(request.ticket, len(particles), 1), particles))


def handle_project(
    sessions: SessionTable,
    store: Store,
    dispatcher: Dispatcher,
    route: bytes,
    request: messages.Project,
    payload: codec.Buffer,
) -> None:
    """Reply with the projections of as many of the particles as one block holds."""
    size_bytes = request.count * store.particle_bytes
    if not 0 < size_bytes <= len(payload):
        raise InputError(
            "a project's payload must begin with `count` particles of the service's type; "
            f"got count={request.count} and {len(payload):,} bytes"
        )
    output = parse_output(request.transforms, memoryview(payload)[size_bytes:])
    output.require_bank_size(store.banks.current)
    particles = np.frombuffer(payload, store.dtype, 3 * request.count).reshape(-1, 3).copy()  # aligns them
    block = dispatcher.start_request(output, particles)
    header = sessions.encode(messages.Rows(request.ticket, block.count, block.matrix_count))
    frame = np.empty(len(header) + block.payload_bytes, np.uint8)
    frame.data[: len(header)] = header
    dispatcher.write_payload(frame[len(header) :])
    sessions.send_frame(route, frame.data)
