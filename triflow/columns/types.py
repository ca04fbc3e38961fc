"""The types of column whose values have a density."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from triflow.cdfs import CDF
from triflow.cdfs.bernstein import CUBE_WIDTH
from triflow.columns.laws import CircleLaw, FixedLaw, Law, LineLaw
from triflow.conditioners import Features, bound, describe, waves
from triflow.supports import Interval, Periodic, Real, Support


class Positions(NamedTuple):
    level: Tensor
    lower: Tensor
    upper: Tensor
    outcome: Tensor
    in_body: Tensor
    free: Tensor
    allowed: Tensor


@dataclass(frozen=True)
class ColumnType:
    """What a flow needs to know of a column. The defaults are those of a continuous one.

    Attributes:
        fitted: Whether calibration bends its margin to the data.
        regressed: Whether its level takes part in the linear regression.
        stepped: Whether single values have a probability, so that its CDF has steps.
    """

    support: Support

    fitted: ClassVar[bool] = True
    regressed: ClassVar[bool] = True
    stepped: ClassVar[bool] = False

    @property
    def is_plain(self) -> bool:
        """Whether ``to_line`` leaves values as they are."""
        return self.stepped or self.support == Real()

    @property
    def missing_share(self) -> float:
        return 0.0

    has_density: ClassVar[bool] = True
    least_spread: ClassVar[float] = 0.0
    solver: ClassVar[Any] = None

    @property
    def reads(self) -> frozenset[int]:
        return frozenset()

    @property
    def grid(self) -> tuple[float, float]:
        return 0.0, 0.0

    @property
    def outcome_shares(self) -> list[float]:
        return []

    def has_mass(self, values: Tensor) -> Tensor:
        return torch.zeros_like(values, dtype=torch.bool)

    def listed_values(self) -> Tensor | None:
        return None

    def centre(self, draws: Tensor) -> Tensor:
        ordered = draws.sort(0).values
        return draws.minimum(ordered[-2].nan_to_num(math.inf)).maximum(ordered[1]).nanmean(0)

    def squared_gaps(self, draws: Tensor, centre: Tensor) -> Tensor:
        gaps = (draws - centre).square()
        gaps = gaps / gaps.nanmean(0).clamp(min=1e-300)
        return gaps.nan_to_num(0) + 4 * (draws.isnan() != centre.isnan())

    @property
    def tail_shares(self) -> Any:
        return None

    @property
    def observed_outcomes(self) -> int:
        return 0

    def starting_levels(self, positions: "Positions", uniform: Tensor) -> tuple[Tensor, Tensor]:
        return positions.level, torch.ones_like(positions.level)

    def to_line(self, x: Tensor, insets: Tensor) -> tuple[Tensor, Tensor]:
        """The first step of the margin, and its log-slope.

        A value on or beyond the lower or upper bound is read that far inside it.
        """
        support = self.support
        x = torch.where(x <= support.low, support.low + insets[0], x)
        x = torch.where(x >= support.high, support.high - insets[1], x)
        return support.to_line(x.clamp(*support.interior(x.dtype)))

    def from_line(self, y: Tensor) -> Tensor:
        """Values strictly inside the support."""
        return self.support.from_line(y).clamp(*self.support.interior(y.dtype))

    def is_possible(self, x: Tensor) -> Tensor:
        return x.isfinite() & (x >= self.support.low) & (x <= self.support.high)

    def within(self, low: float, high: float) -> tuple[float, float]:
        """The least and the greatest value in this range. They are out of order if it has none."""
        least, most = self.support.interior(torch.float64)
        return max(low, least), min(high, most)

    def broad_log_density(self, x: Tensor, typical: Tensor) -> Tensor:
        """That of a law under which no value is absurd: a Cauchy law around the typical ones."""
        low, high = typical.quantile(typical.new_tensor([0.05, 0.95]))
        width = (high - low).clamp(min=1e-300) / 2
        return (
            -(math.pi * width).log() - 2 * torch.hypot((x - low) / width - 1, x.new_ones(())).log()
        )

    def features(self, frequencies: int) -> Features:
        """The layout of what ``describe`` gives."""
        return Features.smooth(frequencies)

    def bounded(self, level: Tensor) -> Tensor:
        """The level as later layers see it."""
        return bound(level)

    def describe(self, bounded: Tensor, residual: Tensor, frequencies: int, x: Tensor) -> Tensor:
        """Features ``(k, width, n)`` of k such columns. ``x`` has the rows' values so far."""
        return describe(bounded, residual, frequencies)

    def law(self, cdf: CDF) -> Law:
        return LineLaw(cdf)


@dataclass(frozen=True)
class Continuous(ColumnType):
    """Numbers on the line, or on a part of it."""

    support: Support = Real()


@dataclass(frozen=True)
class Angle(ColumnType):
    """A periodic column. Its level is its angle, which later layers see only through waves."""

    support: Periodic

    fitted = False
    regressed = False  # a straight line would break at the seam

    def to_line(self, x: Tensor, insets: Tensor) -> tuple[Tensor, Tensor]:
        return self.support.to_line(x.clamp(*self.support.interior(x.dtype)))

    def features(self, frequencies: int) -> Features:
        return Features.smooth(frequencies)._replace(residual=None)

    def describe(self, bounded: Tensor, residual: Tensor, frequencies: int, x: Tensor) -> Tensor:
        circle = 2**0.5 * torch.stack([residual.cos(), residual.sin()], dim=-2)
        return torch.cat([circle, *waves(residual, frequencies)], dim=-2)

    def centre(self, draws: Tensor) -> Tensor:
        angles = self.support.to_line(draws)[0]
        return self.from_line(angles.sin().mean(0).atan2(angles.cos().mean(0)))

    def law(self, cdf: CDF) -> Law:
        return CircleLaw()


@dataclass(frozen=True)
class Cube(ColumnType):
    """A side of the unit cube. Its margin is linear, so bounds on a density carry over."""

    support: Support = Interval(0, 1)

    fitted = False
    regressed = False

    def to_line(self, x: Tensor, insets: Tensor) -> tuple[Tensor, Tensor]:
        return (x.clamp(0, 1) - 0.5) * CUBE_WIDTH, torch.full_like(x, math.log(CUBE_WIDTH))

    def from_line(self, y: Tensor) -> Tensor:
        return (y / CUBE_WIDTH + 0.5).clamp(*self.support.interior(y.dtype))

    def law(self, cdf: CDF) -> Law:
        return FixedLaw(cdf)
