"""The host's side of the input ring and the output buffers: claim, fill, publish, wait.

`layout` describes the memory. Compiled functions take `control`, the address of the ring's control words. A
reader's `released_count` says that it has finished with the first so many of the CLAIMED_COUNT slots.
"""

import io
import math
from typing import Any

import numpy as np
from numba import types

from persist.array_types import Array
from persist.compute import cpu_jobs, layout
from persist.compute.bank import Bank
from persist.compute.layout import (
    BUFFER_ROWS,
    CACHE_LINE_WORDS,
    CACHED_COMPLETED_POSITION,
    CLAIMED_COUNT,
    COMPLETED_POSITION,
    CURRENT_FIRST_SLOT,
    CURRENT_USED_SLOTS,
    DOORBELL,
    DOORBELL_FLAGS,
    DOORBELL_NEWEST_SLOT,
    HEAD_POSITION,
    LEASE_ENDED,
    LEASE_QUEUED,
    NEWEST_SLOT,
    NEXT_BANK_PHASE,
    OUTPUT_OFFSET_0,
    OUTPUT_OFFSET_1,
    PREVIOUS_CLAIMED_COUNT,
    PREVIOUS_END_SLOT,
    PREVIOUS_HEAD_POSITION,
    ROW_ELEMENTS,
    SLOTS_ADDRESS,
    SlotRun,
)
from persist.jit import intrinsics
from persist.jit.compiler import compile_entry_point, compiled, get_array_type
from persist.jit.intrinsics import call_address, load_acquire, pointer, store_release, yield_core
from persist.limits import BUFFER_SHIFT, BUFFER_SLOTS
from persist.system.memory import allocate_aligned_array, allocate_shared_array, require_memory

RING_FULL = -1  # returned in place of a slot or a position: nothing was submitted

POLLS_BEFORE_YIELD = 1024
YIELDS_WITHOUT_GIL = 64  # a wait returns to Python, and its signal handlers, about every millisecond
BUFFER_ALIGNMENT_BYTES = 4096

_find_oldest_run = compiled(inline=True)(layout.find_oldest_run)
_compute_row_start = compiled(inline=True)(layout.compute_row_start)


@compiled(inline=True)
def is_projected(control: int, position: int) -> bool:
    """Whether every row before `position` is in host memory."""
    if load_acquire(control, CACHED_COMPLETED_POSITION) >= position:
        return True
    # These acquires pair with the release in `gpu_projection.publish_position`.
    completed = load_acquire(control, COMPLETED_POSITION)
    if completed < position:
        completed = load_acquire(control, COMPLETED_POSITION + CACHE_LINE_WORDS)
        for worker in range(2, load_acquire(control, layout.WORKER_COUNT) + 1):
            completed = min(completed, load_acquire(control, COMPLETED_POSITION + worker * CACHE_LINE_WORDS))
        if completed < position:
            return False
    store_release(control, CACHED_COMPLETED_POSITION, completed)
    return True


@compiled(inline=True)
def is_drained(control: int) -> bool:
    """Whether every announced particle is projected."""
    return is_projected(control, load_acquire(control, HEAD_POSITION))


@compiled(inline=True)
def needs_launch(control: int) -> bool:
    """Whether pending particles wait for `Backend.process_pending`, because no kernel is running or queued."""
    return load_acquire(control, LEASE_ENDED) >= load_acquire(control, LEASE_QUEUED)


@compiled(inline=True)
def get_row_offset(control: int, slot: int) -> int:
    """Return the offset of a slot's row from buffer 0, in elements."""
    element_count = load_acquire(control, ROW_ELEMENTS)
    return _compute_row_start(slot, element_count, load_acquire(control, layout.BUFFER_PITCH))


@compiled(inline=True)
def get_output_offset(control: int, slot: int) -> int:
    """Return the output offset of a slot's buffer, in bytes."""
    return load_acquire(control, OUTPUT_OFFSET_0 + (slot >> BUFFER_SHIFT)) if slot < 2 * BUFFER_SLOTS else 0


