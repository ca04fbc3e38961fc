"""Weighted rows with their contexts, as calibration and training take them.

A ``RowSource`` points into a user's arrays, which may be on disk, and reads ``Rows`` from them on
demand. ``training/split.py`` cuts one into the rows that train and those that validate.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data, Names
from triflow.observed import Observed, Readings
from triflow.supports import Support

_CURE_FOR_A_HOLE = "drop that row or fill the value in; fit takes a NaN within Observed(x)"
# With fewer rows, there are too few to hold some out and still calibrate on the rest.
FEWEST_ROWS = 10
# Statistics are taken on a sample of about this many values, within these bounds on its rows.
_SAMPLE_CELLS = 2**21
_FEWEST_SAMPLE_ROWS = 4000
_MOST_SAMPLE_ROWS = 200_000


class Rows(NamedTuple):
    """Rows ``(n, d)``, contexts ``(n, c)`` and positive weights ``(n,)``, on the CPU."""

    x: Tensor
    context: Tensor
    weights: Tensor


def first_repeats(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Give for each row the first row with the same value in the same group.

    Examples:
        >>> first_repeats(np.array([7.0, 7.0, 7.0]), np.array([0, 1, 0])).tolist()
        [0, 1, 0]
    """
    import pandas as pd  # It is slow to import.

    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    _, first_rows, pairs = np.unique(codes + len(distinct) * groups, True, True)
    return first_rows[pairs]


def unit_share(weights: Tensor, groups: Tensor | None) -> Tensor:
    """Give 1 / Kish's effective sample size, for weights ``(n,)`` that sum to 1.

    With ``groups`` ``(n,)``, the rows of a group count as one unit with their summed weight.
    """
    return (weights if groups is None else groups.bincount(weights)).square().sum()


