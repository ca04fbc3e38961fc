"""The critics of a committee, each of which leaves out one fold of the rows and stops on it."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow.training import recipe
from triflow.training.games import Player, StageGame
from triflow.training.objectives import Setting
from triflow.training.optimizer import Average, Learner
from triflow.training.stopping import Stopping, next_rates
from triflow.training.validation import row_scores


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

    def __init__(self, setting: Setting) -> None:
        self.setting, feed, stages = setting, setting.feed, setting.lineup.stages
        self.count, self.share = feed.folds.critics, feed.folds.share
        places = torch.arange(len(stages), device=stages.device).repeat(self.count)
        self.best = Average(setting.lineup.layers.select(places))
        layers = setting.lineup.layers.select(places)
        layers.networks.redraw_unused(setting.draws)
        rows = feed.training.effective_count
        seen = rows * (1 - self.share)
        self.scarcity = recipe.scarcity(seen, sum(feed.training.widths))
        self.learner = Learner(layers, seen, recipe.COMMITTEE_STRIDE)
        factors = torch.from_numpy(np.geomspace(*recipe.CRITIC_LASSOS, self.count))
        self.learner.lassos *= factors.repeat_interleave(len(stages))[:, None, None].to(
            self.best.average
        )
        wiring = feed.coordinates.wiring
        self.learner.lassos[..., : wiring.starts[wiring.context]] *= (
            recipe.CONTEXT_LASSO if self.scarcity == 1 else 1
        )
        self.rules = recipe.committee_rules(self.scarcity, setting.flow.features)
        self.cover = recipe.TABLE_COVER if feed.coordinates.mixed else recipe.COVER
        budget = math.ceil(recipe.CRITICS_BUDGET * setting.task.steps)
        self.seats = [
            Seat(
                fold,
                stage,
                Stopping(budget, self.rules[0], rows * self.share),
                torch.empty(0),
            )
            for fold in range(self.count)
            for stage in stages.tolist()
        ]
        self.playing = list(range(len(self.seats)))
        self._judge(0)

    def play(self, generator: Average, stages: Tensor, steps: range) -> None:
        """Take these steps on real rows against the generator of these stages, and then check."""
        stoppings = [self.seats[index].stopping for index in self.playing]
        rates = next_rates(stoppings, self.setting.task.learning_rate, steps)
        seats = torch.full((len(self.seats),), -1)
        seats[self.playing] = torch.arange(len(self.playing))
        gain = recipe.CRITIC_GAIN / (1 - self.share)  # makes up for the rows that it leaves out
        dropout = recipe.COMMITTEE_DROPOUT * self.scarcity
        players = Player(generator), Player(self.learner, gain, dropout=dropout)
        game = StageGame(stages, *players, seats.view(self.count, -1))
        self.setting.play(game, self.setting.real_batches(steps), rates.to(self.best.average))
        self._judge(steps.stop)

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
        self.seats = [self.seats[index] for index in kept]
        self.best = Average(self.best.averaged.select(mask))

    def state_dict(self) -> dict[str, Any]:
        return {
            "playing": self.playing,
            "best": self.best.average,
            "learner": self.learner.state_dict() if self.playing else None,
            "seats": [vars(seat) | {"stopping": vars(seat.stopping)} for seat in self.seats],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._play_on(state["playing"])
        self.best.average.copy_(state["best"])
        if self.playing:
            self.learner.load_state_dict(state["learner"])
        for seat, saved in zip(self.seats, state["seats"], strict=True):
            vars(seat.stopping).update(saved.pop("stopping"))
            vars(seat).update(saved, opening=saved["opening"].to(self.best.average.device))

    def _judge(self, step: int) -> None:
        """Score the playing seats on their folds, keep their best states, and let some stop."""
        start = 0
        for fold, group in groupby(self.playing, lambda index: self.seats[index].fold):
            indices = list(group)
            seats = [self.seats[index] for index in indices]
            stages = torch.tensor([seat.stage for seat in seats], device=self.best.average.device)
            section = slice(start, start + len(seats))
            pieces = row_scores(self.learner, stages, self.setting.feed, fold, section)
            scores, shares = (torch.cat(parts, -1) for parts in zip(*pieces, strict=True))
            for seat, own in zip(seats, scores, strict=True) if step == 0 else ():
                seat.opening = own.clone()
            cover = torch.stack([seat.opening for seat in seats]) + math.log(self.cover)
            merits = cover.logaddexp(scores + math.log(1 - self.cover)) @ shares
            results = zip(indices, seats, (scores @ shares).tolist(), merits.tolist(), strict=True)
            for row, (index, seat, score, merit) in enumerate(results, start):
                if seat.stopping.judge(step, merit):
                    seat.score, seat.merit = score, merit
                    self.best.average[index] = self.learner.average[row]
                elif not score > seat.score - recipe.FALL:
                    self.learner.restore(row, self.best.average[index])
            start = section.stop
        self._play_on([index for index in self.playing if self.seats[index].stopping.clock < 1])

    def _play_on(self, indices: list[int]) -> None:
        if 0 < len(indices) < len(self.playing):
            mask = [index in indices for index in self.playing]
            self.learner.keep(torch.tensor(mask, device=self.best.average.device))
        self.playing = indices
