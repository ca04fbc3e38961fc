"""Adaptive importance sampling: the sampler's cheap method.

Each round draws from a normal law that is fitted to the round before, mixed with a little plain
noise (defensive sampling; Hesterberg, 1995). Where a weight has one mode, a few rounds do what
tempering needs dozens of steps for. ``attempts`` calls ``adapt``. ``reliability`` fits a
``Proposal`` with many components to tempered particles, and weighs its draws in the same way.

A *condition* is one independent problem of the batch. A particle's *violation* is its distance from
meeting the constraints, and its weight is 0 unless that is 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.inference.sampler.weights import (
    Sample,
    Weigh,
    effective_size,
    greatest_power,
    pick,
    weigh_particles,
)

_ROUNDS = 7
_WIDEST = 32  # Wider noise gets one round, as a few hundred particles cannot fit its covariance.
_WIDENING = 1.2  # Fits are widened, since a proposal that is too narrow gives huge weights.
_EFFECTIVE_PER_COLUMN = 2  # A fit needs this many times (width + 2) effective particles.
_PRIOR_PER_COLUMN = 0.3  # A fit counts the last covariance as this many times width particles.
_DEFENSIVE_ONE_IN = 8  # One particle in so many is plain noise, which bounds the weights.
_PENALTY = 1e6  # In a fit, a unit of violation lowers the log weight by this much.
_SLOWEST_FALL = 0.99  # Rounds stop unless the least violation falls below this share of the last.
_LEAST_GAIN = 1.1  # Earlier rounds are kept only if they multiply the effective size by this much.
_JITTER = 1e-14  # It keeps a covariance positive definite, at the precision of float32 noise.
_UNIFORM_EDGE = 1e-9  # It keeps the normal quantile of a uniform number finite.


class Proposal(NamedTuple):
    """For each condition, a mixture of normal laws that share one covariance, in float64.

    Attributes:
        centres: The components' means, ``(conditions, components, width)``.
        shares: Their probabilities, ``(conditions, components)``.
        factor: The Cholesky factor of the covariance, ``(conditions, width, width)``.
    """

    centres: Tensor
    shares: Tensor
    factor: Tensor

    @classmethod
    def centred(cls, conditions: int, width: int, deviation: float = 1.0) -> "Proposal":
        """Return one normal law around 0 for each condition."""
        centres = torch.zeros(conditions, 1, width, dtype=torch.float64)
        factor = deviation * torch.eye(width, dtype=torch.float64)
        return cls(centres, centres.new_ones(conditions, 1), factor.expand(conditions, -1, -1))

    def take(self, conditions: Tensor) -> "Proposal":
        return Proposal(*(field[conditions] for field in self))

    def draw(self, standard: Tensor, generator: torch.Generator) -> Tensor:
        """Turn standard normal noise ``(conditions, n, width)`` into draws of this law."""
        chosen = torch.multinomial(self.shares, standard.shape[1], True, generator=generator)
        return self.centres.take_along_dim(chosen[..., None], dim=1) + standard @ self.factor.mT

    def log_ratios(self, noise: Tensor) -> Tensor:
        """Return log(share * density / standard normal density) for each component.

        The noise is ``(conditions, n, width)``, and the result ``(conditions, n, components)``.
        """
        whitening = self.factor.inverse().mT
        distances = torch.cdist(noise @ whitening, self.centres @ whitening)
        log_volume = self.factor.logdet()[:, None]
        log_heights = self.shares.log() - log_volume
        return log_heights[:, None] + (noise.square().sum(2, keepdim=True) - distances.square()) / 2


def log_importance(proposals: Sequence[Proposal], counts: Sequence[float], noise: Tensor) -> Tensor:
    """Return the log of the standard normal density over that of a mixture of proposals.

    Their shares are in proportion to ``counts``. This is the balance heuristic (Veach and
    Guibas, 1995): a particle's weight is small if any of the proposals could have drawn it. The
    noise is ``(conditions, n, width)``, and the result ``(conditions, n)``.
    """
    terms = [
        proposal.log_ratios(noise) + math.log(count)
        for proposal, count in zip(proposals, counts, strict=True)
    ]
    return math.log(sum(counts)) - torch.cat(terms, dim=2).logsumexp(2)


def adapt(
    weigh: Weigh,
    conditions: Tensor,
    width: int,
    size: int,
    draws: int,
    wanted: float,
    generator: torch.Generator,
) -> Sample:
    """Draw rounds of ``size`` particles for each condition, until ``wanted`` are effective."""
    pool = _Pool(len(conditions), draws, width)
    active = torch.arange(len(conditions))
    normal = fitted = Proposal.centred(len(conditions), width)
    defensive = size // _DEFENSIVE_ONE_IN
    counts = (defensive, size - defensive)
    last_violation = torch.tensor(math.inf)
    for rounds_left in reversed(range(_ROUNDS if width <= _WIDEST else 1)):
        plain, standard = (_latin_hypercube(len(active), n, width, generator) for n in counts)
        noise = torch.cat([plain, fitted.draw(standard, generator)], dim=1)
        log_weights, violation = weigh_particles(weigh, noise.float(), conditions[active])
        log_weights += log_importance([normal.take(active), fitted], counts, noise)
        pool.add(active, noise.float(), log_weights.where(violation == 0, -math.inf), generator)

        least_violation = violation.amin(1)
        is_promising = (least_violation == 0) | (least_violation < _SLOWEST_FALL * last_violation)
        continues = is_promising & (pool.effective_size()[active] < wanted)
        if not rounds_left or not continues.any():
            break
        active = active[continues]
        last_violation = least_violation[continues]
        penalised = log_weights - _PENALTY * violation
        fitted = _fit(noise[continues], penalised[continues], fitted.take(continues))
    log_mean_weight = pool.log_sum - pool.count.log()
    return Sample(pool.noise, pool.effective_size(), log_mean_weight)


class _Pool:
    """For each condition, the totals of the rounds so far, and draws from all their particles."""

    def __init__(self, conditions: int, draws: int, width: int) -> None:
        self.noise = torch.zeros(conditions, draws, width)
        self.count = torch.zeros(conditions, dtype=torch.float64)
        self.log_sum = self.count - math.inf  # of the weights
        self.log_square_sum = self.count - math.inf

    def effective_size(self) -> Tensor:
        return _size(self.log_sum, self.log_square_sum)

    def add(
        self, active: Tensor, noise: Tensor, log_weights: Tensor, generator: torch.Generator
    ) -> None:
        """Add a round. Earlier rounds are dropped unless pooling raises the effective size."""
        log_sum = log_weights.logsumexp(1)
        log_square_sum = (2 * log_weights).logsumexp(1)
        pooled_sum = self.log_sum[active].logaddexp(log_sum)
        pooled_square_sum = self.log_square_sum[active].logaddexp(log_square_sum)
        restarts = _size(log_sum, log_square_sum) * _LEAST_GAIN > _size(
            pooled_sum, pooled_square_sum
        )
        self.log_sum[active] = log_sum.where(restarts, pooled_sum)
        self.log_square_sum[active] = log_square_sum.where(restarts, pooled_square_sum)
        self.count[active] = self.count[active].masked_fill(restarts, 0) + noise.shape[1]

        # Each stored draw is replaced with a probability that is this round's share of the weight.
        draws = self.noise.shape[1]
        share = (log_sum - self.log_sum[active]).exp()
        replaced = torch.rand(len(active), draws, 1, generator=generator) < share[:, None, None]
        fresh = pick(noise, log_weights, draws, generator)
        self.noise[active] = fresh.where(replaced, self.noise[active])


def _size(log_sum: Tensor, log_square_sum: Tensor) -> Tensor:
    """Return Kish's effective size from the logs of the sums of weights and of their squares."""
    return (2 * log_sum - log_square_sum).exp().nan_to_num(0)


