"""When a stage ends, and which of its states it keeps."""

import math

import torch
from torch import Tensor

from triflow.training import recipe


class Stopping:
    """One stage's clock, which runs from 0 to 1 while its learning rate falls to zero."""

    def __init__(self, budget: int, rule: recipe.StoppingRule, validation_rows: float) -> None:
        self.budget, self.margin = budget, rule.evidence / validation_rows
        self.patience, self.hurry = max(rule.patience * budget, recipe.LEAST_PATIENCE), rule.hurry
        self.clock = 0.0
        self.to_beat, self.peak_step = -math.inf, 0
        self.peaks: dict[int, float] = {}

    def advance(self, step: int, steps: int) -> Tensor:
        """Move the clock on, and give the share of the learning rate for each of these steps."""
        stalled = step - self.peak_step > self.patience
        pace = (self.hurry if stalled else 1.0) / self.budget
        times = (self.clock + torch.arange(steps + 1, dtype=torch.float64) * pace).clamp(max=1)
        self.clock = float(times[-1]) if times[-1] < 1 - 0.5 / self.budget else 1.0
        return (1 + (math.pi * times[:-1]).cos()) / 2

    def judge(self, step: int, score: float, *others: float) -> bool:
        """Whether to keep the state with this score. A stage stalls only if the others do too."""
        for index, own in enumerate((score, *others)):
            if own > self.peaks.get(index, -math.inf):
                self.peaks[index], self.peak_step = own, step
        keep = step == 0 or (score >= self.to_beat and score > -math.inf)
        if keep:
            self.to_beat = score + self.margin if step == 0 else score
        return keep


def next_rates(stoppings: list[Stopping], largest: float, step: int, steps: int) -> Tensor:
    """Move the clocks on, and give the learning rates ``(steps, stages, 1)`` from this step on."""
    decay = torch.stack([stopping.advance(step, steps) for stopping in stoppings], 1)
    warm_up = ((step + 1 + torch.arange(steps)) / recipe.WARM_UP_STEPS).clamp(max=1)
    return (largest * warm_up[:, None] * decay)[..., None]
