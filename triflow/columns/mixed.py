"""The type of a column with categories, missing values, rounding or point masses."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triflow import modes
from triflow.cdfs import CDF
from triflow.columns.laws import Law
from triflow.columns.outcomes import BODY, FIRST_CATEGORY, MISSING, DiscreteLaw, MixedLaw
from triflow.columns.segments import Cells, Segments
from triflow.columns.types import ColumnType
from triflow.conditioners import Features, describe
from triflow.supports import Real, Support

_FARTHEST_LEVEL = 6.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixed(ColumnType):
    """A category is its code, and a missing value is NaN. Without segments it is *discrete*.

    Attributes:
        column: Its own index. Other columns are named by their indices too.
        shares: The share of each outcome: missing, the body, and each category.
        segments: The margin of the body, which has the numbers, or the rarer of many categories.
        frequencies: The sine waves of its level that later layers see.
        flags: Values that they see an indicator of, each with its size. None is missing.
        gate: The column whose being missing makes this one missing too.
        gate_value: If set, this one is missing unless the gate has this value.
        lookup: A category column, the one code of it for which this column is learned, and the
            value that each code forces otherwise, with a last one for missing.
        timeline: The columns of a time so far, each with its length in days.
        periods: The waves of that time that later layers see, in days.
    """

    support: Support = Real()
    column: int
    shares: list[float]
    segments: Segments | None
    frequencies: int
    flags: list[tuple[float | None, float]]
    gate: int | None = None
    gate_value: float | None = None
    lookup: tuple[int, int, list[float | None]] | None = None
    timeline: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    periods: list[float] = dataclasses.field(default_factory=list)

    fitted = False
    stepped = True
    # No two are alike, although all have one support.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def encode(self, x: Tensor) -> tuple[Tensor, Cells]:
        """Each value's outcome and cell. The cell is a dummy unless the outcome is the body."""
        listed = (x >= 0) & (x < len(self.shares) - FIRST_CATEGORY) & (x == x.round())
        outcomes = torch.where(listed, FIRST_CATEGORY + x, torch.where(x.isnan(), MISSING, BODY))
        zero = torch.zeros_like(x)
        cells = Cells(zero, zero, zero + 1, zero, zero)
        if self.segments:
            body, own = outcomes == BODY, self.segments.encode(x.nan_to_num(0))
            cells = Cells(*(a.where(body, b) for a, b in zip(own, cells, strict=True)))
        possible = with_missing(self.shares, x)[outcomes.long()] > 0
        return outcomes, cells._replace(log_size=cells.log_size.where(possible, -math.inf))

    def decode(self, outcomes: Tensor, z: Tensor) -> Tensor:
        x = (outcomes - FIRST_CATEGORY).masked_fill(outcomes == MISSING, math.nan)
        return self.segments.decode(z).where(outcomes == BODY, x) if self.segments else x

    def forced(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows in which earlier columns of ``x`` ``(d, n)`` force the value, and that value."""
        rows, value = torch.zeros_like(x[0], dtype=torch.bool), torch.full_like(x[0], math.nan)
        if self.lookup:
            source, learned, table = self.lookup
            codes = x[source].nan_to_num(len(table) - 1).clamp(0, len(table) - 1).long()
            rows, value = codes != learned, with_missing(table, x)[codes]
        if self.gate is not None:
            gate = x[self.gate]
            shut = gate.isnan() if self.gate_value is None else gate != self.gate_value
            rows, value = rows | shut, value.masked_fill(shut, math.nan)
        return rows, value

    def is_possible(self, x: Tensor) -> Tensor:
        return self.encode(x)[1].log_size.isfinite() | (x.isnan() & (self.gate is not None))

    def broad_log_density(self, x: Tensor, typical: Tensor) -> Tensor:
        """Even outcomes, and a Cauchy law on the line."""
        outcomes, (lower, upper, width, log_size, _) = self.encode(x)
        # The mean density between the cell's ends, in a form that holds for a point too.
        cauchy = torch.atan2(width, 1 + lower * upper) / (math.pi * width)
        return (cauchy.log() + log_size).where(outcomes == BODY, 0) - math.log(len(self.shares))

    def features(self, frequencies: int) -> Features:
        own = Features.smooth(self.frequencies) if self.segments else Features([], None)
        # A category counts as one input, however many flags it has.
        flags = [min(2 / max(len(self.flags), 1), 1) ** 0.5] * len(self.flags)
        return own._replace(sizes=[*own.sizes, *flags, *[0.0] * (2 * len(self.periods))])

    def bounded(self, level: Tensor) -> Tensor:
        return level.clamp(-_FARTHEST_LEVEL, _FARTHEST_LEVEL)

    def describe(self, bounded: Tensor, residual: Tensor, frequencies: int, x: Tensor) -> Tensor:
        own, single = x[self.column], bounded.float()
        rows = [single[:0]]
        if self.segments:
            rows.append(describe(single, residual.float() * ~own.isnan(), self.frequencies)[0])
        if self.flags:
            flagged, sizes = (
                with_missing(part, x)[:, None] for part in zip(*self.flags, strict=True)
            )
            rows.append(same(own, flagged) * sizes.float())
        if self.periods:
            days = sum(x[column].nan_to_num(0, 0, 0) * length for column, length in self.timeline)
            turns = (days / with_missing(self.periods, x)[:, None]).frac().float()
            rows += [(math.tau * turns).sin(), (math.tau * turns).cos()]
        return torch.cat(rows)[None]

    def law(self, cdf: CDF) -> Law:
        return MixedLaw(cdf) if self.segments else DiscreteLaw(cdf)

    def to_config(self) -> dict[str, Any]:
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)[1:]}
        return fields | {"segments": self.segments and self.segments.to_config()}

    @classmethod
    def from_config(cls, segments: dict[str, Any] | None, **fields: Any) -> "Mixed":
        return cls(segments=Segments(**segments) if segments else None, **fields)


def same(first: Tensor, second: Tensor) -> Tensor:
    """Equality, with missing equal to missing."""
    return (first == second) | (first.isnan() & second.isnan())


def with_missing(values: Any, like: Tensor) -> Tensor:
    """Numbers as a tensor like this one, with NaN for None."""
    numbers = tuple(math.nan if value is None else value for value in values)
    return modes.constant(numbers, like, like.dtype)
