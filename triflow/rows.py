"""Weighted rows with their contexts, as calibration and training take them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data, Names
from triflow.supports import Support

FEWEST_ROWS = 10
_SAMPLE_CELLS = 2**21
_SAMPLE_ROWS = (4000, 200_000)


class Rows(NamedTuple):
    """CPU tensors ``(n, d)``, ``(n, c)`` and ``(n,)``. c may be zero; no weight is."""

    x: Tensor
    context: Tensor
    weights: Tensor


def first_repeats(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each row, the first one with the same value in the same group."""
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    pairs = pd.factorize(codes * (groups.max(initial=0) + 1) + groups)[0]
    return np.unique(pairs, return_index=True)[1][pairs]


def unit_share(weights: Tensor, groups: Tensor | None) -> Tensor:
    """The share of one independent row or group, by Kish's effective count. Weights sum to 1."""
    return (weights if groups is None else groups.bincount(weights)).square().sum()


@dataclass(frozen=True)
class RowSource:
    """Some rows of checked arrays, which stay where the user keeps them: on disk, perhaps.

    Attributes:
        x: All rows.
        context: Their contexts, of width zero if there are none.
        weights: Their weights, or None for equal ones.
        index: The numbers of the rows that belong to this source, ascending.
        name: The argument that the rows came in, for errors.
        names: The names of the columns and of the context's, where they have any.
        groups: For each of all rows, the number of a group that must stay on one side of a split.
    """

    x: np.ndarray
    context: np.ndarray
    weights: Tensor | None
    index: Tensor
    name: str
    names: tuple[Names, Names] = (None, None)
    groups: np.ndarray | None = None
    items: Tensor | None = None

    @classmethod
    def checked(
        cls,
        x: Data,
        context: Data | None,
        weights: Data | None = None,
        widths: tuple[int | None, int | None] = (None, None),
        names: tuple[Names, Names] = (None, None),
        arguments: tuple[str, str] = ("x", "context"),
    ) -> "RowSource":
        """The rows with positive weight, all finite, and of these widths and names, if any."""
        x, context = map(checks.by_name, (x, context), arguments, names)
        found = (
            names[0] or checks.names_of(x, arguments[0]),
            names[1] or checks.names_of(context, arguments[1]),
        )
        width, context_width = widths
        table = checks.as_stored(x, arguments[0], width)
        if len(table) == 0:
            raise ValueError(f"{arguments[0]} has no rows")
        if context_width is not None:
            checks.check_context_expected(context, context_width, arguments[1])
        contexts = table[:, :0]
        if context is not None:
            contexts = checks.as_stored(context, arguments[1], context_width, len(table))
        index = torch.arange(len(table), dtype=torch.int32 if len(table) < 2**31 else torch.int64)
        if weights is not None:
            weights = checks.as_weights(weights, len(table))
            index = index[weights > 0]
        return cls(table, contexts, weights, index, arguments[0], found)

    def grouped(self, labels: Any) -> "RowSource":
        """The same rows, in the groups that a user's labels give. None or False give none."""
        if labels is None or labels is False:
            return self
        return replace(self, groups=checks.as_groups(labels, len(self.x)))

    def check_enough(self) -> None:
        """Refuse too few rows."""
        if len(self) < FEWEST_ROWS:
            raise ValueError(
                f"x has {len(self)} rows of positive weight; training needs at least {FEWEST_ROWS}"
            )

    def check_learnable(self) -> None:
        """Refuse rows from which no density can be learned."""
        self.check_enough()
        checks.check_columns_differ(self.sample().x, self.names[0] or ())

    def check_within(self, supports: Sequence[Support]) -> None:
        """Refuse a value outside its column's support."""
        ends = [[support.low, support.high] for support in supports]
        if np.isinf(ends).all():
            return
        cure = "that is outside the column's support, so widen the support or drop the row"
        for piece in self.pieces():
            x = self[piece].x
            low, high = x.new_tensor(ends).T
            bad = (x < low) | (x > high)
            checks.refuse_cells(bad, x, self.name, cure, self.names[0] or (), self.index[piece])

    @property
    def widths(self) -> tuple[int, int]:
        """The number of columns, and of context columns."""
        return self.x.shape[1], self.context.shape[1]

    @property
    def own_weights(self) -> Tensor | None:
        return None if self.weights is None else self.weights[self.index]

    @property
    def row_groups(self) -> np.ndarray | None:
        """The groups of this source's rows, numbered from 0."""
        if self.groups is None:
            return None
        return np.unique(self.groups[self.index.numpy()], return_inverse=True)[1]

    @property
    def effective_count(self) -> float:
        """The number of equally weighted rows that would carry as much information."""
        weights = self.own_weights
        return len(self) if weights is None else float(weights.sum() ** 2 / weights.square().sum())

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, places: Tensor | slice) -> Rows:
        """Read these rows."""
        index = self.index[places]
        x, context = (checks.as_tensor(part[index.numpy()], "x") for part in (self.x, self.context))
        if self.weights is None:
            return Rows(x, context, torch.ones(len(index), dtype=torch.float64))
        return Rows(x, context, self.weights[index])

    def pieces(self) -> Iterator[slice]:
        """Places that cover the source, a few megabytes at a time."""
        return checks.row_pieces(len(self), sum(self.widths))

    def subset(self, mask: np.ndarray) -> "RowSource":
        # numpy, because torch's boolean indexing makes 8 bytes a row on the way.
        return replace(self, index=torch.from_numpy(self.index.numpy()[mask]))

    def sample(self) -> Rows:
        """All rows, or a fixed random choice of as many as statistics of them need."""
        return self[self._sample_places()]

    def sample_groups(self) -> Tensor | None:
        """The groups of the rows of ``sample``."""
        groups = self.row_groups
        return None if groups is None else torch.from_numpy(groups)[self._sample_places()]

    def _sample_places(self) -> Tensor | slice:
        count = min(max(_SAMPLE_CELLS // sum(self.widths), _SAMPLE_ROWS[0]), _SAMPLE_ROWS[1])
        if len(self) <= count:
            return slice(None)
        return self.choose(count, torch.Generator().manual_seed(0)).sort().values

    def choose(self, count: int, generator: torch.Generator) -> Tensor:
        """Distinct random places."""
        return torch.randperm(len(self), generator=generator, dtype=self.index.dtype)[:count].long()
