"""The Hölder norm of a generator (Definition 2.1), estimated from below, and a penalty on it."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from triflow import checks
from triflow.flow import TriangularFlow
from triflow.theory.laws import ReferenceLaw

_HIGHEST_ORDER = 4


def holder_norm(
    generator: TriangularFlow | ReferenceLaw,
    k: int = 1,
    alpha: float = 1.0,
    *,
    points: int = 4096,
    step: float = 0.02,
    seed: int | torch.Generator | None = 0,
) -> Tensor:
    """A lower estimate of the C^{k,alpha} norm of ``generator.inverse_rosenblatt``, with gradients.

    It takes the largest finite difference of each order up to k, at random points of the cube and
    along random axes. A finite difference is a mean of the derivative, so apart from rounding the
    estimate cannot exceed the norm. More points and a smaller step bring it closer.
    """
    checks.check_smoothness(k, alpha)
    checks.check_count(k, "k", maximum=_HIGHEST_ORDER)
    checks.check_count(points, "points", minimum=1)
    checks.check_between(step, "step", 0, 0.5 / k)
    if any(math.isinf(support.high - support.low) for support in generator.supports):
        raise ValueError("a generator onto an unbounded support has an infinite Hölder norm")
    # Differences magnify rounding, and a noisy estimate would no longer be a lower one.
    dtype = generator.layers.dtype if isinstance(generator, TriangularFlow) else torch.float64
    if torch.finfo(dtype).eps * (2 / step) ** k / step**alpha > 0.02:
        raise ValueError(
            f"k={k} with step={step} drowns in rounding; use flow.double() or a larger step"
        )

    starts, corners = _stencils(generator.features, k, points, step, checks.as_generator(seed))
    values = generator.inverse_rosenblatt(corners.to(dtype))
    largest = []
    for _ in range(k):
        largest.append(values.norm(dim=-1).max())
        values = (values[1] - values[0]) / step
    largest.append(values.norm(dim=-1).max())
    distances = (starts[1] - starts[0]).norm(dim=-1).clamp(min=step).to(values)
    quotients = (values[1] - values[0]).norm(dim=-1) / distances**alpha
    return torch.stack(largest).max() + quotients.max()


def _stencils(
    features: int, k: int, points: int, step: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Pairs of points ``(2, points, d)``, and their corners ``(2,) * k + (2, points, d)``."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, generator=generator)

    axes = torch.randint(features, (k, points), generator=generator)
    strides = step * torch.eye(features, dtype=torch.float64)[axes]
    # Drawn a little beyond the cube and pulled back, because the extremes are often on its faces.
    first = 1.1 * uniform(points, features) - 0.05
    direction = torch.nn.functional.normalize(uniform(points, features) - 0.5, dim=1)
    second = first + direction * step ** uniform(points, 1)
    starts = torch.stack([first, second]).clamp(min=0).minimum(1 - strides.sum(0))
    choices = torch.tensor(list(itertools.product((0, 1), repeat=k)), dtype=torch.float64)
    corners = starts + torch.einsum("ck,kpd->cpd", choices, strides)[:, None]
    return starts, corners.clamp(0, 1).unflatten(0, (2,) * k)


@dataclass(frozen=True)
class HolderPenalty:
    """``weight`` times the excess of ``holder_norm`` over ``allowed``; pass it as ``penalty=``."""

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
