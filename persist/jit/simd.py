"""Vectors of one cache line, for compiled code. LLVM splits them for a processor that has narrower ones.

A loop that LLVM vectorizes automatically ends in a scalar tail, which is most of the work for a small bank.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

VECTOR_BYTES = 64
STACK_ARRAY_LENGTH = 256
STACK_BUFFER_BYTES = 32 << 10


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element_type: Any) -> None:
        self.element_type = element_type
        self.lanes = 8 * VECTOR_BYTES // element_type.bitwidth
        self.suffix = f"v{self.lanes}f{element_type.bitwidth}"
        super().__init__(f"Vector({element_type})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, value_type: Vector) -> None:
        super().__init__(
            manager,
            value_type,
            ir.VectorType(manager.lookup(value_type.element_type).get_value_type(), value_type.lanes),
        )


register_model(Vector)(_VectorModel)


def _emit_broadcast(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(ir.IntType(32), lanes), None))


def _emit_masked_operands(builder: Any, elements: Any, index: Any, count: Any, lanes: int) -> list[Any]:
    """Return the address, alignment and mask for `count` elements from `elements[index]` on."""
    int32 = ir.IntType(32)
    lane_indices = ir.Constant(ir.VectorType(int32, lanes), list(range(lanes)))
    mask = builder.icmp_signed(
        "<", lane_indices, _emit_broadcast(builder, builder.trunc(count, int32), lanes)
    )
    address = builder.bitcast(builder.gep(elements, [index]), cgutils.voidptr_t)
    return [address, int32(1), mask]


def _emit_call(builder: Any, name: str, result: Any, operands: list[Any]) -> Any:
    value_type = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), operands)


def _load_masked(_: Any, elements: Any, index: Any, count: Any) -> Any:
    vector = Vector(elements.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zeros = ir.Constant(context.get_value_type(vector), None)
        operands = [*_emit_masked_operands(builder, *arguments, vector.lanes), zeros]  # type: ignore[call-arg]
        return _emit_call(builder, f"llvm.masked.load.{vector.suffix}.p0", zeros.type, operands)

    return vector(elements, types.int64, types.int64), generate


def _store_masked(_: Any, elements: Any, index: Any, count: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        operands = [arguments[3], *_emit_masked_operands(builder, *arguments[:3], vector.lanes)]  # type: ignore[call-arg]
        _emit_call(builder, f"llvm.masked.store.{vector.suffix}.p0", ir.VoidType(), operands)

    return types.void(elements, types.int64, types.int64, vector), generate


def _multiply_add(_: Any, columns: Any, particle: Any) -> Any:
    vector = columns.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, c = cgutils.unpack_tuple(builder, arguments[0])
        x, y, t = (
            _emit_broadcast(builder, value, vector.lanes)
            for value in cgutils.unpack_tuple(builder, arguments[1])
        )
        name = f"llvm.fma.{vector.suffix}"
        return _emit_call(
            builder, name, a.type, [c, t, _emit_call(builder, name, a.type, [b, y, builder.fmul(a, x)])]
        )

    return vector(columns, particle), generate


def _prefetch(_: Any, elements: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), cgutils.voidptr_t)
        is_write, locality, is_data = map(ir.IntType(32), (1, 3, 1))
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, is_write, locality, is_data])

    return types.void(elements, types.int64), generate


def _copy_line_nontemporal(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(ir.IntType(64), VECTOR_BYTES // 8).as_pointer()
        target_pointer, source_pointer = (builder.inttoptr(address, line) for address in arguments)
        stored = builder.store(builder.load(source_pointer, align=1), target_pointer, align=VECTOR_BYTES)
        stored.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), generate


def _allocate_stack_array(_: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = cgutils.alloca_once(builder, context.get_data_type(like), size=STACK_ARRAY_LENGTH)
        array.align = VECTOR_BYTES
        return array

    return types.CPointer(like)(like), generate


def _allocate_stack_buffer(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        buffer = cgutils.alloca_once(builder, ir.IntType(8), size=STACK_BUFFER_BYTES)
        buffer.align = VECTOR_BYTES
        return builder.ptrtoint(buffer, ir.IntType(64))

    return types.int64(), generate


# Returns the address of STACK_BUFFER_BYTES on the calling function's stack.
allocate_stack_buffer: Callable[[], int] = intrinsic(_allocate_stack_buffer)
# A pointer to STACK_ARRAY_LENGTH uninitialized values of the argument's type, which alias nothing.
allocate_stack_array: Callable[[Any], Any] = intrinsic(_allocate_stack_array)
# (target, source): copies to an aligned line, bypassing the caches. Only a fence orders it before later stores.
copy_line_nontemporal: Callable[[int, int], None] = intrinsic(_copy_line_nontemporal)
prefetch: Callable[[Any, int], None] = intrinsic(_prefetch)  # never faults
# (pointer, index, count[, vector]): these access only the first `count` lanes.
load_masked: Callable[[Any, int, int], Any] = intrinsic(_load_masked)
store_masked: Callable[[Any, int, int, Any], None] = intrinsic(_store_masked)
# Vectors (a, b, c) and scalars (x, y, t): fma(c, t, fma(b, y, a * x)).
multiply_add: Callable[[Any, Any], Any] = intrinsic(_multiply_add)
