"""Host primitives: compiled code on the CPU accesses shared words only through these."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from persist.jit.compiler import compiled


def _emit_word_pointer(builder: Any, base: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(base, ir.IntType(64).as_pointer()), [index])


def _load_acquire(_: Any, base: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_emit_word_pointer(builder, *arguments), "acquire", 8)

    return types.int64(types.int64, types.int64), generate


def _store_release(_: Any, base: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store_atomic(arguments[2], _emit_word_pointer(builder, *arguments[:2]), "release", 8)

    return types.void(types.int64, types.int64, types.int64), generate


def _define_atomic(operation: str) -> Any:
    """The operation returns the old value. Never use it on memory that is mapped to the GPU."""

    def update(_: Any, base: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.atomic_rmw(
                operation, _emit_word_pointer(builder, *arguments[:2]), arguments[2], "seq_cst"
            )

        return types.int64(types.int64, types.int64, types.int64), generate

    return intrinsic(update)


def _pointer(_: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(types.int64, like), generate


def _fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return a(a, a, a), generate


def _add_pair(_: Any, target: Any, source: Any) -> Any:
    """Add two float32 to two float64, given their addresses, as one vector operation."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        doubles, floats = ir.VectorType(ir.DoubleType(), 2), ir.VectorType(ir.FloatType(), 2)
        sums = builder.inttoptr(arguments[0], doubles.as_pointer())
        addends = builder.load(builder.inttoptr(arguments[1], floats.as_pointer()), align=4)
        builder.store(
            builder.fadd(builder.load(sums, align=8), builder.fpext(addends, doubles)), sums, align=8
        )

    return types.void(types.int64, types.int64), generate


def _call_address(_: Any, address: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [builder.extract_value(arguments[1], index) for index in range(len(words))]
        function_type = ir.FunctionType(ir.IntType(32), [operand.type for operand in operands])
        return builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), operands)

    return types.int32(types.int64, types.UniTuple(types.int64, len(words))), generate


def _copy_bytes(_: Any, target: Any, source: Any, size_bytes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target_pointer, source_pointer = (
            builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]
        )
        cgutils.raw_memcpy(builder, target_pointer, source_pointer, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _fence(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


def _prefer_wide_vectors(_: Any) -> Any:
    """LLVM avoids 512-bit vectors unless the calling function asks. llvmlite does not list that attribute."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), generate


def _store_words(context: Any, builder: Any, address: Any, record_type: Any, record: Any) -> None:
    for index, field_type in enumerate(record_type):
        word = context.cast(builder, builder.extract_value(record, index), field_type, types.int64)
        builder.store(word, _emit_word_pointer(builder, address, ir.IntType(64)(index)))


def _store_record(_: Any, address: Any, record: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _store_words(context, builder, arguments[0], record, arguments[1])

    return types.void(types.int64, record), generate


def _copy_record_to_stack(_: Any, record: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.ptrtoint(cgutils.alloca_once(builder, ir.IntType(64), len(record)), ir.IntType(64))
        _store_words(context, builder, address, record, arguments[0])
        return address

    return types.int64(record), generate


def _load_record(_: Any, address: Any, record_class: Any) -> Any:
    field_count = len(record_class.instance_class._fields)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        indices = map(ir.IntType(64), range(field_count))
        words = [builder.load(_emit_word_pointer(builder, arguments[0], index)) for index in indices]
        return context.make_tuple(builder, signature.return_type, words)

    record_type = types.NamedUniTuple(types.int64, field_count, record_class.instance_class)
    return record_type(types.int64, record_class), generate


def _count_set_bits(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


def _count_trailing_zeros(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


def declare_c_function(name: str, address: int, argument_count: int, return_type: Any = types.int32) -> Any:
    """Make the C function at `address` callable from compiled code. Its arguments are 64-bit words.

    Cached machine code refers to it by `name`, since the address differs in each process.
    """
    binding.add_symbol(name, address)
    return types.ExternalFunction(name, return_type(*[types.int64] * argument_count))


def _declare_libc(name: str, argument_count: int) -> Any:
    return types.ExternalFunction(name, types.int32(*[types.int64] * argument_count))


load_acquire: Callable[[int, int], int] = intrinsic(_load_acquire)
store_release: Callable[[int, int, int], None] = intrinsic(_store_release)
add_atomically: Callable[[int, int, int], int] = _define_atomic("add")
exchange_word: Callable[[int, int, int], int] = _define_atomic("xchg")
pointer: Callable[[int, Any], Any] = intrinsic(_pointer)  # (address, like): to values of like's type
fma: Callable[[Any, Any, Any], Any] = intrinsic(_fma)
count_set_bits: Callable[[Any], int] = intrinsic(_count_set_bits)
count_trailing_zeros: Callable[[Any], int] = intrinsic(_count_trailing_zeros)
add_pair: Callable[[Any, Any], None] = intrinsic(_add_pair)
call_address: Callable[[int, tuple[int, ...]], int] = intrinsic(_call_address)  # a C function of 64-bit words
# A record is a NamedTuple of integers, stored as one word for each field. These accesses are not atomic.
store_record: Callable[[int, tuple[int, ...]], None] = intrinsic(_store_record)
load_record: Callable[[int, type], Any] = intrinsic(_load_record)
# Returns the copy's address, which is valid until the calling function returns.
copy_record_to_stack: Callable[[tuple[int, ...]], int] = intrinsic(_copy_record_to_stack)
yield_core: Callable[[], int] = _declare_libc("sched_yield", 0)
copy_bytes: Callable[[int, int, int], None] = intrinsic(_copy_bytes)
fence: Callable[[], None] = intrinsic(_fence)
prefer_wide_vectors: Callable[[], None] = intrinsic(_prefer_wide_vectors)
clock_gettime: Callable[[int, int], int] = _declare_libc("clock_gettime", 2)
sem_init: Callable[[int, int, int], int] = _declare_libc("sem_init", 3)
sem_post: Callable[[int], int] = _declare_libc("sem_post", 1)
sem_wait: Callable[[int], int] = _declare_libc("sem_wait", 1)
poll: Callable[[int, int, int], int] = _declare_libc("poll", 3)
send: Callable[[int, int, int, int], int] = _declare_libc("send", 4)


@compiled()
def read_word(base: int, index: int) -> int:
    return load_acquire(base, index)


@compiled()
def write_word(base: int, index: int, value: int) -> None:
    store_release(base, index, value)
