"""The steps that make a block, whatever its output and destination: describe, bind, size, compute.

All work on the one `BlockDescriptor`.
"""

from persist.compute import cpu_jobs, layout, ring
from persist.jit.compiler import compiled
from persist.jit.intrinsics import call_address, copy_bytes, load_acquire
from persist.limits import BUFFER_SLOTS, MIB
from persist.protocol.shm_layout import COPY_BUFFER, OUTPUT_RESULT, WITH_POLARITY
from persist.service.dispatch.tables import BACKEND, BINDING, DispatchTables
from persist.service.store.cursors import NO_RUN, seek_next_run
from persist.service.store.runs import get_run
from persist.service.store.tables import StoreTables

# Tens of milliseconds, which outlasts the time slices of other processes on the GPU.
MAX_SPIN_YIELDS = 64 * ring.YIELDS_WITHOUT_GIL
MAX_SERIAL_COPY_BYTES = MIB // 4  # one core copies what the GPU has written no faster than a socket sends it


@compiled(inline=True)
def describe_next_block(store: StoreTables, dispatch: DispatchTables, reader_index: int) -> bool:
    """Describe the particles or stream end at a reader's cursor, with no payload yet. Returns False at the head."""
    run_number = seek_next_run(store, reader_index)
    if run_number == NO_RUN:
        return False
    state = store.state[0]
    run = get_run(store, run_number)
    block = dispatch.block[0]
    block.sequence = store.readers[reader_index].cursor
    offset = block.sequence - run.sequence
    block.kind = run.kind
    block.stream_index = run.stream_index
    block.first = run.first + offset
    # A block that held the whole store would stall the producers until it was acknowledged.
    block.count = min(run.count - offset, store.streams[run.stream_index].max_credit)
    block.bank_key = run.bank_key
    block.particles_address = state.particles_address + (run.slot + offset) * state.particle_bytes
    block.polarity_address = state.polarity_address + run.slot + offset if run.kind == WITH_POLARITY else 0
    block.payload_bytes = 0
    block.ready_position = 0
    return True


@compiled(inline=True)
def bind_block(dispatch: DispatchTables, binding_index: int) -> bool:
    """Give the block its output. Returns False if Python must first bind that to the block's bank."""
    state = dispatch.state[0]
    block = dispatch.block[0]
    binding = dispatch.bindings[binding_index]
    if (
        not binding.is_bound
        or binding.bank_key != block.bank_key
        or (
            binding.uses_backend
            and load_acquire(state.control, layout.BANK_ADDRESS) != binding.parameters_address
        )
    ):
        state.blocked_on = BINDING
        state.blocked_binding_index = binding_index
        state.blocked_bank_key = block.bank_key
        return False
    block.binding_index = binding_index
    block.output_type = binding.output_type
    block.matrix_count = binding.matrix_count
    return True


@compiled(inline=True)
def size_block(dispatch: DispatchTables, max_bytes: int) -> None:
    """Shorten a bound block to a payload of `max_bytes`, or to one particle."""
    block = dispatch.block[0]
    binding = dispatch.bindings[block.binding_index]
    if block.count * binding.max_row_bytes > max_bytes:
        block.count = max(max_bytes // binding.max_row_bytes, 1)
    if binding.uses_backend:
        block.count = min(block.count, load_acquire(dispatch.state[0].control, layout.BUFFER_ROWS))
    block.payload_bytes = block.count * binding.row_bytes


@compiled()
def submit_particles(
    control: int, particles_address: int, slot: int, count: int, particle_bytes: int
) -> None:
    slots_address = load_acquire(control, layout.SLOTS_ADDRESS)
    copy_bytes(slots_address + slot * particle_bytes, particles_address, count * particle_bytes)
    ring.publish_slots(control, slot, count, particle_bytes // 3)


@compiled(inline=True)
def submit_block(store: StoreTables, dispatch: DispatchTables, slot: int) -> None:
    """Have the backend compute a sized block, into the output rows from `slot` on."""
    control = dispatch.state[0].control
    block = dispatch.block[0]
    submit_particles(control, block.particles_address, slot, block.count, store.state[0].particle_bytes)
    block.slot = slot
    block.ready_position = load_acquire(control, layout.HEAD_POSITION)


@compiled(inline=True)
def wait_for_backend(dispatch: DispatchTables, position: int) -> bool:
    """Returns False if Python must wait instead: to launch a parked kernel, or to check on a slow one."""
    state = dispatch.state[0]
    if ring.is_projected(state.control, position) or ring.spin_until_projected(
        state.control, position, MAX_SPIN_YIELDS
    ):
        return True
    state.blocked_on = BACKEND
    return False


@compiled(nogil=True)
def start_payload(store: StoreTables, dispatch: DispatchTables, binding_index: int, max_bytes: int) -> bool:
    """Bind and size a block that `write_payload` will complete. Returns False, with nothing done, if blocked.

    The backend computes into the copy buffer. The kernel infers pending slots from the newest one, so the ring must
    be drained first, and nothing else may be submitted until it has reached the block's `ready_position`.
    """
    if not bind_block(dispatch, binding_index):
        return False
    uses_backend = dispatch.bindings[binding_index].uses_backend
    head_position = load_acquire(dispatch.state[0].control, layout.HEAD_POSITION)
    if uses_backend and not wait_for_backend(dispatch, head_position):
        return False
    size_block(dispatch, max_bytes)
    if uses_backend:
        submit_block(store, dispatch, COPY_BUFFER * BUFFER_SLOTS)
    return True


@compiled(inline=True)
def copy_staged_result(dispatch: DispatchTables, reader_index: int, target_address: int) -> None:
    reduction = dispatch.reductions[reader_index]
    for part_index in range(reduction.part_count):
        source_address = reduction.part_addresses[part_index]
        size_bytes = reduction.part_sizes[part_index]
        if size_bytes > MAX_SERIAL_COPY_BYTES:
            cpu_jobs.copy_in_parallel(dispatch.state[0].control, target_address, source_address, size_bytes)
        else:
            copy_bytes(target_address, source_address, size_bytes)
        target_address += size_bytes


@compiled(nogil=True)
def write_payload(store: StoreTables, dispatch: DispatchTables, target_address: int) -> None:
    """Write the block's `payload_bytes`. The ring has reached its `ready_position`."""
    block = dispatch.block[0]
    if not block.payload_bytes:
        return
    if block.output_type == OUTPUT_RESULT:
        copy_staged_result(dispatch, block.binding_index, target_address)
        return
    control = dispatch.state[0].control
    binding = dispatch.bindings[block.binding_index]
    itemsize = store.state[0].particle_bytes // 3
    if not binding.uses_backend:
        arguments = (
            control,
            binding.parameters_address,
            block.particles_address,
            target_address,
            block.count,
            binding.row_bytes,
            itemsize,
        )
        call_address(binding.kernel_address, arguments)
        return
    rows_address = (
        load_acquire(control, layout.OUTPUT_ADDRESS) + ring.get_row_offset(control, block.slot) * itemsize
    )
    if block.payload_bytes > MAX_SERIAL_COPY_BYTES:
        cpu_jobs.copy_in_parallel(control, target_address, rows_address, block.payload_bytes)
    else:
        copy_bytes(target_address, rows_address, block.payload_bytes)
