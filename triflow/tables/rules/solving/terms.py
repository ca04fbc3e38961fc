"""The terms of a table's equations: its columns, and their distances from a formula or a base.

A column equals its *formula*, up to rounding, or is modelled by its distance from its *base*. Both
are linear expressions of earlier columns. ``planning.py`` and ``solutions.py`` ask a ``Term`` all
that they need to know of a flow's column. It reads that from the column's margin and its relations.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtri

from triflow.columns import ColumnType
from triflow.columns.mixed import Mixed
from triflow.columns.segments import Segments
from triflow.tables.rules.applying.relations import Form, Relations
from triflow.tables.rules.applying.wrapper import mixed_of, relations_of, timeline_of

_QUANTILES = 1000  # Point masses are found as repeats among so many quantiles of a margin.
_LEAST_POINT_MASS = 0.005  # A rarer value matters too little to need an outcome in a lottery.


class Distance(NamedTuple):
    """What a column adds to its base, or what rounding adds to its formula."""

    column: int


@dataclass(frozen=True)
class Term:
    """A flow's column, as a term of equations."""

    column: ColumnType

    @cached_property
    def mixed(self) -> Mixed:
        mixed = mixed_of(self.column)
        assert mixed, "rules name only mixed columns"
        return mixed

    @cached_property
    def relations(self) -> Relations:
        return relations_of(self.column) or Relations()

    @property
    def margin(self) -> Segments:
        """The margin of its values, or of its distances if it has a base."""
        assert self.mixed.segments
        return self.mixed.segments

    @property
    def step(self) -> float:
        """The step between its values, or 0 if some are continuous."""
        return self.column.grid[0]

    @property
    def expression(self) -> Form | None:
        """Its formula, or else its base if that needs no rounding."""
        relations = self.relations
        return relations.formula or (relations.base if relations.exact else None)

    @property
    def is_rounded(self) -> bool:
        """Whether it is a formula's value, rounded."""
        return bool(self.relations.formula) and not self.relations.exact

    @property
    def leading_digits(self) -> list[int]:
        """If it is the last part of a time, the columns of the coarser parts."""
        return [column for column, _ in timeline_of(self.column)[:-1]]

    @cached_property
    def finest_grid(self) -> tuple[float, float]:
        """A step and an origin whose grid has all its values, even a cap off the usual step."""
        step, origin = self.column.grid
        if not step or not self.mixed.segments or self.relations.is_derived:
            return (1.0 if step else 0.0), 0.0
        offsets = (self.margin.first - origin).astype(np.int64)
        return float(np.gcd.reduce(offsets, initial=int(step))), origin

    @cached_property
    def point_masses(self) -> tuple[Tensor, Tensor]:
        """Its common values ``(k,)``, and roughly the share of each among the present ones."""
        if self.mixed.segments:
            probabilities = (torch.arange(_QUANTILES, dtype=torch.float64) + 0.5) / _QUANTILES
            typical = self.margin.decode(ndtri(probabilities))
        else:
            typical = torch.arange(self.mixed.categories, dtype=torch.float64)
        values, counts = typical.unique(return_counts=True)
        shares = counts.double() / len(typical)
        common = shares >= _LEAST_POINT_MASS
        return values[common], shares[common]


@dataclass(frozen=True)
class Lottery:
    """A random choice between a term's point masses and solving for it, which inf stands for.

    Attributes:
        outcomes: The values ``(k + 1,)``, among which NaN is missing. The last is inf.
        probabilities: The probability of each.
    """

    outcomes: Tensor
    probabilities: Tensor

    @classmethod
    def of(cls, term: Term, with_point_masses: bool, with_missing: bool) -> "Lottery":
        """Make a term's lottery. The flags say whether its common values and NaN are outcomes."""
        none = torch.zeros(2, 0, dtype=torch.float64)
        values, shares = term.point_masses if with_point_masses else none
        outcomes, odds = values.tolist(), shares.tolist()
        if with_missing:
            missing_share = term.column.missing_share
            outcomes.append(math.nan)
            odds = [*((1 - missing_share) * shares).tolist(), missing_share]
        in_training = torch.tensor([*odds, 1 - sum(odds)], dtype=torch.float64)
        # Evidence can make a rare outcome the likely one, so half of the draws are spread evenly.
        probabilities = (in_training + 1 / len(in_training)) / 2
        return cls(probabilities.new_tensor([*outcomes, math.inf]), probabilities)

    def draw(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Give the outcome of each normal score ``(n,)``, and its log-probability."""
        probabilities = self.probabilities.to(scores)
        chosen = torch.bucketize(scores.contiguous(), ndtri(probabilities.cumsum(0)[:-1]))
        return self.outcomes.to(scores)[chosen], probabilities[chosen].log()
