"""The stage games against a committee of critics, which makes the most of few rows."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.training import recipe
from triflow.training.critics import Critics
from triflow.training.feed import Batch, Feed
from triflow.training.lineup import Lineup
from triflow.training.objectives import Objective, generators_loss, stacked
from triflow.training.optimizer import Learner
from triflow.training.prefixes import Prefixes
from triflow.training.schedules import Task


class CommitteeGames(Objective):
    """The generator's discriminator has the mean density of the critics' best states.

    The critics play on real rows. The generator plays on prefixes, most of which ``flow`` draws.
    """

    def __init__(
        self, flow: TriangularFlow, lineup: Lineup, feed: Feed, task: Task, draws: torch.Generator
    ) -> None:
        self.critics = Critics(lineup.layers, lineup.stages, feed, task, draws)
        self.stopping_rule = recipe.committee_rules(self.critics.scarcity)[1]
        self.prefixes = Prefixes(flow, feed, task, draws)
        self.generator = Learner(
            lineup.layers, None, recipe.COMMITTEE_STRIDE, recipe.GENERATOR_PACE
        )
        self.learners = [self.generator]

    def prepare(
        self, real: Iterator[Batch], steps: range, noise: torch.Generator
    ) -> Iterator[Batch]:
        """The critics take their steps first."""
        if self.critics.playing:
            batches = [next(real) for _ in steps]
            self.critics.play(self.generator.averaged, batches, steps.start, noise)
        return self.prefixes.batches(steps)

    def losses(self, batch: Batch, noise: torch.Generator) -> list[Tensor]:
        generator, count = self.generator.layers(batch.inputs, batch.anchors), self.critics.count
        with torch.no_grad():
            critics = self.critics.best(batch.inputs, batch.anchors.repeat(count, 1, 1))
            # The rows take their draws from the critics in turn.
            draws = critics.fakes(noise).unflatten(0, (count, -1))
            rows = torch.arange(len(batch.x), device=draws.device)
            turns = (rows + self.generator.steps + k for k in range(recipe.DRAWS_A_PREFIX))
            theirs = [draws[turn % count, :, rows].transpose(0, 1) for turn in turns]
            values = stacked(*theirs, *(generator.fakes(noise) for _ in theirs))
            each = critics.log_densities(values.repeat(1, count, 1, 1)).unflatten(1, (count, -1))
        return [generators_loss(generator, values, each.logsumexp(1) - math.log(count))]

    def keep(self, stages: Tensor) -> None:
        super().keep(stages)
        self.critics.keep(stages)

    def state_dict(self) -> dict[str, Any]:
        own = {"critics": self.critics.state_dict(), "prefixes": self.prefixes.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.critics.load_state_dict(state["critics"])
        self.prefixes.load_state_dict(state["prefixes"])
