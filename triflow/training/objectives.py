"""What the layers learn from."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.flow.layers import Layers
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

    def __init__(self, setting: Setting) -> None:
        self.setting, self.stages = setting, setting.lineup.stages
        self.rows = setting.feed.training.effective_count
        self.scarcity = recipe.scarcity(self.rows, sum(setting.feed.training.widths))
        self.stopping_rule = recipe.rule_alone(self.scarcity)

    @abstractmethod
    def game(self) -> Game:
        """That of the stages that still train."""

    def batches(self, steps: range) -> Iterable[Batches]:
        """The generator's, for these steps."""
        return self.setting.real_batches(steps)

    def scores(self, validate: Callable[[Average], Scores]) -> Scores:
        return validate(self.generator)

    def note_best(self) -> None:  # noqa: B027
        """Called when the generator's state is kept, for what must be kept with it."""

    def with_prior(self, layers: Layers) -> Learner:
        """A learner that meets the real rows."""
        mixed = self.setting.flow.coordinates.mixed
        lasso, pace = recipe.table_factors(self.scarcity) if mixed else (1, 1)
        pace *= recipe.pace(self.scarcity)
        learner = Learner(layers, self.rows, recipe.stride(self.scarcity), pace)
        learner.lassos *= lasso
        return learner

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
        self.generator = self.with_prior(setting.lineup.layers)
        self.learners, self.dropout = [self.generator], recipe.dropout(self.scarcity)

    def game(self) -> Game:
        return StageGame(self.stages, Player(self.generator, likelihood=1, dropout=self.dropout))


class Duels(Objective):
    """Each layer plays against one critic layer, on real prefixes.

    Both learn from the game alone, and only the critic has a prior. Under the hybrid objective,
    both have a prior and maximise the likelihood too.
    """

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        layers, dropout = setting.lineup.layers, recipe.dropout(self.scarcity)
        self.critic = self.with_prior(copy.deepcopy(layers))
        if setting.task.objective == "hybrid":
            self.generator = self.with_prior(layers)
            # Near the optimum the Jensen-Shannon divergence is a quarter of Kullback-Leibler's.
            self.players = (
                Player(self.generator, 4, 1),
                Player(self.critic, recipe.CRITIC_GAIN / 2, 1 / 2, dropout),
            )
        else:
            pace = recipe.GENERATOR_PACE * self.critic.pace
            self.generator = Learner(layers, None, recipe.GENERATOR_STRIDE, pace, self.critic)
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
