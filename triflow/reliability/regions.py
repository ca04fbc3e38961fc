"""Find the regions of normal scores in which a system fails, for ``failure`` to sample around.

There are two searches, since each sees what the other can miss. One follows a margin downhill. The
other looks only at its sign, so that the margin's units cannot mislead it. Both are sequential
Monte Carlo with the sampler's particles. A mixture of normal laws is then fitted to the particles.

A *margin* here is the engineer's safety margin, which is at most 0 in failure. An *inflation* is a
factor on the normal law's standard deviation, which makes rare failures common enough to draw.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.inference.sampler import Weights
from triflow.inference.sampler.importance import Proposal
from triflow.inference.sampler.moves import Population
from triflow.inference.sampler.tempering import EFFECTIVE_SHARE, SURVIVING_SHARE, temper
from triflow.inference.sampler.weights import greatest_power, log_mean, resample

# It maps normal scores (n, d) to margins (n, m), one of which is at most 0 in failure. The flag
# says whether NaN is allowed, as it is for scores far beyond any likely row.
Margins = Callable[[Tensor, bool], Tensor]

SMALLEST_PROBABILITY = 1e-28
NEGLIGIBLE = 1e-4  # So small a share of the failure probability need not be looked for.
ROWS_AT_ONCE = 2**14

_PARTICLES = 2000  # The downhill search splits this many among the margins.
_FEWEST_PARTICLES = 500  # Each margin, and each inflation, gets at least this many.
_MOVES = 3
_INFLATIONS = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The last brings the farthest failures within reach.
_SCOUTS = 20_000  # So many random draws look for failures at each inflation.
_SIGN_SEARCHES = 3
# A point is in a known region if its projection on that region's centre is at least this share of
# the centre's distance from the origin.
_REGION_BOUNDARY = 0.7

_COMPONENTS = (1, 2, 4, 8, 16, 32)
_EM_STEPS = 25
_COST_OF_A_PARAMETER = 3  # in nats: more than Akaike's 1, as the particles are not independent
_LEAST_RESPONSIBILITY = 1e-12  # It keeps the centre of an empty component defined.


class Region(NamedTuple):
    """What one search has found.

    Attributes:
        scores: Failing scores ``(1, n, d)``, which follow the normal law within the region.
        probability: A rough estimate of the region's probability.
        mixture: Normal laws of unit variance that are fitted to the scores.
    """

    scores: Tensor
    probability: float
    mixture: Proposal


def find_regions(margins: Margins, width: int, generator: torch.Generator) -> list[Region]:
    """Return the failure regions that the two searches find. They may overlap."""
    # Likely rows must have a margin, so a faulty limit state is refused before any search.
    margin_count = margins(torch.randn(_PARTICLES, width, generator=generator), False).shape[1]
    regions = _search_by_sign(margins, width, generator)
    floor = max([SMALLEST_PROBABILITY, *(NEGLIGIBLE * region.probability for region in regions)])
    return regions + _search_downhill(margins, margin_count, width, floor, generator)


def _search_downhill(
    margins: Margins, margin_count: int, width: int, floor: float, generator: torch.Generator
) -> list[Region]:
    """Run subset simulation on each margin. It gives up at probabilities below ``floor``."""

    def weigh(scores: Tensor, margin_index: Tensor) -> Weights:
        margin = margins(scores, False).gather(1, margin_index[:, None])[:, 0]
        return Weights(torch.zeros_like(margin), margin.clamp(min=0))

    size = max(2 * (_PARTICLES // 2 // margin_count), _FEWEST_PARTICLES)
    start = torch.randn(margin_count, size, width, generator=generator)
    steps = math.ceil(math.log(floor, SURVIVING_SHARE))
    sample = temper(weigh, torch.arange(margin_count), start, _MOVES, generator, steps)
    return _regions(sample.noise, sample.log_mean_weight)


def _search_by_sign(margins: Margins, width: int, generator: torch.Generator) -> list[Region]:
    """Find failures among the draws of inflated normal laws, and temper them back to inflation 1.

    Each inflation has its own population, so a region is lost only if every population loses it.
    The search is repeated, each time outside the regions that were found before.
    """
    regions: list[Region] = []
    centres = torch.empty(0, width, dtype=torch.float64)

    def is_new(scores: Tensor) -> Tensor:
        return (scores.double() @ centres.T < _REGION_BOUNDARY * centres.square().sum(1)).all(-1)

    def is_new_failure(scores: Tensor) -> Tensor:
        return (margins(scores, True) <= 0).any(1) & is_new(scores)

    inflations = torch.tensor(_INFLATIONS)
    scouts = torch.randn(len(inflations), _SCOUTS, width, generator=generator)
    scouts *= inflations[:, None, None]
    failed = torch.stack([is_new_failure(scores) for scores in scouts])
    for _ in range(_SIGN_SEARCHES):
        failed &= is_new(scouts)
        has_failures = failed.any(1)
        if not has_failures.any():
            break
        log_weights = failed[has_failures].double().log()
        chosen = resample(log_weights, _FEWEST_PARTICLES, generator)
        start = scouts[has_failures].take_along_dim(chosen[..., None], dim=1)
        scores, log_ratios = _deflate(is_new_failure, start, inflations[has_failures], generator)
        latest = _regions(scores, log_mean(log_weights) + log_ratios)
        centres = torch.cat([centres, *(region.mixture.centres[0] for region in latest)])
        regions += latest
    return regions


def _deflate(
    fails: Callable[[Tensor], Tensor], start: Tensor, inflations: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Carry failing scores ``(laws, n, d)`` from inflated normal laws to the standard one.

    It also returns, for each law, the log of P(failure | standard law) / P(failure | inflated law).
    The steps are those of ``temper``. But here the noise is the scores divided by the current
    inflation, since the moves keep only the standard normal law.
    """
    count, size, width = start.shape
    precision = inflations.double() ** -2
    log_ratios = width * inflations.double().log()

    def weigh(noise: Tensor, law: Tensor) -> Weights:
        is_safe = ~fails(noise * precision[law, None].rsqrt())
        return Weights(torch.zeros(len(noise)), is_safe.float())

    active = torch.arange(count)
    population = Population(weigh, active, start / inflations[:, None, None], generator)
    population.threshold.zero_()
    # The starts may be copies of a single failure, so they are spread before they are weighed.
    population.move(active, _MOVES)
    while len(active := active[precision[active] < 1]):
        before = precision[active]
        log_weights = -population.noise[active].square().sum(2) / (2 * before[:, None])
        rise = greatest_power(log_weights, 1 - before, EFFECTIVE_SHARE * size)
        log_weights *= rise[:, None]
        log_ratios[active] += log_mean(log_weights)
        precision[active] = 1 - (1 - before - rise)  # Written so, it ends at exactly 1.
        population.keep(active, resample(log_weights, size, generator))
        population.noise[active] *= (precision[active] / before).sqrt()[:, None, None]
        population.move(active, _MOVES)
    return population.noise, log_ratios


