"""Converts the caller's array, of any dtype and strides, to rows of the stream's dtype in compiled code.

This is the fast path for input that `ParticleConverter` would certainly accept. Anything else is UNSUPPORTED
here, and `ParticleConverter` decides. Functions take `descriptor`, the address of an input descriptor's words.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from persist.array_types import Array
from persist.compute import thread_pool
from persist.compute.layout import THREAD_POOL_ADDRESS
from persist.data import time_units
from persist.data.particles import ParticleConverter
from persist.data.tables import FIELDS, get_column_time_unit
from persist.jit import numpy_abi
from persist.jit.compiler import compiled
from persist.jit.intrinsics import copy_bytes, load_acquire, load_record, pointer, store_release

UNSUPPORTED = -3  # in place of a slot, an address or a count: nothing was done
SINGLE_PARTICLE = 0  # in place of a count: one particle, without the first axis
MAX_VALUE_BYTES = 8
TILE_PARTICLES = 512  # these stay in the first-level cache while their three columns are read
# Converting one particle takes as long as copying this many bytes.
ROW_COST_BYTES = 32
COLUMN_COST_BYTES = 96

INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT32, FLOAT64 = range(10)
_TYPE_CODES = {
    np.dtype(name): code
    for code, name in enumerate(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"))
}

# The descriptor's words. These are constant:
CONTROL, ITEMSIZE, NDARRAY_TYPE, TASK_FUNCTION = range(4)
# These describe the cached dtype. PACKED_ITEMSIZE is zero unless it is unstructured and there is no t0.
DTYPE, FIELD_NAMES, PACKED_ITEMSIZE, INTEGER_T0, FLOAT_T0 = range(4, 9)
# The float64 errors with which float32 may store a fractional time, and an integer-valued one:
FRACTIONAL_TOLERANCE, INTEGER_TOLERANCE = range(9, 11)
COLUMN_TYPES = 11  # three words
COLUMN_OFFSETS = 14  # three words
# These describe the array that was inspected last:
COLUMN_ADDRESSES = 17  # three words
ROW_STRIDE, COPY_MODE, OUT_OF_RANGE, DESCRIPTOR_WORDS = range(20, 24)

# Copy modes. All but the last need adjacent coordinates of PACKED_ITEMSIZE bytes.
CONTIGUOUS, COPY_ROWS, CONVERT_FLAT, CONVERT_COLUMNS = range(4)
ANY_DTYPE = -1  # as DTYPE: the rows come from `ParticleConverter`


_MAX_FLOAT64 = float(np.finfo(np.float64).max)
_MAX_PRECISE_FLOAT32 = time_units.MAX_PRECISE_FLOAT32
_MILLISECOND = time_units.TIME_UNITS["ms"]
_is_epoch_time = compiled(inline=True)(time_units.is_epoch_time)


class ConversionJob(NamedTuple):
    descriptor: int
    target_address: int
    particle_count: int


@compiled(inline=True)
def inspect_array(descriptor: int, array: int) -> int:
    """Describe the Python object with id `array`. Returns its particle count, SINGLE_PARTICLE or UNSUPPORTED."""
    if load_acquire(array, numpy_abi.TYPE) != load_acquire(descriptor, NDARRAY_TYPE):
        return UNSUPPORTED
    dtype = load_acquire(array, numpy_abi.DTYPE)
    if load_acquire(descriptor, DTYPE) not in (dtype, ANY_DTYPE):
        return UNSUPPORTED
    field_names = load_acquire(descriptor, FIELD_NAMES)
    if field_names and load_acquire(dtype, numpy_abi.NAMES) != field_names:
        return UNSUPPORTED
    shape = load_acquire(array, numpy_abi.SHAPE)
    strides = load_acquire(array, numpy_abi.STRIDES)
    batch_axis_count = load_acquire(array, numpy_abi.DIMENSIONS) & 0xFFFF_FFFF
    column_stride = 1  # the offsets of fields are in bytes
    if not field_names:
        batch_axis_count -= 1
        if batch_axis_count < 0 or load_acquire(shape, batch_axis_count) != 3:
            return UNSUPPORTED
        column_stride = load_acquire(strides, batch_axis_count)
    if batch_axis_count > 1 or (batch_axis_count and not load_acquire(shape, 0)):
        return UNSUPPORTED
    itemsize = load_acquire(descriptor, ITEMSIZE)
    row_stride = load_acquire(strides, 0) if batch_axis_count else 3 * itemsize
    data_address = numpy_abi.get_data_address(array)
    copy_mode = CONVERT_COLUMNS
    if column_stride and column_stride == load_acquire(descriptor, PACKED_ITEMSIZE):
        if column_stride == itemsize and load_acquire(descriptor, COLUMN_TYPES) >= FLOAT32:
            copy_mode = CONTIGUOUS if row_stride == 3 * column_stride else COPY_ROWS
        elif row_stride == 3 * column_stride and not data_address & column_stride - 1:
            copy_mode = CONVERT_FLAT
    store_release(descriptor, ROW_STRIDE, row_stride)
    store_release(descriptor, COPY_MODE, copy_mode)
    store_release(descriptor, OUT_OF_RANGE, 0)
    for column in range(3):
        offset = column_stride * load_acquire(descriptor, COLUMN_OFFSETS + column)
        store_release(descriptor, COLUMN_ADDRESSES + column, data_address + offset)
    return load_acquire(shape, 0) if batch_axis_count else SINGLE_PARTICLE


@compiled(inline=True)
def may_overlap(descriptor: int, count: int, start_address: int, end_address: int) -> bool:
    """Whether the inspected array may have a value in this range of addresses."""
    extent_bytes = (count - 1) * load_acquire(descriptor, ROW_STRIDE)
    has_overlap = False
    for column in range(3):
        address = load_acquire(descriptor, COLUMN_ADDRESSES + column)
        column_end = address + max(extent_bytes, 0) + MAX_VALUE_BYTES
        has_overlap |= address + min(extent_bytes, 0) < end_address and start_address < column_end
    return has_overlap


@compiled(inline=True)
def convert_particles(descriptor: int, target_address: int, count: int) -> bool:
    """Convert the inspected array. Returns whether the rows equal those that `ParticleConverter` would return."""
    copy_mode = load_acquire(descriptor, COPY_MODE)
    if copy_mode == CONTIGUOUS:
        particle_bytes = 3 * load_acquire(descriptor, ITEMSIZE)
        if count == 1:  # the latency-critical case
            copy_bytes(target_address, load_acquire(descriptor, COLUMN_ADDRESSES), particle_bytes)
            return True
        cost_bytes = count * particle_bytes
    else:
        cost_bytes = count * (COLUMN_COST_BYTES if copy_mode == CONVERT_COLUMNS else ROW_COST_BYTES)
    pool = load_acquire(load_acquire(descriptor, CONTROL), THREAD_POOL_ADDRESS)
    job = ConversionJob(descriptor, target_address, count)
    thread_pool.run_job(pool, load_acquire(descriptor, TASK_FUNCTION), job, cost_bytes)
    return not load_acquire(descriptor, OUT_OF_RANGE) or load_acquire(descriptor, DTYPE) == ANY_DTYPE


@compiled(inline=True)
def _get_max_exact_integer(itemsize: int) -> int:
    return 1 << (24 if itemsize == 4 else 53)


@compiled(inline=True)
def _store_float(target_address: int, index: int, itemsize: int, value: Any) -> None:
    if itemsize == 4:
        pointer(target_address, np.float32(0))[index] = value
    else:
        pointer(target_address, np.float64(0))[index] = value


@compiled(inline=True)
def _may_be_refused(time: Any, value: Any, fractional_tolerance: Any, integer_tolerance: Any) -> Any:
    """Whether `ParticleConverter` may refuse to store `value`, which is `time` minus t0, as float32.

    An overflow has an infinite error. NaN and infinity have an error of NaN, and so pass through.
    """
    error = abs(np.float64(np.float32(value)) - value)
    is_strict = (time != np.floor(time)) | _is_epoch_time(time, _MILLISECOND)
    return (error > integer_tolerance) | (is_strict & (error > fractional_tolerance))


# The converting functions below return whether `ParticleConverter` may refuse a value.


@compiled()
def _convert_floats(descriptor: int, column: int, target: int, start: int, stop: int, like: Any) -> bool:
    itemsize = load_acquire(descriptor, ITEMSIZE)
    address = load_acquire(descriptor, COLUMN_ADDRESSES + column)
    row_stride = load_acquire(descriptor, ROW_STRIDE)
    floats = pointer(descriptor, np.float64(0))
    t0 = floats[FLOAT_T0] if column == 2 else 0.0
    fractional_tolerance = floats[FRACTIONAL_TOLERANCE]
    integer_tolerance = floats[INTEGER_TOLERANCE]
    limit = _MAX_PRECISE_FLOAT32 if itemsize == 4 else _MAX_FLOAT64
    is_out_of_range = False
    for row in range(start, stop):
        original = np.float64(pointer(address + row * row_stride, like)[0])
        value = original - t0
        if abs(value) > limit:
            is_out_of_range |= itemsize == 8 or _may_be_refused(
                original, value, fractional_tolerance, integer_tolerance
            )
        _store_float(target, 3 * row + column, itemsize, value)
    return is_out_of_range


@compiled()
def _convert_integers(descriptor: int, column: int, target: int, start: int, stop: int, like: Any) -> bool:
    itemsize = load_acquire(descriptor, ITEMSIZE)
    address = load_acquire(descriptor, COLUMN_ADDRESSES + column)
    row_stride = load_acquire(descriptor, ROW_STRIDE)
    type_code = load_acquire(descriptor, COLUMN_TYPES + column)
    t0 = load_acquire(descriptor, INTEGER_T0) if column == 2 else 0
    # Unsigned values are loaded as signed ones; this mask undoes the sign extension.
    mask = (1 << (8 << type_code - UINT8)) - 1 if UINT8 <= type_code < UINT64 else -1
    minimum = t0
    maximum = t0
    for row in range(start, stop):
        value = pointer(address + row * row_stride, like)[0] & mask
        minimum = min(minimum, value)
        maximum = max(maximum, value)
        _store_float(target, 3 * row + column, itemsize, value - t0)
    exceeds_int64 = type_code == UINT64 and minimum < 0
    limit = _get_max_exact_integer(itemsize)
    return exceeds_int64 or minimum < t0 - limit or maximum > t0 + limit


@compiled(inline=True)
def _convert_column(descriptor: int, column: int, target: int, start: int, stop: int) -> bool:
    type_code = load_acquire(descriptor, COLUMN_TYPES + column)
    if type_code in (INT8, UINT8):
        return _convert_integers(descriptor, column, target, start, stop, np.int8(0))
    if type_code in (INT16, UINT16):
        return _convert_integers(descriptor, column, target, start, stop, np.int16(0))
    if type_code in (INT32, UINT32):
        return _convert_integers(descriptor, column, target, start, stop, np.int32(0))
    if type_code in (INT64, UINT64):
        return _convert_integers(descriptor, column, target, start, stop, np.int64(0))
    if type_code == FLOAT32:
        return _convert_floats(descriptor, column, target, start, stop, np.float32(0))
    return _convert_floats(descriptor, column, target, start, stop, np.float64(0))


@compiled()
def _convert_values(values: Any, target: int, count: int, itemsize: int, limit: Any) -> bool:
    """This loop is simple enough for LLVM to vectorize."""
    is_out_of_range = False
    for index in range(count):
        is_out_of_range |= (values[index] > limit) | (values[index] < -limit)
        _store_float(target, index, itemsize, values[index])
    return is_out_of_range


@compiled()
def _check_rounding(descriptor: int, values: Any, count: int) -> bool:
    """This also judges x and y as times, so that the loop vectorizes. `ParticleConverter` then decides."""
    fractional_tolerance = pointer(descriptor, np.float64(0))[FRACTIONAL_TOLERANCE]
    integer_tolerance = pointer(descriptor, np.float64(0))[INTEGER_TOLERANCE]
    is_out_of_range = False
    for index in range(count):
        value = values[index]
        is_out_of_range |= _may_be_refused(value, value, fractional_tolerance, integer_tolerance)
    return is_out_of_range


@compiled(inline=True)
def _convert_flat(descriptor: int, source: int, target: int, count: int, itemsize: int) -> bool:
    """Floats reach this only if they differ in size from the stream's."""
    type_code = load_acquire(descriptor, COLUMN_TYPES)
    max_integer = _get_max_exact_integer(itemsize)
    if type_code == INT32:
        return _convert_values(pointer(source, np.int32(0)), target, count, itemsize, max_integer)
    if type_code == INT64:
        return _convert_values(pointer(source, np.int64(0)), target, count, itemsize, max_integer)
    if type_code == FLOAT32:
        return _convert_values(pointer(source, np.float32(0)), target, count, itemsize, _MAX_FLOAT64)
    values = pointer(source, np.float64(0))
    has_large_value = _convert_values(values, target, count, itemsize, _MAX_PRECISE_FLOAT32)
    return has_large_value and _check_rounding(descriptor, values, count)


