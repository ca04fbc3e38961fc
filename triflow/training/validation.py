"""Score a block's states on the validation rows, and keep each stage's best."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.flow.layers import Layers
from triflow.training.feed import Feed
from triflow.training.lineup import Lineup
from triflow.training.matrices import from_matrix, to_matrix

Penalty = Callable[[TriangularFlow, torch.Generator], Tensor]


class Scores(NamedTuple):
    """Some stages' validation scores, the merits that choose their states, and their critics'."""

    scores: list[float]
    merits: list[float]
    of_critics: list[float]


@torch.no_grad()
def validate(
    layers: Layers, lineup: Lineup, places: list[int], feed: Feed, penalty: Penalty | None
) -> Scores:
    """``layers`` holds the stages at these places."""
    scores = feed.score(layers, lineup.stages[places]).tolist()
    if not lineup.tied:
        return Scores(scores, scores, [-math.inf] * len(scores))
    merit = sum(scores)
    if penalty:  # it counts in the choice of a state, or the choice would undo it
        flow = copy.deepcopy(lineup.live, {id(lineup.live.layers): layers})
        merit -= float(penalty(flow, torch.Generator().manual_seed(0)))
    return Scores(scores, [merit] * len(scores), [-math.inf] * len(scores))


class BestStates:
    """The weights to keep, with one row for each place of a lineup."""

    def __init__(self, lineup: Lineup) -> None:
        self.lineup, self.weights = lineup, to_matrix(list(lineup.layers.parameters()))

    @torch.no_grad()
    def publish(self, flow: TriangularFlow) -> None:
        """Write them into the flow."""
        lineup = self.lineup
        blocks = from_matrix(self.weights[lineup.trained], lineup.layers)
        for parameter, (_, best) in zip(flow.layers.parameters(), blocks, strict=True):
            # A tied lineup's layers may be narrower than the flow's.
            parameter[lineup.stages[lineup.trained], : best.shape[1], : best.shape[2]] = best
