"""Pointers for compiled code, and scratch memory for them to point to.

A pointer is indexed and offset as in C, and is false if it is null. No index is checked, so the
Python that fills a kernel's records answers for the shapes. Numba's arrays would serve too, but
they take several times as long to compile and to pass.
"""

import ctypes
import operator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, models, register_model

from triflow.kernels.simd.formulas import NUMBER_TYPES, VectorType, compiled, declare
from triflow.kernels.simd.machine import REGISTER_LANES

Element = TypeVar("Element")

CACHE_LINE = 64  # Scratch memory starts on a line of the cache, which has so many bytes.
_PYTHON_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}
DTYPES = {kind: dtype for dtype, kind in NUMBER_TYPES.items()}


class PointerType(types.Type):
    """Numba's type of the address of some elements."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"pointer to {element}")


class RecordType(types.Type):
    """Numba's type of a ``Record``, which compiled code holds by its address."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure
        super().__init__(f"{structure.__module__}.{structure.__name__}")


register_model(PointerType)(models.OpaqueModel)
register_model(RecordType)(models.OpaqueModel)


class Pointer(Generic[Element]):
    """The annotation of a pointer. At run time, ``Pointer[int]`` is Numba's type of it."""

    def __class_getitem__(cls, element: Any) -> PointerType:
        return PointerType(numba_type(element))

    if TYPE_CHECKING:

        def __getitem__(self, index: Any) -> Element: ...
        def __setitem__(self, index: Any, value: Element) -> None: ...
        def __add__(self, offset: int) -> "Pointer[Element]": ...


if TYPE_CHECKING:
    Single = float
    Register = Any
else:
    Single = types.float32
    Register = VectorType(torch.float32, REGISTER_LANES)  # This is half of a vector.


def numba_type(annotation: Any) -> Any:
    """Give Numba's type for an annotation, or for a class that compiled code names."""
    if isinstance(annotation, types.TypeRef | types.NumberClass):
        return annotation.instance_type
    if isinstance(annotation, types.Function):  # Numba takes `int` and `float` for functions.
        annotation = annotation.typing_key
    if isinstance(annotation, types.Type):
        return annotation
    return _PYTHON_TYPES.get(annotation) or RecordType(annotation)


def size_of(kind: Any) -> int:
    """Give the bytes that a value of this type takes in memory."""
    if isinstance(kind, RecordType):
        return ctypes.sizeof(kind.structure)
    if isinstance(kind, VectorType):
        return kind.element.itemsize * kind.count
    return DTYPES[kind].itemsize if kind in DTYPES else ctypes.sizeof(ctypes.c_void_p)


def load(context: Any, builder: ir.IRBuilder, kind: Any, address: ir.Value) -> ir.Value:
    """Write the instructions that read a value. It need not be aligned."""
    if isinstance(kind, RecordType):
        return address
    typed = builder.bitcast(address, context.get_data_type(kind).as_pointer())
    return context.data_model_manager[kind].from_data(builder, builder.load(typed, align=1))


def store(context: Any, builder: ir.IRBuilder, kind: Any, address: ir.Value, value: Any) -> None:
    """Write the instructions that store a value."""
    data = context.data_model_manager[kind].as_data(builder, value)
    builder.store(data, builder.bitcast(address, data.type.as_pointer()), align=1)


def _offset(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    size = cgutils.intp_t(size_of(signature.args[0].element))
    return builder.gep(values[0], [builder.mul(values[1], size, flags=["nsw"])], inbounds=True)


def _get(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    address = _offset(context, builder, signature, values)
    return load(context, builder, signature.return_type, address)


def _set(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    address = _offset(context, builder, signature, values)
    store(context, builder, signature.args[2], address, values[2])


def _is_set(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return cgutils.is_not_null(builder, values[0])


def _define(operation: Any, signature_for: Any, emit: Any) -> None:
    def generic(template: Any, arguments: Any, keywords: Any) -> Any:
        return signature_for(arguments[0]) if isinstance(arguments[0], PointerType) else None

    declare(operation, generic)
    lower_builtin(operation, PointerType, types.VarArg(types.Any))(emit)


_define(operator.add, lambda p: templates.signature(p, p, types.intp), _offset)
_define(operator.getitem, lambda p: templates.signature(p.element, p, types.intp), _get)
_define(operator.setitem, lambda p: types.none(p, types.intp, p.element), _set)
_define(bool, types.boolean, _is_set)


@intrinsic
def cast(typing_context: Any, address: Any, element: Any) -> Any:
    """Read a pointer, a record or an integer as a pointer to elements of another type."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        is_integer = isinstance(address, types.Integer)
        return builder.inttoptr(values[0], cgutils.voidptr_t) if is_integer else values[0]

    return templates.signature(PointerType(numba_type(element)), address, element), emit


@intrinsic(prefer_literal=True)
def on_stack(typing_context: Any, element: Any, count: Any) -> Any:
    """Give room for a constant count of elements, which LLVM keeps in registers where it can."""
    kind = numba_type(element)

    def emit(context: Any, builder: ir.IRBuilder, *_: Any) -> ir.Value:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(context.get_data_type(kind), count.literal_value))
        return builder.bitcast(room, cgutils.voidptr_t)

    return templates.signature(PointerType(kind), element, count), emit


@intrinsic
def prefetch(typing_context: Any, pointer: Any) -> Any:
    """Start to bring an element into the cache, for reading."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        kinds = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kinds, "llvm.prefetch.p0")
        to_read, to_keep, of_data = map(cgutils.int32_t, (0, 3, 1))
        builder.call(function, [*values, to_read, to_keep, of_data])

    return types.none(pointer), emit


# A heap is the scratch memory of one job. It points to the address of its latest block, and each
# block starts with that of the one before. Python's raw allocator does not need the GIL.
Heap = Pointer[int]
_reserve = types.ExternalFunction("PyMem_RawMalloc", types.intp(types.intp))
_free = types.ExternalFunction("PyMem_RawFree", types.none(types.intp))
_ADDRESS = types.int64


@compiled
def _new_block(heap: Heap, size: int) -> int:
    block = _reserve(size + 2 * CACHE_LINE)
    if not block:
        raise MemoryError
    cast(block, _ADDRESS)[0] = heap[0]
    heap[0] = block
    return (block // CACHE_LINE + 1) * CACHE_LINE


@intrinsic
def allocate(typing_context: Any, heap: Any, element: Any, count: Any) -> Any:
    """Give room on a heap for so many elements. Their values are not set."""
    kind = numba_type(element)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        size = builder.mul(values[2], cgutils.intp_t(size_of(kind)))
        function = typing_context.resolve_value_type(_new_block)
        new_block = context.get_function(
            function, function.get_call_type(typing_context, (heap, types.intp), {})
        )
        return builder.inttoptr(new_block(builder, [values[0], size]), cgutils.voidptr_t)

    return templates.signature(PointerType(kind), heap, element, types.intp), emit


@compiled
def release(heap: Heap) -> None:
    """Free all blocks of a heap."""
    block = heap[0]
    while block:
        earlier = cast(block, _ADDRESS)[0]
        _free(block)
        block = earlier
