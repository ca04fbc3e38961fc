"""Small failure probabilities, by importance sampling in normal scores.

``regions`` finds where the system fails. Fresh draws from a mixture of normal laws around those
regions then give an unbiased estimate, whatever the searches got wrong. A *margin* here is the
engineer's safety margin, which is at most 0 in failure.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.diagnostics.divergences import Estimate, mean_estimate
from triflow.flow import TriangularFlow
from triflow.flow.inputs import as_context
from triflow.inference.sampler.importance import Proposal, log_importance
from triflow.modes import plain_mode
from triflow.reliability.regions import (
    NEGLIGIBLE,
    ROWS_AT_ONCE,
    SMALLEST_PROBABILITY,
    Region,
    find_regions,
)

_FEWEST_EFFECTIVE = 50  # Fewer failures give a standard error that cannot be trusted.
_FARTHEST_SCORE = 12.0  # The normal tail beyond it is less than SMALLEST_PROBABILITY.
_PLAIN_SHARE = 0.05  # This share of the draws comes from the flow itself, which bounds the weights.
_WIDE_SHARE = 0.2  # This share is spread wide in all directions, in case a region was missed.
_EVEN_SHARE = 0.2  # The regions split this share of the rest evenly, as their estimates are rough.


@torch.no_grad()
def failure_probability(
    flow: TriangularFlow,
    limit_state: Callable[[Tensor], Data],
    n: int = 50_000,
    context: Data | None = None,
    seed: int | torch.Generator | None = 0,
) -> Estimate:
    """Estimate the probability that ``limit_state(x) <= 0`` for a row x of the flow.

    It returns the estimate and its standard error. It raises a ``ValueError`` where its draws do
    not cover the failures that it has seen.

    Args:
        flow: A fitted flow.
        limit_state: Gives a margin ``(n,)`` for rows ``(n, d)``, such as capacity less load. For a
            system that fails if any of its parts does, it gives their margins ``(n, m)``.
        n: The draws behind the estimate. Finding the failure regions takes several times as many.
        context: One context, if the flow takes one.
        seed: Makes the result repeatable.

    Examples:
        >>> value, error = failure_probability(TriangularFlow(2), lambda x: 9 - x.sum(1))
        >>> error < 0.1 * value < 1e-5
        True
    """
    checks.check_count(n, "n", minimum=1000)
    if as_context(flow, context)[..., :1].numel() > 1:
        raise ValueError("context must be one context; call once for each")
    generator = checks.as_generator(seed)

    def margins(scores: Tensor, allow_nan: bool) -> Tensor:
        scores = scores.clamp(-_FARTHEST_SCORE, _FARTHEST_SCORE).to(flow.dtype)
        rows = flow.from_normal(scores, context)
        return checks.as_margins(limit_state(rows), len(scores), allow_nan)

    with plain_mode():
        regions = find_regions(margins, flow.features, generator)
        if not regions:
            raise ValueError(
                "no failure was found. Either its probability is below "
                f"{SMALLEST_PROBABILITY:.0e}, or limit_state does not fall towards it"
            )
        proposals, shares = _choose_proposals(regions)
        scores = _draw(proposals, shares, n, generator)
        weights = _weights(proposals, shares, scores)
        results = margins(scores[0], allow_nan=True)
        failed = (results <= 0).any(1)
        failure_weights = weights.where(failed, 0)
        # A user's formula need not hold far out, as long as next to no weight lies there.
        if weights[results.isnan().any(1)].sum() > NEGLIGIBLE * failure_weights.sum():
            checks.as_margins(results, n)  # This raises the error for a NaN.

        # The effective number of failures is n * value**2 / (mean squared weight). The draws may
        # have missed a region that a search saw, so each region gives its own estimate of that
        # denominator, and the greatest is used. A region's rough probability is capped at value,
        # which it cannot exceed if the draws did cover the region.
        value = float(failure_weights.mean())
        mean_squares = [
            min(region.probability, value) * _weights(proposals, shares, region.scores).mean()
            for region in regions
        ]
        effective = n * value**2 / max(failure_weights.square().mean(), *mean_squares)
    if not effective >= _FEWEST_EFFECTIVE:
        raise ValueError(
            f"{n:,} draws gave only {effective:.0f} effective failures, too few for a standard "
            "error that can be trusted; raise n, and give each way to fail a margin of its own"
        )
    if value <= 0.5:
        return mean_estimate(failure_weights)
    # The rarer event has the smaller error, and its complement cannot exceed 1.
    return mean_estimate(1 - (weights - failure_weights))


def _choose_proposals(regions: list[Region]) -> tuple[list[Proposal], list[float]]:
    """Return the laws to draw from, and their shares of the draws.

    They are the standard normal law, a wider one, and a mixture for each region. A region's share
    grows with the square root of its probability, so that unlikely regions still get draws.
    """
    roots = torch.tensor([region.probability**0.5 for region in regions])
    portions = (1 - _EVEN_SHARE) * roots / roots.sum() + _EVEN_SHARE / len(regions)
    portions *= 1 - _PLAIN_SHARE - _WIDE_SHARE
    likeliest = regions[roots.argmax()].scores
    wide_scale = max(float(likeliest.square().mean().sqrt()), 1)
    central = [Proposal.centred(1, likeliest.shape[2], scale) for scale in (1, wide_scale)]
    proposals = central + [region.mixture for region in regions]
    return proposals, [_PLAIN_SHARE, _WIDE_SHARE, *portions.tolist()]


def _draw(
    proposals: list[Proposal], shares: list[float], n: int, generator: torch.Generator
) -> Tensor:
    """Return independent scores ``(1, n, d)`` from the mixture of the proposals."""
    chosen = torch.multinomial(torch.tensor(shares), n, replacement=True, generator=generator)
    width = proposals[0].centres.shape[2]
    scores = torch.randn(1, n, width, dtype=torch.float64, generator=generator)
    for index in chosen.unique():
        rows = chosen == index
        scores[:, rows] = proposals[index].draw(scores[:, rows], generator)
    return scores


def _weights(proposals: list[Proposal], shares: list[float], scores: Tensor) -> Tensor:
    """Return the importance weights ``(n,)`` of scores ``(1, n, d)``."""
    pieces = scores.split(ROWS_AT_ONCE, dim=1)
    return torch.cat([log_importance(proposals, shares, piece)[0] for piece in pieces]).exp()
