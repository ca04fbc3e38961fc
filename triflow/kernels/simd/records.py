"""Structures that Python fills and compiled code reads, and strided matrices of either precision.

A kernel's whole argument is the address of one record, so a call costs about a microsecond.
"""

import ctypes
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_setattr_generic
from numba.core.typing import templates
from numba.extending import lower_getattr_generic, typeof_impl
from torch import Tensor

from triflow.kernels.simd.formulas import Doubles, Floats, VectorType, compiled
from triflow.kernels.simd.machine import LANES
from triflow.kernels.simd.memory import (
    CACHE_LINE,
    DTYPES,
    PointerType,
    RecordType,
    Single,
    cast,
    load,
    numba_type,
    on_stack,
    prefetch,
    size_of,
    store,
)

_C_TYPES = {
    types.int64: ctypes.c_int64,
    types.float64: ctypes.c_double,
    types.boolean: ctypes.c_bool,
}
_BYTE = types.int8

if TYPE_CHECKING:
    from _ctypes import _PyCStructType as _StructureClass
else:
    _StructureClass = type(ctypes.Structure)


class _RecordClass(_StructureClass):
    """Lays a record's annotations out as a C structure."""

    def __init__(cls: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        annotations = inspect.get_annotations(cls)
        cls.field_types = {name: numba_type(kind) for name, kind in annotations.items()}
        cls.converters = {name: _converter(kind) for name, kind in cls.field_types.items()}
        cls._fields_ = [(name, _c_type(kind)) for name, kind in cls.field_types.items()]


class Record(ctypes.Structure, metaclass=_RecordClass):
    """A structure whose fields are declared by annotations. Those that are not given are zero.

    Python gives a pointer as a contiguous tensor or as a list of records, and a ``Matrix`` as a
    tensor. The record holds on to them, so that their memory lives as long as it does.
    """

    def __init__(self, **fields: Any) -> None:
        self.held = fields
        self._set(fields)

    def update(self, **fields: Any) -> None:
        """Set these fields. None leaves a field as it is."""
        self.held.update(fields)
        self._set(fields)

    def _set(self, fields: dict[str, Any]) -> None:
        converters = self.converters
        for name, value in fields.items():
            if value is not None:
                convert = converters[name]
                setattr(self, name, convert(value) if convert else value)

    def as_pointer(self) -> Any:
        """Give what another record takes as a pointer to this one, without a copy."""
        return ctypes.pointer(self)

    if TYPE_CHECKING:
        converters: dict[str, Any]


def _c_type(kind: Any) -> Any:
    if isinstance(kind, PointerType):
        is_of_records = isinstance(kind.element, RecordType)
        return ctypes.POINTER(kind.element.structure) if is_of_records else ctypes.c_void_p
    if isinstance(kind, RecordType):
        return kind.structure
    return _C_TYPES.get(kind) or ctypes.c_int8 * size_of(kind)


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """Give the function that turns what Python passes for a field into what ctypes takes."""
    if isinstance(kind, RecordType):
        return _describe_matrix if kind.structure is Matrix else None
    if not isinstance(kind, PointerType):
        return None
    if isinstance(kind.element, RecordType):
        structure = kind.element.structure
        return lambda given: (structure * len(given))(*given) if type(given) is list else given
    dtype = kind.element.element if isinstance(kind.element, VectorType) else DTYPES[kind.element]

    def address_of(tensor: Tensor) -> int:
        if tensor.dtype != dtype or not (tensor.is_cpu and tensor.is_contiguous()):
            raise TypeError(f"a kernel needs contiguous {dtype} values on the CPU")
        return tensor.data_ptr()

    return address_of


@typeof_impl.register(_RecordClass)
def _type_of_record_class(structure: Any, context: Any) -> Any:
    return types.TypeRef(RecordType(structure))


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> Any:
        return record.structure.field_types.get(name)


def _field(builder: ir.IRBuilder, record: RecordType, address: Any, name: str) -> tuple[Any, Any]:
    offset = cgutils.intp_t(getattr(record.structure, name).offset)
    return record.structure.field_types[name], builder.gep(address, [offset], inbounds=True)


@lower_getattr_generic(RecordType)
def _get_field(context: Any, builder: Any, record: RecordType, address: Any, name: str) -> Any:
    return load(context, builder, *_field(builder, record, address, name))


@lower_setattr_generic(RecordType)
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    kind, address = _field(builder, signature.args[0], values[0], name)
    store(
        context, builder, kind, address, context.cast(builder, values[1], signature.args[1], kind)
    )


class Matrix(Record):
    """A view of a tensor with two axes, of float64, float32 or bytes. It is read as float64.

    Its ``address`` is 0 if no tensor was given.
    """

    address: int
    itemsize: int
    row_stride: int
    column_stride: int


_ITEMSIZES = {torch.float64: 8, torch.float32: 4, torch.int8: 1, torch.bool: 1}


def _describe_matrix(tensor: Tensor) -> Matrix:
    if not tensor.is_cpu:
        raise TypeError("a kernel needs its tensors on the CPU")
    matrix = Matrix.__new__(Matrix)
    matrix.address = tensor.data_ptr()
    matrix.itemsize = _ITEMSIZES[tensor.dtype]
    matrix.row_stride, matrix.column_stride = tensor.stride()
    return matrix


class Span(NamedTuple):
    """The consecutive columns of a matrix that one vector holds. The last span may be short."""

    start: int
    length: int


@compiled
def entry(matrix: Matrix, row: int, column: int) -> Any:
    """Read one number, as float64."""
    index = row * matrix.row_stride + column * matrix.column_stride
    if matrix.itemsize == 4:
        return cast(matrix.address, Single)[index]
    if matrix.itemsize == 8:
        return cast(matrix.address, float)[index]
    return cast(matrix.address, _BYTE)[index]


@compiled
def read(matrix: Matrix, row: int, span: Span) -> Doubles:
    """Read a span of one row. The lanes after a short span repeat its last number."""
    if span.length == LANES and matrix.column_stride == 1 and matrix.itemsize > 1:
        address = matrix.address + (row * matrix.row_stride + span.start) * matrix.itemsize
        if matrix.itemsize == 4:
            return cast(address, Floats)[0].double()
        return cast(address, Doubles)[0]
    numbers = on_stack(float, LANES)
    for lane in range(span.length):
        numbers[lane] = entry(matrix, row, span.start + lane)
    for lane in range(span.length, LANES):
        numbers[lane] = numbers[span.length - 1]
    return cast(numbers, Doubles)[0]


@compiled
def prefetch_span(matrix: Matrix, row: int, span: Span) -> None:
    """Start to fetch a span that will soon be read. An address without memory does no harm."""
    address = matrix.address + (row * matrix.row_stride + span.start) * matrix.itemsize
    for offset in range(0, LANES * matrix.itemsize + 1, CACHE_LINE):
        prefetch(cast(address + offset, _BYTE))


@compiled
def write(matrix: Matrix, row: int, span: Span, values: Doubles) -> None:
    """Store a span of one row, unless no tensor was given."""
    if not matrix.address:
        return
    numbers = on_stack(float, LANES)
    cast(numbers, Doubles)[0] = values
    stride = matrix.column_stride
    first = row * matrix.row_stride + span.start * stride
    if matrix.itemsize == 4:
        for lane in range(span.length):
            cast(matrix.address, Single)[first + lane * stride] = numbers[lane]
    else:
        for lane in range(span.length):
            cast(matrix.address, float)[first + lane * stride] = numbers[lane]
