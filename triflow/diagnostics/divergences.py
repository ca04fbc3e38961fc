"""Divergences between two densities, in nats, by quadrature or by Monte Carlo.

They measure a fit against a known truth, such as a law of ``triflow.theory``.
"""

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

# Quadrature cuts each axis into panels, each with this many Gauss-Legendre nodes.
_NODES = 8
_PANELS = {1: 2048, 2: 96, 3: 20}  # This maps the number of columns to the panels on each axis.
_MASS_TOLERANCE = 1e-3  # A grid that misses more of a density's mass gives no trustworthy value.


class Estimate(NamedTuple):
    """A value and its standard error. For quadrature that is its change on a grid half as fine."""

    value: float
    error: float


@torch.no_grad()
def js_divergence(
    p: Density, q: Density, *, box: Box | None = None, samples: int = 100_000, seed: int = 0
) -> Estimate:
    """Estimate the Jensen-Shannon divergence, which lies between 0 and log 2.

    With ``box``, a ``(low, high)`` for each of at most three columns, it is found by quadrature.
    Otherwise it is a mean over ``samples`` draws from each density.

    Examples:
        >>> from torch.distributions import Normal
        >>> round(js_divergence(Normal(0, 1), Normal(1, 1), box=[(-8, 9)]).value, 4)
        0.1114
    """
    if box is not None:
        return _integrate(p, q, box, _js_integrand)
    draws = _draw([p, q], samples, seed)
    return mean_estimate(*(_information(_log_prob(p, x) - _log_prob(q, x)) for x in draws))


@torch.no_grad()
def kl_divergence(
    p: Density, q: Density, *, box: Box | None = None, samples: int = 100_000, seed: int = 0
) -> Estimate:
    """Estimate the Kullback-Leibler divergence E_p log(p / q), with ``js_divergence``'s options.

    Examples:
        >>> from torch.distributions import Normal
        >>> round(kl_divergence(Normal(0, 1), Normal(1, 1), box=[(-8, 9)]).value, 4)
        0.5
    """
    if box is not None:
        return _integrate(p, q, box, _kl_integrand)
    (x,) = _draw([p], samples, seed)
    log_ratios = _log_prob(p, x) - _log_prob(q, x)
    if log_ratios.isposinf().any():
        return Estimate(math.inf, 0.0)
    return mean_estimate(log_ratios)


def mean_estimate(*samples: Tensor) -> Estimate:
    """Return the average of the means of independent samples ``(n,)``, with its standard error."""
    total = sum(float(sample.mean()) for sample in samples)
    variance = sum(float(sample.var()) / len(sample) for sample in samples)
    return Estimate(total / len(samples), math.sqrt(variance) / len(samples))


def _information(log_ratio: Tensor) -> Tensor:
    """Return log 2 less the entropy of whether p or q drew a point with this log(p / q).

    Its mean under the even mixture is the Jensen-Shannon divergence. It is never negative, so that
    mean has little noise.
    """
    return math.log(2) - entr(log_ratio.sigmoid()) - entr((-log_ratio).sigmoid())


def _js_integrand(log_p: Tensor, log_q: Tensor) -> Tensor:
    mixture = (log_p.exp() + log_q.exp()) / 2
    return (mixture * _information(log_p - log_q)).where(mixture > 0, 0)


def _kl_integrand(log_p: Tensor, log_q: Tensor) -> Tensor:
    density = log_p.exp()
    return (density * (log_p - log_q)).where(density > 0, 0)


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
    """Integrate a function of the two log densities over the box, on a coarse and a fine grid."""
    ends = checks.as_box(box, most_columns=max(_PANELS))
    fine_panels = _PANELS[len(ends)]
    values = []
    for panels in (fine_panels // 2, fine_panels):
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
    # Both may be infinite, and then have no difference.
    return Estimate(fine, 0.0 if coarse == fine else abs(fine - coarse))


def _grid(ends: Tensor, panels: int) -> tuple[Tensor, Tensor]:
    """Return the nodes ``(n, d)`` and weights ``(n,)`` of a product rule on a box ``(d, 2)``."""
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(_NODES))
    axis = ((torch.arange(panels)[:, None] + (nodes + 1) / 2) / panels).flatten()
    places = torch.cartesian_prod(*[torch.arange(len(axis))] * len(ends)).view(-1, len(ends))
    low, high = ends.T
    sides = high - low
    axis_weights = weights.repeat(panels) / (2 * panels)
    return low + sides * axis[places], (sides * axis_weights[places]).prod(1)
