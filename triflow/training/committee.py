"""The stage games against a committee of critics, which is how few rows are best used."""

import math
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow.adversarial import stage_game
from triflow.flow.layers import Layers
from triflow.training import recipe
from triflow.training.feed import Batch, Feed
from triflow.training.matrices import bind_to_matrix
from triflow.training.objectives import jittered, stacked
from triflow.training.optimizer import Learner, feature_lengths
from triflow.training.schedules import Task
from triflow.training.stopping import Stopping, rates_of


class Committee:
    """Each critic plays against the generator without one fold of the rows, and stops on that fold.

    The generator plays against the mean density of the critics' best states. A *seat* is one
    critic's layer for one stage. Seats are numbered critic by critic.

    Attributes:
        stages: The generator's.
        best: The layers of all seats, at their best states.
        playing: The seats that still learn, which are the stages of ``critics``.
    """

    def __init__(
        self, layers: Layers, stages: Tensor, feed: Feed, task: Task, draws: torch.Generator
    ) -> None:
        self.stages, self.feed, self.task, self.size = stages, feed, task, feed.folds.count
        self.generator = Learner(layers, None, recipe.TAUGHT_PACE, self._feature_lengths if recipe.GUIDE else None)
        seats = torch.arange(len(stages), device=stages.device).repeat(self.size)
        self.best, members = layers.select(seats), layers.select(seats)
        members.networks.redraw_unused(draws)
        self.weights = bind_to_matrix(self.best)
        self.rows = feed.training.effective_count * (1 - feed.folds.share)
        self.critics = Learner(members, self.rows, recipe.CRITIC_PACE)
        self.critics.lasso[:, 0, 0] = torch.logspace(*np.log10(recipe.SPREAD), self.size).repeat_interleave(len(stages))
        self.playing = list(range(len(seats)))
        budget = math.ceil(recipe.CRITICS_BUDGET * task.steps)
        evidence = recipe.CRITIC_EVIDENCE / (feed.training.effective_count * feed.folds.share)
        self.stoppings = [Stopping(budget, evidence, recipe.CRITIC_PATIENCE, recipe.CRITIC_HURRY) for _ in self.playing]
        self.scores = [-math.inf] * len(seats)
        self.learners = [self.generator]
        self.judge(0)

    def play(self, batches: list[Batch], step: int, noise: torch.Generator) -> None:
        """The critics' steps on these real rows, from this step of the run on."""
        if not self.playing:
            return
        rates = rates_of([self.stoppings[seat] for seat in self.playing], self.task, step, len(batches))
        seats = self.stages.new_tensor(self.playing)
        members, places = seats // len(self.stages), seats % len(self.stages)
        for batch, own_rates in zip(batches, rates.to(self.weights), strict=True):
            own = batch.of_stages(self.stages[places])
            laws = jittered(self.critics.layers, self.rows, own, noise)
            values = stacked(own.points, laws.fakes(noise))
            with torch.no_grad():
                spread = stacked(batch.points[self.stages], values[0, :1].expand(len(self.stages), -1, -1))[0].repeat(1 + self.size, 1, 1, 1)
                spread[1 + members, places] = values[1]
                generator = self.generator.averaged(batch.inputs, batch.anchors[self.stages])
                opposed = generator.log_densities(spread)
                opposed = torch.stack([opposed[0, places], opposed[1 + members, places]])
            density = laws.log_densities(values)
            logit = stage_game.discriminator_logit(density, opposed)
            weights = (batch.folds != members[:, None]) * (recipe.CRITIC_GAIN / (1 - self.feed.folds.share))
            stage_game.discriminator_loss(logit, density, weights).sum().backward()
            self.critics.step(own_rates)
        self.critics.flush_tiny_values()
        self.judge(step + len(batches))

    def losses(self, batch: Batch, noise: torch.Generator) -> list[Tensor]:
        """The generator's loss ``(stages,)``. It reads only the batch's prefixes."""
        generator = self.generator.layers(batch.inputs, batch.anchors)
        with torch.no_grad():
            laws = self.best(batch.inputs, batch.anchors.repeat(self.size, 1, 1))
            draws = laws.fakes(noise).unflatten(0, (self.size, -1))
            rows = torch.arange(draws.shape[2], device=draws.device)
            chosen = [draws[(rows + k) % self.size, :, rows].transpose(0, 1) for k in range(recipe.FAKES)]
            values = stacked(*chosen, *(generator.fakes(noise) for _ in chosen))
            each = laws.log_densities(values.repeat(1, self.size, 1, 1))
            mean = each.unflatten(1, (self.size, -1)).logsumexp(1) - math.log(self.size)
        density = generator.log_densities(values)
        return [stage_game.generator_loss(stage_game.discriminator_logit(mean, density), density)]

    def judge(self, step: int) -> None:
        """Score the playing seats on their folds, keep their best states, and let some stop."""
        count = len(self.stages)
        sizes = [sum(seat // count == member for seat in self.playing) for member in range(self.size)]
        stages = self.stages[[seat % count for seat in self.playing]]
        scores = self.feed.score_folds(self.critics.averaged, stages, [0, *accumulate(sizes)])
        for row, (seat, score) in enumerate(zip(self.playing, scores, strict=True)):
            if self.stoppings[seat].judge(step, score):
                self.scores[seat] = score
                if step:
                    self.weights[seat] = self.critics.average[row]
        self._play_on([self.stoppings[seat].clock < 1 for seat in self.playing])

    @property
    def validation(self) -> list[float]:
        """Each stage's mean score of the rows that its critics left out."""
        return torch.tensor(self.scores).double().view(self.size, -1).mean(0).tolist()

    def keep(self, kept: Tensor) -> None:
        """Drop the other stages, given as a mask."""
        self.generator.keep(kept)
        seats = kept.repeat(self.size)
        stays, numbers = seats.tolist(), (seats.cumsum(0) - 1).tolist()
        self._play_on([stays[seat] for seat in self.playing])
        self.playing = [numbers[seat] for seat in self.playing]
        self.stoppings = [own for own, stay in zip(self.stoppings, stays, strict=True) if stay]
        self.scores = [own for own, stay in zip(self.scores, stays, strict=True) if stay]
        self.stages, self.best = self.stages[kept], self.best.select(seats)
        self.weights = bind_to_matrix(self.best)

    def _play_on(self, going: list[bool]) -> None:
        if any(going) and not all(going):
            self.critics.keep(torch.tensor(going, device=self.stages.device))
        self.playing = [seat for seat, on in zip(self.playing, going, strict=True) if on]

    def _feature_lengths(self) -> Tensor:
        return feature_lengths(self.best).unflatten(0, (self.size, -1)).mean(0)
