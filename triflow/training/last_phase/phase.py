"""The block of the last phase: the generator alone learns, through a discriminator that is fixed.

While the critics learn, the generator only trails them, and only on real rows. Here it catches up,
learns from the guests too, and meets new prefixes and far ones.
"""

from dataclasses import replace

import torch
from torch import Tensor

from triflow.adversarial.games import StepNoise
from triflow.adversarial.learners import Average, Learner
from triflow.adversarial.stage_game import Player, StageGame
from triflow.flow import TriangularFlow
from triflow.flow.layers import Layers
from triflow.training import fused, recipe
from triflow.training.feed import Batches, Feed
from triflow.training.last_phase.prefixes import Prefixes
from triflow.training.last_phase.seating import Seating
from triflow.training.loop import Block
from triflow.training.options import Task


class LastPhase(Block):
    """Trains a task's stages against these ``critics``, which its first block has left.

    Only the stages in which the critics know more than the generator play, and all to the end.
    Without validation rows, the newest state is kept.
    """

    state_attributes = (*Block.state_attributes, "prefixes")

    def __init__(
        self, flow: TriangularFlow, task: Task, feed: Feed, seed: int, critics: Average
    ) -> None:
        self.seating = Seating(feed, task.stages, critics)
        steps = task.last_steps
        batch_size = recipe.last_batch_size(
            task.batch_size, feed.folds.critics, flow.features, flow.context
        )
        last = replace(task, steps=steps, last_steps=0, batch_size=batch_size, restart=False)
        super().__init__(flow, replace(last, stages=tuple(self.seating.stages)), feed, seed)

        self.prefixes = Prefixes(flow, feed, self.seating.rows.numbers, seed)
        self.pool_size, self.pool_steps = recipe.pool_plan(steps, batch_size, self._row_size)
        self._pool_number = -1

    @property
    def _row_size(self) -> int:
        """The numbers that a row of a pool takes."""
        outputs = self.flow.layers.networks.shape[-1]
        return self.feed.row_size + outputs * int(self.seating.sits.sum())

    def _set_up_game(self, layers: Layers) -> recipe.StoppingRule:
        panel = self.seating.panel()
        rate_factor = recipe.FOLLOWER_RATE * recipe.rate_for_many(self.feed.effective_rows)
        self.generator = Learner(layers, None, recipe.COMMITTEE_STEP_LENGTH, rate_factor)
        player = Player(self.generator, game=1)
        self.game = _GameWithFarDraws(self.stages, player, panel)
        return recipe.NEVER_STALLS

    def _advance(self, steps: range) -> Tensor:
        number = steps.start // self.pool_steps
        if number != self._pool_number:
            self._pool = self.seating.tabulated(self.prefixes.draw(self.pool_size, number))
            self._pool_number = number
        size = self.task.batch_size
        places = torch.arange(steps.start * size, steps.stop * size, device=self.flow.device)
        batches = Batches(self._pool, places.view(-1, size) % self.pool_size)
        rates = self.stopping.next_rates(self.task.learning_rate, steps)
        return fused.play(self.game, [batches], rates, self.noise)

    def _check(self, layers: Average, places: Tensor) -> tuple[Tensor, Tensor]:
        """Give the scores and the merits, which add what the far tails have gained so far.

        Held-out rows cannot see that gain. A stage that an earlier run has finished has had it.
        """
        scores = self.seating.scores
        if self.feed.validation:
            scores, _ = super()._check(layers, places)
        stretch, order = self.flow.coordinates.margins.stretch, self.flow.order
        is_new = torch.tensor([not stretch.is_matched(order[stage]) for stage in self.task.stages])
        return scores, scores + self.seating.worth_of_tails * is_new * self.step / self.task.steps

    def _is_renewal_due(self, steps: range) -> bool:
        return False  # No player learns from the rows any more.


class _GameWithFarDraws(StageGame):
    """A game in which both players draw far into their tails, in some of the rows.

    A draw has no pull where the players agree, so that moves no equilibrium. But without it, the
    generator would keep whatever tails it had beyond the reach of plain draws.
    """

    def draw_noise(self, steps: int, rows: int, generator: torch.Generator) -> StepNoise:
        noise = super().draw_noise(steps, rows, generator)
        _, log_odds = noise.draws.unbind(2)
        log_odds[..., : int(recipe.FAR_DRAWS * rows)] *= recipe.FAR_DRAW_FACTOR
        return noise

    def keep(self, stages: Tensor) -> None:
        """Do nothing, as all of its stages end at the same step."""
