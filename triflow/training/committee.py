"""The stage games against a committee of critics, which makes the most of few rows.

Each member leaves out one fold of the rows, plays on the rest, and stops on that fold. The
generator's discriminator has the mean density of the members' best states. Between two checks, the
loop first trains the members and then the generator, which is their opponent. It learns most of
what they know later, in ``last_phase``.
"""

import copy
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from triflow.adversarial.critics import LayerCritics
from triflow.adversarial.learners import Average, Learner
from triflow.adversarial.stage_game import CriticsGame, Player, StageGame
from triflow.flow import TriangularFlow
from triflow.flow.layers import Layers
from triflow.training import fused, recipe
from triflow.training.feed import Batches, Feed
from triflow.training.options import Task
from triflow.training.stopping import Stopping


class Committee:
    """The critics of a block's stages. Their layers are one batch, listed member by member.

    A *place* is an index into the block's ``stages``.

    Attributes:
        grid: ``(members, stages)``: each layer's number in that batch. For two members and three
            stages it is ``[[0, 1, 2], [3, 4, 5]]``.
        generator_game: The game that the generator plays against the members' best states.
        generator_rule: The generator's stopping rule.
        start_scores: For each fold, the log-likelihoods ``(stages, n)`` of its rows at the start.
        teachers: The members' best states, for the stages whose generator still trains.
        scores: For each layer, the score on its fold of its best state.
        merits: What that state was chosen by: the score of its law mixed with the starting law.
    """

    state_attributes = ("learner", "stopping", "start_scores", "scores", "merits")

    def __init__(
        self,
        flow: TriangularFlow,
        task: Task,
        feed: Feed,
        stages: Tensor,
        layers: Layers,
        draws: torch.Generator,
    ) -> None:
        self.task = task
        self.feed = feed
        size = feed.folds.critics
        numbers = torch.arange(size * len(stages))
        self.grid = numbers.view(size, -1)
        self.stages = stages
        start = layers.select(numbers % len(stages))

        # The members learn from the rows outside their folds.
        fold_rows = feed.effective_rows * feed.folds.share
        rows = feed.effective_rows - fold_rows
        scarcity = recipe.scarcity(rows, flow.features + flow.context)
        self.learner = _members(copy.deepcopy(start), size, rows, draws)
        dropout = recipe.COMMITTEE_DROPOUT * scarcity
        # A member's loss is a mean over rows of which it leaves some out, and this makes up for it.
        gain = recipe.CRITIC_GAIN / (1 - feed.folds.share)
        self.player = Player(self.learner, gain, dropout=dropout)

        # Each member stops early by its score on its fold.
        self.start = Average(layers.select(numbers[: len(stages)]))
        self.start_scores = self._score_start()
        self.scores, self.merits = self._score_folds(self.learner, numbers)
        member_rule, self.generator_rule = recipe.committee_rules(scarcity, flow.features)
        self.stopping = Stopping(Average(start), self.merits, task.steps, member_rule, fold_rows)

        # The generator learns from their best states, and has no prior.
        self.generator = Learner(layers, None, recipe.COMMITTEE_STEP_LENGTH, recipe.FOLLOWER_RATE)
        self.teachers = Average(copy.deepcopy(start))
        playing = torch.ones_like(self.grid, dtype=torch.bool, device=flow.device)
        critic = LayerCritics(self.teachers, playing)
        self.generator_game = StageGame(stages, Player(self.generator, game=1), critic)

    def train(
        self, batches: Iterable[Batches], steps: range, places: Tensor, noise: torch.Generator
    ) -> None:
        """Let the members take these steps, for the stages at these places in the block."""
        grid = self.grid[:, places]
        stopping = self.stopping
        self.keep_members(grid)  # Members stop when their stage's generator has ended.
        if len(stopping.active):
            playing = torch.isin(grid, stopping.active).to(self.stages.device)
            critic = LayerCritics(self.learner, playing)
            game = CriticsGame(self.generator_game.stages, self.generator, critic, self.player)
            fused.play(game, batches, stopping.next_rates(self.task.learning_rate, steps), noise)
            self._judge(steps.stop)
            self.keep_members(stopping.active[stopping.clocks < 1])
        self.teachers.average.copy_(stopping.best.average[grid.flatten()])

    def best_results(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Give the members' mean score and mean merit, for the stages at these places."""
        numbers = self.grid[:, places]
        return self.scores[numbers].mean(0), self.merits[numbers].mean(0)

    def rescore(self) -> None:
        """Score the members' best states again, after the rows' unknown cells have been redrawn."""
        self.start_scores = self._score_start()
        self.scores, merits = self._score_folds(self.stopping.best, self.grid.flatten())
        self.stopping.shift(merits - self.merits)
        self.merits = merits

    def keep_members(self, layers: Tensor) -> None:
        """Stop all layers but those with these numbers."""
        going_on = torch.isin(self.stopping.active, layers)
        if not going_on.all():
            self.stopping.keep(going_on)
            self.learner.keep(going_on.to(self.stages.device))

    def _judge(self, step: int) -> None:
        """Score the active layers on their folds, and keep their best states."""
        active = self.stopping.active
        scores, merits = self._score_folds(self.learner, active)
        improved = self.stopping.judge(step, merits, self.learner)
        numbers = active[improved]
        self.scores[numbers] = scores[improved]
        self.merits[numbers] = merits[improved]

    def _score_start(self) -> list[Tensor]:
        folds = map(self.feed.held_out, range(len(self.grid)))
        by_fold = (fused.row_scores(self.start, self.stages, pieces) for pieces in folds)
        return [torch.cat([scores for scores, _ in pieces], -1) for pieces in by_fold]

    def _score_folds(self, members: Average, active: Tensor) -> Tensor:
        """Score each active layer on its fold, and stack the scores and merits ``(2, layers)``.

        ``active`` has the numbers of the layers that ``members`` still holds.
        """
        results = []
        first = 0  # The layers of each fold lie together.
        for fold, numbers in enumerate(self.grid):
            is_active = torch.isin(numbers, active)
            layers = slice(first, first + int(is_active.sum()))
            if layers.stop == first:  # This member has stopped in all stages.
                continue
            stages = self.stages[is_active]
            pieces = fused.row_scores(members, stages, self.feed.held_out(fold), layers)
            scores, shares = (torch.cat(tensors, -1) for tensors in zip(*pieces, strict=True))
            from_start = self.start_scores[fold][is_active] + math.log(recipe.START_WEIGHT)
            merits = from_start.logaddexp(scores + math.log(1 - recipe.START_WEIGHT))
            results.append(torch.stack([scores @ shares, merits @ shares]))
            first = layers.stop
        return torch.cat(results, 1).double().cpu()


def _members(layers: Layers, size: int, rows: float, draws: torch.Generator) -> Learner:
    """Make the members' learner. They differ in their starting weights and in their lassos."""
    if layers.is_untrained:
        layers.networks.redraw(draws)
    learner = Learner(layers, rows, recipe.COMMITTEE_STEP_LENGTH)
    by_member = learner.lassos.view(size, -1)
    by_member *= by_member.new_tensor(np.geomspace(*recipe.CRITIC_LASSOS, size))[:, None]
    return learner
