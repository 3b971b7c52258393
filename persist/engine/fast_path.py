"""The engine's compiled calls. Each takes the caller's array as far as it can without returning to Python.

They take an input `descriptor` from `compute.conversion`, and Python objects by their `id`. A result of None or
DECLINED means that nothing was done.
"""

from typing import Any

from persist.compute import conversion, cpu_jobs, ring
from persist.compute.conversion import CONTROL, ITEMSIZE, SINGLE_PARTICLE, UNSUPPORTED
from persist.compute.layout import (
    BUFFER_PITCH,
    CACHED_COMPLETED_POSITION,
    CLAIMED_COUNT,
    HEAD_POSITION,
    MAX_CPU_ROWS,
    OUTPUT_ADDRESS,
    ROW_ELEMENTS,
    SLOTS_ADDRESS,
    SUBMITTED_COUNT,
)
from persist.compute.ring import RING_FULL
from persist.engine import routing
from persist.jit import cpython_abi, dlpack_abi, numpy_abi
from persist.jit.compiler import compiled
from persist.jit.intrinsics import call_address, copy_bytes, exchange_word, load_acquire, store_release

# Set by tests, so that new engines behave as if the layout checks in `is_enabled` had failed.
FORCE_PYTHON_PATH = False

# An engine's state: the words of the array in its first slot.
(
    DESCRIPTOR,  # zero without the fast path
    OUTPUT_ARRAY,  # the base of borrowed results
    MAX_VIEW_ROWS,  # the fast path declines a larger batch with copy=False
    MAX_COPY_ROWS,  # and with copy=True
    IS_BUSY,  # set during a call, so that a signal handler or another thread cannot start a second one
    PROJECT_CALLBACK,  # functions of the Engine class: the slow path of `project`,
    WAIT_CALLBACK,  # the wait for the ring to drain,
    REJECT_CALLBACK,  # and the error for a concurrent call
    NONE_OBJECT,
    STREAM_DTYPE,
    ROUTER,  # zero unless the backend is "auto" and has a GPU
    MAX_ROUTED_ROWS,  # the fast path declines a larger batch that the router sends to the CPU
    # For a CUDA array as `out`. `DeviceOutput` sets all but the first.
    MAX_DEVICE_ROWS,  # a larger batch takes a launch
    TENSOR_TYPE,  # the last type that had DLPack's exchange API, or zero
    DESCRIBE_FUNCTION,  # that API's functions
    STREAM_FUNCTION,
    GRADIENT_ATTRIBUTE,  # the string "requires_grad" if that type has the attribute, or zero
    DEVICE_OUTPUT_ADDRESS,  # of output buffer 0
    DRIVER_CALL_TABLE,
    READY_FUNCTION,  # `foreign_memory.is_memory_ready`
    MAX_BUFFER_ID,
    CURRENT_STREAM,  # receives the output of STREAM_FUNCTION
    TENSOR,  # receives the output of DESCRIBE_FUNCTION
) = range(23)
STATE_WORDS = TENSOR + dlpack_abi.TENSOR_WORDS

DECLINED = -1
NEEDS_LAUNCH = -1  # in place of a completed position
YIELDS_WITH_GIL = 8  # a thread that took the GIL during a short wait could keep it for milliseconds

_get_copy_keyword = cpython_abi.make_c_string("copy")
_get_out_keyword = cpython_abi.make_c_string("out")


def is_enabled() -> bool:
    """Whether compiled code may read Python objects and NumPy arrays directly."""
    return cpython_abi.IS_LAYOUT_SUPPORTED and numpy_abi.IS_LAYOUT_SUPPORTED and not FORCE_PYTHON_PATH


@compiled(inline=True)
def _is_borrowed(descriptor: int, array: int) -> bool:
    """Whether the array is in an output buffer, where its own projections could overwrite it."""
    control = load_acquire(descriptor, CONTROL)
    offset = numpy_abi.get_data_address(array) - load_acquire(control, OUTPUT_ADDRESS)
    return 0 <= offset < 2 * load_acquire(control, BUFFER_PITCH) * load_acquire(descriptor, ITEMSIZE)


