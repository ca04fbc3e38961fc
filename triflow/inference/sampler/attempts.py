"""The sampler's entry: it tries ever harder until each condition has a sample that is good enough.

Attempts alternate between ``importance`` sampling and ``tempering``, with more particles each time.
Neither is the better for all weights. Tempering follows a narrow or curved weight. Where weights
come in spikes, as a sum in cents gives them, moves find little and many plain draws do better.
A *condition* is one independent problem of the batch, and a *particle* is one vector of noise.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.inference.sampler.importance import adapt
from triflow.inference.sampler.tempering import temper
from triflow.inference.sampler.weights import Sample, Weigh

# The conditions of one call share this many particles in a round of importance sampling. One
# condition's part is its allowance: at least enough to fit a proposal, and at most enough to
# estimate its mean weight to about 1%.
_SHARED_PARTICLES = 2**15
_ALLOWANCE_LIMITS = (192, 8192)
_WANTED_SHARE = 0.25  # Rounds go on until this share of the allowance is effective.
_MOST_TEMPERED = 2048  # Tempering weighs each particle dozens of times, so it starts with fewer.
_PARTICLES_PER_DRAW = 1.5  # Both methods use at least this many particles for each draw.
_MOVES = 3  # The first attempt at tempering makes this many rounds of moves in a step.
# Conditions are sampled in groups of about this many particles. A condition is also given up if it
# had this many to itself, and none of them met it.
_PARTICLES_AT_ONCE = 2**16
_LARGEST_ROUND = 2**18
# A strict sample needs one effective particle for so many draws, within these limits.
_DRAWS_PER_EFFECTIVE = 20
_LEAST_EFFECTIVE = (16, 400)
# Tempering costs ten times as much, so a lenient effort does without it from this share of its aim.
_LENIENT_SHARE = 1 / 3


class ConditioningError(ValueError):
    """No sample of good quality could be drawn for a condition."""


class Effort(NamedTuple):
    """How good a sample should be.

    Attributes:
        per_draw: The effective particles that are wanted for each draw.
        attempts: The most attempts.
        strict: Whether a poor sample is an error. Otherwise any will do that meets the condition.
        calls: The number of like calls that make up the query. They share its particles.
    """

    per_draw: float
    attempts: int
    strict: bool
    calls: int = 1


DISTINCT = Effort(4, attempts=6, strict=True)  # for rows a user sees, which seldom repeat
FOR_STATISTICS = Effort(0.5, attempts=6, strict=True)
LENIENT = Effort(2, attempts=5, strict=False)  # for tables, which one hard row must not stop
ROUGH = Effort(0.5, attempts=3, strict=False)  # for marginals
QUICK = Effort(0.5, attempts=2, strict=False)  # where many conditions may well be impossible


def draw_noise(
    weigh: Weigh,
    conditions: int,
    width: int,
    draws: int,
    generator: torch.Generator,
    effort: Effort = DISTINCT,
    rivals: int = 1,
) -> Sample:
    """Draw normal noise ``(conditions, draws, width)`` in proportion to each condition's weight.

    Args:
        weigh: The weight function. It is called with indices below ``conditions``.
        conditions: The number of conditions.
        width: The length of a vector of noise.
        draws: The number of draws for each condition.
        generator: The source of randomness.
        effort: How good the sample should be.
        rivals: The number of conditions in the whole query, if this call has only some of them.
            The more there are, the fewer particles each gets.

    Raises:
        ConditioningError: If the effort is strict, and some condition's sample stays poor.

    Examples:
        >>> from triflow.inference.sampler import Weights
        >>> def tilt(noise, condition):  # Its mean is exp(condition ** 2 / 2).
        ...     return Weights(condition * noise[:, 0], torch.zeros(len(noise)))
        >>> sample = draw_noise(tilt, 3, 2, 100, torch.Generator().manual_seed(0))
        >>> sample.noise.shape, sample.log_mean_weight.abs().round(decimals=1).tolist()
        (torch.Size([3, 100, 2]), [0.0, 0.5, 2.0])
    """
    sharers = effort.calls * max(conditions, rivals)
    allowance = _clip(_SHARED_PARTICLES // sharers, *_ALLOWANCE_LIMITS)
    for_draws = math.ceil(_PARTICLES_PER_DRAW * draws)
    wanted = max(effort.per_draw * draws, _WANTED_SHARE * allowance)
    needed = _clip(draws // _DRAWS_PER_EFFECTIVE, *_LEAST_EFFECTIVE) if effort.strict else 1

    def by_importance(particles: int, group: Tensor) -> Sample:
        return adapt(weigh, group, width, particles, draws, wanted, generator)

    def by_tempering(moves: int, particles: int, group: Tensor) -> Sample:
        start = torch.randn(len(group), particles, width, generator=generator)
        tempered = temper(weigh, group, start, moves, generator)
        chosen = torch.randperm(particles, generator=generator)[:draws]
        return tempered._replace(noise=tempered.noise[:, chosen])

    # Each attempt is a method and its particles. Both methods cost about 16 times more each time.
    attempts: list[tuple[Callable[[int, Tensor], Sample], int]] = []
    population = max(min(allowance, _MOST_TEMPERED), for_draws)
    population += population % 2  # Tempering splits the particles into two halves.
    for scale in (1, 2, 4):
        round_size = min(scale**4 * max(allowance, for_draws), _LARGEST_ROUND)
        attempts.append((by_importance, round_size))
        attempts.append((partial(by_tempering, scale * _MOVES), scale**2 * population))
    sample = Sample.unmet(conditions, draws, width)

    def settle(unsettled: Tensor, attempt: int, enough: float) -> None:
        """Run one attempt, and the next for conditions below an effective size of ``enough``."""
        method, particles = attempts[attempt]
        # A group is settled before the next starts, so that an error comes early.
        for group in unsettled.split(max(_PARTICLES_AT_ONCE // particles, 1)):
            sample.improve(group, method(particles, group), needed)
            poor = group[sample.effective_size[group] < enough]
            if not len(poor):
                continue
            sizes = sample.effective_size[poor]
            hopeless = attempt > 0 and particles >= _PARTICLES_AT_ONCE and not sizes.any()
            if attempt + 1 < effort.attempts and not hopeless:
                settle(poor, attempt + 1, needed)
            elif effort.strict:
                raise ConditioningError(
                    f"the condition is impossible or too unlikely: {particles:,} particles gave an "
                    f"effective sample size of {sizes[0]:.0f}, and {needed} are needed. Check its "
                    "values and units, or fit with the given columns first in order, which is exact"
                )

    # The first attempt must reach a higher effective size, since tempering is likely to do better.
    enough = effort.per_draw * draws * (1 if effort.strict else _LENIENT_SHARE)
    settle(torch.arange(conditions), 0, max(enough, needed, _LEAST_EFFECTIVE[0]))
    return sample


def _clip(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)
