"""What is known of some rows, in the one form that every query takes.

Each cell has the range that its value lies in, and a flag for whether it may be missing instead.
A range and a flag express most evidence. Sets narrow a range further, noisy readings weigh one
cell, and factors weigh several at once. Flows and tables build ``Evidence`` from their callers'
arguments, and ``posterior.py`` conditions a flow on it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow.inference.sampler import Weights
from triflow.observed import Readings


class ValueSet(NamedTuple):
    """The values that one column may have in each row, unless it is missing.

    Attributes:
        values: The candidates ``(k,)``, ascending.
        allowed: Which of them each row may have, ``(n, k)``.
        exhaustive: Whether the column has no other values, so that allowing all says nothing.
    """

    values: Tensor
    allowed: Tensor
    exhaustive: bool = False

    def contains(self, x: Tensor) -> Tensor:
        """Tell which of the values ``(n, m)``, or ``(1, m)`` for all rows, each row allows."""
        index = torch.searchsorted(self.values, x.contiguous()).clamp(max=len(self.values) - 1)
        return (self.values[index] == x) & self.allowed.take_along_dim(index, 1)


class Factor(NamedTuple):
    """A weight on whole rows, such as the range of a time that several columns make up.

    Attributes:
        columns: The columns that it reads.
        weigh: Maps rows ``(n, d)`` to their log weights and their violations, both ``(n,)``. A row
            with any violation is ruled out, and the sampler moves towards smaller violations.
    """

    columns: Sequence[int]
    weigh: Callable[[Tensor], Weights]


@dataclass(frozen=True)
class Evidence:
    """What is known of n rows of d cells. All tensors are ``(n, d)``, on the CPU.

    ===================  =========  =========  ==============
    The cell is          low        high       may_be_missing
    ===================  =========  =========  ==============
    unknown              -inf       inf        yes
    present              -inf       inf        no
    within a range       a          b          no
    a point              a          a          no
    missing              inf        -inf       yes
    ===================  =========  =========  ==============

    Attributes:
        low: The least value that each cell may have.
        high: The greatest.
        may_be_missing: Whether it may have no value.
        forced: The cells that an intervention (``do``) has set. They say nothing of earlier cells.
        sets: For some columns, the values within the range that are allowed.
        factors: Weights on all rows.
        readings: If any cell was measured with an error, its reading. Only those with noise count.

    Examples:
        >>> evidence = Evidence.observed(torch.tensor([[1.0, math.nan, math.nan]]))
        >>> evidence = evidence.within(1, low=0.0)
        >>> evidence.fixed.tolist(), evidence.bounded.tolist()
        ([[True, False, False]], [[False, True, False]])
    """

    low: Tensor
    high: Tensor
    may_be_missing: Tensor
    forced: Tensor
    sets: Mapping[int, ValueSet] = field(default_factory=dict)
    factors: tuple[Factor, ...] = ()
    readings: Readings | None = None

    @classmethod
    def unknown(cls, rows: int, columns: int, dtype: torch.dtype = torch.float64) -> "Evidence":
        """Make the evidence that says nothing."""
        high = torch.full((rows, columns), math.inf, dtype=dtype)
        everywhere = torch.ones_like(high, dtype=torch.bool)
        return cls(-high, high, may_be_missing=everywhere, forced=~everywhere)

    @classmethod
    def observed(
        cls, x: Tensor, cells: Tensor | None = None, forced: Tensor | bool = False
    ) -> "Evidence":
        """Observe some cells of the rows ``x``, by default those that are not NaN.

        An observed NaN says that the cell is missing.
        """
        cells = ~x.isnan() if cells is None else cells
        return cls.unknown(len(x), x.shape[1], x.dtype).with_values(cells, x, forced)

    @classmethod
    def complete(cls, x: Tensor) -> "Evidence":
        """Observe every cell of the rows ``x``. A NaN says that its cell is missing."""
        return cls.observed(x, torch.ones_like(x, dtype=torch.bool))

    @classmethod
    def read(cls, readings: Readings, dtype: torch.dtype = torch.float64) -> "Evidence":
        """Know what these readings ``(n, d)`` say. A hole is unknown."""
        is_noisy = readings.noise > 0
        low = readings.low.masked_fill(is_noisy, -math.inf).to(dtype)
        high = readings.high.masked_fill(is_noisy, math.inf).to(dtype)
        may_be_missing = readings.is_hole | (low > high)
        noisy = readings if is_noisy.any() else None
        return cls(low, high, may_be_missing, torch.zeros_like(is_noisy), readings=noisy)

    def __len__(self) -> int:
        return len(self.low)

    @cached_property
    def values(self) -> Tensor:
        """The value of each point, and NaN in all other cells."""
        return self.low.where(self.low == self.high, math.nan)

    @cached_property
    def fixed(self) -> Tensor:
        """The cells that are left one possibility: a point, or being missing."""
        return torch.where(self.may_be_missing, self.low > self.high, self.low == self.high)

    @cached_property
    def bounded(self) -> Tensor:
        """The cells that are not fixed, and whose range has a finite end."""
        return ~self.fixed & ~(self.low.isneginf() & self.high.isposinf())

    @cached_property
    def noisy(self) -> Tensor:
        """The cells that have a reading with an error."""
        return self.readings.noise > 0 if self.readings else torch.zeros_like(self.forced)

    @cached_property
    def contradictory(self) -> Tensor:
        """The rows ``(n,)`` in which some cell is left no possibility."""
        return ((self.low > self.high) & ~self.may_be_missing).any(1)

    def allows(self, column: int, x: Tensor) -> Tensor:
        """Tell which of the values ``(n, m)`` or ``(1, m)`` each row allows. NaN is missing."""
        inside = (x >= self.low[:, column, None]) & (x <= self.high[:, column, None])
        if column in self.sets:
            inside &= self.sets[column].contains(x)
        return inside | (x.isnan() & self.may_be_missing[:, column, None])

    def weigh(self, rows: Tensor, columns: Sequence[int]) -> Weights:
        """Weigh rows ``(n, d)`` by the readings and the factors, and check these columns.

        A value outside its range adds its relative distance from the range to the row's violation.
        Any other cell that is not allowed, such as a missing one, adds 1.
        """
        log_weight, violation = torch.zeros(2, len(rows), dtype=torch.float64)
        for column in columns:
            x = rows[:, column]
            # A cell from `requesting` may stay missing where the model has no value for it.
            excused = self.forced[:, column] & x.isnan()
            allowed = self.allows(column, x[:, None])[:, 0] | excused
            nearest = x.clamp(self.low[:, column], self.high[:, column])
            gap = (x - nearest).abs() / (x.abs() + nearest.abs())
            violation += gap.where(gap > 0, 1).masked_fill(allowed, 0)
        if self.readings:
            log_weight += self.readings.log_likelihoods(rows).nan_to_num(-math.inf).sum(1)
        for factor in self.factors:
            weights = factor.weigh(rows)
            log_weight += weights.log_weight
            violation += weights.violation
        return Weights(log_weight, violation)

    def take(self, rows: Tensor) -> "Evidence":
        """Select rows by their indices."""
        sets = {
            column: choices._replace(allowed=choices.allowed[rows])
            for column, choices in self.sets.items()
        }
        low, high, may_be_missing, forced = (tensor[rows] for tensor in self.tensors)
        readings = self.readings and self.readings.take(rows)
        return Evidence(low, high, may_be_missing, forced, sets, self.factors, readings)

    def with_values(
        self, cells: Tensor, values: Tensor, forced: Tensor | bool = False
    ) -> "Evidence":
        """Fix the cells of a mask at these values, in place of their ranges. NaN is missing."""
        low, high, missing = _as_ranges(values)
        return self._unread(cells)._replaced(cells, low, high, missing, forced)

    def without(self, cells: Tensor) -> "Evidence":
        """Forget the ranges and the readings of the cells of a mask."""
        unread = self._unread(cells)
        return unread._replaced(cells, -math.inf, math.inf, may_be_missing=True, forced=False)

    def requesting(self, cells: Tensor) -> "Evidence":
        """Ask for a value in these cells, unless they are fixed or are known to have one.

        The cells become present by intervention, and not by observation. Otherwise, filling a cell
        would pull the rest of its row towards the training rows in which that cell was present.
        """
        asked = cells & self.may_be_missing & ~self.fixed
        return self._replaced(asked, self.low, self.high, False, forced=True)

    def within(
        self,
        column: int,
        low: Tensor | float = -math.inf,
        high: Tensor | float = math.inf,
        may_be_missing: Tensor | bool = False,
    ) -> "Evidence":
        """Add a range to what is known of a column. Each argument is one value, or ``(n,)``.

        By default this only says that the column is present.
        """
        lows, highs, missing = self.low.clone(), self.high.clone(), self.may_be_missing.clone()
        lows[:, column].clamp_(min=low)
        highs[:, column].clamp_(max=high)
        missing[:, column] &= may_be_missing
        return replace(self, low=lows, high=highs, may_be_missing=missing)

    def observing(self, column: int, values: Tensor) -> "Evidence":
        """Add a value ``()``, or values ``(n,)``, to what is known of a column. NaN is missing."""
        return self.within(column, *_as_ranges(values.to(self.low)))

    def among(
        self, column: int, choices: ValueSet, may_be_missing: Tensor | bool = False
    ) -> "Evidence":
        """Add a set to what is known of a column."""
        if earlier := self.sets.get(column):
            in_both = earlier.allowed & choices.contains(earlier.values[None])
            choices = earlier._replace(allowed=in_both)
        # An empty set becomes an empty range, so that the cell counts as missing or contradictory.
        high = torch.where(choices.allowed.any(1), math.inf, -math.inf)
        narrowed = self.within(column, -high, high, may_be_missing)
        return replace(narrowed, sets={**self.sets, column: choices})

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The four tensors ``(n, d)``, in the order of the constructor."""
        return self.low, self.high, self.may_be_missing, self.forced

    def _unread(self, cells: Tensor) -> "Evidence":
        if not self.readings:
            return self
        noise = self.readings.noise.masked_fill(cells, 0)
        return replace(self, readings=self.readings._replace(noise=noise))

    def _replaced(
        self,
        cells: Tensor,
        low: Tensor | float,
        high: Tensor | float,
        may_be_missing: Tensor | bool,
        forced: Tensor | bool,
    ) -> "Evidence":
        return replace(
            self,
            low=torch.where(cells, low, self.low),
            high=torch.where(cells, high, self.high),
            may_be_missing=torch.where(cells, may_be_missing, self.may_be_missing),
            forced=torch.where(cells, forced, self.forced),
        )


def indices(mask: Tensor) -> Tensor:
    """Give the indices ``(k,)`` at which a mask ``(n,)`` is set."""
    return mask.nonzero()[:, 0]


def first_equal_rows(*tensors: Tensor) -> Tensor:
    """Put tensors ``(n, k)`` side by side, and give each row the index of the first equal row.

    Examples:
        >>> first_equal_rows(torch.tensor([[5.0], [7.0], [5.0]]))
        tensor([0, 1, 0])
    """
    # One string of bytes for each row sorts far faster than torch's unique does along an axis.
    octets = np.hstack([tensor.contiguous().numpy().view(np.uint8) for tensor in tensors])
    keys = octets.view(f"V{octets.shape[1]}")[:, 0]
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return torch.from_numpy(firsts[inverse])


def _as_ranges(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give the ends of the ranges that stand for these values, and which of them are missing."""
    missing = values.isnan()
    return values.masked_fill(missing, math.inf), values.masked_fill(missing, -math.inf), missing
