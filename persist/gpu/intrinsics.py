"""Device primitives: the only code on the GPU that accesses a shared word.

A plain load in a loop is optimized away, so each access is inline PTX with side effects and a memory clobber.
`sys` scope orders accesses with the host, and `gpu` scope with the other blocks. Both need sm_70.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic

_WORD = ir.IntType(64)
_GLOBAL_ADDRESS_SPACE = 1  # in NVVM


def device_function[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from kernels."""
    return cast(F, cuda.jit(device=True)(function))


def _emit_ptx(builder: Any, result_type: Any, template: str, constraints: list[str], *operands: Any) -> Any:
    llvm_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.asm(llvm_type, template, ",".join([*constraints, "~{memory}"]), operands, side_effect=True)


def _emit_address(builder: Any, base: Any, index: Any, itemsize: int = 8) -> Any:
    return builder.add(base, builder.mul(index, _WORD(itemsize)))


def _define_load(instruction: str) -> Any:
    def load(_: Any, base: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = _emit_address(builder, *arguments)
            return _emit_ptx(builder, _WORD, f"{instruction}.global.b64 $0, [$1];", ["=l", "l"], address)

        return types.int64(types.int64, types.int64), generate

    return intrinsic(load)


def _define_store(instruction: str) -> Any:
    def store(_: Any, base: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            address = _emit_address(builder, *arguments[:2])
            template = f"{instruction}.global.b64 [$0], $1;"
            _emit_ptx(builder, ir.VoidType(), template, ["l", "l"], address, arguments[2])

        return types.void(types.int64, types.int64, types.int64), generate

    return intrinsic(store)


def _define_fence(scope: str) -> Any:
    def fence(_: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            _emit_ptx(builder, ir.VoidType(), f"fence.acq_rel.{scope};", [])

        return types.void(), generate

    return intrinsic(fence)


def _load_slot(_: Any, slots: Any, index: Any) -> Any:
    bits = slots.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(builder, builder.ptrtoint(arguments[0], _WORD), arguments[1], bits // 8)
        template = f"ld.relaxed.gpu.global.f{bits} $0, [$1];"
        result_type = context.get_value_type(slots.dtype)
        return _emit_ptx(builder, result_type, template, ["=f" if bits == 32 else "=d", "l"], address)

    return slots.dtype(slots, types.int64), generate


def _store_if(_: Any, condition: Any, elements: Any, index: Any, value: Any) -> Any:
    bits = elements.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        predicate = builder.zext(arguments[0], ir.IntType(32))
        address = builder.ptrtoint(builder.gep(arguments[1], [arguments[2]]), _WORD)
        template = f"{{ .reg .pred p; setp.ne.u32 p, $0, 0; @p st.global.f{bits} [$1], $2; }}"
        _emit_ptx(
            builder,
            ir.VoidType(),
            template,
            ["r", "l", "f" if bits == 32 else "d"],
            predicate,
            address,
            arguments[3],
        )

    return types.void(types.boolean, elements, types.int64, elements.dtype), generate


def _make_global_pointer(_: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        llvm_type = context.get_value_type(like)
        return builder.addrspacecast(
            builder.inttoptr(arguments[0], llvm_type.pointee.as_pointer(_GLOBAL_ADDRESS_SPACE)), llvm_type
        )

    return like(types.int64, like), generate


def _load_float32x4(_: Any, elements: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = builder.bitcast(arguments[0], ir.VectorType(ir.FloatType(), 4).as_pointer())
        vector = builder.load(builder.gep(vectors, [arguments[1]]), align=16)
        components = [builder.extract_element(vector, ir.IntType(32)(component)) for component in range(4)]
        return context.make_tuple(builder, signature.return_type, components)

    return types.UniTuple(types.float32, 4)(elements, types.int64), generate


def _define_clock(register: str) -> Any:
    def read(_: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _emit_ptx(builder, _WORD, f"mov.u64 $0, %{register};", ["=l"])

        return types.int64(), generate

    return intrinsic(read)


def _fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return a(a, a, a), generate


def _add_atomically(_: Any, elements: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(arguments[0], [arguments[1]]), arguments[2], "monotonic")

    return elements.dtype(elements, types.int64, elements.dtype), generate


def _add_shared_float64(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.ptrtoint(builder.gep(data, [arguments[1]]), _WORD)
        template = "{ .reg .u64 a; cvta.to.shared.u64 a, $1; atom.shared.add.f64 $0, [a], $2; }"
        return _emit_ptx(builder, ir.DoubleType(), template, ["=d", "l", "d"], address, arguments[2])

    return types.float64(array, types.int64, types.float64), generate


type Load = Callable[[int, int], int]  # (base address, word index)
type Store = Callable[[int, int, int], None]  # (base address, word index, value)

acquire_from_host: Load = _define_load("ld.acquire.sys")
acquire_from_device: Load = _define_load("ld.acquire.gpu")
store_to_host: Store = _define_store("st.relaxed.sys")
store_to_device: Store = _define_store("st.relaxed.gpu")
# A fence gives release semantics to the stores that follow it.
fence_for_host: Callable[[], None] = _define_fence("sys")
fence_for_device: Callable[[], None] = _define_fence("gpu")
# Ordered by the leader's acquire. At system scope, each block that reads a line would wait for its own bus trip.
load_slot: Callable[[Any, int], Any] = intrinsic(_load_slot)
# (condition, pointer, index, value): a predicated store, without a branch.
store_if: Callable[[Any, Any, int, Any], None] = intrinsic(_store_if)
# Returns the old value. numba's own atomics take arrays, not pointers. Never use it on mapped host memory.
add_atomically: Callable[[Any, int, Any], Any] = intrinsic(_add_atomically)
# Returns the old value. With CUDA 12, numba's own float64 atomic does not compile for sm_100 or sm_120.
add_shared_float64: Callable[[Any, Any, Any], Any] = intrinsic(_add_shared_float64)
# (address, like): a pointer to global memory, of the same type as the pointer `like`.
make_global_pointer: Callable[[int, Any], Any] = intrinsic(_make_global_pointer)
# (pointer, index): the `index`-th aligned group of four float32.
load_float32x4: Callable[[Any, Any], Any] = intrinsic(_load_float32x4)
read_global_timer_ns: Callable[[], int] = _define_clock("globaltimer")  # its resolution can be a microsecond
read_clock_cycles: Callable[[], int] = _define_clock("clock64")
fma: Callable[[Any, Any, Any], Any] = intrinsic(_fma)