@compiled(inline=True)
def _submit_inspected(descriptor: int, count: int, released_count: int, target_offset: int) -> int:
    """Claim, fill and publish slots. Returns the first slot, RING_FULL or UNSUPPORTED."""
    control = load_acquire(descriptor, CONTROL)
    itemsize = load_acquire(descriptor, ITEMSIZE)
    if target_offset:
        slot = ring.claim_redirected_slots(control, count, released_count, target_offset, itemsize)
    else:
        slot = ring.claim_slots(control, count, released_count)
    if slot == RING_FULL:
        return RING_FULL
    slot_address = load_acquire(control, SLOTS_ADDRESS) + 3 * slot * itemsize
    if not conversion.convert_particles(descriptor, slot_address, count):
        ring.cancel_claim(control, count)
        return UNSUPPORTED
    ring.publish_slots(control, slot, count, itemsize)
    return slot


@compiled(inline=True)
def _prepare_cpu_input(descriptor: int, array: int, count: int) -> int:
    """Return the address of the inspected particles as contiguous rows, or UNSUPPORTED.

    The ring must be drained, because its slots receive converted rows.
    """
    is_contiguous = load_acquire(descriptor, conversion.COPY_MODE) == conversion.CONTIGUOUS
    if is_contiguous and not _is_borrowed(descriptor, array):
        return numpy_abi.get_data_address(array)
    slots_address = load_acquire(load_acquire(descriptor, CONTROL), SLOTS_ADDRESS)
    return slots_address if conversion.convert_particles(descriptor, slots_address, count) else UNSUPPORTED


@compiled(inline=True)
def _project_on_cpu(descriptor: int, source_address: int, count: int, result: int) -> None:
    control = load_acquire(descriptor, CONTROL)
    target_address = numpy_abi.get_data_address(result)
    itemsize = load_acquire(descriptor, ITEMSIZE)
    cpu_jobs.project_with_active_bank(control, source_address, target_address, count, itemsize)
    store_release(control, SUBMITTED_COUNT, load_acquire(control, SUBMITTED_COUNT) + count)


@compiled()
def submit_batch(
    descriptor: int,
    array: int,
    max_count: int,
    released_count: int,
    target_offset: int,
    awaited_position: int,
) -> tuple[int, int, int, int, int] | None:
    """Submit up to `max_count` particles, to an output buffer if `target_offset` is zero.

    Returns (slot or RING_FULL, count, CLAIMED_COUNT before, HEAD_POSITION after, completed position). The last
    is refreshed only while it is below `awaited_position`, and is NEEDS_LAUNCH if no kernel is queued. The tuple
    is plain because boxing a NamedTuple would cost more than this function.
    """
    control = load_acquire(descriptor, CONTROL)
    length = conversion.inspect_array(descriptor, array)
    count = max(length, 1)
    if length == UNSUPPORTED or count > max_count or _is_borrowed(descriptor, array):
        return None
    claimed_count = load_acquire(control, CLAIMED_COUNT)
    slot = _submit_inspected(descriptor, count, released_count, target_offset)
    if slot == UNSUPPORTED:
        return None
    ring.is_projected(control, awaited_position)
    completed = (
        NEEDS_LAUNCH if ring.needs_launch(control) else load_acquire(control, CACHED_COMPLETED_POSITION)
    )
    return slot, count, claimed_count, load_acquire(control, HEAD_POSITION), completed


@compiled()
def count_particles(descriptor: int, array: int) -> int:
    """Return the result of `inspect_array`, or UNSUPPORTED if the ring is not drained."""
    length = conversion.inspect_array(descriptor, array)
    return (
        length
        if length != UNSUPPORTED and ring.is_drained(load_acquire(descriptor, CONTROL))
        else UNSUPPORTED
    )


@compiled(inline=True)
def _compute_result_shape(descriptor: int, length: int) -> tuple[tuple[int, int, int], int]:
    """Return (N, M, 3), and how many of its last axes the result has."""
    matrix_count = load_acquire(load_acquire(descriptor, CONTROL), ROW_ELEMENTS) // 3
    return (max(length, 1), matrix_count, 3), 2 if length == SINGLE_PARTICLE else 3