@compiled(inline=True)
def _try_switch_buffers(control: int, released_count: int) -> bool:
    """Start filling the other buffer, if it is projected and released."""
    if released_count < load_acquire(control, PREVIOUS_CLAIMED_COUNT):
        return False
    if not is_projected(control, load_acquire(control, PREVIOUS_HEAD_POSITION)):
        return False
    first_slot = load_acquire(control, CURRENT_FIRST_SLOT)
    store_release(control, PREVIOUS_END_SLOT, first_slot + load_acquire(control, CURRENT_USED_SLOTS))
    store_release(control, PREVIOUS_HEAD_POSITION, load_acquire(control, HEAD_POSITION))
    store_release(control, PREVIOUS_CLAIMED_COUNT, load_acquire(control, CLAIMED_COUNT))
    store_release(control, CURRENT_FIRST_SLOT, BUFFER_SLOTS - first_slot)
    store_release(control, CURRENT_USED_SLOTS, 0)
    store_release(control, OUTPUT_OFFSET_0 if first_slot else OUTPUT_OFFSET_1, 0)
    return True


@compiled(inline=True)
def _claim_in_current_buffer(control: int, count: int) -> int:
    used_count = load_acquire(control, CURRENT_USED_SLOTS)
    store_release(control, CURRENT_USED_SLOTS, used_count + count)
    store_release(control, CLAIMED_COUNT, load_acquire(control, CLAIMED_COUNT) + count)
    return load_acquire(control, CURRENT_FIRST_SLOT) + used_count


@compiled(inline=True)
def claim_slots(control: int, count: int, released_count: int) -> int:
    """Claim 1 to BUFFER_ROWS contiguous slots. Returns the first, or RING_FULL."""
    # Switching buffers as early as possible keeps small blocks on the same few pages.
    if not _try_switch_buffers(control, released_count):
        if load_acquire(control, CURRENT_USED_SLOTS) + count > load_acquire(control, BUFFER_ROWS):
            return RING_FULL
        if get_output_offset(control, load_acquire(control, CURRENT_FIRST_SLOT)):
            return RING_FULL
    return _claim_in_current_buffer(control, count)


@compiled(inline=True)
def claim_redirected_slots(
    control: int, count: int, released_count: int, target_offset: int, itemsize: int
) -> int:
    """Like `claim_slots`, for rows that go to `target_offset` in memory from `Backend.register_host_memory`.

    The slots occupy a buffer of their own.
    """
    if not _try_switch_buffers(control, released_count):
        return RING_FULL
    first_slot = load_acquire(control, CURRENT_FIRST_SLOT)
    output_offset = target_offset - get_row_offset(control, first_slot) * itemsize
    store_release(control, OUTPUT_OFFSET_1 if first_slot else OUTPUT_OFFSET_0, output_offset)
    return _claim_in_current_buffer(control, count)


@compiled(inline=True)
def cancel_claim(control: int, count: int) -> None:
    """Undo the last claim, which must be unpublished, so that the pending slots stay contiguous."""
    store_release(control, CURRENT_USED_SLOTS, load_acquire(control, CURRENT_USED_SLOTS) - count)
    store_release(control, CLAIMED_COUNT, load_acquire(control, CLAIMED_COUNT) - count)


@compiled(inline=True)
def ring_doorbell(control: int, slot: int, count: int, itemsize: int) -> None:
    """Announce `count` filled slots to the kernel."""
    head_position = load_acquire(control, HEAD_POSITION) + count
    newest_slot = slot + count - 1
    tag = head_position << 32
    flags = load_acquire(control, PREVIOUS_END_SLOT) | load_acquire(control, NEXT_BANK_PHASE)
    payload_address = load_acquire(control, SLOTS_ADDRESS) + 3 * itemsize * newest_slot
    payload_bytes = 3 * itemsize
    inline_offset = 0
    if load_acquire(control, OUTPUT_OFFSET_0) | load_acquire(control, OUTPUT_OFFSET_1):
        if itemsize == 4 and count == 1 and is_drained(control):
            inline_offset = get_output_offset(control, slot)
        else:
            payload_address = control + 8 * OUTPUT_OFFSET_0
            payload_bytes = 16
            flags |= layout.HAS_OUTPUT_OFFSET
    store_release(control, HEAD_POSITION, head_position)
    store_release(control, NEWEST_SLOT, newest_slot)
    payload = pointer(payload_address, np.uint32(0))
    for index in range(DOORBELL_NEWEST_SLOT):
        value = 0
        if 4 * index < payload_bytes:
            value = int(payload[index])
        elif index >= layout.DOORBELL_INLINE_OFFSET:
            value = inline_offset >> 32 * (index - layout.DOORBELL_INLINE_OFFSET) & layout.LOW_32_BITS
        store_release(control, DOORBELL + index, tag | value)
    store_release(control, DOORBELL + DOORBELL_NEWEST_SLOT, tag | newest_slot)
    store_release(control, DOORBELL + DOORBELL_FLAGS, tag | flags)


