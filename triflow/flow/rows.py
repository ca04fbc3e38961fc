"""Weighted rows with their contexts, as calibration and training take them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.supports import Support

FEWEST_ROWS = 10


def default_to_cpu() -> AbstractContextManager[object]:
    """Rows are prepared on the CPU, even after ``torch.set_default_device``."""
    # A device context slows every operation, so it is entered only where it changes something.
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


@dataclass(frozen=True)
class Rows:
    """Checked CPU tensors ``(n, d)``, ``(n, c)`` and ``(n,)``. c may be zero; no weight is."""

    x: Tensor
    context: Tensor
    weights: Tensor

    @classmethod
    def checked(
        cls,
        x: Data,
        context: Data | None,
        weights: Data | None,
        supports: Sequence[Support],
        context_width: int,
        names: tuple[str, str] = ("x", "context"),
    ) -> "Rows":
        """The rows with positive weight, all finite and within the supports."""
        table = checks.as_table(x, names[0], width=len(supports))
        if len(table) == 0:
            raise ValueError(f"{names[0]} has no rows")
        checks.check_context_expected(context, context_width, names[1])
        contexts = table[:, :0]
        if context is not None:
            contexts = checks.as_table(context, names[1], context_width, len(table))
        weights = checks.as_weights(weights, len(table))
        counted = weights > 0
        low, high = table.new_tensor([[support.low, support.high] for support in supports]).T
        checks.refuse_cells(
            ((table < low) | (table > high)) & counted[:, None],
            table,
            names[0],
            "that is outside the column's support, so widen the support or drop the row",
            checks.column_labels(x),
        )
        rows = cls(table, contexts, weights)
        return rows if counted.all() else rows[counted]

    @classmethod
    def for_training(
        cls,
        x: Data,
        context: Data | None,
        weights: Data | None,
        supports: Sequence[Support],
        context_width: int,
    ) -> "Rows":
        """Checked rows from which a density can be learned."""
        rows = cls.checked(x, context, weights, supports, context_width)
        if len(rows) < FEWEST_ROWS:
            raise ValueError(
                f"x has {len(rows)} rows of positive weight; training needs at least {FEWEST_ROWS}"
            )
        checks.check_columns_differ(rows.x, checks.column_labels(x))
        return rows

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, self.context.dtype)

    @property
    def effective_count(self) -> float:
        """The number of equally weighted rows that would carry as much information."""
        return float(self.weights.sum().square() / self.weights.square().sum())

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        return Rows(self.x[index], self.context[index], self.weights[index])
