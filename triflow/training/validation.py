"""Score a block's states on the validation rows, and keep each stage's best."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.training import fused
from triflow.training.feed import Feed
from triflow.training.lineup import Lineup
from triflow.training.matrices import from_matrix, to_matrix
from triflow.training.optimizer import Average

Penalty = Callable[[TriangularFlow, torch.Generator], Tensor]


class Scores(NamedTuple):
    """Some stages' validation scores, the merits that choose their states, and their critics'."""

    scores: list[float]
    merits: list[float]
    of_critics: list[float] | None = None


def row_scores(
    layers: Average, stages: Tensor, feed: Feed, fold: int | None = None, own: slice = slice(None)
) -> Iterator[tuple[Tensor, Tensor]]:
    """In pieces, the log-likelihoods ``(stages, n)`` of held-out rows, and the rows' shares.

    They are the validation rows, or a fold. ``stages`` are those of the ``own`` layers.
    """
    for encoded, shares in feed.held_out(fold):
        scores = fused.log_densities(layers, own, encoded, stages) + encoded.log_sizes[stages]
        yield scores.nan_to_num(-math.inf, -math.inf, -math.inf), shares


def mean_scores(layers: Average, stages: Tensor, feed: Feed) -> list[float]:
    """Each stage's mean log-likelihood of the validation rows, in the data's units."""
    pieces = row_scores(layers, stages, feed)
    return torch.stack([(own * shares).sum(1) for own, shares in pieces]).sum(0).tolist()


@torch.no_grad()
def validate(
    layers: Average, lineup: Lineup, places: list[int], feed: Feed, penalty: Penalty | None
) -> Scores:
    """``layers`` holds the stages at these places."""
    scores = mean_scores(layers, lineup.stages[places], feed)
    if not lineup.tied:
        return Scores(scores, scores)
    merit = sum(scores)
    if penalty:  # it counts in the choice of a state, or the choice would undo it
        flow = copy.deepcopy(lineup.live, {id(lineup.live.layers): layers.averaged})
        merit -= float(penalty(flow, torch.Generator().manual_seed(0)))
    return Scores(scores, [merit] * len(scores))


class BestStates:
    """The weights to keep, with one row for each place of a lineup."""

    def __init__(self, lineup: Lineup) -> None:
        self.lineup, self.weights = lineup, to_matrix(lineup.layers)

    @torch.no_grad()
    def publish(self, flow: TriangularFlow) -> None:
        """Write them into the flow."""
        lineup = self.lineup
        blocks = from_matrix(self.weights[lineup.trained], lineup.layers)
        for parameter, (_, best) in zip(flow.layers.parameters(), blocks, strict=True):
            # A tied lineup's layers may be narrower than the flow's.
            parameter[lineup.stages[lineup.trained], : best.shape[1], : best.shape[2]] = best
