"""`Dispatcher`: owns the dispatcher's tables, and does what its compiled code cannot: binding outputs to banks."""

import threading
import weakref

import numba
from numba import types
from numpy.typing import ArrayLike

from persist.array_types import Array
from persist.compute.bank import Bank
from persist.compute.layout import CLAIMED_COUNT
from persist.compute.projector import Projector
from persist.jit.compiler import compile_entry_point, get_function_address
from persist.limits import MIB
from persist.service.dispatch import blocks, shared_buffers, windows
from persist.service.dispatch.outputs import KERNEL_ARGUMENT_COUNT, PROJECTIONS, Output, Selection
from persist.service.dispatch.reductions.outputs import ReductionOutput
from persist.service.dispatch.reductions.runner import ReductionRunner
from persist.service.dispatch.scheduler import MESSAGE_BLOCK_BYTES
from persist.service.dispatch.tables import (
    BACKEND,
    BINDING_COUNT,
    PAUSED,
    REQUEST_BINDING,
    SHARED_BINDING,
    SHARED_BUFFER,
    Binding,
    BlockDescriptor,
    DispatchState,
    DispatchTables,
    Reduction,
    Subscription,
)
from persist.service.records import allocate_table, view_table
from persist.service.store.store import Store
from persist.service.store.tables import MAX_READERS, VIEWER

REQUEST_BLOCK_BYTES = 4 * MIB  # more than a stream's block, since each request waits for the previous one


