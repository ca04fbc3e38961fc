"""Root search for many increasing functions at once, in a bounded number of steps.

The CDF families invert themselves with it, and so do the reference laws of ``theory``. Where Python
can read the results for free, Newton's method runs until all roots are found. A GPU, a compiler and
``vmap`` need steps that do not depend on the data, and Newton's worst case would take too many. So
they get a search by digits, which does more arithmetic in far fewer operations.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow import modes

# (y, *arguments) -> the function's value and slope at y. Every argument has one column per root.
# If y has a leading axis of candidates, the arguments get an axis of length 1 in its place.
Curve = Callable[..., tuple[Tensor, Tensor]]

_TOLERANCE = 8  # A root may miss its target by this many rounding errors.
_STEPS_PER_BIT = 6  # Newton's search takes at most so many for each bit; bisection needs one.
_WIDENING = 4  # ``find_brackets`` multiplies an end by this in each step.
_MOST_WIDENINGS = 30
# A digit of b bits takes 2^b - 1 candidates. More bits would save operations, but cost memory.
_BITS_A_DIGIT = 3
_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


def find_roots(
    curve: Curve,
    arguments: tuple[Tensor, ...],
    target: Tensor,
    low: Tensor,
    high: Tensor,
    start: Tensor,
) -> Tensor:
    """Solve ``curve(y) = target`` for y in ``[low, high]``, without gradients.

    The arguments are ``(k, n)``, and all other tensors ``(n,)``. ``start`` is a guess.

    Examples:
        >>> def cube(y):
        ...     return y**3, 3 * y**2
        >>> target, low, high = torch.tensor([[8.0], [0.0], [5.0]])
        >>> find_roots(cube, (), target, low, high, start=high)
        tensor([2.])
    """
    if modes.is_eager(target, start, *arguments):
        return _find_by_newton(curve, arguments, target, low, high, start)
    return find_by_digits(lambda *inputs: curve(*inputs)[0], arguments, target, low, high)


def find_by_digits(
    function: Callable[..., Tensor],
    arguments: tuple[Tensor, ...],
    target: Tensor,
    low: Tensor,
    high: Tensor,
) -> Tensor:
    """Solve as ``find_roots`` does, without slopes and in a fixed number of operations.

    Positive floats have the order of the integers with the same bits. So it finds each root's sign,
    and then the digits of that integer, trying all values of a digit at once. The result is within
    two floats of where the function crosses the target, whatever the function and the bracket.

    Examples:
        >>> target, low, high = torch.tensor([[-8.0], [-1e30], [1e30]])
        >>> find_by_digits(lambda y: y**3, (), target, low, high)
        tensor([-2.0000])
    """
    integer = _INTEGERS[target.dtype]
    is_positive = function(torch.zeros_like(target).clamp(low, high), *arguments) < target
    sign = 2 * is_positive.to(target.dtype) - 1
    signed_target = sign * target

    def as_float(bits: Tensor) -> Tensor:
        return (sign * bits.view(target.dtype)).clamp(low, high)

    arguments = tuple(argument[:, None] for argument in arguments)
    digits = torch.arange(1, 2**_BITS_A_DIGIT, dtype=integer, device=target.device)[:, None]
    bits = torch.zeros_like(target, dtype=integer)
    first_shift = torch.finfo(target.dtype).bits - 1 - _BITS_A_DIGIT
    for shift in range(first_shift, -1, -_BITS_A_DIGIT):
        candidates = as_float(bits + (digits << shift))
        # NaN compares as false, so a candidate at which the function overflows counts as too far.
        falls_short = sign * function(candidates, *arguments) < signed_target
        bits = bits + (falls_short.sum(0, dtype=integer) << shift)
    return as_float(bits).where(~target.isnan(), target)


def _find_by_newton(
    curve: Curve,
    arguments: tuple[Tensor, ...],
    target: Tensor,
    low: Tensor,
    high: Tensor,
    start: Tensor,
) -> Tensor:
    """Take Newton's step where that stays in the bracket and shrinks fast enough, or else bisect.

    Solved columns leave the batch, so a few hard ones cost little.
    """
    eps = torch.finfo(target.dtype).eps
    roots = start.clone()
    indices = torch.arange(len(target), device=target.device)
    tolerance = _TOLERANCE * eps * (1 + target.abs())
    y = start
    stride = high - low
    earlier_stride = 2 * stride
    for _ in range(int(-_STEPS_PER_BIT * math.log2(eps))):
        value, slope = curve(y, *arguments)
        error = value - target
        # A lerp with weight 0 or 1 is an exact where, without its mispredicted branches.
        above = (error > 0).to(y.dtype)
        low = torch.lerp(y, low, above)
        high = torch.lerp(high, y, above)

        step = error / slope
        newton = y - step
        trusted = (newton >= low) & (newton <= high) & (2 * step.abs() <= earlier_stride)
        proposal = torch.where(trusted, newton, 0.5 * (low + high))
        unsolved = (error.abs() > tolerance) & (proposal != y)
        earlier_stride = stride
        stride = (proposal - y).abs()
        y = torch.lerp(y, proposal, unsolved.to(y.dtype))

        remaining = int(unsolved.count_nonzero())
        if remaining == 0:
            break
        # Shrinking the batch costs a copy, which pays once half of it is solved.
        if 2 * remaining <= len(y):
            roots[indices] = y
            keep = unsolved.nonzero()[:, 0]
            state = torch.stack([y, low, high, stride, earlier_stride, target, tolerance])
            y, low, high, stride, earlier_stride, target, tolerance = _columns(state, keep)
            arguments = tuple(_columns(argument, keep) for argument in arguments)
            indices = indices[keep]
    roots[indices] = y
    return roots


def find_brackets(
    curve: Curve, arguments: tuple[Tensor, ...], target: Tensor
) -> tuple[Tensor, Tensor]:
    """Widen [-1, 1] until it holds each root, and return the ends ``(n,)``."""
    high = torch.ones_like(target)
    if not modes.is_eager(target, *arguments):  # The search by digits needs no narrow bracket.
        high = high * float(_WIDENING**_MOST_WIDENINGS)
        return -high, high
    low = -high
    for _ in range(_MOST_WIDENINGS):
        too_high = curve(low, *arguments)[0] > target
        too_low = curve(high, *arguments)[0] < target
        if not (too_high | too_low).any():
            break
        low = torch.where(too_high, _WIDENING * low, low)
        high = torch.where(too_low, _WIDENING * high, high)
    return low, high


def _columns(matrix: Tensor, keep: Tensor) -> Tensor:
    # On the CPU, gather is several times as fast as indexing along the last axis.
    return matrix.gather(1, keep.expand(len(matrix), -1))
