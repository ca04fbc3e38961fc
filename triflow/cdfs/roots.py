"""Root search for many increasing functions at once, in a bounded number of steps.

The CDF families invert themselves with it, and so do the reference laws of ``theory``.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow import modes

# (y, *arguments) -> the function's value and slope at y. Every argument has one column per root.
Curve = Callable[..., tuple[Tensor, Tensor]]

_TOLERANCE = 8  # A root may miss its target by this many rounding errors.
# A search takes at most this many steps for each bit of precision; bisection needs one. On the CPU
# it stops as soon as all roots are found, so it can allow more.
_STEPS_PER_BIT = 2
_CPU_STEPS_PER_BIT = 6
_WIDENING = 4  # ``find_brackets`` multiplies an end by this in each step.
_MOST_WIDENINGS = 30


def find_roots(
    curve: Curve,
    arguments: tuple[Tensor, ...],
    target: Tensor,
    low: Tensor,
    high: Tensor,
    start: Tensor,
) -> Tensor:
    """Solve ``curve(y) = target`` for y in ``[low, high]``, without gradients.

    It takes Newton's step where that stays in the bracket and shrinks fast enough, and bisects
    elsewhere. On the CPU, solved columns leave the batch, so a few hard ones cost little. Other
    devices take a fixed number of steps, as looking at the results would stall them. The arguments
    are ``(k, n)``, and all other tensors ``(n,)``.

    Examples:
        >>> def cube(y):
        ...     return y**3, 3 * y**2
        >>> target, low, high = torch.tensor([[8.0], [0.0], [5.0]])
        >>> find_roots(cube, (), target, low, high, start=high)
        tensor([2.])
    """
    eps = torch.finfo(target.dtype).eps
    roots = start.clone()
    indices = torch.arange(len(target), device=target.device)
    tolerance = _TOLERANCE * eps * (1 + target.abs())
    y = start
    stride = high - low
    earlier_stride = 2 * stride
    can_stop_early = modes.on_host(target)
    steps_per_bit = _CPU_STEPS_PER_BIT if can_stop_early else _STEPS_PER_BIT
    for _ in range(int(-steps_per_bit * math.log2(eps))):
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

        if not can_stop_early:
            continue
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
    low = -high
    for _ in range(_MOST_WIDENINGS):
        too_high = curve(low, *arguments)[0] > target
        too_low = curve(high, *arguments)[0] < target
        if modes.on_host(target) and not (too_high | too_low).any():
            break
        low = torch.where(too_high, _WIDENING * low, low)
        high = torch.where(too_low, _WIDENING * high, high)
    return low, high


def _columns(matrix: Tensor, keep: Tensor) -> Tensor:
    # On the CPU, gather is several times as fast as indexing along the last axis.
    return matrix.gather(1, keep.expand(len(matrix), -1))