@compiled()
def _is_valid_output(descriptor: int, length: int, state: int, out: int) -> bool:
    """Whether the ndarray `out` would certainly pass `outputs.validate_host_output`."""
    shape, axis_count = _compute_result_shape(descriptor, length)
    if not numpy_abi.is_writable_array(out, load_acquire(state, STREAM_DTYPE), shape, axis_count):
        return False
    start_address = numpy_abi.get_data_address(out)
    end_address = start_address + shape[0] * shape[1] * shape[2] * load_acquire(descriptor, ITEMSIZE)
    overlaps_particles = conversion.may_overlap(descriptor, shape[0], start_address, end_address)
    return not (overlaps_particles or _is_borrowed(descriptor, out))


@compiled(inline=True)
def _create_result(descriptor: int, length: int, data_address: int, base: int, out: int) -> int:
    """Return a new reference to `out`, or if that is zero, a new array."""
    if out:
        cpython_abi.incref(out)
        return out
    shape, axis_count = _compute_result_shape(descriptor, length)
    array_type = load_acquire(descriptor, conversion.NDARRAY_TYPE)
    itemsize = load_acquire(descriptor, ITEMSIZE)
    return numpy_abi.create_array(array_type, shape, axis_count, itemsize, data_address, base)


@compiled(inline=True)
def _wait_for_result(control: int, engine: int, state: int) -> bool:
    """Wait for the ring to drain. Returns False if an exception is set."""
    if ring.spin_until_projected(control, load_acquire(control, HEAD_POSITION), YIELDS_WITH_GIL):
        return True
    result = cpython_abi.call_as_method(load_acquire(state, WAIT_CALLBACK), engine, 0, 0, 0)
    cpython_abi.decref(result)
    return result != 0


@compiled()
def _project_batch(descriptor: int, array: int, engine: int, copy: int, out: int) -> int:
    """Release buffers 0 and 1, and project. Returns a new reference, DECLINED, or zero with an exception set.

    `out` is zero, or an ndarray; then `copy` must be nonzero.
    """
    state = numpy_abi.get_data_address(load_acquire(engine, cpython_abi.FIRST_SLOT))
    control = load_acquire(descriptor, CONTROL)
    length = conversion.inspect_array(descriptor, array)
    count = max(length, 1)
    max_count = load_acquire(state, MAX_COPY_ROWS if copy else MAX_VIEW_ROWS)
    is_disabled = not load_acquire(state, MAX_VIEW_ROWS)  # MAX_COPY_ROWS is also zero for a large bank
    if length == UNSUPPORTED or is_disabled or not ring.is_drained(control):
        return DECLINED
    is_for_cpu = count <= load_acquire(control, MAX_CPU_ROWS)
    router = load_acquire(state, ROUTER)
    # To copy the GPU's rows to `out` would take about as long as to compute them.
    if router and not is_for_cpu and (out != 0 or routing.prefers_cpu(router, count, copy)):
        is_for_cpu = True
        max_count = load_acquire(state, MAX_ROUTED_ROWS)
    if count > max_count or (out != 0 and not _is_valid_output(descriptor, length, state, out)):
        return DECLINED
    base = load_acquire(state, OUTPUT_ARRAY)
    rows_address = load_acquire(control, OUTPUT_ADDRESS)
    if is_for_cpu:  # a borrowed result goes to buffer 0, which is cached
        source_address = _prepare_cpu_input(descriptor, array, count)
        if source_address == UNSUPPORTED:
            return DECLINED
        result = _create_result(descriptor, length, 0 if copy else rows_address, base, out)
        if result:
            _project_on_cpu(descriptor, source_address, count, result)
        return result
    slot = _submit_inspected(descriptor, count, load_acquire(control, CLAIMED_COUNT), 0)
    if slot < 0:
        return DECLINED
    itemsize = load_acquire(descriptor, ITEMSIZE)
    rows_address += ring.get_row_offset(control, slot) * itemsize
    size_bytes = count * load_acquire(control, ROW_ELEMENTS) * itemsize
    # Creating the result overlaps the GPU's work.
    result = _create_result(descriptor, length, 0 if copy else rows_address, base, out)
    if not (result and _wait_for_result(control, engine, state)):
        cpython_abi.decref(result)
        return 0
    if copy:
        copy_bytes(numpy_abi.get_data_address(result), rows_address, size_bytes)
    return result


