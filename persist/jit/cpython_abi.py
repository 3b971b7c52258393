"""Python objects in compiled code, and methods implemented there, through CPython's C API.

A Python frame and numba's argument unpacking cost more than projecting a particle. An object is passed as its
`id`. Where a function returns a new reference, zero means that an exception is set.
"""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any, cast

from numba import types
from numba.core import cgutils
from numba.extending import box, intrinsic, models, register_model

from persist.jit.compiler import compiled, get_function_address
from persist.jit.intrinsics import load_acquire

# Word offsets into objects.
HEADER_WORDS = object.__basicsize__ // 8
FIRST_SLOT = HEADER_WORDS
TUPLE_LENGTH = HEADER_WORDS
TUPLE_ITEMS = tuple.__basicsize__ // 8

_METH_FASTCALL_WITH_KEYWORDS = 0x80 | 0x2

type Vectorcall = Callable[[int, int, int, int], int]  # (object, arguments, positional count, keyword names)


def read_word(address: int, index: int) -> int:
    return ctypes.c_int64.from_address(address + 8 * index).value


def check_layout() -> bool:
    """Whether this interpreter's objects have their fields at the offsets above."""

    class Probe:
        __slots__ = ("__dict__", "__weakref__", "slot")

        def __init__(self, value: object) -> None:
            self.slot = value

    items = (object(), object())
    probe = Probe(items)
    return (
        ctypes.sizeof(ctypes.c_void_p) == 8
        and read_word(id(probe), FIRST_SLOT) == id(items)
        and read_word(id(items), TUPLE_LENGTH) == len(items)
        and read_word(id(items), TUPLE_ITEMS) == id(items[0])
    )


IS_LAYOUT_SUPPORTED = check_layout()


class Reference(types.Type):  # type: ignore[misc]
    """The type of a new reference that a compiled function returns to Python, which then owns it."""

    def __init__(self) -> None:
        super().__init__("Reference")


register_model(Reference)(models.OpaqueModel)
box(Reference)(lambda reference_type, value, boxer: value)


def _as_result(_: Any, reference: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return Reference()(types.int64), generate


def make_c_string(string: str) -> Callable[[], int]:
    """Return a function for compiled code, which returns the address of `string` as a C string."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.insert_const_string(builder.module, string), cgutils.intp_t)

    address: Callable[[], int] = intrinsic(lambda _: (types.int64(), generate))
    return address


def _declare_api(name: str, return_type: Any, argument_count: int) -> Any:
    return types.ExternalFunction(name, return_type(*[types.int64] * argument_count))


as_result: Callable[[int], Any] = intrinsic(_as_result)
incref: Callable[[int], None] = _declare_api("Py_IncRef", types.void, 1)
decref: Callable[[int], None] = _declare_api("Py_DecRef", types.void, 1)  # accepts zero
is_true: Callable[[int], int] = _declare_api("PyObject_IsTrue", types.int32, 1)  # -1 with an exception
vectorcall: Vectorcall = _declare_api("PyObject_Vectorcall", types.int64, 4)
clear_exception: Callable[[], None] = _declare_api("PyErr_Clear", types.void, 0)
fetch_exception: Callable[[], int] = _declare_api("PyErr_GetRaisedException", types.int64, 0)
restore_exception: Callable[[int], None] = _declare_api("PyErr_SetRaisedException", types.void, 1)
_get_attribute = _declare_api("PyObject_GetAttr", types.int64, 2)
_compare_with_c_string = _declare_api("PyUnicode_CompareWithASCIIString", types.int32, 2)
_bind_method = _declare_api("PyMethod_New", types.int64, 2)
_raise_bad_argument = _declare_api("PyErr_BadArgument", types.int32, 0)


@compiled()
def call_as_method(function: int, instance: int, arguments: int, positional_count: int, keywords: int) -> int:
    method = _bind_method(function, instance)
    if not method:
        return 0
    result = vectorcall(method, arguments, positional_count, keywords)
    decref(method)
    return result


@compiled(inline=True)
def raise_type_error() -> int:
    _raise_bad_argument()
    return 0


@compiled(inline=True)
def is_keyword(keywords: int, index: int, name: int) -> bool:
    """Whether item `index` of the tuple `keywords` equals the C string `name`."""
    return not _compare_with_c_string(load_acquire(keywords, TUPLE_ITEMS + index), name)


@compiled(inline=True)
def is_attribute_false(instance: int, name: int) -> bool:
    """Whether the attribute exists and is false. `name` is a string object. This never sets an exception."""
    value = _get_attribute(instance, name)
    truth = is_true(value) if value else -1
    decref(value)
    if truth < 0:
        clear_exception()
    return truth == 0


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _CompiledMethod:
    """A placeholder in a class body. A method descriptor needs its class, so it is created in `__set_name__`."""

    def __init__(self, python_method: Callable[..., Any], implementation: Vectorcall) -> None:
        self._python_method = python_method
        self._implementation = implementation

    def __set_name__(self, owner: type, name: str) -> None:
        parameters = inspect.signature(self._python_method).parameters.values()
        signature = inspect.Signature([entry.replace(annotation=entry.empty) for entry in parameters])
        doc = f"{name}(${str(signature)[1:]}\n--\n\n{inspect.getdoc(self._python_method)}"
        address = get_function_address(self._implementation, *[types.int64] * 4)
        definition = _PyMethodDef(name.encode(), address, _METH_FASTCALL_WITH_KEYWORDS, doc.encode())
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # the descriptor stores only its address
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
        create_descriptor = prototype(("PyDescr_NewMethod", ctypes.pythonapi))
        setattr(owner, name, create_descriptor(owner, ctypes.addressof(definition)))


def compiled_method[F: Callable[..., Any]](
    implementation: Vectorcall, *, is_enabled: bool
) -> Callable[[F], F]:
    """Replace a method with a `by_address` function, keeping its signature and docstring.

    Unless `is_enabled`, the decorated Python method is used unchanged.
    """

    def decorate(python_method: F) -> F:
        return cast(F, _CompiledMethod(python_method, implementation)) if is_enabled else python_method

    return decorate
