"""The one training loop."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.history import StageHistory
from triflow.training import recipe
from triflow.training.committee import Committee
from triflow.training.prefixes import Prefixes
from triflow.training.feed import Batch, Feed, derive_seed
from triflow.training.joint import JointGame
from triflow.training.lineup import Lineup
from triflow.training.objectives import OBJECTIVES
from triflow.training.optimizer import Learner
from triflow.training.schedules import Task
from triflow.training.stopping import Stopping, rates_of
from triflow.training.validation import BestStates, Penalty, Scores, validate


class Block:
    """Takes the steps of stages that train side by side. A finished stage leaves the batch.

    What is validated and kept is the generator's moving average.
    """

    def __init__(
        self, flow: TriangularFlow, task: Task, feed: Feed, penalty: Penalty | None, seed: int
    ) -> None:
        self.task, self.feed, self.penalty, self.seed, self.step = task, feed, penalty, seed, 0
        self.draws = torch.Generator().manual_seed(derive_seed(seed))
        self.noise = torch.Generator(flow.device).manual_seed(derive_seed(seed) + 1)
        self.lineup = lineup = Lineup(flow, task, task.game is not None or penalty is not None)
        self.active = list(range(len(lineup.stages)))  # the places that still train
        self.flow, self.best, self.committee = flow, BestStates(lineup), None
        if feed.validation:
            self.opening = validate(lineup.layers, lineup, self.active, feed, penalty)
        if task.restart:
            lineup.restart(feed, self.draws)
        rows = feed.training.effective_count
        self.prefixes = Prefixes(flow, feed, round(task.batch_size * recipe.GB))
        self.objective: Any
        if task.game:
            columns = sorted(flow.order[: len(self.active)])
            self.objective = JointGame(lineup.live, task.game, columns, self.draws)
        elif task.objective == "adversarial" and feed.folds.count > 1:
            self.objective = self.committee = Committee(lineup.layers, lineup.stages, feed, task, self.draws)
        else:
            self.objective = OBJECTIVES[task.objective](lineup.layers, rows)
        margin = recipe.EVIDENCE / feed.validation.effective_count if feed.validation else 1e-9
        own = (recipe.TAUGHT_PATIENCE, recipe.TAUGHT_HURRY) if self.committee else (recipe.PATIENCE, recipe.HURRY)
        self.stoppings = [Stopping(task.steps, margin, *own) for _ in self.active]
        self.generator = self.objective.generator
        if not feed.validation:
            self.opening = self._validate()
        self.staged_learners = [one for one in self.objective.learners if isinstance(one, Learner)]

    def _validate(self) -> Scores:
        if self.committee and not self.feed.validation:
            return Scores(*[self.committee.validation] * 2)
        return validate(self.generator.averaged, self.lineup, self.active, self.feed, self.penalty)

    def run(self, records: Mapping[int, StageHistory]) -> Iterator[list[int]]:
        """Train to the end. After each check, yield the stages that have just ended."""
        size, feed = self.task.batch_size, self.feed
        checked = len(feed.validation) if feed.validation else feed.folds.share * len(feed.training)
        interval = int(checked * recipe.ROWS_BETWEEN_CHECKS / size)
        interval = max(interval, recipe.FEWEST_STEPS_BETWEEN_CHECKS)
        interval = min(interval, math.ceil(self.task.steps / recipe.FEWEST_CHECKS))
        real = feed.batches(round(size * recipe.CRITIC_BATCH) if self.committee else size, self.seed, self.step)
        if self.step == 0:
            self._judge(records, 0, self.opening, [math.nan] * len(self.active))
        while self.active:
            stages = self.lineup.stages[self.active]
            schedule = self._next_rates(min(interval, self.task.steps - self.step))
            batches = real
            if self.committee:
                if self.committee.playing:
                    self.committee.play([next(real) for _ in schedule], self.step, self.noise)
                self.best.publish(self.flow)
                batches = self.prefixes.batches(self.step, self.draws)
            losses = [self._update(next(batches).of_stages(stages), rates) for rates in schedule]
            self._judge(records, len(schedule), self._validate(), torch.stack(losses).mean(0).tolist())
            for learner in self.staged_learners:
                learner.flush_tiny_values()
            going_on = [self.stoppings[place].clock < 1 for place in self.active]
            self._keep([place for place, going in zip(self.active, going_on, strict=True) if going])
            yield [
                s
                for s, going in zip(stages.tolist(), going_on, strict=True)
                if s in records and not going
            ]

    @property
    def progress(self) -> float:
        """How many stages' worth of training is done."""
        return len(self.task.stages) * sum(s.clock for s in self.stoppings) / len(self.stoppings)

    def state_dict(self) -> dict[str, Any]:
        """All that a new block needs to go on exactly as this one would."""
        return {
            "step": self.step,
            "active": self.active,
            "best": self.best.weights,
            "stoppings": [vars(stopping) for stopping in self.stoppings],
            "learners": [learner.state_dict() for learner in self.objective.learners],
            "random": [self.draws.get_state(), self.noise.get_state()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self._keep(state["active"])
        self.best.weights.copy_(state["best"])
        for stopping, saved in zip(self.stoppings, state["stoppings"], strict=True):
            vars(stopping).update(saved)
        for learner, saved in zip(self.objective.learners, state["learners"], strict=True):
            learner.load_state_dict(saved)
        for generator, saved in zip((self.draws, self.noise), state["random"], strict=True):
            generator.set_state(saved)

    def _next_rates(self, steps: int) -> Tensor:
        """The learning rates ``(steps, stages, 1)`` of the next steps."""
        rates = rates_of([self.stoppings[p] for p in self.active], self.task, self.step, steps)
        return rates.to(self.best.weights) * self.lineup.trained[self.active, None]

    def _update(self, batch: Batch, rates: Tensor) -> Tensor:
        """One step of every learner; returns the generator's loss."""
        losses = self.objective.losses(batch, self.noise)
        totals = [loss.sum() for loss in losses]
        if self.penalty:
            totals[0] = totals[0] + self.penalty(self.lineup.live, self.draws)
        for total, learner in zip(totals, self.objective.learners, strict=True):
            total.backward(inputs=learner.parameters(), retain_graph=True)
        for learner in self.objective.learners:
            learner.step(rates)
        self.step += 1
        return losses[0].detach().expand(len(self.active))

    def _judge(
        self,
        records: Mapping[int, StageHistory],
        steps_taken: int,
        scores: Scores,
        losses: list[float],
    ) -> None:
        stoppings = [self.stoppings[place] for place in self.active]
        kept = [
            s.judge(self.step, merit) for s, merit in zip(stoppings, scores.merits, strict=True)
        ]
        if steps_taken:
            # One assignment, so that Ctrl-C cannot leave tied stages at different states.
            rows = [row for row, keep in enumerate(kept) if keep]
            self.best.weights[[self.active[row] for row in rows]] = self.generator.average[rows]
        elif self.task.restart:  # the new layer has not stalled just because the old one is ahead
            for stopping in stoppings:
                stopping.peak = -math.inf
        for row, stage in enumerate(self.lineup.stages[self.active].tolist()):
            if stage in records:
                records[stage].add(steps_taken, scores.scores[row], losses[row], kept[row])

    def _keep(self, places: list[int]) -> None:
        if 0 < len(places) < len(self.active):
            rows = torch.isin(torch.tensor(self.active), torch.tensor(places))
            for learner in [self.committee] if self.committee else self.staged_learners:
                learner.keep(rows.to(self.lineup.stages.device))
        self.active = places