def _latin_hypercube(conditions: int, size: int, width: int, generator: torch.Generator) -> Tensor:
    """Return normal noise ``(conditions, size, width)``, each of whose columns is stratified."""
    strata = torch.rand(size, width, generator=generator).argsort(0)
    # Each condition shifts the shared strata at random, so that their errors are not the same.
    shifts = torch.randint(size, (conditions, 1, width), generator=generator)
    within = torch.rand(conditions, size, width, dtype=torch.float64, generator=generator)
    uniform = ((strata + shifts) % size + within) / size
    return torch.special.ndtri(uniform.clamp(_UNIFORM_EDGE, 1 - _UNIFORM_EDGE))


def _fit(noise: Tensor, log_weights: Tensor, last: Proposal) -> Proposal:
    """Fit one normal law to each condition's particles.

    If a few weights dominate, all are raised to a power below 1, so that enough particles count.
    The covariance is shrunk towards that of the ``last`` proposal.
    """
    width = noise.shape[2]
    needed = _EFFECTIVE_PER_COLUMN * (width + 2)
    power = greatest_power(log_weights, log_weights.new_ones(len(noise)), needed)
    log_weights = power[:, None] * log_weights

    weights = log_weights.softmax(1)[..., None]
    mean = (weights * noise).sum(1, keepdim=True)
    deviations = _WIDENING * (noise - mean)
    covariance = (weights * deviations).mT @ deviations
    prior = _PRIOR_PER_COLUMN * width
    shrinkage = prior / (prior + effective_size(log_weights))
    covariance = covariance.lerp(last.factor @ last.factor.mT, shrinkage[:, None, None])
    return Proposal(
        mean, last.shares, torch.linalg.cholesky(covariance + _JITTER * torch.eye(width))
    )
