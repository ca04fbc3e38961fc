"""A wrapper for the last part of a time, which shows later layers the whole time as sine waves.

A time is modelled as several columns of the flow, its *parts*: its week, its day and its clock. A
later column may follow the seasons or a trend, which no single part shows. ``tables/timelines.py``
chooses the periods.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triflow.columns.mixed import as_constant
from triflow.conditioners import Features
from triflow.tables.rules.applying.wrapper import Wrapper


@dataclass(frozen=True, eq=False)
class Timed(Wrapper):
    """A column with a sine and a cosine of its time for each period, as extra features.

    Attributes:
        timeline: The columns of the time's parts, this one included, each with its length in days.
        periods: The lengths of the waves, in days.
    """

    timeline: list[tuple[int, float]]
    periods: list[float]

    has_extra_features = True

    def features(self, frequencies: int) -> Features:
        """Add a sine and a cosine for each period, whose weights in later layers start at 0."""
        sizes, residual = self.inner.features(frequencies)
        return Features(sizes + [0.0, 0.0] * len(self.periods), residual)

    def extra_features(self, x: Tensor) -> Tensor:
        days = sum(x[column].nan_to_num(0, 0, 0) * length for column, length in self.timeline)
        turns = (days / as_constant(self.periods, x)[:, None]).frac_()
        angles = turns.float().mul_(math.tau)
        return torch.cat([angles.sin(), angles.cos()])

    def to_config(self) -> dict[str, Any]:
        return self.inner.to_config() | {"timeline": self.timeline, "periods": self.periods}