@compiled()
def project_batch(descriptor: int, array: int, engine: int, copy: int) -> Any:
    """`_project_batch`, for a Python caller."""
    result = _project_batch(descriptor, array, engine, copy, 0)
    return None if result == DECLINED else cpython_abi.as_result(result)


@compiled()
def _project_to_device(descriptor: int, count: int, engine: int, address: int, owner: int) -> int:
    """Project the inspected array to `address`, in the CUDA array `owner`. Returns as `_project_batch` does."""
    state = numpy_abi.get_data_address(load_acquire(engine, cpython_abi.FIRST_SLOT))
    control = load_acquire(descriptor, CONTROL)
    target_offset = address - load_acquire(state, DEVICE_OUTPUT_ADDRESS)
    if _submit_inspected(descriptor, count, load_acquire(control, CLAIMED_COUNT), target_offset) < 0:
        return DECLINED
    cpython_abi.incref(owner)
    if _wait_for_result(control, engine, state):
        return owner
    # After Ctrl-C, the kernel must not write to memory that the caller has reused. So wait once more; if that
    # fails too, the array is never freed.
    exception = cpython_abi.fetch_exception()
    if _wait_for_result(control, engine, state):
        cpython_abi.decref(owner)
    cpython_abi.restore_exception(exception)
    return 0


@compiled()
def project_to_device(descriptor: int, array: int, engine: int, address: int, owner: int) -> Any:
    """`_project_to_device`, for a Python caller. The ring must be drained, and the batch fit one buffer."""
    length = conversion.inspect_array(descriptor, array)
    if length == UNSUPPORTED:
        return None
    result = _project_to_device(descriptor, max(length, 1), engine, address, owner)
    return None if result == DECLINED else cpython_abi.as_result(result)


@compiled(inline=True)
def _acquire_tensor(descriptor: int, length: int, state: int, out: int) -> int:
    """Return the device address of `out`, or zero unless it is certainly valid and its stream is idle."""
    tensor = state + 8 * TENSOR
    has_failed = call_address(load_acquire(state, DESCRIBE_FUNCTION), (out, tensor))
    if has_failed:
        cpython_abi.clear_exception()
        return 0
    shape, axis_count = _compute_result_shape(descriptor, length)
    address = dlpack_abi.match_cuda_tensor(tensor, shape, axis_count, load_acquire(descriptor, ITEMSIZE))
    if not address:
        return 0
    stream_arguments = (dlpack_abi.CUDA_DEVICE, 0, state + 8 * CURRENT_STREAM)
    has_failed = call_address(load_acquire(state, STREAM_FUNCTION), stream_arguments)
    if has_failed:
        cpython_abi.clear_exception()
        return 0
    stream = load_acquire(state, CURRENT_STREAM)
    arguments = (load_acquire(state, DRIVER_CALL_TABLE), address, stream, load_acquire(state, MAX_BUFFER_ID))
    return address if call_address(load_acquire(state, READY_FUNCTION), arguments) else 0


@compiled()
def _project_to_tensor(descriptor: int, array: int, engine: int, state: int, out: int) -> int:
    """`_project_batch`, for an `out` of TENSOR_TYPE."""
    gradient_attribute = load_acquire(state, GRADIENT_ATTRIBUTE)
    if gradient_attribute and not cpython_abi.is_attribute_false(out, gradient_attribute):
        return DECLINED
    length = conversion.inspect_array(descriptor, array)
    count = max(length, 1)
    if length == UNSUPPORTED or count > load_acquire(state, MAX_DEVICE_ROWS):
        return DECLINED
    if not (load_acquire(state, MAX_VIEW_ROWS) and ring.is_drained(load_acquire(descriptor, CONTROL))):
        return DECLINED
    address = _acquire_tensor(descriptor, length, state, out)
    return _project_to_device(descriptor, count, engine, address, out) if address else DECLINED