@compiled()
def publish_bank(control: int, descriptor: int) -> None:
    """Make the kernel load a bank before the next particle.

    The ring must be drained, so the kernel has seen the doorbell's phase; the next doorbell has the opposite one.
    """
    store_release(control, layout.BANK_DESCRIPTOR, descriptor)
    next_phase = ~load_acquire(control, DOORBELL + DOORBELL_FLAGS) & layout.BANK_PHASE_BIT
    store_release(control, NEXT_BANK_PHASE, next_phase)


@compiled(inline=True)
def project_on_cpu(control: int, slot: int, count: int, itemsize: int) -> None:
    source_address = load_acquire(control, SLOTS_ADDRESS) + 3 * slot * itemsize
    output_address = load_acquire(control, layout.OUTPUT_ADDRESS) + get_output_offset(control, slot)
    target_address = output_address + get_row_offset(control, slot) * itemsize
    cpu_jobs.project_with_active_bank(control, source_address, target_address, count, itemsize)


@compiled(inline=True)
def publish_slots(control: int, slot: int, count: int, itemsize: int) -> None:
    """Submit filled slots. Their rows are ready when HEAD_POSITION, read after this call, is projected."""
    store_release(control, layout.SUBMITTED_COUNT, load_acquire(control, layout.SUBMITTED_COUNT) + count)
    is_for_cpu = count <= load_acquire(control, layout.MAX_CPU_ROWS) and not get_output_offset(control, slot)
    if is_for_cpu and is_drained(control):
        project_on_cpu(control, slot, count, itemsize)
        return
    ring_doorbell(control, slot, count, itemsize)
    launch_callback = load_acquire(control, layout.LAUNCH_CALLBACK)
    if launch_callback:
        call_address(launch_callback, (control,))


@compiled(nogil=True)
def spin_until_projected(control: int, position: int, max_yields: int) -> bool:
    """Whether `position` was projected within `max_yields`. Returns False early if a launch is needed."""
    for _ in range(max_yields):
        for _ in range(POLLS_BEFORE_YIELD):
            if is_projected(control, position):
                return True
            if needs_launch(control):
                return False
        yield_core()
    return False


@compiled()
def submit_to_buffer(control: int, particles: Array, slot: int) -> int:
    """Submit at `slot` without a claim. No buffer may have an output offset.

    Returns the position to wait for, or RING_FULL if the ring is not drained.
    """
    if not is_drained(control):
        return RING_FULL
    slots = pointer(load_acquire(control, SLOTS_ADDRESS), particles.flat[0])
    for index in range(len(particles)):
        for axis in range(3):
            slots[3 * (slot + index) + axis] = particles[index, axis]
    publish_slots(control, slot, len(particles), particles.itemsize)
    return load_acquire(control, HEAD_POSITION)


@compiled()
def get_pending_run(control: int, position: int) -> SlotRun:
    """Return the contiguous run of announced particles that starts at `position`."""
    pending_count = load_acquire(control, HEAD_POSITION) - position
    newest_slot = load_acquire(control, NEWEST_SLOT)
    return _find_oldest_run(pending_count, newest_slot, load_acquire(control, PREVIOUS_END_SLOT))


@compiled(nogil=True)
def project_pending(control: int, itemsize: int) -> None:
    """Project every announced particle on the CPU, in place of a kernel."""
    while load_acquire(control, COMPLETED_POSITION) < load_acquire(control, HEAD_POSITION):
        slot, count = get_pending_run(control, load_acquire(control, COMPLETED_POSITION))
        project_on_cpu(control, slot, count, itemsize)
        store_release(control, COMPLETED_POSITION, load_acquire(control, COMPLETED_POSITION) + count)


