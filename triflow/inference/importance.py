"""Draw normal noise in proportion to a weight, by adaptive importance sampling.

Each round proposes from a logistic law that is fitted to the round before. Where the weight has one
mode, a few rounds do what tempering needs dozens of steps for. Tensors are ``(conditions,
particles, width)``, on the CPU.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.cdfs.functions import logistic_log_density

# (noise (n, k), the condition of each row (n,)) -> log weights (n,)
Weigh = Callable[[Tensor, Tensor], Tensor]

_ROUNDS = 7
_WIDEST = 32  # with more columns, a few hundred particles cannot fit a proposal
_SCALE = 0.62  # a logistic law of this scale is a little wider than the normal one
_DEFENCE = 8  # one particle in so many comes from the first proposal, which bounds the weights
_LEAST_ROUND = 8  # a round with a lower effective size only steers the next


class Sample(NamedTuple):
    """For each condition its draws, their effective size, and the log of its mean weight."""

    noise: Tensor
    effective: Tensor
    log_evidence: Tensor


def adapt(
    weigh: Weigh,
    conditions: Tensor,
    shape: tuple[int, int],
    size: int,
    wanted: float,
    generator: torch.Generator,
) -> Sample:
    """Draws of a ``shape``, from rounds of ``size`` particles until ``wanted`` are effective."""
    count, (draws, width) = len(conditions), shape
    noise, effective = torch.zeros(count, draws, width), torch.zeros(count, dtype=torch.float64)
    log_sums, which = torch.full_like(effective, -math.inf), torch.arange(count)
    mean = torch.zeros(count, 1, width, dtype=torch.float64)
    factor = torch.eye(width, dtype=torch.float64).expand(count, -1, -1)
    for left in reversed(range(_ROUNDS * (width <= _WIDEST))):
        particles, log_ratios = _propose(mean, factor, size, generator)
        log_weights = log_ratios + weigh_all(weigh, particles.float(), conditions[which])
        weights = log_weights.softmax(1).nan_to_num(0)
        own = effective_size(weights)
        gain = own * (own >= _LEAST_ROUND)
        effective[which] += gain
        # Each round has a say in proportion to its effective size.
        log_sums[which] = log_sums[which].logaddexp(log_weights.logsumexp(1) + (gain / size).log())
        fresh = torch.rand(len(which), draws, generator=generator) * effective[which, None]
        places = resample(weights, draws, generator)[:, torch.randperm(draws, generator=generator)]
        chosen = particles.take_along_dim(places[..., None], 1).float()
        noise[which] = chosen.where((fresh < gain[:, None])[..., None], noise[which])
        hopeful = (own > 0) & (effective[which] + 4 * left * own.clamp(min=left**3) >= wanted)
        if not (going := hopeful & (effective[which] < wanted)).any() or not left:
            break
        which = which[going]
        mean, factor = _fit(particles[going], log_weights[going], factor[going])
    return Sample(noise, effective, log_sums - effective.clamp(min=1).log())


def weigh_all(weigh: Weigh, noise: Tensor, conditions: Tensor) -> Tensor:
    """The log weights of particles ``(conditions, ..., width)``."""
    each = conditions.repeat_interleave(noise[0, ..., 0].numel())
    log_weights = weigh(noise.flatten(0, -2), each).cpu().double()
    return log_weights.nan_to_num(-math.inf, -math.inf, -math.inf).view(noise.shape[:-1])


def effective_size(weights: Tensor) -> Tensor:
    """Kish's, of weights that add up to 1 along the last axis; 0 if they are all 0."""
    return (1 / weights.square().sum(-1)).nan_to_num(0, 0)


def resample(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Ascending places along the last axis, by systematic resampling."""
    start = torch.rand((*weights.shape[:-1], 1), generator=generator).double()
    ticks, totals = (torch.arange(count) + start) / count, weights.cumsum(-1)
    places = torch.searchsorted(totals, ticks * totals[..., -1:], right=True)
    return places.clamp(max=weights.shape[-1] - 1)


def tempering(log_weights: Tensor, most: Tensor, effective: Tensor | float) -> Tensor:
    """For each row, the greatest power up to ``most`` that leaves this effective size."""

    def leaves_enough(power: Tensor) -> Tensor:
        return effective_size((power[:, None] * log_weights).softmax(1)) >= effective

    power, ratio = most, 2.0**16
    for _ in range(10):  # bisection of its logarithm
        power = (power * ratio).where(leaves_enough(power), power / ratio).minimum(most)
        ratio **= 0.5
    return most.where(leaves_enough(most), power)


def _propose(
    mean: Tensor, factor: Tensor, size: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Particles from Latin hypercubes, and the log of the normal density over the proposal's."""
    safe, width = size // _DEFENCE, mean.shape[2]

    def latin(count: int) -> Tensor:
        strata = torch.rand(count, width, generator=generator).argsort(0)
        within = torch.rand(len(mean), count, width, generator=generator, dtype=torch.float64)
        return _SCALE * ((strata + within) / count).logit(1e-7)

    def log_density(white: Tensor) -> Tensor:
        return logistic_log_density(white / _SCALE).sum(2) - width * math.log(_SCALE)

    particles = torch.cat([latin(safe), mean + latin(size - safe) @ factor.mT], 1)
    white = torch.linalg.solve_triangular(factor, (particles - mean).mT, upper=False).mT
    fitted = log_density(white) - factor.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True)
    share = safe / size
    proposal = (fitted + math.log1p(-share)).logaddexp(log_density(particles) + math.log(share))
    return particles, -0.5 * (particles.square() + math.log(math.tau)).sum(2) - proposal


def _fit(particles: Tensor, log_weights: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the Cholesky factor under weights that are made even enough to tell them."""
    width = particles.shape[2]
    power = tempering(log_weights, torch.ones_like(log_weights[:, 0]), 4 + 2 * width)
    weights = (power[:, None] * log_weights).softmax(1)[..., None]
    mean = (weights * particles).sum(1, keepdim=True)
    covariance = (weights * (particles - mean)).mT @ (particles - mean)
    kept = (0.3 * width / (effective_size(weights[..., 0]) + 0.3 * width))[:, None, None]
    blend = torch.lerp(covariance, before @ before.mT, kept)
    return mean, torch.linalg.cholesky(blend + 1e-14 * torch.eye(width))