@compiled(inline=True)
def _copy_rows(target: int, source: int, row_stride: int, count: int, row_bytes: int) -> None:
    for row in range(count):
        copy_bytes(target + row * row_bytes, source + row * row_stride, row_bytes)


@compiled(by_address=True)
def run_conversion_task(job_address: int, task_index: int, task_count: int) -> int:
    job = load_record(job_address, ConversionJob)
    descriptor = job.descriptor
    start, stop = thread_pool.get_task_range(job.particle_count, task_index, task_count)
    copy_mode = load_acquire(descriptor, COPY_MODE)
    itemsize = load_acquire(descriptor, ITEMSIZE)
    row_stride = load_acquire(descriptor, ROW_STRIDE)
    source = load_acquire(descriptor, COLUMN_ADDRESSES) + start * row_stride
    target = job.target_address + 3 * start * itemsize
    count = stop - start
    is_out_of_range = False
    if copy_mode == CONTIGUOUS:
        copy_bytes(target, source, count * row_stride)
    elif copy_mode == COPY_ROWS and itemsize == 4:
        _copy_rows(target, source, row_stride, count, 12)  # a constant length compiles to two moves
    elif copy_mode == COPY_ROWS:
        _copy_rows(target, source, row_stride, count, 24)
    elif copy_mode == CONVERT_FLAT:
        is_out_of_range = _convert_flat(descriptor, source, target, 3 * count, itemsize)
    else:
        for tile_start in range(start, stop, TILE_PARTICLES):
            tile_stop = min(tile_start + TILE_PARTICLES, stop)
            for column in range(3):
                is_out_of_range |= _convert_column(
                    descriptor, column, job.target_address, tile_start, tile_stop
                )
    if is_out_of_range:
        store_release(descriptor, OUT_OF_RANGE, 1)
    return 0


