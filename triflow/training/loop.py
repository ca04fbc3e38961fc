"""The one training loop."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.flow.history import History
from triflow.flow.layers import Layers
from triflow.training.feed import Batch, Feed
from triflow.training.joint import Joint, JointGame
from triflow.training.objectives import OBJECTIVES
from triflow.training.optimizer import Learner
from triflow.training.settings import Settings
from triflow.training.stages import from_matrix, select_stages
from triflow.training.stopping import Stopping

_WARM_UP_STEPS = 30


class Block:
    """Stages that train together. What is validated and kept is the generator's moving average.

    They share nothing but their batches of rows, and a finished stage leaves the batch. A joint
    game or a penalty ties them together instead: they are then judged by their sum, and end as one.
    """

    def __init__(
        self,
        flow: TriangularFlow,
        stages: list[int],
        joint: Joint | None,
        feed: Feed,
        settings: Settings,
    ) -> None:
        self.flow, self.feed, self.settings = flow, feed, settings
        self.stages = torch.tensor(stages, device=flow.device)
        layers = select_stages(flow.layers, self.stages)
        self.tied = joint is not None or settings.penalty is not None
        self.live = self._flow_around(layers) if self.tied else flow
        self.objective = (
            JointGame(self.live, joint, feed.generator)
            if joint
            else OBJECTIVES[settings.objective](layers, feed.training.effective_count)
        )
        self.generator = self.objective.generator
        self.staged_learners = [one for one in self.objective.learners if isinstance(one, Learner)]
        self.best = self.generator.average.clone()
        self.active = list(range(len(stages)))  # places in stages, best, records and stoppings
        validation_rows = feed.validation.effective_count
        self.stoppings = [Stopping(settings.steps, validation_rows) for _ in stages]
        self.step = 0

    def run(self, history: History, report: Callable[[float], None]) -> None:
        """Train to the end. However the run ends, the flow then holds each stage's best state."""
        noise = torch.Generator(self.flow.device)
        noise.manual_seed(int(torch.randint(2**62, (), generator=self.feed.generator)))
        batches = self.feed.batches(self.settings.batch_size)
        # Checks cost a few per cent of the training, and are frequent where rows are few.
        interval = max(len(self.feed.validation) * 8 // self.settings.batch_size, 10)
        interval = min(interval, math.ceil(self.settings.steps / 10))
        order = self.flow.order
        self.records = [history.stage(order[stage]) for stage in self.stages.tolist()]
        try:
            self._check(0, [math.nan] * len(self.active))
            while self.active:
                stages, before = self.stages[self.active], self._progress()
                total = self.best.new_zeros(len(stages))
                schedule = self._next_rates(min(interval, self.settings.steps - self.step))
                for rates in schedule:
                    total += self._update(next(batches).of_stages(stages), rates, noise)
                self._check(len(schedule), (total / len(schedule)).tolist())
                self._drop_finished()
                report(self._progress() - before)
        finally:
            with torch.no_grad():
                for parameter, best in from_matrix(self.best, self.flow.layers):
                    parameter[self.stages] = best

    def _flow_around(self, layers: Layers) -> TriangularFlow:
        """A copy of the flow that uses these layers themselves, for what needs whole rows."""
        return copy.deepcopy(self.flow, {id(self.flow.layers): layers})

    def _progress(self) -> float:
        return sum(stopping.clock for stopping in self.stoppings)

    def _next_rates(self, steps: int) -> Tensor:
        """The learning rates ``(steps, stages, 1)`` of the next steps."""
        decay = torch.stack([self.stoppings[p].advance(self.step, steps) for p in self.active], 1)
        warm_up = ((self.step + 1 + torch.arange(steps)) / _WARM_UP_STEPS).clamp(max=1)
        rates = self.settings.learning_rate * warm_up[:, None] * decay
        return rates[..., None].to(self.best.dtype).to(self.best.device)

    def _update(self, batch: Batch, rates: Tensor, noise: torch.Generator) -> Tensor:
        """One step of every learner; returns the generator's loss."""
        losses = self.objective.losses(batch, noise)
        totals = [loss.sum() for loss in losses]
        if self.settings.penalty:
            totals[0] = totals[0] + self.settings.penalty(self.live, self.feed.generator)
        for total, learner in zip(totals, self.objective.learners, strict=True):
            total.backward(inputs=learner.parameters(), retain_graph=True)
        for learner in self.objective.learners:
            learner.step(rates)
        self.step += 1
        return losses[0].detach()

    def _check(self, steps_taken: int, losses: list[float]) -> None:
        measured = self.feed.score(self.generator.averaged, self.stages[self.active])
        scores = measured.nan_to_num(-math.inf, -math.inf, -math.inf).tolist()
        merits = [sum(scores) - self._averaged_penalty()] * len(scores) if self.tied else scores
        stoppings = [self.stoppings[place] for place in self.active]
        kept = [s.judge(self.step, merit) for s, merit in zip(stoppings, merits, strict=True)]
        # One assignment, so that Ctrl-C cannot leave tied stages at different states.
        rows = [row for row, keep in enumerate(kept) if keep]
        self.best[[self.active[row] for row in rows]] = self.generator.average[rows]
        for row, place in enumerate(self.active):
            self.records[place].add(steps_taken, scores[row], losses[row], kept[row])
        for learner in self.staged_learners:
            learner.flush_tiny_values()

    @torch.no_grad()
    def _averaged_penalty(self) -> float:
        """The penalty counts in the choice of a state, or the choice would undo it."""
        if self.settings.penalty is None:
            return 0.0
        averaged = self._flow_around(self.generator.averaged)
        return float(self.settings.penalty(averaged, torch.Generator().manual_seed(0)))

    def _drop_finished(self) -> None:
        rows = [row for row, place in enumerate(self.active) if self.stoppings[place].clock < 1]
        if 0 < len(rows) < len(self.active):
            for learner in self.staged_learners:
                learner.keep(torch.tensor(rows, device=self.flow.device))
        self.active = [self.active[row] for row in rows]