@compiled(inline=True)
def _try_fast_path(state: int, engine: int, arguments: int, positional_count: int, keywords: int) -> int:
    """`_project_batch` or `_project_to_tensor`, given the vectorcall arguments of `Engine.project`."""
    descriptor = load_acquire(state, DESCRIPTOR)
    if not (descriptor and 0 < positional_count <= 2):
        return DECLINED
    copy_argument = load_acquire(arguments, 1) if positional_count == 2 else 0
    out = 0
    for index in range(load_acquire(keywords, cpython_abi.TUPLE_LENGTH) if keywords else 0):
        value = load_acquire(arguments, positional_count + index)
        if not copy_argument and cpython_abi.is_keyword(keywords, index, _get_copy_keyword()):
            copy_argument = value
        elif cpython_abi.is_keyword(keywords, index, _get_out_keyword()):
            out = 0 if value == load_acquire(state, NONE_OBJECT) else value
        else:
            return DECLINED
    copy = cpython_abi.is_true(copy_argument) if copy_argument and not out else 1
    if copy < 0:
        return 0
    array = load_acquire(arguments, 0)
    if not out or load_acquire(out, numpy_abi.TYPE) == load_acquire(descriptor, conversion.NDARRAY_TYPE):
        return _project_batch(descriptor, array, engine, 1 if copy else 0, out)
    if load_acquire(out, numpy_abi.TYPE) == load_acquire(state, TENSOR_TYPE):
        return _project_to_tensor(descriptor, array, engine, state, out)
    return DECLINED


@compiled(by_address=True)
def project(engine: int, arguments: int, positional_count: int, keywords: int) -> int:
    """The compiled implementation of `Engine.project`."""
    state_array = load_acquire(engine, cpython_abi.FIRST_SLOT)
    if not state_array:  # `__init__` has not completed
        return cpython_abi.raise_type_error()
    state = numpy_abi.get_data_address(state_array)
    if exchange_word(state, IS_BUSY, 1):
        return cpython_abi.call_as_method(load_acquire(state, REJECT_CALLBACK), engine, 0, 0, 0)
    result = _try_fast_path(state, engine, arguments, positional_count, keywords)
    if result == DECLINED:
        slow_path = load_acquire(state, PROJECT_CALLBACK)
        result = cpython_abi.call_as_method(slow_path, engine, arguments, positional_count, keywords)
    router = load_acquire(state, ROUTER)
    if router:
        routing.record_call_end(router)
    store_release(state, IS_BUSY, 0)
    return result


@compiled()
def call_exclusively(state: int, function: int, on_busy: int) -> Any:
    """Return `function()`, called with IS_BUSY held; or call `on_busy()`. This uses no object layout.

    It is compiled so that Ctrl-C cannot come between setting the flag and the code that clears it.
    """
    if exchange_word(state, IS_BUSY, 1):
        return cpython_abi.as_result(cpython_abi.vectorcall(on_busy, 0, 0, 0))
    result = cpython_abi.vectorcall(function, 0, 0, 0)
    store_release(state, IS_BUSY, 0)
    return cpython_abi.as_result(result)


@compiled(nogil=True)
def project_into(descriptor: int, array: int, result: int) -> int | None:
    """Project up to BUFFER_SLOTS particles on the CPU into the contiguous `result`. The ring must be drained."""
    length = conversion.inspect_array(descriptor, array)
    if length == UNSUPPORTED:
        return None
    count = max(length, 1)
    source_address = _prepare_cpu_input(descriptor, array, count)
    if source_address == UNSUPPORTED:
        return None
    _project_on_cpu(descriptor, source_address, count, result)
    return count


@compiled(nogil=True)
def convert_to_slots(descriptor: int, array: int, slot: int) -> int | None:
    """Fill slots from `slot` on, without claiming or submitting them. The ring must be drained."""
    length = conversion.inspect_array(descriptor, array)
    if length == UNSUPPORTED:
        return None
    count = max(length, 1)
    slots_address = load_acquire(load_acquire(descriptor, CONTROL), SLOTS_ADDRESS)
    slot_address = slots_address + 3 * slot * load_acquire(descriptor, ITEMSIZE)
    return count if conversion.convert_particles(descriptor, slot_address, count) else None