@dataclass(frozen=True)
class RowSource:
    """Some rows of checked arrays, which stay where the user keeps them.

    The arrays cover all rows, and ``index`` says which of them belong to this source. A *place* is
    a position in that index.

    Attributes:
        x: The rows.
        context: Their contexts, of width zero if there are none.
        weights: Their weights, or None for equal ones.
        index: The numbers of the rows that belong to this source, ascending.
        name: The argument that the rows came in, for errors.
        names: The names of the columns and of the context's, where they have any.
        groups: For each row, the number of a group that must stay on one side of a split.
        items: For each row, an embedding's raw input, such as an image, if there is one.
        readings: What is known of each cell, if some are not exact. ``x`` then holds a guess for
            those cells, or NaN until training has made one.
        completions: ``(copies, n, d)``: draws of such rows, which training renews in place. ``x``
            is the first of them.
        generate_contexts: Gives contexts ``(m, c)`` that a flow would meet in use, if they come
            from its own draws, as in a series. The last phase of the game plays on them too.

    Examples:
        >>> rows = RowSource.checked(np.eye(3), None, weights=[1, 0, 1])
        >>> len(rows), rows[1:].x.tolist()
        (2, [[0.0, 0.0, 1.0]])
    """

    x: np.ndarray
    context: np.ndarray
    weights: Tensor | None
    index: Tensor
    name: str
    names: tuple[Names, Names] = (None, None)
    groups: np.ndarray | None = None
    items: Tensor | None = None
    readings: Readings | None = None
    completions: Tensor | None = None
    generate_contexts: Callable[[Any, torch.Generator], Tensor] | None = None

    @classmethod
    def checked(
        cls,
        x: "Data | Observed | RowSource",
        context: Data | None,
        weights: Data | None = None,
        widths: tuple[int | None, int | None] = (None, None),
        names: tuple[Names, Names] = (None, None),
        arguments: tuple[str, str] = ("x", "context"),
    ) -> "RowSource":
        """Check a user's arrays, and give their rows of positive weight.

        ``widths`` and ``names`` are what the rows and the contexts must have, where not None, and
        ``arguments`` is what errors call them. A source is checked already.
        """
        if isinstance(x, RowSource):
            return x
        width, context_width = widths
        x_argument, context_argument = arguments
        column_names, context_names = names
        context = checks.by_name(context, context_argument, context_names)
        context_names = context_names or checks.names_of(context, context_argument)
        table, column_names, readings = _checked_cells(x, x_argument, width, column_names)
        count = len(table)
        if not count:
            raise ValueError(f"{x_argument} has no rows")
        if context_width is not None:
            checks.check_context_expected(context, context_width, context_argument)
        contexts = table[:, :0]
        if context is not None:
            contexts = checks.as_stored(context, context_argument, context_width, count)

        # For a long, narrow table the index is a good share of the memory, so int32 is preferred.
        index = torch.arange(count, dtype=torch.int32 if count < 2**31 else torch.int64)
        if weights is not None:
            weights = checks.as_weights(weights, count)
            index = index[weights > 0]
        names = column_names, context_names
        return cls(table, contexts, weights, index, x_argument, names, readings=readings)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, places: Tensor | slice) -> Rows:
        """Read the rows at these places."""
        index = self.index[places]
        x, context = (
            checks.as_tensor(array[index.numpy()], self.name) for array in (self.x, self.context)
        )
        if self.weights is None:
            return Rows(x, context, torch.ones_like(index, dtype=torch.float64))
        return Rows(x, context, self.weights[index])

    def completed(
        self, places: Tensor, copy_numbers: Tensor | None, generator: torch.Generator
    ) -> Tensor:
        """Read each row from its completion of that number, modulo their count, or a random one."""
        assert self.completions is not None
        if copy_numbers is None:
            copy_numbers = torch.randint(len(self.completions), places.shape, generator=generator)
        return self.completions[copy_numbers % len(self.completions), self.index[places]]

    @property
    def widths(self) -> tuple[int, int]:
        """The number of columns, and of context columns."""
        return self.x.shape[1], self.context.shape[1]

    @property
    def row_weights(self) -> Tensor | None:
        """The weights of this source's rows, or None for equal ones."""
        return None if self.weights is None else self.weights[self.index]

    @property
    def row_readings(self) -> Readings | None:
        """The readings of this source's rows, or None if all cells are exact."""
        return self.readings and self.readings.take(self.index)

    @property
    def row_groups(self) -> np.ndarray | None:
        """The groups of this source's rows, numbered from 0."""
        if self.groups is None:
            return None
        _, numbers = np.unique(self.groups[self.index.numpy()], return_inverse=True)
        return numbers

    @property
    def effective_count(self) -> float:
        """The number of equally weighted rows that would carry as much information."""
        weights = self.row_weights
        return len(self) if weights is None else float(weights.sum() ** 2 / weights.square().sum())

    def grouped(self, labels: Any) -> "RowSource":
        """Give the same rows in the groups of a user's labels. None or False mean no groups."""
        if labels is None or labels is False:
            return self
        return replace(self, groups=checks.as_groups(labels, len(self.x)))

    def subset(self, mask: np.ndarray) -> "RowSource":
        """Give the rows at the places of this mask."""
        # torch's boolean indexing would make 8 bytes a row on the way, and numpy's makes none.
        return replace(self, index=torch.from_numpy(self.index.numpy()[mask]))

    def pieces(self) -> Iterator[slice]:
        """Yield slices of places that cover the source, a few megabytes at a time."""
        return checks.row_pieces(len(self), sum(self.widths))

    def choose(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw so many distinct places."""
        return torch.randperm(len(self), generator=generator, dtype=self.index.dtype)[:count].long()

    def sample(self) -> Rows:
        """Read all rows or, of very many, a fixed random sample that suffices for statistics."""
        return self[self.sample_places()]

    def exact_sample(self) -> Tensor:
        """Give the values of ``sample``, with NaN in the cells that are not exact."""
        places = self.sample_places()
        x = self[places].x
        if not self.readings:
            return x
        return x.masked_fill(self.readings.take(self.index[places]).is_uncertain, torch.nan)

    def sample_groups(self) -> Tensor | None:
        """Give the groups of the rows of ``sample``."""
        groups = self.row_groups
        return None if groups is None else torch.from_numpy(groups)[self.sample_places()]

    def check_exact(self) -> None:
        """Refuse rows of which some cell is not exact."""
        if self.readings:
            raise TypeError(f"{self.name} must be exact rows here; draw some with impute(observed)")

    def check_enough(self) -> None:
        """Refuse too few rows."""
        if len(self) < FEWEST_ROWS:
            raise ValueError(
                f"x has {len(self)} rows of positive weight; training needs at least {FEWEST_ROWS}"
            )

    def check_learnable(self) -> None:
        """Refuse rows from which no density can be learned."""
        self.check_enough()
        x = self.exact_sample()
        if readings := self.row_readings:
            checks.check_columns_seen(readings.low, readings.high, self._column_names)
            x = x[~x.isnan().any(1)]
        if len(x) >= FEWEST_ROWS:
            checks.check_columns_differ(x, self._column_names)

    def check_within(self, supports: Sequence[Support]) -> None:
        """Refuse a value outside its column's support."""
        if readings := self.row_readings:
            readings.check_unwrapped(supports, self.name)
        ends = [[support.low, support.high] for support in supports]
        if np.isinf(ends).all():
            return
        cure = "that is outside the column's support, so widen the support or drop the row"
        for piece in self.pieces():
            x = self[piece].x
            low, high = x.new_tensor(ends).T
            is_outside = (x < low) | (x > high)
            if self.readings:
                is_outside, x = self.readings.take(self.index[piece]).outside(low, high)
            self.refuse(is_outside, x, piece, cure)

    def refuse(self, is_bad: Tensor, x: Tensor, piece: slice, cure: str) -> None:
        """Raise an error that names the first bad value among the rows ``x`` of a piece, if any.

        ``is_bad`` is a mask shaped like ``x``, and ``cure`` is the advice that ends the message.
        """
        checks.refuse_cells(is_bad, x, self.name, cure, self._column_names, self.index[piece])

    @property
    def _column_names(self) -> Sequence[Any]:
        return self.names[0] or ()

    def sample_places(self) -> Tensor | slice:
        """Give the places of the rows of ``sample``."""
        count = _SAMPLE_CELLS // sum(self.widths)
        count = min(max(count, _FEWEST_SAMPLE_ROWS), _MOST_SAMPLE_ROWS)
        if len(self) <= count:
            return slice(None)
        return self.choose(count, torch.Generator().manual_seed(0)).sort().values


def _checked_cells(
    x: Data | Observed, argument: str, width: int | None, names: Names
) -> tuple[np.ndarray, Names, Readings | None]:
    """Give a user's rows ``(n, d)``, their columns' names, and any readings that are not exact."""
    if not isinstance(x, Observed):
        x = checks.by_name(x, argument, names)
        table = checks.as_stored(x, argument, width, cure=_CURE_FOR_A_HOLE)
        return table, names or checks.names_of(x, argument), None
    values, readings = x.checked(argument, width, names)
    names = names or checks.names_of(x.x, argument)
    values = readings.low.to(values).masked_fill(readings.is_uncertain, torch.nan)
    checks.as_stored(values.nan_to_num(0), argument, width)  # This refuses other shapes.
    return values.numpy(), names, readings if readings.is_uncertain.any() else None
