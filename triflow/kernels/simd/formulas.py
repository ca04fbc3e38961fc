"""Teach Numba the type of a vector, and functions of vectors that are written in plain Python.

Numba asks a function for its result's type, and then for its instructions. Both come from running
it on ``Lanes``. A vector's operators and methods are made known in the same way.
"""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_jitable, register_model

from triflow.kernels.simd.lanes import ELEMENTS, Lanes
from triflow.kernels.simd.machine import LANES

Function = TypeVar("Function", bound=Callable[..., Any])

NUMBER_TYPES = {
    torch.bool: types.boolean,
    torch.int8: types.int8,
    torch.int64: types.int64,
    torch.float32: types.float32,
    torch.float64: types.float64,
}
# Division follows IEEE 754 and never raises, and no value needs its references counted.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_IN_PLACE = {"add": "iadd", "sub": "isub", "mul": "imul", "truediv": "itruediv"}
_IN_PLACE |= {"and_": "iand", "or_": "ior"}
_OPERATORS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", *_IN_PLACE, *_IN_PLACE.values())


class VectorType(types.Type):
    """Numba's type of a vector of so many numbers."""

    def __init__(self, dtype: torch.dtype, count: int) -> None:
        self.element = dtype
        self.count = count
        super().__init__(f"{count} x {dtype}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(ELEMENTS[vector.element], vector.count))


if TYPE_CHECKING:
    Floats = Any
    Doubles = Any
    Mask = Any
else:
    Floats = VectorType(torch.float32, LANES)
    Doubles = VectorType(torch.float64, LANES)
    Mask = VectorType(torch.bool, LANES)


def formula(function: Function) -> Function:
    """Let compiled code call a Python function of numbers, vectors and tuples of those.

    The function itself is given back unchanged. Its Python loops are unrolled, the constants that
    it reads are fixed, and it may call any other function that ``Lanes`` can pass through.
    """
    declare(function, _signature_of(function))
    lower_builtin(function, types.VarArg(types.Any))(functools.partial(_emit, function))
    return function


def compiled(function: Function) -> Function:
    """Let compiled code call a function with loops and branches, which Numba compiles.

    The function itself is given back unchanged, so Python can still call it with tensors.
    """
    return register_jitable(**OPTIONS, no_cpython_wrapper=True)(function)


def inlined(function: Function) -> Function:
    """Do as ``compiled`` does, but copy the code into each caller, which drops unused results."""
    return register_jitable(**OPTIONS, no_cpython_wrapper=True, forceinline=True)(function)


def declare(function: Any, generic: Callable[..., Any]) -> None:
    """Add a way to type calls of a function. ``generic`` gives a signature, or None to pass."""
    templates.infer_global(function, types.Function(_template(function, generic)))


def _template(key: Any, generic: Callable[..., Any]) -> Any:
    return type("Template", (templates.AbstractTemplate,), {"key": key, "generic": generic})


def _signature_of(function: Callable[..., Any], needs_vector: bool = False) -> Callable[..., Any]:
    """Give what tells Numba the signature of a call, also of a method."""

    def generic(template: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        if needs_vector and not any(isinstance(kind, VectorType) for kind in arguments):
            return None
        arguments = tuple(map(types.unliteral, arguments))
        receiver = getattr(template, "this", None)
        result = _result_type(function, (receiver, *arguments) if receiver else arguments)
        return templates.signature(result, *arguments, recvr=receiver)

    return generic


@functools.cache
def _result_type(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Run a function in a scratch module, to see what it returns."""
    value_types = [cpu_target.target_context.get_value_type(kind) for kind in arguments]
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), value_types), "scratch")
    builder = ir.IRBuilder(scratch.append_basic_block())
    return _type_of(function(*map(functools.partial(_wrap, builder), arguments, scratch.args)))


def _emit(
    function: Callable[..., Any], context: Any, builder: ir.IRBuilder, signature: Any, values: Any
) -> ir.Value:
    def unwrap(result: Any) -> ir.Value:
        if isinstance(result, Lanes):
            return result.value
        return context.make_tuple(builder, _type_of(result), list(map(unwrap, result)))

    return unwrap(function(*map(functools.partial(_wrap, builder), signature.args, values)))


def _wrap(builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    """Turn one of LLVM's values into ``Lanes``, or into a tuple of them."""
    if not isinstance(kind, types.BaseTuple):
        return Lanes(builder, value)
    fields = [
        _wrap(builder, field, builder.extract_value(value, i)) for i, field in enumerate(kind)
    ]
    return kind.instance_class(*fields) if isinstance(kind, types.BaseNamedTuple) else tuple(fields)


def _type_of(result: Any) -> Any:
    if not isinstance(result, Lanes):
        return types.BaseTuple.from_types(list(map(_type_of, result)), type(result))
    return VectorType(result.dtype, result.count) if result.count else NUMBER_TYPES[result.dtype]


@templates.infer_getattr
class _Methods(templates.AttributeTemplate):
    key = VectorType

    def generic_resolve(self, vector: VectorType, name: str) -> Any:
        return types.BoundFunction(_METHODS[name], vector) if name in _METHODS else None


_METHODS = {}
for _name, _method in vars(Lanes).items():
    if callable(_method) and not _name.startswith("_"):
        _key = f"Lanes.{_name}"
        _METHODS[_name] = _template(_key, _signature_of(_method))
        lower_builtin(_key, VectorType, types.VarArg(types.Any))(functools.partial(_emit, _method))

for _operator in (getattr(operator, name) for name in _OPERATORS):
    declare(_operator, _signature_of(_operator, needs_vector=True))
    _lowering = functools.partial(_emit, _operator)
    lower_builtin(_operator, VectorType)(_lowering)
    lower_builtin(_operator, VectorType, VectorType)(_lowering)
    for _number in (types.Number, types.Boolean):
        lower_builtin(_operator, VectorType, _number)(_lowering)
        lower_builtin(_operator, _number, VectorType)(_lowering)


@formula
def floats(number: Any) -> Floats:
    """Give a float32 vector with this number in every lane."""
    return number.float().expand(LANES)


@formula
def doubles(number: Any) -> Doubles:
    """Give a float64 vector with this number in every lane."""
    return number.double().expand(LANES)