class CompiledConverter:
    """Maintains `descriptor` for the most recent input dtype, and a second one for rows from `converter`."""

    def __init__(self, converter: ParticleConverter, control: int) -> None:
        self._converter = converter
        words = np.zeros((2, DESCRIPTOR_WORDS), np.int64)
        words[:, CONTROL] = control
        words[:, ITEMSIZE] = converter.dtype.itemsize
        words[:, NDARRAY_TYPE] = id(np.ndarray)
        words[:, TASK_FUNCTION] = thread_pool.compile_task(run_conversion_task)
        self._words, converted_words = words
        _describe_dtype(converted_words, converter.dtype, 0, None)
        converted_words[DTYPE] = ANY_DTYPE
        self.descriptor: int = self._words.ctypes.data
        self._converted_descriptor: int = converted_words.ctypes.data
        # The descriptor holds the ids of these two objects, so they must stay alive.
        self._cached_dtype: np.dtype[Any] | None = None
        self._cached_field_names: tuple[str, ...] | None = None

    def call[T](self, function: Callable[..., T | None], batch: Array, *arguments: int) -> T:
        """Return `function(descriptor, id(batch), *arguments)` for a nonempty batch from `as_batch`.

        `function` returns None for unsupported input, which is then converted in Python and passed again.
        """
        result = function(self.descriptor, id(batch), *arguments)
        if result is None and self.cache_dtype(batch.dtype):
            result = function(self.descriptor, id(batch), *arguments)
        if result is None:
            rows = self._converter.convert_batch(batch)
            result = function(self._converted_descriptor, id(rows), *arguments)
        assert result is not None
        return result

    def cache_dtype(self, dtype: np.dtype[Any]) -> bool:
        """Return whether the descriptor has changed to `dtype`."""
        converter = self._converter
        if converter.subtracts_t0 and converter.t0 is None:
            return False
        if self._words[DTYPE] == id(dtype) and self._cached_field_names is dtype.names:
            return False
        time_unit = converter.resolve_time_unit(get_column_time_unit(dtype))
        self.clear_dtype()
        if not _describe_dtype(self._words, dtype, converter.t0 or 0, time_unit):
            return False
        self._cached_dtype = dtype
        self._cached_field_names = dtype.names
        self._words[DTYPE] = id(dtype)
        return True

    def clear_dtype(self) -> None:
        """Make `descriptor` reject every array."""
        self._words[DTYPE] = 0


