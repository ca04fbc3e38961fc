"""Polynomial densities on an interval, held between a floor and a ceiling.

A flow with a ``bound`` uses this family, as the theory of Asatryan et al. needs such limits.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from triflow import modes
from triflow.cdfs.base import CDF
from triflow.cdfs.functions import running_sums, squash
from triflow.cdfs.roots import find_roots
from triflow.checks import check_count

# The unit interval is stretched to this width about zero, which suits the networks.
CUBE_WIDTH = 4.0
_LARGEST_LOGIT = 8.0  # Bounded logits keep the search for their shift well conditioned.


@dataclass(frozen=True)
class Bernstein(CDF):
    """The family of flows on the unit cube: a density that is a Bernstein polynomial in x.

    Such a polynomial is a weighted mean of its coefficients. They lie between ``floor`` and
    ``ceiling`` for any parameters, so the density does too. Zero parameters give the uniform law.

    Examples:
        >>> Bernstein(3).log_odds(torch.tensor([1.0]), torch.zeros(4, 1)).sigmoid()  # x is 3/4
        tensor([0.7500])
    """

    degree: int = 23
    floor: float = 0.0
    ceiling: float = math.inf

    def __post_init__(self) -> None:
        object.__setattr__(self, "degree", check_count(self.degree, "degree", 1, 255))
        object.__setattr__(self, "floor", float(self.floor))
        object.__setattr__(self, "ceiling", float(self.ceiling))
        if not 0 <= self.floor < 1 < self.ceiling:
            raise ValueError(f"a density on [0, 1] needs 0 <= floor < 1 < ceiling, not {self!r}")

    @property
    def size(self) -> int:
        return self.degree + 1

    def log_density(self, y: Tensor, parameters: Tensor) -> Tensor:
        return (_polynomial(y, self._coefficients(parameters)) / CUBE_WIDTH).log()

    def log_odds(self, y: Tensor, parameters: Tensor) -> Tensor:
        return self._curve(y, parameters)[0]

    def solve(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        edge = torch.full_like(log_odds, CUBE_WIDTH / 2)
        start = CUBE_WIDTH * (log_odds.sigmoid() - 0.5)
        arguments = _integrate(self._coefficients(parameters))
        return find_roots(_log_odds_curve, arguments, log_odds, -edge, edge, start)

    def _curve(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        return _log_odds_curve(y, *_integrate(self._coefficients(parameters)))

    def _coefficients(self, parameters: Tensor) -> Tensor:
        """Return coefficients that lie between the floor and the ceiling, and whose mean is one.

        Each is a sigmoid of a parameter plus a common shift, which a root search finds.
        """
        # No coefficient can exceed ``size``, as their mean is one. So the ceiling is made finite.
        span = min(self.ceiling, self.size) - self.floor
        target = math.log((1 - self.floor) / (span + self.floor - 1))
        logits = squash(parameters.flatten(1), -_LARGEST_LOGIT, _LARGEST_LOGIT)
        detached = logits.detach()
        low = target - detached.amax(0)
        high = target - detached.amin(0)
        start = target - detached.mean(0)
        targets = torch.full_like(start, target)
        shift = find_roots(_mean_curve, (detached,), targets, low, high, start)
        if modes.needs_derivatives(logits):
            # Two Newton steps at the root give the shift its exact first and second derivatives.
            for _ in range(2):
                value, slope = _mean_curve(shift, logits)
                shift = shift - (value - target) / slope
        return (self.floor + span * (logits + shift).sigmoid()).view(parameters.shape)


def _mean_curve(shift: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-odds of the mean sigmoid, and their slope in the shift."""
    shifted = logits + shift
    sigmoids = shifted.sigmoid()
    complements = (-shifted).sigmoid()
    mean = sigmoids.mean(0)
    rest = complements.mean(0)
    return (mean / rest).log(), (sigmoids * complements).mean(0) / (mean * rest)


def _integrate(coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the coefficients of the density, of the CDF and of the survival function."""
    masses = coefficients / len(coefficients)
    return coefficients, running_sums(masses), running_sums(masses.flip(0)).flip(0)


def _log_odds_curve(y: Tensor, *polynomials: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-odds and their slope, from the coefficients that ``_integrate`` gives."""
    density, cdf, survival = (_polynomial(y, coefficients) for coefficients in polynomials)
    return cdf.log() - survival.log(), density / (CUBE_WIDTH * cdf * survival)


def _polynomial(y: Tensor, coefficients: Tensor) -> Tensor:
    """Evaluate Bernstein polynomials with coefficients ``(degree + 1, *batch)`` at y."""
    degree = len(coefficients) - 1
    edge = torch.finfo(y.dtype).eps / 2
    x = (y / CUBE_WIDTH + 0.5).clamp(edge, 1 - edge)
    column = (-1,) + (1,) * y.ndim
    powers = torch.arange(degree + 1, dtype=y.dtype, device=y.device).view(column)
    log_binomials = tuple(math.log(math.comb(degree, i)) for i in range(degree + 1))
    offsets = modes.constant(log_binomials, y, y.dtype).view(column)
    # The basis sums to one, and softmax makes that so to rounding.
    basis = (offsets + powers * x.logit()).softmax(0)
    return (basis * coefficients).sum(0)
