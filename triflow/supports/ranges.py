"""Ranges of the real line, each with a smooth increasing map onto the whole line."""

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
        """The image of interior points on the real line, and the log of the map's slope."""

    @abstractmethod
    def from_line(self, y: Tensor) -> Tensor:
        """The inverse of ``to_line``. It may round onto a bound; see ``interior``."""

    def interior(self, dtype: torch.dtype) -> tuple[float, float]:
        """The smallest and the largest value of this dtype strictly inside the range."""
        number = np.float64 if dtype == torch.float64 else np.float32
        low, high = number(self.low), number(self.high)
        tiny = torch.finfo(dtype).tiny  # 1 / x overflows for subnormal numbers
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
    """

    @property
    def is_numeric(self) -> bool:
        return isinstance(self.low, float) and isinstance(self.high, float)

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", _as_end(self.low))
        object.__setattr__(self, "high", _as_end(self.high))
        if not self.is_numeric:  # only its column can read and compare times
            return
        if not self.low < self.high:
            raise ValueError(f"an Interval needs low < high, not {self.low} and {self.high}")
        if math.isinf(self.low) and math.isinf(self.high):
            raise ValueError("an Interval needs a finite bound; use Real() for the whole line")

    def to_line(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.high == math.inf:
            above = (x - self.low).log()
            return above, -above
        below = (self.high - x).log()
        if self.low == -math.inf:
            return -below, -below
        above = (x - self.low).log()
        return above - below, math.log(self.high - self.low) - above - below

    def from_line(self, y: Tensor) -> Tensor:
        largest = math.log(torch.finfo(y.dtype).max) - 1
        if self.high == math.inf:
            return self.low + y.clamp(max=largest).exp()
        if self.low == -math.inf:
            return self.high - (-y).clamp(max=largest).exp()
        width = self.high - self.low
        # Measuring from the nearer bound keeps the precision that exists there.
        return torch.where(
            y < 0, self.low + width * y.sigmoid(), self.high - width * (-y).sigmoid()
        )


@dataclass(frozen=True)
class Positive(Interval):
    """Numbers above zero."""

    low: float = field(default=0.0, init=False, repr=False)
    high: float = field(default=math.inf, init=False, repr=False)


@dataclass(frozen=True)
class Periodic(Support):
    """A circle, such as a direction or a time of day, on which ``low`` and ``high`` are one point.

    Its map is linear, onto the angles from -pi to pi.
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
    """A number as a plain float, so that numpy's and torch's scalars hash and save alike."""
    if isinstance(end, str):
        with suppress(ValueError):  # a model file has "inf"
            return float(end)
    return end if isinstance(end, str | _TIMES) else float(end)
