"""Root search for many increasing functions at once, in a bounded number of steps."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow import modes

# (y, *arguments) -> the function's value and slope at y. Every argument has one column per root.
Curve = Callable[..., tuple[Tensor, Tensor]]


def find_roots(
    curve: Curve,
    arguments: tuple[Tensor, ...],
    target: Tensor,
    low: Tensor,
    high: Tensor,
    start: Tensor,
) -> Tensor:
    """Solve ``curve(y) = target`` for y in ``[low, high]``, without gradients.

    Takes Newton's step where it stays in the bracket and shrinks fast enough, and bisects
    elsewhere. On the CPU, solved columns leave the batch, so a few hard ones cost little. Other
    devices take a fixed number of steps, as looking at the results would stall them.
    """
    eps = torch.finfo(target.dtype).eps
    roots = start.clone()
    places = torch.arange(len(target), device=target.device)
    tolerance = 8 * eps * (1 + target.abs())
    y, stride, earlier_stride = start, high - low, 2 * (high - low)
    watched = modes.on_host(target)
    for _ in range(int(-(6 if watched else 2) * math.log2(eps))):
        value, slope = curve(y, *arguments)
        error = value - target
        # A lerp with weight 0 or 1 is an exact where, without its mispredicted branches.
        above = (error > 0).to(y.dtype)
        low, high = torch.lerp(y, low, above), torch.lerp(high, y, above)
        step = error / slope
        newton = y - step
        trusted = (newton >= low) & (newton <= high) & (2 * step.abs() <= earlier_stride)
        proposal = torch.where(trusted, newton, 0.5 * (low + high))
        unsolved = (error.abs() > tolerance) & (proposal != y)
        earlier_stride, stride = stride, (proposal - y).abs()
        y = torch.lerp(y, proposal, unsolved.to(y.dtype))
        if not watched:
            continue
        remaining = int(unsolved.count_nonzero())
        if remaining == 0:
            break
        if 2 * remaining <= len(y):
            roots[places] = y
            keep = unsolved.nonzero()[:, 0]
            state = torch.stack([y, low, high, stride, earlier_stride, target, tolerance])
            y, low, high, stride, earlier_stride, target, tolerance = _columns(state, keep)
            arguments = tuple(_columns(argument, keep) for argument in arguments)
            places = places[keep]
    roots[places] = y
    return roots


def find_brackets(
    curve: Curve, arguments: tuple[Tensor, ...], target: Tensor
) -> tuple[Tensor, Tensor]:
    """Widen [-1, 1] until it holds each root, or reaches 4^30."""
    low, high = -torch.ones_like(target), torch.ones_like(target)
    for _ in range(30):
        too_high = curve(low, *arguments)[0] > target
        too_low = curve(high, *arguments)[0] < target
        if modes.on_host(target) and not (too_high | too_low).any():
            break
        low, high = torch.where(too_high, 4 * low, low), torch.where(too_low, 4 * high, high)
    return low, high


def _columns(matrix: Tensor, keep: Tensor) -> Tensor:
    # On the CPU, gather is several times as fast as indexing along the last axis.
    return matrix.gather(1, keep.expand(len(matrix), -1))
