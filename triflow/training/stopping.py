"""Early stopping for layers that train side by side: their learning rates, best states and ends.

The loop has one ``Stopping`` for the generator's layers, and a committee one for its members. Each
layer has a clock that runs from 0 to 1 while its learning rate falls to zero along a cosine. When
its held-out score stalls, its clock speeds up.
"""

import math

import torch
from torch import Tensor

from triflow.adversarial.learners import Average
from triflow.training import recipe


class Stopping:
    """The clocks and the best states of some layers. Those that have ended leave its tensors.

    Layers are judged by *merits* ``(layers,)``, in float64 on the CPU: their held-out scores, or
    numbers made from those. A layer has stalled when its merit has had no new peak for a while.

    Args:
        start: The layers at their start. It is overwritten with each layer's best state.
        merits: The merits of ``start``.
        budget: The most steps that a layer takes.
        rule: When a state may replace the start, and when a layer has stalled.
        rows: The effective number of held-out rows behind the merits.

    Attributes:
        best: All layers, at their best states so far.
        active: The indices in ``best`` of the layers that still train.
        to_beat: The merit that each active layer must reach for its state to be kept.
        peaks: Each active layer's highest merit so far, which it reached at ``peak_steps``.
    """

    state_attributes = ("best", "clocks", "to_beat", "peaks", "peak_steps", "active")

    def __init__(
        self, start: Average, merits: Tensor, budget: int, rule: recipe.StoppingRule, rows: float
    ) -> None:
        self.best = start
        self.budget = budget
        self.speed_up = rule.speed_up
        self.patience = max(rule.patience * budget, recipe.LEAST_PATIENCE)
        self.to_beat = merits + rule.least_gain / rows
        self.peaks = merits.clone()
        self.active = torch.arange(len(merits))
        self.clocks = torch.zeros_like(merits)
        self.peak_steps = torch.zeros_like(self.active)

    @property
    def progress(self) -> float:
        """The mean of all layers' clocks, in which a layer that has ended counts as 1."""
        return 1 - float((1 - self.clocks).sum()) / len(self.best.average)

    def next_rates(self, largest: float, steps: range) -> Tensor:
        """Move the clocks on by these steps, and give the learning rates ``(steps, layers, 1)``."""
        stalled = steps.start - self.peak_steps > self.patience
        speeds = torch.where(stalled, self.speed_up, 1.0).double() / self.budget
        counts = torch.arange(len(steps), dtype=torch.float64)[:, None]
        times = (self.clocks + counts * speeds).clamp(max=1)
        decay = (1 + (math.pi * times).cos()) / 2
        warm_up = ((steps.start + 1 + counts) / recipe.WARM_UP_STEPS).clamp(max=1)

        self.clocks += len(steps) * speeds
        # Rounding must not leave a clock a fraction of a step short of its end.
        self.clocks.masked_fill_(self.clocks >= 1 - 0.5 / self.budget, 1)
        return (largest * warm_up * decay)[..., None].to(self.best.average)

    def judge(self, step: int, merits: Tensor, layers: Average) -> Tensor:
        """Keep the state of each active layer that is its best so far; give the mask of those."""
        self.peak_steps[merits > self.peaks] = step
        self.peaks = self.peaks.fmax(merits)

        improved = (merits >= self.to_beat) & (merits > -math.inf)
        self.to_beat = merits.where(improved, self.to_beat)
        # With a single assignment, Ctrl-C cannot leave some layers updated and others not.
        self.best.average[self.active[improved]] = layers.average[improved]
        return improved

    def shift(self, changes: Tensor) -> None:
        """Follow a change of the held-out rows, which has moved each best state's merit so far."""
        changes = changes[self.active].nan_to_num(0, 0, 0)
        self.to_beat += changes
        self.peaks += changes

    def keep(self, layers: Tensor) -> None:
        """Go on with only the active layers of this mask."""
        self.active = self.active[layers]
        self.clocks = self.clocks[layers]
        self.to_beat = self.to_beat[layers]
        self.peaks = self.peaks[layers]
        self.peak_steps = self.peak_steps[layers]
