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
from triflow.training.stages import from_matrix, select_stages

_WARM_UP_STEPS = 30
# A stage that has not improved for this share of the budget runs through the rest of it faster.
_PATIENCE = 0.15
_HURRY = 6.0
# To leave its start, a stage must gain this many nats on all validation rows together. On a few
# rows, one of many overfitted states would otherwise win by luck.
_EVIDENCE = 3.0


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
            select_stages(flow.layers, self.stages), feed.training.effective_count
        )
        self.generator = self.objective.generator
        self.best = self.generator.average.clone()
        self.clocks = torch.zeros(len(stages), dtype=torch.float64)
        self.active = list(range(len(stages)))  # places in stages, records, best and clocks
        self.step = 0

    def run(self, history: History, report: Callable[[float], None]) -> None:
        """Train to the end. However the run ends, the flow then holds each stage's best state."""
        noise = torch.Generator(self.flow.device)
        noise.manual_seed(int(torch.randint(2**62, (), generator=self.feed.generator)))
        batches = self.feed.batches(self.settings.batch_size)
        # Checks cost a few per cent of the training, and are frequent where rows are few.
        interval = max(len(self.feed.validation) * 8 // self.settings.batch_size, 10)
        interval = min(interval, math.ceil(self.settings.steps / 10))
        self._check([math.nan] * len(self.active))
        history.stages += self.records
        try:
            while self.active:
                stages, before = self.stages[self.active], float(self.clocks.sum())
                total = self.best.new_zeros(len(stages))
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
        records = [self.records[place] for place in self.active]
        peaks = [
            record.steps[record.validation.index(max(record.validation))] for record in records
        ]
        waits = self.step - torch.tensor(peaks)
        paces = torch.where(waits > _PATIENCE * budget, _HURRY, 1.0).double() / budget
        ahead = torch.arange(steps + 1)[:, None]
        times = (self.clocks[self.active] + ahead * paces).clamp(max=1)
        self.clocks[self.active] = times[-1].where(times[-1] < 1 - 0.5 / budget, 1.0)
        warm_up = ((self.step + ahead[1:]) / _WARM_UP_STEPS).clamp(max=1)
        rates = self.settings.learning_rate * warm_up * (1 + (math.pi * times[:-1]).cos()) / 2
        return rates[..., None].to(self.best.dtype).to(self.best.device)

    def _update(
        self, inputs: Tensor, real: Tensor, rates: Tensor, noise: torch.Generator
    ) -> Tensor:
        """One step of every learner; returns the generator's loss."""
        losses = self.objective.losses(inputs, real, noise)
        torch.stack(losses).sum().backward()
        for learner in self.objective.learners:
            learner.step(rates)
        self.step += 1
        return losses[0].detach()

    def _check(self, losses: list[float]) -> None:
        measured = self.feed.score(self.generator.averaged, self.stages[self.active])
        scores = measured.nan_to_num(-math.inf, -math.inf, -math.inf).tolist()
        margin = _EVIDENCE / self.feed.validation.effective_count
        for row, place in enumerate(self.active):
            record = self.records[place]
            record.steps.append(self.step)
            record.validation.append(scores[row])
            record.generator_loss.append(losses[row])
            if scores[row] > max(record.best_validation, record.validation[0] + margin):
                self.best[place], record.best_step = self.generator.average[row], self.step
        for learner in self.objective.learners:
            learner.flush_tiny_values()

    def _drop_finished(self) -> None:
        rows = [row for row, place in enumerate(self.active) if self.clocks[place] < 1]
        if 0 < len(rows) < len(self.active):
            kept = torch.tensor(rows, device=self.flow.device)
            for learner in self.objective.learners:
                learner.keep(kept)
        self.active = [self.active[row] for row in rows]