def _regions(populations: Tensor, log_probabilities: Tensor) -> list[Region]:
    """Return a region for each population ``(populations, n, d)`` that has reached a failure."""
    pairs = zip(populations.double().split(1), log_probabilities.exp().tolist(), strict=True)
    return [
        Region(scores, min(probability, 1), _fit_mixture(scores))
        for scores, probability in pairs
        if probability > NEGLIGIBLE * SMALLEST_PROBABILITY
    ]


def _fit_mixture(scores: Tensor) -> Proposal:
    """Fit normal laws of unit variance to scores ``(1, n, d)`` by EM.

    A penalised likelihood chooses the number of components. Their shares are then evened out by a
    square root, since a small share is the least certain.
    """
    points = scores[0]
    count, width = points.shape
    starts = _far_apart(points, max(_COMPONENTS))

    def log_ratios(centres: Tensor, shares: Tensor) -> Tensor:
        """This is ``Proposal.log_ratios`` for unit variance, which needs no whitening."""
        return points @ centres.T - centres.square().sum(1) / 2 + shares.log()

    def fitted(components: int) -> tuple[Tensor, Tensor]:
        centres = starts[:components]
        shares = points.new_ones(components)
        for _ in range(_EM_STEPS):
            responsibilities = log_ratios(centres, shares).softmax(1) + _LEAST_RESPONSIBILITY
            totals = responsibilities.sum(0)
            centres = responsibilities.T @ points / totals[:, None]
            shares = totals / count
        return centres, shares

    def penalised_likelihood(mixture: tuple[Tensor, Tensor]) -> float:
        centres, shares = mixture
        log_likelihood = float(log_ratios(centres, shares).logsumexp(1).sum())
        return log_likelihood - _COST_OF_A_PARAMETER * centres.numel()

    centres, shares = max(map(fitted, _COMPONENTS), key=penalised_likelihood)
    roots = shares.sqrt()[None]
    return Proposal.centred(1, width)._replace(centres=centres[None], shares=roots / roots.sum())


def _far_apart(points: Tensor, count: int) -> Tensor:
    """Return points ``(count, d)`` of which each is the farthest from those before it."""
    chosen = points[:1]
    for _ in range(count - 1):
        farthest = torch.cdist(points, chosen).amin(1).argmax()
        chosen = torch.cat([chosen, points[farthest, None]])
    return chosen
