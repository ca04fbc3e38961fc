"""The stage games against a committee of critics, which makes the most of few rows."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from triflow.training import recipe
from triflow.training.critics import Critics
from triflow.training.feed import Batches
from triflow.training.games import Game, Player, StageGame
from triflow.training.objectives import Objective, Setting
from triflow.training.optimizer import Average, Learner
from triflow.training.prefixes import Prefixes
from triflow.training.validation import Scores


class Committee(Objective):
    """The generator's discriminator has the mean density of the critics' best states.

    The critics play on real rows. The generator plays on prefixes, most of which the flow draws.
    """

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.critics, self.prefixes = Critics(setting), Prefixes(setting)
        self.stopping_rule = self.critics.rules[1]
        self.generator = Learner(
            setting.lineup.layers, None, recipe.COMMITTEE_STRIDE, recipe.COMMITTEE_PACE
        )
        self.learners = [self.generator]

    def game(self) -> Game:
        seats = torch.arange(len(self.critics.seats)).view(self.critics.count, -1)
        players = Player(self.generator, game=1), Player(self.critics.best)
        return StageGame(self.stages, *players, seats)

    def batches(self, steps: range) -> Iterable[Batches]:
        """The critics take their steps first."""
        if self.critics.playing:
            self.critics.play(self.generator, self.stages, steps)
        return [self.prefixes.batches(steps)]

    def scores(self, validate: Callable[[Average], Scores]) -> Scores:
        """Without validation rows, the critics' own scores stand in."""
        scores, merits = self.critics.means()
        if not self.setting.feed.validation:
            return Scores(scores, merits)
        return validate(self.generator)._replace(of_critics=merits)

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
