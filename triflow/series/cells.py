"""The columns that are modelled as they are: categories, counts, and all columns of a panel.

They are the *cells* of a table model, with its rules and its privacy, which serves all times. Its
context is what a row recalls of the earlier ones. Where times are irregular, the gap to the next
row is one more column. In a panel, a missing gap ends the course, and first rows have a flow of
their own.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow.columns import ColumnType
from triflow.columns.mixed import FARTHEST_LEVEL
from triflow.inference.evidence import Evidence
from triflow.inference.sampler import LENIENT
from triflow.positions import View
from triflow.series.lags import LAST, LEVEL, SECOND_LAST
from triflow.tables import TableModel
from triflow.tables.codec import Codec
from triflow.tables.rules.applying.wrapper import mixed_of, relations_of

_FEW_CATEGORIES = 12  # Of more, a row sees only the last one.
_AMOUNTS_IN_A_CONTEXT = 64  # Each amount is seen through as many smoothers as this allows.
_FEWEST_SMOOTHERS = 4


class StepTable(TableModel):
    """A table model whose contexts are numbers already."""

    def _contexts(self, context: Any, rows: int | None) -> np.ndarray | None:
        return context


@dataclass(frozen=True)
class CellChannels:
    """Turns the rows of a table's flow into channels to remember, and those into a context.

    An *amount* is a number on the scale on which its layer predicts it. Each category, and being
    missing, has an indicator.
    """

    types: tuple[ColumnType, ...]

    def of(self, rows: np.ndarray) -> np.ndarray:
        """Give the channels ``(n, c)`` of rows ``(n, m)``: amounts, and then indicators."""
        amounts, few, many = self._by_kind(rows)
        return np.column_stack([*amounts, *few, *many, rows[:, :0]])

    def context(self, recalled: np.ndarray, first: int) -> np.ndarray:
        """Give the cells' context from smoothers ``(n, k, c)``, whose channel ``first`` is theirs.

        Numbers come before the cells' channels, and known contexts after them.
        """
        amounts, few, many = self._counts
        numbers, of_amounts, of_few, of_many, known = np.split(
            recalled, first + np.cumsum([0, amounts, few, many]), -1
        )
        smoothers = max(_AMOUNTS_IN_A_CONTEXT // max(amounts, 1), _FEWEST_SMOOTHERS)
        seen = [
            numbers[:, [LAST]],
            numbers[:, [LAST]] - numbers[:, [SECOND_LAST, LEVEL]],
            of_amounts[:, :smoothers],
            of_few[:, : max(_AMOUNTS_IN_A_CONTEXT // max(few, 1), LEVEL + 1)],
            of_many[:, [LAST]],
            known[:, [LAST, LEVEL]],
        ]
        return np.hstack(
            [block.reshape(len(block), block.shape[1] * block.shape[2]) for block in seen]
        )

    @cached_property
    def _counts(self) -> list[int]:
        return [*map(len, self._by_kind(np.zeros((1, len(self.types)))))]

    def _by_kind(self, rows: np.ndarray) -> tuple[list[np.ndarray], ...]:
        """Give the amounts, the indicators of few categories, and those of many."""
        amounts: list[np.ndarray] = []
        few: list[np.ndarray] = []
        many: list[np.ndarray] = []
        for column, values in zip(self.types, rows.T, strict=True):
            mixed, is_seen = mixed_of(column), np.isfinite(values)
            if mixed and mixed.missing_share:
                few.append(1.0 * np.isnan(values))
            if mixed and mixed.categories:
                indicators = np.where(
                    is_seen, values == np.arange(mixed.categories)[:, None], np.nan
                )
                (few if mixed.categories <= _FEW_CATEGORIES else many).extend(indicators)
            if not mixed or mixed.segments:
                levels = _levels(column, torch.from_numpy(np.where(is_seen, values, 0))).numpy()
                is_code = mixed and mixed.categories
                (many if is_code else amounts).append(
                    np.where(is_seen & np.isfinite(levels), levels, np.nan)
                )
        return amounts, few, many


def _levels(column: ColumnType, values: Tensor) -> Tensor:
    mixed, relations = mixed_of(column), relations_of(column)
    if not mixed:
        return column.support.to_line(values)[0]
    if relations and relations.has_base:  # Its margin is that of a distance.
        return values
    assert mixed.segments
    return mixed.segments.encode(values).level.clamp(-FARTHEST_LEVEL, FARTHEST_LEVEL)


class CellRows:
    """The cells of n rows, as a neighbourhood. A position is a mask of the rows of one flow."""

    def __init__(self, contexts: np.ndarray, width: int) -> None:
        self.contexts = contexts
        self.rows = np.empty((len(contexts), width))

    def look(self, at: tuple[np.ndarray, slice]) -> View:
        return View.unscaled(torch.from_numpy(self.contexts[at]))

    def reveal(self, at: tuple[np.ndarray, slice], values: Tensor) -> None:
        self.rows[at[0]] = values.numpy()


def completed(
    table: StepTable,
    rows: np.ndarray,
    is_known: np.ndarray,
    contexts: np.ndarray,
    generator: torch.Generator,
    present: list[int],
) -> np.ndarray:
    """Draw the other cells of rows ``(n, m)`` given the known ones.

    The ``present`` columns must get values. A row for which nothing is found stays as it is.
    """
    evidence = Evidence.observed(torch.from_numpy(rows), torch.from_numpy(is_known))
    wanted = torch.zeros_like(evidence.forced)
    wanted[:, present] = True
    posterior = table._posterior(
        evidence.requesting(wanted), torch.from_numpy(contexts), None, generator
    )
    (drawn,), (is_met,) = posterior.draw_each(1, LENIENT)
    return np.where(is_met.numpy()[:, None], drawn.numpy(), rows)


def gaps_in(codec: Codec, name: Any, rows: np.ndarray) -> np.ndarray:
    """Give the values ``(n,)`` of the gap's column in a flow's rows ``(n, m)``."""
    (part,) = codec.schema.parts[name]
    return codec.parts_of(rows)[part] / codec.schema.columns[name].unit
