"""Ranges of the real line, each with a smooth increasing map onto the whole line.

A user declares one for a column, and the column's margin starts with its map. An ``Interval`` also
states a condition, as in ``given={0: Interval(450, math.inf)}``.
"""

import datetime
import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TIMES = datetime.date | datetime.time | datetime.timedelta | np.datetime64 | np.timedelta64


@dataclass(frozen=True)
class Support(ABC):
    """The range of one column."""

    low: float
    high: float

    @abstractmethod
    def to_line(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map interior points onto the real line, and return the log of the map's slope too."""

    @abstractmethod
    def from_line(self, y: Tensor) -> Tensor:
        """Invert ``to_line``. The result may round onto a bound; see ``interior``."""

    def interior(self, dtype: torch.dtype) -> tuple[float, float]:
        """Return the smallest and the largest value of this dtype strictly inside the range."""
        number = np.float64 if dtype == torch.float64 else np.float32
        low, high = number(self.low), number(self.high)
        tiny = torch.finfo(dtype).tiny  # Below it, 1 / x overflows.
        return (
            max(float(np.nextafter(low, high)), float(low) + tiny),
            min(float(np.nextafter(high, low)), float(high) - tiny),
        )


@dataclass(frozen=True)
class Real(Support):
    """Any real number; the default."""

    low: float = field(default=-math.inf, init=False, repr=False)
    high: float = field(default=math.inf, init=False, repr=False)

    def to_line(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, torch.zeros_like(x)

    def from_line(self, y: Tensor) -> Tensor:
        return y


@dataclass(frozen=True)
class Interval(Support):
    """Numbers between ``low`` and ``high``. One of the two may be infinite.

    As a condition on a table, its ends may also be times or durations, or their text.

    Examples:
        >>> Interval(2, 6).from_line(torch.tensor([0.0]))
        tensor([4.])
    """

    @property
    def is_numeric(self) -> bool:
        """Whether both ends are numbers, and not times, durations or text."""
        return isinstance(self.low, float) and isinstance(self.high, float)

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", _as_end(self.low))
        object.__setattr__(self, "high", _as_end(self.high))
        if not self.is_numeric:  # Times are checked later, by the table column that can parse them.
            return
        if not self.low < self.high:
            raise ValueError(f"an Interval needs low < high, not {self.low} and {self.high}")
        if math.isinf(self.low) and math.isinf(self.high):
            raise ValueError("an Interval needs a finite bound; use Real() for the whole line")

    def to_line(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.high == math.inf:
            log_from_low = (x - self.low).log()
            return log_from_low, -log_from_low
        log_to_high = (self.high - x).log()
        if self.low == -math.inf:
            return -log_to_high, -log_to_high
        log_from_low = (x - self.low).log()
        return log_from_low - log_to_high, math.log(
            self.high - self.low
        ) - log_from_low - log_to_high

    def from_line(self, y: Tensor) -> Tensor:
        largest = math.log(torch.finfo(y.dtype).max) - 1
        if self.high == math.inf:
            return self.low + y.clamp(max=largest).exp()
        if self.low == -math.inf:
            return self.high - (-y).clamp(max=largest).exp()
        width = self.high - self.low
        # Measuring from the nearer bound keeps the precision that exists there.
        from_low = self.low + width * y.sigmoid()
        from_high = self.high - width * (-y).sigmoid()
        return from_low.where(y < 0, from_high)


@dataclass(frozen=True)
class Positive(Interval):
    """Numbers above zero."""

    low: float = field(default=0.0, init=False, repr=False)
    high: float = field(default=math.inf, init=False, repr=False)


@dataclass(frozen=True)
class Periodic(Support):
    """A circle, such as a direction or a time of day, on which ``low`` and ``high`` are one point.

    Its map is linear, onto the angles from -pi to pi.

    Examples:
        >>> Periodic(0, 24).from_line(torch.tensor([0.0]))
        tensor([12.])
    """

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", float(self.low))
        object.__setattr__(self, "high", float(self.high))
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(f"Periodic needs finite low < high, not {self.low} and {self.high}")

    def to_line(self, x: Tensor) -> tuple[Tensor, Tensor]:
        slope = math.tau / (self.high - self.low)
        return (x - self.low) * slope - math.pi, torch.full_like(x, math.log(slope))

    def from_line(self, y: Tensor) -> Tensor:
        return self.low + (y + math.pi) * ((self.high - self.low) / math.tau)


def _as_end(end: Any) -> Any:
    """Make a number a plain float, so that numpy's and torch's scalars hash and save alike."""
    if isinstance(end, str):
        with suppress(ValueError):  # A model file spells an open end "inf".
            return float(end)
    return end if isinstance(end, str | _TIMES) else float(end)
