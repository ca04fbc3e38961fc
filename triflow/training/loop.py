"""The one training loop.

A *stage* is the training of one column's layer, and a ``Block`` trains several side by side. It
takes some steps, *checks* the result by scoring held-out rows, keeps each stage's best state, and
drops the stages that have ended. ``run.py`` makes a block for each task. The steps are those of a
game from ``objectives.py`` or ``committee.py``.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from triflow.adversarial.joint_game import Spliced
from triflow.adversarial.learners import Average
from triflow.flow import TriangularFlow
from triflow.flow.layers import Layers
from triflow.history import StageHistory
from triflow.training import checkpoints, fused, objectives, recipe
from triflow.training.committee import Committee
from triflow.training.embedding import EmbeddingLearner
from triflow.training.feed import Batches, Feed
from triflow.training.options import Task
from triflow.training.stopping import Stopping


class Block:
    """Trains the stages of one task, and writes their best states into the flow after each check.

    What is checked and kept is the moving average of the generator's weights. Stages are
    independent, unless a joint game, a penalty or an embedding *ties* them. Tied stages are judged
    by the sum of their scores, so they keep their states at the same step and end as one.

    Attributes:
        stages: The flow's stages that the block trains. A *place* is an index into them.
        generator: The learner of the layers that still train, at the places ``stopping.active``.
        best_critics: Each stage's lone critic, as it was beside the generator's best state.
        state_attributes: The names of the attributes that a checkpoint holds.
    """

    state_attributes: tuple[str, ...] = (
        *("step", "stopping", "game", "committee", "best_critics", "embedding"),
        *("draws", "noise"),
    )
    committee: Committee | None = None
    best_critics: Average | None = None
    embedding: EmbeddingLearner | None = None

    def __init__(self, flow: TriangularFlow, task: Task, feed: Feed, seed: int) -> None:
        self.flow = flow
        self.task = task
        self.feed = feed
        self.step = 0
        self.stages = torch.tensor(task.stages, device=flow.device)
        # The noise of the steps is drawn on the flow's device, and all else on the CPU.
        self.draws = torch.Generator().manual_seed(seed)
        self.noise = torch.Generator(flow.device).manual_seed(seed + 1)

        layers = flow.layers.select(self.stages)
        start = Average(copy.deepcopy(layers))
        if task.restart:
            layers.networks.reset(self.draws)
            layers.start_from(feed.starting_quantiles(self.stages))
        rule = self._set_up_game(layers)

        self.opening_scores, merits = self._check(start, torch.arange(len(self.stages)))
        self.stopping = Stopping(start, merits, task.steps, rule, feed.effective_held_out_rows)
        if task.restart:
            # The restarted layers stall when they stop improving, not while the old ones lead.
            self.stopping.peaks.fill_(-math.inf)

    def run(self, records: Sequence[StageHistory]) -> Iterator[list[Any]]:
        """Train to the end. After each check, yield the columns whose stages have just ended."""
        if self.step == 0:
            for record, score in zip(records, self.opening_scores.tolist(), strict=True):
                record.add(0, score, math.nan, kept=True)

        interval = self._steps_between_checks()
        while not self.has_ended:
            places = self.stopping.active
            steps = range(self.step, min(self.step + interval, self.task.steps))
            losses = self._advance(steps)
            self.step = steps.stop

            scores, merits = self._check(self.generator, places)
            improved = self.stopping.judge(self.step, merits, self.generator)
            if self.best_critics:
                _, critics = self.game.learners
                self.best_critics.average[places[improved]] = critics.average[improved]
            if self.embedding and improved.any():
                self.embedding.publish(self.flow)
            self.publish()

            entries = (tensor.tolist() for tensor in (places, scores, losses, improved))
            for place, score, loss, kept in zip(*entries, strict=True):
                records[place].add(len(steps), score, loss, kept)

            going_on = self.stopping.clocks < 1
            self._keep(going_on)
            if self._is_renewal_due(steps):
                self._renew_rows()
            yield [records[place].column for place in places[~going_on]]

    @property
    def has_ended(self) -> bool:
        return not len(self.stopping.active)

    def finished_critics(self) -> Average:
        """Give the layers that a last phase plays against, listed member by member.

        A lone critic is joined by a copy of the generator, which has averaged out its noise.
        """
        if self.committee:
            return self.committee.stopping.best
        members = Average(self.flow.layers.select(self.stages.repeat(2)))
        if self.best_critics:
            members.average[: len(self.stages)] = self.best_critics.average
        return members

    @torch.no_grad()
    def publish(self) -> None:
        """Write the best states into the flow."""
        best = self.stopping.best.averaged.parameters()
        for parameter, weights in zip(self.flow.layers.parameters(), best, strict=True):
            parameter[self.stages] = weights

    def resume(self, state: dict[str, Any]) -> None:
        """Restore a checkpoint's state. Stages that had ended are dropped first, to match it."""
        self._keep(torch.isin(self.stopping.active, state["stopping"]["active"]))
        if self.committee:
            self.committee.keep_members(state["committee"]["stopping"]["active"])
        checkpoints.restore(self, state)

    def _set_up_game(self, layers: Layers) -> recipe.StoppingRule:
        """Choose the layers' game, with any embedding and penalty, and give its stopping rule."""
        flow, task, feed = self.flow, self.task, self.feed
        rule = recipe.rule_without_committee(feed.scarcity)
        if task.joint:
            self.game = objectives.joint_game(flow, task, self.stages, layers, self.draws)
        elif task.objective == "adversarial" and not feed.has_items and feed.folds.critics > 1:
            self.committee = Committee(flow, task, feed, self.stages, layers, self.draws)
            self.game, rule = self.committee.generator_game, self.committee.generator_rule
        else:
            self.game = objectives.stage_game(task.objective, feed, self.stages, layers)
            if task.last_steps and self.game.learners[1:]:
                self.best_critics = Average(flow.layers.select(self.stages))
        self.generator = self.game.learners[0]

        if feed.has_items:
            self.embedding = EmbeddingLearner(flow, feed.training, self.game, self.draws)
            self.game.embedding = self.embedding
        if task.penalty:
            penalised = self.embedding.flow if self.embedding else flow.marginal(flow.features)
            self.spliced = Spliced(penalised, self.stages)
            self.game.penalty = lambda: self._penalty(self.generator.layers, self.draws)
        return rule

    def _advance(self, steps: range) -> Tensor:
        """Take these steps, and give the generator's mean loss in each active stage."""
        batches: Iterable[Batches] = self.feed.batches(self.task, len(steps), self.draws)
        if self.committee:
            batches = list(batches)
            self.committee.train(batches, steps, self.stopping.active, self.noise)
            # The generator's gradient has little noise, so a part of each batch serves it.
            size = math.ceil(recipe.OPPONENT_ROWS * self.task.batch_size)
            batches = [Batches(pool, places[:, :size].contiguous()) for pool, places in batches]
        rates = self.stopping.next_rates(self.task.learning_rate, steps)
        return fused.play(self.game, batches, rates, self.noise)

    @torch.no_grad()
    def _check(self, layers: Average, places: Tensor) -> tuple[Tensor, Tensor]:
        """Give the held-out scores of the layers at these places, and their merits.

        The best state is chosen by the merit. For an independent stage that is its score. Tied
        stages share one merit: the sum of their scores, less any penalty.
        """
        if self.committee and not self.feed.validation:
            return self.committee.best_results(places)

        held_out = self.feed.held_out()
        if self.embedding:
            held_out = self.embedding.embed_held_out(held_out, self.feed.validation)
        scores = fused.mean_scores(layers, self.stages[places], held_out)
        if not (self.task.joint or self.task.penalty or self.embedding):
            return scores, scores

        merit = scores.sum()
        if self.task.penalty:  # By scores alone, a state from before the penalty acted could win.
            merit -= float(self._penalty(layers.averaged, torch.Generator().manual_seed(0)))
        return scores, merit.expand_as(scores)

    def _is_renewal_due(self, steps: range) -> bool:
        # Layers that are still to begin would spoil the draws, so only a last block renews them.
        is_last = self.task.stages[-1] == self.flow.features - 1
        return bool(is_last and self.feed.completions and self.feed.completions.is_due(steps))

    def _renew_rows(self) -> None:
        """Draw the rows' unknown cells anew, and carry the merits over to those draws."""
        best, places = self.stopping.best, torch.arange(len(self.stages))
        _, before = self._check(best, places)
        self.feed.renew()
        if self.committee:
            self.committee.rescore()
        _, after = self._check(best, places)
        self.stopping.shift(after - before)

    def _penalty(self, layers: Layers, generator: torch.Generator) -> Tensor:
        penalty: Any = self.task.penalty
        return self.spliced.evaluate(lambda flow: penalty(flow, generator), layers)

    def _steps_between_checks(self) -> int:
        """Space the checks so that they cost little beside the steps, and yet are not too few."""
        feed, task = self.feed, self.task
        rows = len(feed.validation) if feed.validation else feed.folds.share * len(feed.training)
        cheap_interval = int(rows * recipe.ROWS_BETWEEN_CHECKS / task.batch_size)
        longest_interval = math.ceil(task.steps / recipe.FEWEST_CHECKS)
        return min(max(cheap_interval, recipe.FEWEST_STEPS_BETWEEN_CHECKS), longest_interval)

    def _keep(self, going_on: Tensor) -> None:
        if not going_on.all():
            self.stopping.keep(going_on)
            self.game.keep(going_on.to(self.flow.device))
