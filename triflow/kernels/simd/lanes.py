"""A stand-in for a tensor, whose operations write LLVM's instructions in place of computing.

``formulas.py`` runs a Python function once on these, and so gets its machine code. The methods mean
what torch's do. As in torch, a single number takes the dtype of the vector that it meets. The
elementary functions are polynomials: those for float32 are good to about three last bits.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

ELEMENTS = {
    torch.bool: ir.IntType(1),
    torch.int8: ir.IntType(8),
    torch.int32: ir.IntType(32),
    torch.int64: ir.IntType(64),
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
}

# 2^r for |r| <= 1/2: a least-squares fit for float32, and Taylor's series for float64.
_EXP2_SERIES = {
    torch.float32: (1, 0.693146856, 0.24022238, 0.0555089295, 0.00967169794, 0.00132186725),
    torch.float64: tuple(math.log(2) ** power / math.factorial(power) for power in range(13)),
}
# Results stay far enough from the ends of the dtype's range that a modest factor cannot leave it.
_LARGEST_POWER = {torch.float32: 115, torch.float64: 1020}
_LOG_TERMS = {torch.float32: 5, torch.float64: 10}
_SINE_TERMS = 7
_COARSE_PI = 3.140625  # It has few bits, so its product with a count of half turns is exact.
_HUGE = 1e150  # Below this, a square cannot overflow in float64.


def _arithmetic(instruction: str, swapped: bool = False) -> Callable[["Lanes", Any], "Lanes"]:
    def method(self: "Lanes", other: Any) -> "Lanes":
        first, second = promote(other, self) if swapped else promote(self, other)
        # A product and a sum may be fused in float32. In float64 they must round as torch's do.
        flags = ("contract",) if first.dtype == torch.float32 else ()
        name = f"f{instruction}" if first.dtype.is_floating_point else instruction
        emit = getattr(self.builder, name)
        return first._with(emit(first.value, second.value, flags=flags))

    return method


def _comparison(symbol: str) -> Callable[["Lanes", Any], Any]:
    def method(self: "Lanes", other: Any) -> "Lanes":
        first, second = promote(self, other)
        builder = self.builder
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        if not first.dtype.is_floating_point:
            compare = builder.icmp_signed
        return self._with(compare(symbol, first.value, second.value))

    return method


class Lanes:
    """A vector or a single number, as a value in the function that ``builder`` is writing."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        is_vector = isinstance(value.type, ir.VectorType)
        self.count: int = value.type.count if is_vector else 0
        element = value.type.element if is_vector else value.type
        self.dtype = next(dtype for dtype, listed in ELEMENTS.items() if listed == element)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, *_: Any) -> Any:
        """Let ``torch.sigmoid(x)`` and its like call the method of the same name."""
        first, *others = arguments
        return getattr(first, function.__name__)(*others)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value; use where")

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", swapped=True)
    __and__ = __rand__ = _arithmetic("and_")
    __or__ = __ror__ = _arithmetic("or_")
    __xor__, __lshift__, __rshift__ = map(_arithmetic, ("xor", "shl", "ashr"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __neg__(self) -> "Lanes":
        return self._with(self.builder.fneg(self.value))

    def __invert__(self) -> "Lanes":
        return self ^ True

    # Choices.

    def where(self, condition: "Lanes", other: Any) -> "Lanes":
        chosen, other = (
            lanes.expand(condition.count or lanes.count) for lanes in promote(self, other)
        )
        return self._with(self.builder.select(condition.value, chosen.value, other.value))

    def masked_fill(self, condition: "Lanes", filler: Any) -> "Lanes":
        return promote(filler, self)[0].where(condition, self)

    def minimum(self, other: Any) -> "Lanes":
        return self.masked_fill(other < self, other)

    def maximum(self, other: Any) -> "Lanes":
        return self.masked_fill(other > self, other)

    clamp_max, clamp_min = minimum, maximum

    def clamp(self, low: Any, high: Any) -> "Lanes":
        return self.maximum(low).minimum(high)

    def isnan(self) -> "Lanes":
        return self != self

    # Single instructions.

    def abs(self) -> "Lanes":
        return self._call("fabs")

    def copysign(self, sign: Any) -> "Lanes":
        size, sign = promote(self, sign)
        return size._call("copysign", sign)

    def floor(self) -> "Lanes":
        return self._call("floor")

    def ceil(self) -> "Lanes":
        return self._call("ceil")

    def round(self) -> "Lanes":
        return self._call("rint")

    def sqrt(self) -> "Lanes":
        return self._call("sqrt")

    def atan(self) -> "Lanes":
        """Call the C library for each lane, which is slow."""
        return self._call("atan")

    def rsqrt(self) -> "Lanes":
        return 1 / self.sqrt()

    def square(self) -> "Lanes":
        return self * self

    # Elementary functions.

    def exp(self) -> "Lanes":
        """Give e^x, which saturates and so is never 0 or infinite."""
        largest = _LARGEST_POWER[self.dtype]
        power = (self * (1 / math.log(2))).clamp(-largest, largest)
        # Adding this rounds to a whole number, which then lies in the last bits.
        rounder = 1.5 * 2**self._fraction_bits
        shifted = power + rounder
        factor = (power - (shifted - rounder))._polynomial(_EXP2_SERIES[self.dtype])
        return (factor._bits() + (shifted._bits() << self._fraction_bits))._view(self.dtype)

    def log(self) -> "Lanes":
        """Give the logarithm of a finite positive number, or NaN for NaN."""
        # Dividing by this power of two leaves a factor between sqrt(1/2) and sqrt(2).
        format_ = "f" if self.dtype == torch.float32 else "d"
        lowest_factor = int.from_bytes(struct.pack(f"<{format_}", math.sqrt(0.5)), "little")
        power = (self._bits() - lowest_factor) >> self._fraction_bits
        factor = (self._bits() - (power << self._fraction_bits))._view(self.dtype)
        # log(f) = 2 atanh(s) for s = (f - 1) / (f + 1).
        s = (factor - 1) / (factor + 1)
        terms = [2 / (2 * index + 1) for index in range(_LOG_TERMS[self.dtype])]
        of_power = power.to(torch.int32).to(self.dtype) * math.log(2) + self * 0
        return s * s.square()._polynomial(terms) + of_power

    def log1p(self) -> "Lanes":
        """Give log(1 + x), with a small absolute error. So does ``sinh``."""
        return (1 + self).log()

    def sinh(self) -> "Lanes":
        growth = self.exp()
        return 0.5 * (growth - 1 / growth)

    def hypot(self, other: Any) -> "Lanes":
        """Give sqrt(x^2 + other^2), for float64 and a modest ``other``."""
        return (self.square() + other * other).sqrt().where(self.abs() < _HUGE, self.abs())

    def sigmoid(self) -> "Lanes":
        return 1 / (1 + (-self).exp())

    def log_sigmoid(self) -> "Lanes":
        return self.minimum(0) - (-self.abs()).exp().log1p()

    def sin(self) -> "Lanes":
        angle, sign = self._within_half_turn()
        terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(_SINE_TERMS)]
        return sign * angle * angle.square()._polynomial(terms)

    def cos(self) -> "Lanes":
        angle, sign = self._within_half_turn()
        terms = [(-1) ** k / math.factorial(2 * k) for k in range(_SINE_TERMS)]
        return sign * angle.square()._polynomial(terms)

    # Across the lanes.

    def any(self) -> "Lanes":
        bits = self.builder.bitcast(self.value, ir.IntType(self.count))
        return self._with(self.builder.icmp_unsigned("!=", bits, bits.type(0)))

    def sum(self) -> "Lanes":
        totals = self.totals([self])
        return self._with(self.builder.extract_element(totals.value, cgutils.int32_t(0)))

    @staticmethod
    def totals(vectors: Sequence["Lanes"]) -> "Lanes":
        """Give one vector with the sum of each of these, whose number is a power of two."""
        count = len(vectors)
        while len(vectors) > 1:
            vectors = list(map(Lanes._add_neighbours, vectors[::2], vectors[1::2]))
        (sums,) = vectors
        while sums.count > count:
            sums = sums._add_neighbours()
        return sums

    # Dtypes and shapes.

    def to(self, dtype: torch.dtype) -> "Lanes":
        if dtype == self.dtype:
            return self
        builder, is_wider = self.builder, dtype.itemsize > self.dtype.itemsize
        if self.dtype.is_floating_point:
            convert = builder.fpext if is_wider else builder.fptrunc
        elif dtype.is_floating_point:
            convert = builder.uitofp if self.dtype == torch.bool else builder.sitofp
        else:
            convert = builder.sext if is_wider else builder.trunc
        return self._with(convert(self.value, self._type_for(dtype)))

    def float(self) -> "Lanes":
        return self.to(torch.float32)

    def double(self) -> "Lanes":
        return self.to(torch.float64)

    def detach(self) -> "Lanes":
        return self

    def ones_like(self) -> "Lanes":
        return promote(1, self)[0]

    def expand(self, count: int) -> "Lanes":
        """Repeat a single number in so many lanes."""
        if self.count == count:
            return self
        blank = ir.Constant(ir.VectorType(self.value.type, count), None)
        first = self.builder.insert_element(blank, self.value, cgutils.int32_t(0))
        zeros = ir.Constant(ir.VectorType(cgutils.int32_t, count), None)
        return self._with(self.builder.shuffle_vector(first, blank, zeros))

    @property
    def _fraction_bits(self) -> int:
        return -round(math.log2(torch.finfo(self.dtype).eps))

    def _with(self, value: ir.Value) -> "Lanes":
        return Lanes(self.builder, value)

    def _type_for(self, dtype: torch.dtype) -> ir.Type:
        return ir.VectorType(ELEMENTS[dtype], self.count) if self.count else ELEMENTS[dtype]

    def _view(self, dtype: torch.dtype) -> "Lanes":
        return self._with(self.builder.bitcast(self.value, self._type_for(dtype)))

    def _bits(self) -> "Lanes":
        return self._view(torch.int32 if self.dtype == torch.float32 else torch.int64)

    def _call(self, intrinsic: str, *others: "Lanes") -> "Lanes":
        values = [lanes.value for lanes in (self, *others)]
        signature = ir.FunctionType(self.value.type, [value.type for value in values])
        shape = f"v{self.count}" if self.count else ""
        name = f"llvm.{intrinsic}.{shape}f{8 * self.dtype.itemsize}"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self._with(self.builder.call(function, values))

    def _polynomial(self, coefficients: Sequence[Any]) -> "Lanes":
        """Evaluate by Horner's rule. The constant term comes first."""
        *lower, total = coefficients
        for coefficient in reversed(lower):
            total = self * total + coefficient
        return total

    def _within_half_turn(self) -> tuple["Lanes", "Lanes"]:
        """Take whole half turns off an angle, and give the sign by which they change its sine."""
        halves = (self * (1 / math.pi)).round()
        angle = self - halves * _COARSE_PI - halves * (math.pi - _COARSE_PI)
        return angle, 1 - 2 * (halves - 2 * (0.5 * halves).floor())

    def _add_neighbours(self, following: "Lanes | None" = None) -> "Lanes":
        """Add lanes 0 and 1, 2 and 3, and so on, of this vector and then of a following one."""
        second, count = (self, self.count) if following is None else (following, 2 * self.count)

        def every_other(first: int) -> Lanes:
            indices = ir.VectorType(cgutils.int32_t, count // 2)(list(range(first, count, 2)))
            return self._with(self.builder.shuffle_vector(self.value, second.value, indices))

        return every_other(0) + every_other(1)


def promote(*operands: Any) -> list[Lanes]:
    """Give operands one shape and one dtype: the widest among the vectors, if there are any."""
    traced = [operand for operand in operands if isinstance(operand, Lanes)]
    count = max(lanes.count for lanes in traced)
    dtype = max((lanes.dtype for lanes in traced if lanes.count == count), key=[*ELEMENTS].index)

    def convert(operand: Any) -> Lanes:
        if not isinstance(operand, Lanes):
            number = float(operand) if dtype.is_floating_point else int(operand)
            operand = Lanes(traced[0].builder, ELEMENTS[dtype](number))
        return operand.to(dtype).expand(count)

    return list(map(convert, operands))
