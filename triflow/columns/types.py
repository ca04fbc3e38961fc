"""The types of column whose values have a density: numbers, angles, and sides of the unit cube.

``column_for`` chooses one from a support. Each overrides only what differs from the defaults of
``ColumnType``, which describe a number on the line.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from triflow.cdfs import CDF, Bernstein
from triflow.cdfs.bernstein import CUBE_WIDTH
from triflow.columns.laws import CircleLaw, FixedLaw, Law
from triflow.columns.protocol import ColumnType
from triflow.conditioners import Features, waves
from triflow.supports import Interval, Periodic, Real, Support


@dataclass(frozen=True)
class Continuous(ColumnType):
    """Numbers on the line, or on a part of it."""

    support: Support = Real()


@dataclass(frozen=True)
class Angle(ColumnType):
    """A periodic column. Its level is its angle, which later layers see only through waves."""

    support: Support

    fitted = False
    regressed = False  # A straight line would break where the two ends meet.

    def to_line(self, values: Tensor, insets: Tensor) -> tuple[Tensor, Tensor]:
        return self.support.to_line(self._clamped(values))

    def law(self, cdf: CDF) -> Law:
        return CircleLaw()

    def features(self, frequencies: int) -> Features:
        return Features.smooth(frequencies)._replace(residual=None)

    def describe(
        self, values: Tensor, bounded: Tensor, residual: Tensor, frequencies: int
    ) -> Tensor:
        angle = residual  # An angle is not regressed, so its residual is its unbounded level.
        circle = math.sqrt(2) * torch.stack([angle.cos(), angle.sin()], dim=-2)
        return torch.cat([circle, *waves(angle, frequencies)], dim=-2)

    def centre(self, draws: Tensor) -> Tensor:
        """Give the circular mean ``(n,)`` of draws ``(m, n)``."""
        angles, _ = self.support.to_line(draws)
        return self.from_line(torch.atan2(angles.sin().mean(0), angles.cos().mean(0)))


@dataclass(frozen=True)
class Cube(ColumnType):
    """A side of the unit cube. Its margin is linear, so a layer's density bounds still hold."""

    support: Support = Interval(0, 1)

    fitted = False
    regressed = False

    def to_line(self, values: Tensor, insets: Tensor) -> tuple[Tensor, Tensor]:
        line = (values.clamp(0, 1) - 0.5) * CUBE_WIDTH
        return line, torch.full_like(values, math.log(CUBE_WIDTH))

    def from_line(self, line: Tensor) -> Tensor:
        return self._clamped(line / CUBE_WIDTH + 0.5)

    def law(self, cdf: CDF) -> Law:
        return FixedLaw(cdf)


CONTEXT_COLUMN = Continuous()  # A context may be any real number.


def column_for(support: Support, cdf: CDF) -> ColumnType:
    """Give the type of a column with this support, in a flow whose layers have this family."""
    if isinstance(cdf, Bernstein):
        return Cube()
    return Angle(support) if isinstance(support, Periodic) else Continuous(support)
