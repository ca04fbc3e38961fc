"""Divergences between two densities, in nats, by quadrature or by Monte Carlo."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import entr

from triflow import checks

# A flow, a reference law or a torch distribution: it has log_prob(x) and sample(shape).
Density = Any
Box = Sequence[tuple[float, float]]

_PANELS = {1: 2048, 2: 96, 3: 20}  # of 8 Gauss-Legendre nodes, along each axis
_MASS_TOLERANCE = 1e-3


class Estimate(NamedTuple):
    """A value, with a standard error; for quadrature, with its change on a grid half as fine."""

    value: float
    error: float


@torch.no_grad()
def js_divergence(
    p: Density, q: Density, *, box: Box | None = None, samples: int = 100_000, seed: int = 0
) -> Estimate:
    """The Jensen-Shannon divergence, which lies between 0 and log 2.

    With ``box``, a ``(low, high)`` for each of at most three columns, it is found by quadrature.
    Otherwise it is a mean over ``samples`` draws from each density.
    """
    if box is not None:
        return _integrate(p, q, box, _js_integrand)
    draws = _draw([p, q], samples, seed)
    return mean_of_two(*(_information(_log_prob(p, x) - _log_prob(q, x)) for x in draws))


@torch.no_grad()
def kl_divergence(
    p: Density, q: Density, *, box: Box | None = None, samples: int = 100_000, seed: int = 0
) -> Estimate:
    """The Kullback-Leibler divergence E_p log(p / q). The options are as in ``js_divergence``."""
    if box is not None:
        return _integrate(p, q, box, _kl_integrand)
    (x,) = _draw([p], samples, seed)
    ratios = _log_prob(p, x) - _log_prob(q, x)
    if ratios.isposinf().any():
        return Estimate(math.inf, 0.0)
    return Estimate(float(ratios.mean()), float(ratios.std()) / math.sqrt(samples))


def mean_of_two(first: Tensor, second: Tensor) -> Estimate:
    """The average of two independent samples' means."""
    variance = first.var() / len(first) + second.var() / len(second)
    return Estimate(float(first.mean() + second.mean()) / 2, math.sqrt(variance) / 2)


def _information(log_ratio: Tensor) -> Tensor:
    """What a point tells of which density drew it. Never negative, so its mean has little noise."""
    return math.log(2) - entr(log_ratio.sigmoid()) - entr((-log_ratio).sigmoid())


def _js_integrand(log_p: Tensor, log_q: Tensor) -> Tensor:
    mixture = (log_p.exp() + log_q.exp()) / 2
    return (mixture * _information(log_p - log_q)).where(mixture > 0, 0)


def _kl_integrand(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).where(log_p.exp() > 0, 0)


def _draw(densities: list[Density], samples: int, seed: int) -> list[Tensor]:
    checks.check_count(samples, "samples", minimum=2)
    # torch's distributions take no generator, so the global one is borrowed and put back.
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(checks.check_count(seed, "seed"))
        return [density.sample((samples,)).reshape(samples, -1) for density in densities]


def _log_prob(density: Density, x: Tensor) -> Tensor:
    log_prob = density.log_prob(x)
    if log_prob.numel() != len(x):
        raise ValueError(
            f"log_prob must give one number a row, but for {tuple(x.shape)} it gave "
            f"{tuple(log_prob.shape)}; wrap a batch of distributions in Independent"
        )
    return log_prob.reshape(-1).cpu().double()


def _integrate(
    p: Density, q: Density, box: Box, integrand: Callable[[Tensor, Tensor], Tensor]
) -> Estimate:
    ends = checks.as_box(box, most_columns=max(_PANELS))
    values = []
    for panels in (_PANELS[len(ends)] // 2, _PANELS[len(ends)]):
        nodes, weights = _grid(ends, panels)
        log_p, log_q = _log_prob(p, nodes), _log_prob(q, nodes)
        values.append(float(integrand(log_p, log_q) @ weights))
    for name, log_density in (("p", log_p), ("q", log_q)):
        mass = float(log_density.exp() @ weights)
        if not abs(mass - 1) <= _MASS_TOLERANCE:
            raise ValueError(
                f"{name} integrates to {mass:.4f} over the box: it is too small, or too large for "
                "the grid to see the detail. Change it, or leave it out to use Monte Carlo"
            )
    coarse, fine = values
    return Estimate(fine, 0.0 if coarse == fine else abs(fine - coarse))


def _grid(ends: Tensor, panels: int) -> tuple[Tensor, Tensor]:
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(8))
    axis = ((torch.arange(panels)[:, None] + (nodes + 1) / 2) / panels).flatten()
    places = torch.cartesian_prod(*[torch.arange(len(axis))] * len(ends)).view(-1, len(ends))
    low, high = ends.T
    volumes = (weights.repeat(panels) / (2 * panels))[places].prod(1) * (high - low).prod()
    return low + (high - low) * axis[places], volumes