class Ring:
    """Owns the control words, the slots and the output buffers.

    A `shared` output is a sealed memory file, `output_file`, which other processes can map read-only.
    """

    def __init__(
        self, dtype: np.dtype[Any], buffer_bytes: int, buffer_count: int, position: int, shared: bool
    ) -> None:
        require_memory(buffer_count * buffer_bytes, "the output buffers", "lower buffer_bytes")
        self.buffer_bytes = buffer_bytes
        pitch_bytes = math.ceil(buffer_bytes / BUFFER_ALIGNMENT_BYTES) * BUFFER_ALIGNMENT_BYTES
        self.pitch = pitch_bytes // dtype.itemsize
        self.words = allocate_aligned_array((layout.CONTROL_WORDS,), np.int64, for_device=True)
        self.slots = allocate_aligned_array((buffer_count * BUFFER_SLOTS, 3), dtype, for_device=True)
        self.output_file: io.FileIO | None = None
        if shared:
            self.output, self.output_file = allocate_shared_array((buffer_count, self.pitch), dtype)
        else:
            self.output = allocate_aligned_array((buffer_count, self.pitch), dtype, for_device=True)
        self.control: int = self.words.ctypes.data
        self._element_count = 0
        self._initialize_words(position)

        int64 = types.int64
        self.submit_to_buffer = compile_entry_point(submit_to_buffer, int64, get_array_type(dtype, 2), int64)
        self.spin_until_projected = compile_entry_point(spin_until_projected, int64, int64, int64)
        self.is_projected = compile_entry_point(is_projected, int64, int64)
        self._read_word = compile_entry_point(intrinsics.read_word, int64, int64)
        self._write_word = compile_entry_point(intrinsics.write_word, int64, int64, int64)

    def _initialize_words(self, position: int) -> None:
        """Plain stores suffice, because no other thread or device sees the words yet."""
        words = self.words
        doorbell = words[DOORBELL : DOORBELL + CACHE_LINE_WORDS].view(np.uint64)
        doorbell[:] = (position & layout.LOW_32_BITS) << 32
        words[COMPLETED_POSITION:LEASE_QUEUED:CACHE_LINE_WORDS] = position
        words[CACHED_COMPLETED_POSITION] = position
        words[HEAD_POSITION] = position
        words[layout.BUFFER_PITCH] = self.pitch
        words[SLOTS_ADDRESS] = self.slots.ctypes.data
        words[layout.OUTPUT_ADDRESS] = self.output.ctypes.data

    def activate_bank(self, bank: Bank) -> None:
        """Divide the buffers into rows for `bank`. The ring must be drained."""
        if bank.element_count != self._element_count:
            self.buffer_rows = min(self.buffer_bytes // bank.row_bytes, BUFFER_SLOTS)
            shape = self.buffer_rows, bank.matrix_count, 3
            self.buffers: list[Array] = [np.ndarray(shape, bank.dtype, buffer) for buffer in self.output]
            self.write_word(BUFFER_ROWS, self.buffer_rows)
            self.write_word(ROW_ELEMENTS, bank.element_count)
            self.write_word(CURRENT_USED_SLOTS, BUFFER_SLOTS)  # rows of two sizes never share a buffer
            self._element_count = bank.element_count
        self.write_word(layout.BANK_ADDRESS, bank.address)
        self.bank = bank  # last, because this reference keeps the previous bank's memory alive

    def read_word(self, index: int) -> int:
        value: int = self._read_word(self.control, index)
        return value

    def write_word(self, index: int, value: int) -> None:
        self._write_word(self.control, index, value)

    @property
    def head_position(self) -> int:
        return self.read_word(HEAD_POSITION)

    def get_progress_count(self) -> int:
        """Return a number that increases whenever the kernel makes progress. Any thread may call this."""
        last_worker = COMPLETED_POSITION + self.read_word(layout.WORKER_COUNT) * CACHE_LINE_WORDS
        return sum(map(self.read_word, (layout.LEASE_STARTED, LEASE_ENDED, COMPLETED_POSITION, last_worker)))
