"""Turns the dispatcher's blocks into frames of the wire protocol. It needs no socket."""

from typing import Annotated, NamedTuple

from persist.data.stream_description import StreamDescription
from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes
from persist.limits import MAX_STREAMS
from persist.protocol import messages
from persist.protocol.shm_layout import FINISHED, WITH_POLARITY
from persist.service.dispatch.blocks import write_payload
from persist.service.dispatch.tables import DispatchTables
from persist.service.records import (
    Record,
    Table,
    Words,
    allocate_table,
    get_address,
    record,
    view_table,
    write_bytes,
)
from persist.service.store.store import Store
from persist.service.store.tables import StoreTables
from persist.service.transports.zeromq.header_templates import (
    MAX_FIELDS,
    TEMPLATE_WORDS,
    build_template,
    write_header,
)

BLOCK_FIELDS = ("sequence", "first", "count", "matrices", "bank", "polarity")
ENDED_FIELDS = ("sequence", "position", "clean")


@record
class FrameHeader(Record):
    """The header of the current block."""

    size_bytes: int
    fields: Annotated[Words, MAX_FIELDS]
    encoded: Annotated[Words, TEMPLATE_WORDS]


@record
class StreamTemplates(Record):
    block: Annotated[Words, TEMPLATE_WORDS]
    ended: Annotated[Words, TEMPLATE_WORDS]


class FrameTables(NamedTuple):
    header: Table[FrameHeader]  # one record
    templates: Table[StreamTemplates]  # by stream index


def create_frame_tables(store: Store) -> FrameTables:
    """Returns tables whose templates follow the descriptions of the store's streams."""
    tables = FrameTables(allocate_table(FrameHeader, 1), allocate_table(StreamTemplates, MAX_STREAMS))
    templates = view_table(StreamTemplates, tables.templates)
    dtype = store.dtype.name

    def update_templates(stream_index: int, description: StreamDescription) -> None:
        producer, t0, sensor, time_unit = description
        block = messages.Block(0, producer, 0, 0, 0, dtype, "", False, t0, sensor, time_unit)
        ended = messages.Ended(0, producer, 0, False)
        write_bytes(templates[stream_index].block, build_template(block, BLOCK_FIELDS))
        write_bytes(templates[stream_index].ended, build_template(ended, ENDED_FIELDS))

    store.description_callbacks.append(update_templates)
    return tables


@compiled(inline=True)
def encode_block_header(dispatch: DispatchTables, frames: FrameTables) -> int:
    """Returns the size of the current block's whole frame."""
    block = dispatch.block[0]
    header = frames.header[0]
    templates = frames.templates[block.stream_index]
    header.fields[0] = block.sequence
    header.fields[1] = block.first
    if block.kind >= FINISHED:
        template_address = get_address(templates.ended)
        header.fields[2] = block.kind == FINISHED
    else:
        template_address = get_address(templates.block)
        header.fields[2] = block.count
        header.fields[3] = block.matrix_count
        header.fields[4] = block.bank_key
        header.fields[5] = block.kind == WITH_POLARITY
    header.size_bytes = write_header(
        template_address, get_address(header.fields), get_address(header.encoded)
    )
    return header.size_bytes + block.payload_bytes + (block.count if block.polarity_address else 0)


@compiled(inline=True)
def write_frame(
    store: StoreTables, dispatch: DispatchTables, frames: FrameTables, frame_address: int
) -> None:
    """Write the encoded header, the payload, and any polarity."""
    block = dispatch.block[0]
    header = frames.header[0]
    copy_bytes(frame_address, get_address(header.encoded), header.size_bytes)
    payload_address = frame_address + header.size_bytes
    write_payload(store, dispatch, payload_address)
    if block.polarity_address:
        copy_bytes(payload_address + block.payload_bytes, block.polarity_address, block.count)
