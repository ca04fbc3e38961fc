"""The one training loop."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.flow.history import History, StageHistory
from triflow.training.feed import Feed
from triflow.training.objectives import OBJECTIVES
from triflow.training.settings import Settings
from triflow.training.stages import bind_to_matrix, from_matrix, select_stages, to_matrix

_WARM_UP_STEPS = 30
_SLOWEST_AVERAGING = 0.01
# A stage that has not improved for this share of the budget runs through the rest of it faster.
_PATIENCE = 0.15
_HURRY = 6.0


class Block:
    """Stages that train together, and share nothing but their batches of rows.

    Each stage has its own clock, which runs from 0 to 1 while its learning rate falls to zero.
    What is validated and kept is a moving average of the generator's weights. Finished stages
    leave the batch.
    """

    def __init__(
        self, flow: TriangularFlow, stages: list[int], feed: Feed, settings: Settings
    ) -> None:
        self.flow, self.feed, self.settings = flow, feed, settings
        self.stages = torch.tensor(stages, device=flow.device)
        self.records = [StageHistory(flow.order[stage]) for stage in stages]
        self.objective = OBJECTIVES[settings.objective](
            select_stages(flow.layers, self.stages), 1 / feed.effective_rows
        )
        self.averaged = select_stages(flow.layers, self.stages)
        self.average = bind_to_matrix(self.averaged)
        self.best = to_matrix(list(self.averaged.parameters()))
        self.clocks = torch.zeros(len(stages), dtype=torch.float64)
        self.active = list(range(len(stages)))  # places in stages, records, best and clocks
        self.step = 0

    def run(self, history: History, report: Callable[[float], None]) -> None:
        """Train to the end. However the run ends, the flow then holds each stage's best state."""
        noise = torch.Generator(self.flow.device)
        noise.manual_seed(int(torch.randint(2**62, (), generator=self.feed.generator)))
        batches = self.feed.batches(self.settings.batch_size)
        # Checks cost a few per cent of the training, and are frequent where rows are few.
        interval = max(self.feed.validation_rows * 8 // self.settings.batch_size, 10)
        interval = min(interval, math.ceil(self.settings.steps / 10))
        self._check([math.nan] * len(self.active))
        history.stages += self.records
        try:
            while self.active:
                stages, before = self.stages[self.active], float(self.clocks.sum())
                total = self.average.new_zeros(len(stages))
                schedule = self._advance_clocks(interval)
                for rates in schedule:
                    inputs, residuals = next(batches)
                    total += self._update(inputs, residuals[stages], rates, noise)
                self._check((total / len(schedule)).tolist())
                self._drop_finished()
                report(float(self.clocks.sum()) - before)
        finally:
            with torch.no_grad():
                for parameter, best in from_matrix(self.best, self.flow.layers):
                    parameter[self.stages] = best

    def _advance_clocks(self, steps: int) -> Tensor:
        """The learning rates ``(steps, stages, 1)`` of the next steps."""
        budget = self.settings.steps
        steps = min(steps, budget - self.step)
        waits = torch.tensor([self.step - self.records[place].best_step for place in self.active])
        paces = torch.where(waits > _PATIENCE * budget, _HURRY, 1.0).double() / budget
        ahead = torch.arange(steps + 1)[:, None]
        times = (self.clocks[self.active] + ahead * paces).clamp(max=1)
        self.clocks[self.active] = times[-1].where(times[-1] < 1 - 0.5 / budget, 1.0)
        warm_up = ((self.step + ahead[1:]) / _WARM_UP_STEPS).clamp(max=1)
        rates = self.settings.learning_rate * warm_up * (1 + (math.pi * times[:-1]).cos()) / 2
        return rates[..., None].to(self.average.dtype).to(self.average.device)

    def _update(
        self, inputs: Tensor, real: Tensor, rates: Tensor, noise: torch.Generator
    ) -> Tensor:
        """One step of every learner; returns the generator's loss."""
        losses = self.objective.losses(inputs, real, noise)
        torch.stack(losses).sum().backward()
        for learner in self.objective.learners:
            learner.step(rates)
        self.step += 1
        share = max(8 / (self.step + 8), _SLOWEST_AVERAGING)
        self.average.lerp_(self.objective.generator.values, share)
        return losses[0].detach()

    def _check(self, losses: list[float]) -> None:
        scores = self.feed.score(self.averaged, self.stages[self.active])
        scores = scores.nan_to_num(-math.inf, -math.inf, -math.inf).tolist()
        for row, place in enumerate(self.active):
            record = self.records[place]
            if record.validation and scores[row] > record.best_validation:
                self.best[place] = self.average[row]
            record.steps.append(self.step)
            record.validation.append(scores[row])
            record.generator_loss.append(losses[row])
        for learner in self.objective.learners:
            learner.flush_tiny_values()

    def _drop_finished(self) -> None:
        rows = [row for row, place in enumerate(self.active) if self.clocks[place] < 1]
        if 0 < len(rows) < len(self.active):
            kept = torch.tensor(rows, device=self.flow.device)
            for learner in self.objective.learners:
                learner.keep(kept)
            self.averaged = select_stages(self.averaged, kept)
            self.average = bind_to_matrix(self.averaged)
        self.active = [self.active[row] for row in rows]
