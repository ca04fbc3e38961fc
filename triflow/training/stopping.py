"""When a stage ends, and which of its states it keeps."""

import math

import numpy as np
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

    def advance(self, step: int, steps: int) -> tuple[float, float]:
        """Move the clock on by these steps; gives its time before them, and its pace."""
        stalled, start = step - self.peak_step > self.patience, self.clock
        pace = (self.hurry if stalled else 1.0) / self.budget
        self.clock = end if (end := start + steps * pace) < 1 - 0.5 / self.budget else 1.0
        return start, pace

    def judge(self, step: int, score: float, *others: float) -> bool:
        """Whether to keep the state with this score. A stage stalls only if the others do too."""
        for index, own in enumerate((score, *others)):
            if own > self.peaks.get(index, -math.inf):
                self.peaks[index], self.peak_step = own, step
        keep = step == 0 or (score >= self.to_beat and score > -math.inf)
        if keep:
            self.to_beat = score + self.margin if step == 0 else score
        return keep


def next_rates(stoppings: list[Stopping], largest: float, steps: range) -> Tensor:
    """Move the clocks on, and give the learning rates ``(steps, stages, 1)``."""
    starts, paces = np.array([own.advance(steps.start, len(steps)) for own in stoppings]).T
    counts = np.arange(len(steps))[:, None]
    decay = (1 + np.cos(math.pi * np.minimum(starts + counts * paces, 1))) / 2
    warm_up = np.minimum((steps.start + 1 + counts) / recipe.WARM_UP_STEPS, 1)
    return torch.from_numpy(largest * warm_up * decay)[..., None]
