"""Sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006): the sampler's thorough method.

A population starts as normal noise, and passes through ever narrower laws. First a threshold on the
violation falls to 0, which is subset simulation (Au and Beck, 2001). Then the power of the weight
rises from 0 to 1. Each step reweighs the particles, resamples them, and ``moves`` them apart.
Each *condition* of the batch is an independent problem with its own population. A particle's
*violation* is its distance from meeting the constraints.
``attempts``, ``reliability`` and ``fit_density`` all call ``temper``.
"""

import math

import torch
from torch import Tensor

from triflow.inference.sampler.moves import Population
from triflow.inference.sampler.weights import (
    Sample,
    Weigh,
    effective_size,
    greatest_power,
    log_mean,
    resample,
)

SURVIVING_SHARE = 0.2  # About this share of the particles passes each new threshold.
MOST_STEPS = 40
EFFECTIVE_SHARE = 0.5  # Each rise of the power leaves this share of the particles effective.
_SLOWEST_PROGRESS = 0.01  # A threshold that falls by a smaller share would not reach 0 in time.
_FEWEST_FAMILIES = 2.5  # With fewer effective families, their variance cannot be estimated.
_MOST_REPEATED = 0.05  # If a greater share of the particles are copies, the moves have failed.


def temper(
    weigh: Weigh,
    conditions: Tensor,
    start: Tensor,
    moves: int,
    generator: torch.Generator,
    steps: int = MOST_STEPS,
) -> Sample:
    """Turn normal noise into draws in proportion to each condition's weight, and return them.

    Args:
        weigh: The weight function.
        conditions: The indices ``(conditions,)`` that it is called with.
        start: Normal noise ``(conditions, particles, width)``, with an even number of particles.
        moves: The usual limit on the rounds of Metropolis moves in a step.
        generator: The source of randomness.
        steps: The most steps. The last one jumps straight to threshold 0 and power 1.

    Examples:
        >>> from triflow.inference.sampler import Weights
        >>> def beyond_five(noise, _):
        ...     return Weights(torch.zeros(len(noise)), (5 - noise[:, 0]).clamp(min=0))
        >>> generator = torch.Generator().manual_seed(0)
        >>> start = torch.randn(1, 2000, 3, generator=generator)
        >>> sample = temper(beyond_five, torch.arange(1), start, 3, generator)
        >>> 1e-7 < sample.log_mean_weight.exp().item() < 1e-6  # The truth is 2.9e-7.
        True
    """
    count, size, _ = start.shape
    population = Population(weigh, conditions, start, generator)
    ancestors = torch.arange(size).repeat(count, 1)
    log_mean_weight = torch.zeros(count, dtype=torch.float64)
    last_fall = torch.zeros_like(log_mean_weight)
    active = torch.arange(count)
    for steps_left in reversed(range(steps)):
        violation = population.violation[active]
        threshold = _next_threshold(violation)
        fall = population.threshold[active] - threshold
        # A fall that is both slight and no larger than the last means that the violation is near
        # its minimum. The threshold then jumps to 0. The negation makes a NaN count as stalled.
        stalled = ~(fall > last_fall[active].minimum(_SLOWEST_PROGRESS * threshold))
        last_fall[active] = fall.nan_to_num(posinf=0)
        threshold = threshold.masked_fill(stalled | threshold.isinf() | (steps_left == 0), 0)

        within = violation <= threshold[:, None]
        log_weights = population.log_weight[active].where(within, -math.inf)
        rise = power_left = 1 - population.power[active]
        if steps_left:
            rise = greatest_power(log_weights, power_left, EFFECTIVE_SHARE * within.sum(1))
            rise = rise.masked_fill(threshold > 0, 0)  # The power waits for the threshold.
        increments = (rise[:, None] * log_weights).where(within, -math.inf)
        log_mean_weight[active] += log_mean(increments)

        survivors = resample(increments, size, generator)
        ancestors[active] = ancestors[active].gather(1, survivors)
        population.keep(active, survivors)
        population.threshold[active] = threshold
        population.power[active] = 1 - (power_left - rise)  # Written so, it ends at exactly 1.
        active = active[within.any(1)]  # A condition without a surviving particle has failed.
        population.move(active, moves)
        active = active[population.power[active] < 1]
        if not len(active):
            break
    sizes = _effective_size(population.noise.double(), ancestors)
    return Sample(population.noise, sizes.where(log_mean_weight > -math.inf, 0), log_mean_weight)


def _next_threshold(violation: Tensor) -> Tensor:
    """Return the next threshold ``(conditions,)`` for violations ``(conditions, particles)``.

    It is the greatest violation strictly below the ``SURVIVING_SHARE`` quantile, so that tied
    violations cannot stall the descent. If no violation is smaller, it is that quantile.
    """
    rank = math.ceil(SURVIVING_SHARE * violation.shape[1])
    quantile = violation.kthvalue(rank, dim=1, keepdim=True).values
    least = violation.amin(1, keepdim=True)
    return violation.where(violation < quantile, least).amax(1)


def _effective_size(noise: Tensor, ancestors: Tensor) -> Tensor:
    """Return the number of independent draws whose mean is as precise as these particles'.

    The particles that descend from one ancestor are a family. Families are nearly independent, so
    their disagreement gives the variance of the mean (Chan and Lai, 2013).
    """
    size = noise.shape[1]
    family_sizes = torch.zeros_like(noise[..., 0]).scatter_add(
        1, ancestors, torch.ones_like(noise[..., 0])
    )
    families = effective_size(family_sizes.log())
    deviations = noise - noise.mean(1, keepdim=True)
    family_sums = torch.zeros_like(noise).scatter_add(
        1, ancestors[..., None].expand_as(noise), deviations
    )
    # This is the variance of the mean over that for independent draws, in the worst column.
    inflation = (family_sums.square().sum(1) / deviations.square().sum(1)).amax(1)
    # The factor 1 - 1 / families is Bessel's correction, since the mean is estimated too.
    sizes = (size * (1 - 1 / families) / inflation).clamp(max=size)

    repeats = (noise.sum(2).sort().values.diff() == 0).sum(1)
    trusted = (families >= _FEWEST_FAMILIES) & (repeats <= _MOST_REPEATED * size)
    return sizes.where(trusted, families.clamp(max=_FEWEST_FAMILIES))