class Dispatcher:
    def __init__(self, projector: Projector, store: Store) -> None:
        self.projector = projector
        self._store = store
        self.tables = DispatchTables(
            allocate_table(DispatchState, 1),
            allocate_table(BlockDescriptor, 1),
            allocate_table(Subscription, MAX_READERS),
            allocate_table(Binding, BINDING_COUNT),
            allocate_table(Reduction, MAX_READERS),
        )
        self.block = view_table(BlockDescriptor, self.tables.block)[0]
        self._subscriptions = view_table(Subscription, self.tables.subscriptions)
        self._bindings = view_table(Binding, self.tables.bindings)
        self.state = view_table(DispatchState, self.tables.state)[0]
        self.state.control = projector.ring.control
        self.state.buffer_bytes = projector.ring.output[0].nbytes

        self._outputs: dict[int, Output] = {}  # by reader index, and REQUEST_BINDING
        self._bound_banks: dict[
            int, Bank | None
        ] = {}  # by binding index; keeps alive what compiled code reads
        self._prepared_selections: weakref.WeakSet[Bank] = weakref.WeakSet()
        self._prepare_lock = threading.Lock()  # a backend prepares one bank at a time
        self._is_backend_contended = False  # messages and shared buffers have needed different banks
        self._head_at_tick = 0

        word = types.int64
        self.table_types = store.tables_type, numba.typeof(self.tables)
        self.reductions = ReductionRunner(store, self.tables, self.table_types)
        self._kernel_addresses = {
            output_class: get_function_address(output_class.kernel, *[word] * KERNEL_ARGUMENT_COUNT)
            for output_class in Output.__subclasses__()
        }
        self._start_payload = compile_entry_point(blocks.start_payload, *self.table_types, word, word)
        self._write_payload = compile_entry_point(blocks.write_payload, *self.table_types, word)
        self._acknowledge = compile_entry_point(windows.acknowledge_sequence, *self.table_types, word, word)
        self._has_open_window = compile_entry_point(windows.has_open_message_window, *self.table_types)
        self._get_released_count = compile_entry_point(shared_buffers.get_released_count, *self.table_types)

    # Subscriptions.

    def subscribe(self, reader_index: int, output: Output | ReductionOutput, destination: int) -> None:
        """Start a reader with an empty window."""
        self.unsubscribe(reader_index)
        if isinstance(output, ReductionOutput):
            self.reductions.add_reader(reader_index, output)
        else:
            self._outputs[reader_index] = output
        self._subscriptions[reader_index] = Subscription(output_id=id(output))
        self.set_destination(reader_index, destination)

    def unsubscribe(self, reader_index: int) -> None:
        self.set_destination(reader_index, PAUSED)
        self._outputs.pop(reader_index, None)
        self.reductions.remove_reader(reader_index)
        self._unbind(reader_index)

    def set_destination(self, reader_index: int, destination: int) -> None:
        subscription = self._subscriptions[reader_index]
        if SHARED_BUFFER in (subscription.destination, destination):  # their common output may have changed
            self._unbind(SHARED_BINDING)
            self._is_backend_contended = False
        subscription.destination = destination

    def acknowledge_sequence(self, reader_index: int, sequence: int) -> None:
        self._acknowledge(self._store.tables, self.tables, reader_index, sequence)
        self._store.advance_watermarks()

    def has_open_message_window(self) -> bool:
        """Returns whether a new particle would be sent in a message at once."""
        return bool(self._has_open_window(self._store.tables, self.tables))

    def count_unreleased_rows(self) -> int:
        """Returns how many rows of buffers A and B some blocking reader has yet to acknowledge."""
        released_count = int(self._get_released_count(self._store.tables, self.tables))
        return self.projector.ring.read_word(CLAIMED_COUNT) - released_count

    def tick(self) -> None:
        """Release earlier banks, and move each viewer that is a whole tick behind to the newest block."""
        store = self._store
        for binding_index in list(self._bound_banks):
            if (
                binding_index != SHARED_BINDING
                and self._bindings[binding_index].bank_key != store.state.bank_key
            ):
                self._unbind(binding_index)
        for reader_index in range(store.state.reader_count):
            reader = store.readers[reader_index]
            if reader.role == VIEWER and reader.cursor < self._head_at_tick:
                store.skip_to_latest(
                    reader_index, max(MESSAGE_BLOCK_BYTES // store.banks.current.row_bytes, 1)
                )
        self._head_at_tick = store.state.head
        self.reductions.tick()

    # Requests.

    def start_request(self, output: Output, particles: Array) -> BlockDescriptor:
        """Make a block of the first of some particles that are in no stream, with the current bank.

        The caller keeps `particles` alive, and calls `write_payload` next.
        """
        if self._outputs.get(REQUEST_BINDING) is not output:
            self._outputs[REQUEST_BINDING] = output
            self._unbind(REQUEST_BINDING)
        block = self.block
        block.count = len(particles)
        block.particles_address = particles.ctypes.data
        block.bank_key = self._store.state.bank_key
        block.ready_position = 0
        while not self._start_payload(self._store.tables, self.tables, REQUEST_BINDING, REQUEST_BLOCK_BYTES):
            self.unblock()
        self.projector.wait_for_position(block.ready_position)
        return block

    def write_payload(self, target: Array) -> None:
        self._write_payload(self._store.tables, self.tables, target.ctypes.data)

    # Banks and bindings.

    def prepare_bank(self, matrices: ArrayLike) -> Bank:
        """Validate a bank and copy it to where the backend reads it. Any thread may call this."""
        with self._prepare_lock:
            return self.projector.prepare_bank(matrices)

    def unblock(self) -> None:
        """Remove the cause of the last BLOCKED."""
        state = self.state
        if state.blocked_on == BACKEND:
            self.projector.wait_for_position(self.projector.ring.head_position)
        elif state.blocked_binding_index == SHARED_BINDING:
            self._bind_shared_output(state.blocked_bank_key)
        else:
            self._bind_message_output(state.blocked_binding_index, state.blocked_bank_key)

    def _bind_message_output(self, binding_index: int, bank_key: int) -> None:
        output = self._outputs[binding_index]
        uses_backend = output.prefers_backend and not self.projector.backend.supports_direct_projection
        previous_bank = self.projector.bank
        self._bind(binding_index, output, bank_key, uses_backend)
        if self.projector.bank is not previous_bank:
            self._is_backend_contended = True
            self._unbind(SHARED_BINDING)

    def _bind_shared_output(self, bank_key: int) -> None:
        """All readers get the same rows: their common selection if possible, or else every matrix."""
        outputs = {
            self._outputs[reader_index]
            for reader_index in range(self._store.state.reader_count)
            if self._subscriptions[reader_index].destination == SHARED_BUFFER
        }
        selections = [output for output in outputs if isinstance(output, Selection)]
        can_preselect = (
            len(outputs) == len(selections) == 1
            and selections[0].can_preselect
            and selections[0].matrix_count < self._store.banks.by_key[bank_key].matrix_count
            and not self._is_backend_contended  # switching banks for each block would cost more than it saves
        )
        self._bind(
            SHARED_BINDING, selections[0] if can_preselect else PROJECTIONS, bank_key, uses_backend=True
        )
        binding = self._bindings[SHARED_BINDING]
        for (
            selection
        ) in selections:  # one that repeats matrices is larger than the row that it is gathered from
            binding.max_row_bytes = max(
                binding.max_row_bytes, selection.matrix_count * self._store.particle_bytes
            )

    def _bind(self, binding_index: int, output: Output, bank_key: int, uses_backend: bool) -> None:
        source_bank = self._store.banks.by_key[bank_key]
        matrix_count, row_bytes, bank = output.get_parameters(source_bank)
        if uses_backend and bank is not None and bank is not self.projector.bank:
            if bank is not source_bank and bank not in self._prepared_selections:
                with self._prepare_lock:
                    self.projector.backend.prepare_bank(bank)
                self._prepared_selections.add(bank)
            self.projector.activate_bank(bank)
        self._bindings[binding_index] = Binding(
            is_bound=True,
            bank_key=bank_key,
            output_type=output.output_type,
            kernel_address=self._kernel_addresses[type(output)],
            parameters_address=bank.address if bank else 0,
            uses_backend=uses_backend,
            matrix_count=matrix_count,
            row_bytes=row_bytes,
            max_row_bytes=row_bytes,
        )
        self._bound_banks[binding_index] = bank

    def _unbind(self, binding_index: int) -> None:
        self._bindings[binding_index].is_bound = False
        self._bound_banks.pop(binding_index, None)
