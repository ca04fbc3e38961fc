"""Small probabilities by importance sampling.

Two searches find the failure regions in normal scores. Fresh draws around those regions then give
an unbiased estimate.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.diagnostics import Estimate
from triflow.flow import TriangularFlow
from triflow.modes import plain_mode
from triflow.reliability.proposal import Proposal, fit_proposal
from triflow.reliability.search import (
    SMALLEST_CHANCE,
    Failures,
    inflated_failures,
    search_by_sign,
    search_downhill,
)

_FEWEST_EFFECTIVE = 50
# A margin is followed down to this share of the likeliest failure found so far.
_NEGLIGIBLE = 1e-4
_SIGN_SEARCHES = 3
_FARTHEST_SCORE = 12.0  # beyond it lies less than the smallest chance


@torch.no_grad()
def failure_probability(
    flow: TriangularFlow,
    limit_state: Callable[[Tensor], Data],
    n: int = 50_000,
    context: Data | None = None,
    seed: int | torch.Generator | None = 0,
) -> Estimate:
    """The chance that ``limit_state(x) <= 0``, and its standard error, for x from the flow.

    It raises a ``ValueError`` where its draws do not cover the failures that it has seen.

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
    if flow.as_context(context)[..., :1].numel() > 1:
        raise ValueError("context must be one context; call once for each")
    generator = checks.as_generator(seed)

    def margins(scores: Tensor, remote: bool = False) -> Tensor:
        rows = flow.from_normal(
            scores.clamp(-_FARTHEST_SCORE, _FARTHEST_SCORE).to(flow.dtype), context
        )
        return checks.as_margins(limit_state(rows), len(scores), allow_nan=remote)

    with plain_mode():
        found, proposal = _find_failures(margins, flow.features, generator)
        scores = proposal.sample(n, generator)
        weights, results = proposal.weights(scores), margins(scores, remote=True)
        failed, unknown = (results <= 0).any(1), results.isnan().any(1)
        if weights[unknown].sum() > _NEGLIGIBLE * weights[failed].sum():
            checks.as_margins(results, n)
        surviving, weights = weights * ~failed, weights * failed
        value = float(weights.mean())
        # The mean squared weight, by the draws and by each search: a search may have seen a region
        # that the draws were too few to reach.
        squares = [float(own.chance * proposal.weights(own.scores).mean()) for own in found]
        effective = n * value**2 / max(float(weights.square().mean()), *squares)
    if not effective >= _FEWEST_EFFECTIVE:
        raise ValueError(
            f"{n:,} draws gave only {effective:.0f} effective failures, too few for a standard "
            "error that can be trusted; raise n, and give each way to fail a margin of its own"
        )
    if value > 0.5:  # the rarer event has the smaller error, and its complement cannot exceed 1
        value, weights = 1 - float(surviving.mean()), surviving
    return Estimate(value, float(weights.std()) / math.sqrt(n))


def _find_failures(
    margins: Callable[..., Tensor], width: int, generator: torch.Generator
) -> tuple[list[Failures], Proposal]:
    found: list[Failures] = []
    proposals: list[Proposal] = []

    def least(scores: Tensor) -> Tensor:
        # Inflated scores go far beyond any likely row, where a user's formula may not hold.
        return margins(scores, remote=True).nan_to_num(math.inf).amin(1)

    def one(part: int, scores: Tensor) -> Tensor:
        return margins(scores)[:, part]

    def smallest() -> float:
        return max([SMALLEST_CHANCE, *(_NEGLIGIBLE * own.chance for own in found)])

    def add(failures: Failures | None) -> None:
        if failures and failures.chance > _NEGLIGIBLE * smallest():
            found.append(failures)
            proposals.append(fit_proposal(failures.scores, generator))

    parts = margins(torch.randn(1000, width, generator=generator)).shape[1]
    starts = inflated_failures(least, width, generator)
    for _ in range(_SIGN_SEARCHES):
        known = torch.cat([starts[1.0][:0], *(proposal.centres for proposal in proposals)])
        for failures in search_by_sign(least, starts, known, generator):
            add(failures)
    count = max(4000 // parts, 500)
    for part in range(parts):
        add(search_downhill(partial(one, part), width, count, smallest(), generator))
    if not found:
        raise ValueError(
            f"no failure was found. Either its chance is below {SMALLEST_CHANCE:.0e}, or "
            "limit_state does not fall towards it"
        )
    return found, Proposal.joined(proposals, found)
