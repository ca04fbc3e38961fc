"""The critics of a committee, each of which leaves out one fold of the rows and stops on it."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow.flow.layers import Layers
from triflow.training import recipe
from triflow.training.feed import Batch, Feed
from triflow.training.matrices import bind_to_matrix
from triflow.training.objectives import critics_loss, jittered
from triflow.training.optimizer import Learner
from triflow.training.schedules import Task
from triflow.training.stopping import Stopping, next_rates


@dataclass
class Seat:
    """One critic's part in one stage.

    Attributes:
        opening: The scores of its fold's rows at the start.
        score: Their mean at its best state.
        merit: What that state was chosen by.
    """

    fold: int
    stage: int
    stopping: Stopping
    opening: Tensor
    score: float = -math.inf
    merit: float = -math.inf


class Critics:
    """All seats are stages of one batch, listed critic by critic.

    Attributes:
        best: The layers of all seats, at their best states.
        playing: The seats that still learn, which are the stages of ``learner``.
    """

    def __init__(
        self, generator: Layers, stages: Tensor, feed: Feed, task: Task, draws: torch.Generator
    ) -> None:
        self.feed, self.learning_rate, self.count = feed, task.learning_rate, feed.folds.critics
        self.share, rows = feed.folds.share, feed.training.effective_count
        places = torch.arange(len(stages), device=stages.device).repeat(self.count)
        self.best, layers = generator.select(places), generator.select(places)
        layers.networks.redraw_unused(draws)
        self.weights, seen = bind_to_matrix(self.best), rows * (1 - self.share)
        self.scarcity = recipe.scarcity(seen, sum(feed.training.widths))
        self.learner = Learner(layers, seen, recipe.COMMITTEE_STRIDE)
        factors = torch.from_numpy(np.geomspace(*recipe.CRITIC_LASSOS, self.count))
        self.learner.lassos *= factors.repeat_interleave(len(stages))[:, None, None].to(
            self.weights
        )
        wiring = feed.coordinates.wiring
        self.learner.lassos[..., : wiring.starts[wiring.context]] *= (
            recipe.CONTEXT_LASSO if self.scarcity == 1 else 1
        )
        rule = recipe.committee_rules(self.scarcity)[0]
        budget = math.ceil(recipe.CRITICS_BUDGET * task.steps)
        self.seats = [
            Seat(
                fold,
                stage,
                Stopping(budget, rule, rows * self.share),
                torch.empty(0),
            )
            for fold in range(self.count)
            for stage in stages.tolist()
        ]
        self.playing = list(range(len(self.seats)))
        self._judge(0)

    def play(
        self, generator: Layers, batches: list[Batch], step: int, noise: torch.Generator
    ) -> None:
        """Take a step on each batch of real rows against this generator, and then check."""
        seats, size = [self.seats[index] for index in self.playing], len(generator.laws)
        rates = next_rates(
            [seat.stopping for seat in seats], self.learning_rate, step, len(batches)
        )
        places = [index % size for index in self.playing]
        folds, stages = torch.tensor(
            [(s.fold, s.stage) for s in seats], device=self.weights.device
        ).T
        for batch, own_rates in zip(batches, rates.to(self.weights), strict=True):
            batch = batch.of_stages(stages)
            with torch.no_grad():
                outputs = generator.networks(batch.inputs)[places]
                steady = self.learner.averaged(batch.inputs, batch.anchors)
                opponent = generator.conditionals(outputs, places, batch.anchors)
            laws = jittered(self.learner.layers, self.scarcity, batch, noise)
            weights = (batch.folds != folds[:, None]) / (1 - self.share)
            critics_loss(laws, steady, opponent, batch.points, weights, noise).sum().backward()
            self.learner.step(own_rates)
        self.learner.flush_tiny_values()
        self._judge(step + len(batches))

    def means(self) -> list[list[float]]:
        """Each stage's mean score, and its mean merit."""
        own = torch.tensor([(seat.score, seat.merit) for seat in self.seats], dtype=torch.float64)
        return own.view(self.count, -1, 2).mean(0).T.tolist()

    def keep(self, stages: Tensor) -> None:
        """Drop the stages that this mask leaves out."""
        mask = stages.repeat(self.count)
        kept = mask.nonzero()[:, 0].tolist()
        self._play_on([index for index in self.playing if index in kept])
        self.playing = [kept.index(index) for index in self.playing]
        self.seats, self.best = [self.seats[index] for index in kept], self.best.select(mask)
        self.weights = bind_to_matrix(self.best)

    def state_dict(self) -> dict[str, Any]:
        return {
            "playing": self.playing,
            "best": self.weights,
            "learner": self.learner.state_dict() if self.playing else None,
            "seats": [vars(seat) | {"stopping": vars(seat.stopping)} for seat in self.seats],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._play_on(state["playing"])
        self.weights.copy_(state["best"])
        if self.playing:
            self.learner.load_state_dict(state["learner"])
        for seat, saved in zip(self.seats, state["seats"], strict=True):
            vars(seat.stopping).update(saved.pop("stopping"))
            vars(seat).update(saved, opening=saved["opening"].to(self.weights.device))

    def _judge(self, step: int) -> None:
        """Score the playing seats on their folds, keep their best states, and let some stop."""
        whole, start = self.feed.coordinates.wiring.sections[-1], 0
        for fold, group in groupby(self.playing, lambda index: self.seats[index].fold):
            indices = list(group)
            seats = [self.seats[index] for index in indices]
            stages = torch.tensor([seat.stage for seat in seats], device=self.weights.device)
            section = whole._replace(start=start, stop=start + len(seats))
            pieces = self.feed.row_scores(self.learner.averaged, stages, fold, section)
            scores, shares = (torch.cat(parts, -1) for parts in zip(*pieces, strict=True))
            for seat, own in zip(seats, scores, strict=True) if step == 0 else ():
                seat.opening = own.clone()
            cover = torch.stack([seat.opening for seat in seats]) + math.log(recipe.COVER)
            merits = cover.logaddexp(scores + math.log(1 - recipe.COVER)) @ shares
            results = zip(indices, seats, (scores @ shares).tolist(), merits.tolist(), strict=True)
            for row, (index, seat, score, merit) in enumerate(results, start):
                if seat.stopping.judge(step, merit):
                    seat.score, seat.merit = score, merit
                    self.weights[index] = self.learner.average[row]
                elif not score > seat.score - recipe.FALL:
                    self.learner.restore(row, self.weights[index])
            start = section.stop
        self._play_on([index for index in self.playing if self.seats[index].stopping.clock < 1])

    def _play_on(self, indices: list[int]) -> None:
        if 0 < len(indices) < len(self.playing):
            mask = [index in indices for index in self.playing]
            self.learner.keep(torch.tensor(mask, device=self.weights.device))
        self.playing = indices