def _describe_dtype(words: Array, dtype: np.dtype[Any], t0: int | float, time_unit: str | None) -> bool:
    """Fill a descriptor's words for `dtype`. Returns False if compiled code cannot convert it exactly."""
    fields = dtype.fields
    column_dtypes = [fields[name][0] if fields else dtype for name in FIELDS]
    if not all(column_dtype in _TYPE_CODES for column_dtype in column_dtypes):
        return False
    has_float_times = column_dtypes[2].kind == "f"
    if has_float_times and float(t0) == t0:
        words.view(np.float64)[FLOAT_T0] = t0
    elif not has_float_times and int(t0) == t0 and abs(t0) < 2**62:
        words[INTEGER_T0] = int(t0)
    else:
        return False
    words.view(np.float64)[FRACTIONAL_TOLERANCE] = time_units.get_rounding_tolerance(time_unit or "s")
    words.view(np.float64)[INTEGER_TOLERANCE] = time_units.get_rounding_tolerance(time_unit or "us")
    is_packed = _TYPE_CODES.get(dtype) in (INT32, INT64, FLOAT32, FLOAT64) and not t0
    words[PACKED_ITEMSIZE] = dtype.itemsize if is_packed else 0
    words[FIELD_NAMES] = id(dtype.names) if fields else 0
    for column, name in enumerate(FIELDS):
        words[COLUMN_TYPES + column] = _TYPE_CODES[column_dtypes[column]]
        words[COLUMN_OFFSETS + column] = fields[name][1] if fields else column
    return True
