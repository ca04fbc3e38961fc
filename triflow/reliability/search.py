"""Find where a system fails, in normal scores.

There are two searches, since each sees what the other can miss. One follows a margin downhill. The
other looks only at its sign, so the margin's units cannot mislead it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Normal scores (n, d) -> a margin (n,), which is at most zero in failure
Margin = Callable[[Tensor], Tensor]

SMALLEST_CHANCE = 1e-28
_KEPT_SHARE = 0.2
_MOVES = 5
_INFLATIONS = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_INFLATED_DRAWS = 20_000
_NARROWED_POINTS = 500
# A point this share of the way out to a known centre counts as in that centre's region.
_REACHED = 0.7


class Failures(NamedTuple):
    """Failing scores ``(n, d)`` that follow the normal law, and a rough chance of their regions."""

    scores: Tensor
    chance: float


def search_downhill(
    margin: Margin, width: int, count: int, smallest: float, generator: torch.Generator
) -> Failures | None:
    """Subset simulation (Au and Beck, 2001) with ``count`` points, down to the smallest chance."""
    scores = torch.randn(count, width, dtype=torch.float64, generator=generator)
    walkers, chance = _Walkers(margin, scores, margin(scores), generator), 1.0
    while chance > smallest:
        values = walkers.values
        threshold = values.sort().values[int(_KEPT_SHARE * count)]
        if threshold <= 0:
            failed = values <= 0
            return Failures(walkers.scores[failed], chance * float(failed.double().mean()))
        # On a plateau, only the points below it make progress.
        flat = threshold == values.min()
        kept = (values <= threshold if flat else values < threshold).nonzero()[:, 0]
        # A plateau counts as a step too, or the search would never end on one.
        chance *= _KEPT_SHARE if flat else len(kept) / count
        walkers.keep(kept[torch.arange(count) % len(kept)])
        walkers.move(float(walkers.values.max()), 1.0)
    return None


def inflated_failures(
    margin: Margin, width: int, generator: torch.Generator
) -> dict[float, Tensor]:
    """For each inflation, those draws of a normal law that wide which fail."""
    found = {}
    for inflation in _INFLATIONS:
        shape = _INFLATED_DRAWS, width
        scores = inflation * torch.randn(shape, dtype=torch.float64, generator=generator)
        found[inflation] = scores[margin(scores) <= 0]
    return found


def search_by_sign(
    margin: Margin, starts: dict[float, Tensor], known: Tensor, generator: torch.Generator
) -> list[Failures]:
    """Narrow the ``inflated_failures`` back to the normal law, away from the ``known`` centres.

    Each inflation is narrowed alone, so a region is lost only if all of them lose it.
    """

    def is_new(scores: Tensor) -> Tensor:
        return (scores @ known.T < _REACHED * known.square().sum(1)).all(1)

    def elsewhere(scores: Tensor) -> Tensor:
        return margin(scores).where(is_new(scores), math.inf)

    found = []
    for inflation, failed in starts.items():
        if len(scores := failed[is_new(failed)]):
            walkers = _Walkers(elsewhere, scores, scores.new_zeros(len(scores)), generator)
            chance = len(scores) / _INFLATED_DRAWS * _narrow(walkers, inflation)
            found.append(Failures(walkers.scores, chance))
    return found


def _narrow(walkers: "_Walkers", inflation: float) -> float:
    """Sequential Monte Carlo down to an inflation of 1. Gives the factor on the chance."""
    log_factor, width = 0.0, walkers.scores.shape[1]
    while True:
        squares, target = walkers.scores.square().sum(1), 1.0
        while True:  # the longest step that keeps half of the points effective
            log_weights = 0.5 * squares * (inflation**-2 - target**-2)
            weights = log_weights.softmax(0)
            if weights.square().sum() * len(weights) <= 2:
                break
            target = target**0.7 * inflation**0.3
        log_factor += float(log_weights.logsumexp(0)) - math.log(len(weights))
        log_factor += width * math.log(inflation / target)
        walkers.keep(
            torch.multinomial(weights, _NARROWED_POINTS, True, generator=walkers.generator)
        )
        walkers.move(0.0, target)
        if (inflation := target) == 1:
            walkers.move(0.0, target)
            return math.exp(log_factor)


class _Walkers:
    """Points and their margins, moved by Crank-Nicolson steps, which keep a normal law."""

    def __init__(
        self, margin: Margin, scores: Tensor, values: Tensor, generator: torch.Generator
    ) -> None:
        self.margin, self.scores, self.values, self.generator = margin, scores, values, generator
        self.stride = 0.6

    def keep(self, places: Tensor) -> None:
        self.scores, self.values = self.scores[places], self.values[places]

    def move(self, threshold: float, inflation: float) -> None:
        """Take some steps, but none to a margin above the threshold."""
        for _ in range(_MOVES):
            noise = torch.randn(self.scores.shape, dtype=torch.float64, generator=self.generator)
            proposal = math.sqrt(1 - self.stride**2) * self.scores + self.stride * inflation * noise
            proposed = self.margin(proposal)
            taken = proposed <= threshold
            self.scores[taken], self.values[taken] = proposal[taken], proposed[taken]
            self.stride = min(self.stride * math.exp(float(taken.double().mean()) - 0.4), 1)
