"""The Hölder norm of a generator (Definition 2.1), estimated from below, and a penalty on it.

The norm is the largest derivative of any order up to k, plus the largest Hölder quotient of those
of order k. The paper's generators have a norm of at most K, which a penalty can encourage.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from triflow import checks
from triflow.flow import TriangularFlow
from triflow.theory.laws import ReferenceLaw

_HIGHEST_ORDER = 4  # Finite differences of a higher order drown in rounding, even in float64.
_MOST_ROUNDING = 0.02  # A noisier estimate would no longer be a lower one.
_OVERSHOOT = 0.05  # Points are drawn so far beyond the cube, as its faces often hold the extremes.


def holder_norm(
    generator: TriangularFlow | ReferenceLaw,
    k: int = 1,
    alpha: float = 1.0,
    *,
    points: int = 4096,
    step: float = 0.02,
    seed: int | torch.Generator | None = 0,
) -> Tensor:
    """Estimate the C^{k,alpha} norm of ``generator.inverse_rosenblatt`` from below.

    It takes the largest finite difference of each order up to k, at random points of the cube and
    along random axes. A finite difference is a mean of the derivative, so apart from rounding the
    estimate cannot exceed the norm. More points and a smaller step bring it closer. The result
    is a scalar with gradients.

    Examples:
        >>> identity = TriangularFlow(1, bound=5).double()
        >>> round(holder_norm(identity, points=16).item(), 3)
        1.0
    """
    checks.check_smoothness(k, alpha)
    checks.check_count(k, "k", maximum=_HIGHEST_ORDER)
    checks.check_count(points, "points", minimum=1)
    checks.check_between(step, "step", 0, 0.5 / k)
    if any(math.isinf(support.high - support.low) for support in generator.supports):
        raise ValueError("a generator onto an unbounded support has an infinite Hölder norm")
    dtype = generator.layers.dtype if isinstance(generator, TriangularFlow) else torch.float64
    # This estimates the rounding error of a Hölder quotient of k-th differences.
    rounding = torch.finfo(dtype).eps * (2 / step) ** k / step**alpha
    if rounding > _MOST_ROUNDING:
        raise ValueError(
            f"k={k} with step={step} drowns in rounding; use flow.double() or a larger step"
        )

    starts, corners = _stencils(generator.features, k, points, step, checks.as_generator(seed))
    derivatives = [generator.inverse_rosenblatt(corners.to(dtype))]
    for _ in range(k):
        derivatives.append(_difference(derivatives[-1]) / step)
    largest = torch.stack([values.norm(dim=-1).max() for values in derivatives]).max()
    rises = _difference(derivatives[-1]).norm(dim=-1)
    distances = _difference(starts).norm(dim=-1).clamp(min=step).to(rises)
    return largest + (rises / distances**alpha).max()


def _difference(pair: Tensor) -> Tensor:
    first, second = pair
    return second - first


def _stencils(
    features: int, k: int, points: int, step: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Draw pairs of points ``(2, points, d)``, and the corners of a box of k steps at each.

    The two points of a pair give a Hölder quotient, and lie between ``step`` and 1 apart unless a
    face of the cube stops them. The corners ``(2,) * k + (2, points, d)`` give a k-th finite
    difference at each point: differencing along one leading axis takes one derivative.
    """

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, generator=generator)

    axes = torch.randint(features, (k, points), generator=generator)
    strides = step * torch.eye(features, dtype=torch.float64)[axes]
    first = (1 + 2 * _OVERSHOOT) * uniform(points, features) - _OVERSHOOT
    direction = torch.nn.functional.normalize(uniform(points, features) - 0.5, dim=1)
    second = first + direction * step ** uniform(points, 1)
    starts = torch.stack([first, second]).clamp(min=0).minimum(1 - strides.sum(0))
    corners = starts
    for stride in strides.flip(0):
        corners = torch.stack([corners, corners + stride])
    return starts, corners.clamp(0, 1)


@dataclass(frozen=True)
class HolderPenalty:
    """``weight`` times the excess of ``holder_norm`` over ``allowed``; pass it as ``penalty=``.

    Examples:
        >>> HolderPenalty(weight=0.01, allowed=5)(TriangularFlow(1, bound=5)).item()
        0.0
    """

    weight: float
    k: int = 1
    alpha: float = 1.0
    allowed: float = 0.0
    points: int = 64
    step: float = 0.05

    def __post_init__(self) -> None:
        checks.check_between(self.weight, "weight", 0, math.inf)
        checks.check_smoothness(self.k, self.alpha)

    def __call__(self, flow: TriangularFlow, generator: torch.Generator | None = None) -> Tensor:
        norm = holder_norm(
            flow, self.k, self.alpha, points=self.points, step=self.step, seed=generator
        )
        return self.weight * (norm - self.allowed).relu()
