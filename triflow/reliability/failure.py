"""Small probabilities by importance sampling.

Subset simulation (Au and Beck, 2001) finds the failure regions in normal scores. A mixture of unit
normal laws is fitted to them, and fresh draws from it give an unbiased estimate.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.diagnostics import Estimate
from triflow.flow import TriangularFlow
from triflow.flow.rows import default_to_cpu

_SCOUTS = 4000
_KEPT_SHARE = 0.2
_MOST_LEVELS = 40  # down to 1e-28
_MOVES = 5
_PLAIN_SHARE = 0.05  # of the proposal is the flow itself, which bounds the weights
_FEWEST_EFFECTIVE = 20


@torch.no_grad()
def failure_probability(
    flow: TriangularFlow,
    limit_state: Callable[[Tensor], Data],
    n: int = 50_000,
    context: Data | None = None,
    seed: int | torch.Generator | None = 0,
) -> Estimate:
    """The chance that ``limit_state(x) <= 0``, and its standard error, for x from the flow.

    Args:
        flow: A fitted flow.
        limit_state: Gives a margin ``(n,)`` for rows ``(n, d)``, such as capacity less load. It
            should fall as failure comes nearer.
        n: The draws behind the estimate. Finding the failure regions takes about 30,000 more for
            each power of ten.
        context: One context, if the flow takes one.
        seed: Makes the result repeatable.

    Examples:
        >>> value, error = failure_probability(TriangularFlow(2), lambda x: 9 - x.sum(1))
        >>> error < 0.1 * value < 1e-5
        True
    """
    checks.check_count(n, "n", minimum=1000)
    if checks.as_context(context, flow.context)[..., :1].numel() > 1:
        raise ValueError("context must be one context; call once for each")
    generator = checks.as_generator(seed)

    def margins(scores: Tensor) -> Tensor:
        return checks.as_margins(limit_state(flow.from_normal(scores, context)), len(scores))

    with default_to_cpu():
        centres, shares = _fit_mixture(_find_failures(margins, flow.features, generator), generator)
        centres = torch.cat([centres, torch.zeros_like(centres[:1])])
        shares = torch.cat([(1 - _PLAIN_SHARE) * shares, torch.tensor([_PLAIN_SHARE])])
        scores = centres[torch.multinomial(shares, n, replacement=True, generator=generator)]
        scores += torch.randn(scores.shape, generator=generator)
        log_ratios = _log_ratios(scores.double(), centres.double(), shares).logsumexp(1)
        weights = (-log_ratios).exp() * (margins(scores) <= 0)
    effective = float((weights.sum() ** 2 / weights.square().sum()).nan_to_num(0))
    if effective < _FEWEST_EFFECTIVE:
        raise ValueError(
            f"{n:,} draws gave only {effective:.0f} effective failures, too few for a standard "
            "error that can be trusted; raise n"
        )
    return Estimate(float(weights.mean()), float(weights.std()) / math.sqrt(n))


def _find_failures(
    margins: Callable[[Tensor], Tensor], width: int, generator: torch.Generator
) -> Tensor:
    scores = torch.randn(_SCOUTS, width, generator=generator)
    values, stride = margins(scores), 0.6
    for _ in range(_MOST_LEVELS):
        level = values.sort().values[int(_KEPT_SHARE * _SCOUTS)]
        if level <= 0:
            return scores[values <= 0]
        # On a plateau, only the rows below it make progress.
        kept = (values < level if level > values.min() else values <= level).nonzero()[:, 0]
        level, kept = values[kept].max(), kept[torch.arange(_SCOUTS) % len(kept)]
        scores, values = scores[kept], values[kept]
        for _ in range(_MOVES):
            noise = torch.randn(scores.shape, generator=generator)
            proposal = math.sqrt(1 - stride**2) * scores + stride * noise
            proposed = margins(proposal)
            taken = proposed <= level
            scores[taken], values[taken] = proposal[taken], proposed[taken]
            stride = min(stride * math.exp(float(taken.float().mean()) - 0.4), 1)
    raise ValueError(
        f"no failure was found; the least margin was {values.min():.4g}. Either its chance is "
        f"below {_KEPT_SHARE**_MOST_LEVELS:.0e}, or limit_state does not fall towards it"
    )


def _fit_mixture(scores: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The centres and shares, by EM. Components double for as long as that pays."""
    count, width = scores.shape
    best, starts = (-math.inf, scores[:1], torch.ones(1)), scores[:1]
    for components in (1, 2, 4, 8, 16, 32):
        while (
            len(starts) < components
        ):  # far-off rows are likely starts, so a small region gets one
            distances = torch.cdist(scores, starts).amin(1).double() ** 8 + 1e-30
            starts = torch.cat(
                [starts, scores[torch.multinomial(distances, 1, generator=generator)]]
            )
        centres, shares = starts, torch.ones(components) / components
        for _ in range(25):
            claims = _log_ratios(scores, centres, shares).softmax(1) + 1e-12
            centres, shares = claims.T @ scores / claims.sum(0)[:, None], claims.mean(0)
        # The rows come from few chains, so each parameter is charged several times over.
        fit = _log_ratios(scores, centres, shares).logsumexp(1).mean()
        merit = float(fit) - 3 * components * width / count
        best = max(best, (merit, centres, shares), key=lambda trial: trial[0])
    _, centres, shares = best
    return centres, shares.sqrt() / shares.sqrt().sum()


def _log_ratios(scores: Tensor, centres: Tensor, shares: Tensor) -> Tensor:
    """The log of each component's density, with its share, over the standard normal one."""
    return scores @ centres.T - 0.5 * centres.square().sum(1) + shares.log()
