"""What the layers learn from."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.training import fused, recipe
from triflow.training.feed import Batches, Feed
from triflow.training.games import Game, Player, StageGame
from triflow.training.lineup import Lineup
from triflow.training.optimizer import Average, Learner, ModuleLearner
from triflow.training.schedules import Task
from triflow.training.validation import Scores


class Setting(NamedTuple):
    """What a block gives its objective. ``draws`` is on the CPU, and ``noise`` on the device."""

    flow: TriangularFlow
    lineup: Lineup
    feed: Feed
    task: Task
    seed: int
    draws: torch.Generator
    noise: torch.Generator

    def real_batches(self, steps: range) -> Iterable[Batches]:
        return self.feed.batches(self.task, self.seed, steps)

    def play(self, game: Game, batches: Iterable[Batches], rates: Tensor) -> Tensor:
        """A step for each row of the rates; gives the first learner's mean loss in each stage."""
        total, done = rates.new_zeros(rates.shape[1]), 0
        for own in batches:
            total += fused.play(game, own, rates[done : done + len(own.places)], self.noise)
            done += len(own.places)
        return total / done


class Objective(ABC):
    """The learners of a block, of which the generator is the first, and the game that they play."""

    generator: Learner
    learners: Sequence[Learner | ModuleLearner]
    stopping_rule: recipe.StoppingRule

    def __init__(self, setting: Setting) -> None:
        self.setting, self.stages = setting, setting.lineup.stages
        self.stopping_rule = recipe.ALONE

    @abstractmethod
    def game(self) -> Game:
        """That of the stages that still train."""

    def batches(self, steps: range) -> Iterable[Batches]:
        """The generator's, for these steps."""
        return self.setting.real_batches(steps)

    def scores(self, validate: Callable[[Average], Scores]) -> Scores:
        return validate(self.generator)

    def keep(self, stages: Tensor) -> None:
        """Drop the stages that this mask leaves out."""
        self.stages = self.stages[stages]
        for learner in self.learners:
            if isinstance(learner, Learner):
                learner.keep(stages)

    def state_dict(self) -> dict[str, Any]:
        return {"learners": [learner.state_dict() for learner in self.learners]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for learner, saved in zip(self.learners, state["learners"], strict=True):
            learner.load_state_dict(saved)


class Likelihood(Objective):
    """The generator maximises the likelihood of the real rows."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        rows, scarcity = _rows_and_scarcity(setting.feed)
        self.generator = Learner(setting.lineup.layers, rows, recipe.stride(scarcity))
        self.learners, self.dropout = [self.generator], recipe.DROPOUT * scarcity

    def game(self) -> Game:
        return StageGame(self.stages, Player(self.generator, likelihood=1, dropout=self.dropout))


class Duels(Objective):
    """Each layer plays against one critic layer, on real prefixes.

    Both learn from the game alone, and only the critic has a prior. With ``hybrid``, both have a
    prior and maximise the likelihood too.
    """

    def __init__(self, setting: Setting, hybrid: bool = False) -> None:
        super().__init__(setting)
        layers, (rows, scarcity) = setting.lineup.layers, _rows_and_scarcity(setting.feed)
        stride, dropout = recipe.stride(scarcity), recipe.DROPOUT * scarcity
        self.critic = Learner(copy.deepcopy(layers), rows, stride)
        if hybrid:
            self.generator = Learner(layers, rows, stride)
            # Near the optimum the Jensen-Shannon divergence is a quarter of Kullback-Leibler's.
            self.players = (
                Player(self.generator, 4, 1),
                Player(self.critic, recipe.CRITIC_GAIN / 2, 1 / 2, dropout),
            )
        else:
            stride = recipe.GENERATOR_STRIDE
            self.generator = Learner(layers, None, stride, recipe.GENERATOR_PACE, self.critic)
            self.players = (
                Player(self.generator, 1),
                Player(self.critic, recipe.CRITIC_GAIN, dropout=dropout),
            )
        self.learners = [self.generator, self.critic]

    def game(self) -> Game:
        return StageGame(self.stages, *self.players, torch.arange(len(self.stages))[None])

    def scores(self, validate: Callable[[Average], Scores]) -> Scores:
        """A generator can swing for a while. As long as its critic gains, it has not stalled."""
        own = validate(self.generator)
        if self.setting.lineup.tied:
            return own
        return own._replace(of_critics=validate(self.critic).merits)


def _rows_and_scarcity(feed: Feed) -> tuple[float, float]:
    rows = feed.training.effective_count
    return rows, recipe.scarcity(rows, sum(feed.training.widths))


OBJECTIVES: dict[str, Callable[[Setting], Objective]] = {
    "adversarial": Duels,
    "likelihood": Likelihood,
    "hybrid": partial(Duels, hybrid=True),
}
