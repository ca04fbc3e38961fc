"""What inference needs of a flow: a sweep over its columns, and the law of one column.

``flow/sweep.py`` and ``flow/column_law.py`` provide both. Rows are ``(n, d)``, in the data's units
and column order, with NaN for a missing value. All tensors are on the sweep's device.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from triflow.cdfs.functions import Noise
from triflow.columns import ColumnType


class ColumnLaw(Protocol):
    """A column's law in each of n rows, given its parents and that it is not missing.

    Tensors are ``(n,)``, in float64. A value u of the CDF is given as its log-odds, log(u / (1-u)).
    """

    @property
    def free(self) -> Tensor:
        """Where the parents leave the column more than one value."""

    @property
    def log_present(self) -> Tensor:
        """The log-probability that the column is not missing."""

    def take(self, rows: Tensor) -> "ColumnLaw":
        """Select rows by their indices."""

    def log_odds(self, y: Tensor) -> Tensor:
        """Give the log-odds of a value up to y."""

    def quantile(self, log_odds: Tensor) -> Tensor:
        """Give the least value whose CDF reaches these log-odds."""

    def quantile_cell(self, log_odds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the quantile, and the log-odds at the foot and the top of the CDF's step there."""

    def within(self, low: Tensor, high: Tensor, log_odds: Tensor) -> tuple[Tensor, Tensor]:
        """Give the quantile of the law truncated to a range, and the range's log mass."""

    def moments(self) -> tuple[Tensor, Tensor]:
        """Give the mean and the variance, on the CPU."""


class Swept(Protocol):
    """The result of a sweep."""

    @property
    def values(self) -> Tensor:
        """The rows. The columns that the sweep did not reach hold arbitrary numbers."""

    @property
    def log_probs(self) -> Tensor:
        """The log-probability ``(n, d)`` of each fixed or present cell given the earlier cells."""


class Sweep(Protocol):
    """A flow as one pass over its columns. Stage s handles the column ``order[s]``."""

    @property
    def columns(self) -> Sequence[ColumnType]: ...

    @property
    def order(self) -> Sequence[int]: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def chunk(self) -> int:
        """How many rows are best swept at once."""

    @property
    def spreads(self) -> Tensor:
        """About the standard deviation ``(d,)`` of each column, on the CPU."""

    def parents(self, stage: int) -> Sequence[int]:
        """Give the stages that this one depends on."""

    def noise(self, scores: Tensor, inverted: Sequence[bool], generator: torch.Generator) -> Noise:
        """Make the noise of a sweep from normal scores ``(n, stages)``.

        An *inverted* stage will take the quantile at its score. The others get fresh noise.
        """

    def run(
        self,
        context: Tensor,
        noise: Noise,
        inverted: Sequence[bool],
        x: Tensor,
        fixed: Tensor,
        present: Tensor,
    ) -> Swept:
        """Draw the cells of ``x`` that are not fixed, in the first ``len(inverted)`` stages."""

    def law(self, column: int, x: Tensor, context: Tensor) -> ColumnLaw:
        """Give a column's law in rows that hold its parents."""

    def normal_scores(self, x: Tensor, context: Tensor, generator: torch.Generator) -> Tensor:
        """Give the normal scores ``(n, stages)`` from which a sweep would draw these rows."""

    def draw_tilts(self, count: int, generator: torch.Generator) -> Tensor | None:
        """Draw so many plausible changes of the flow, or give None if their law is not known."""

    def log_ratios(
        self, tilts: Tensor, x: Tensor, context: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Give the log of each tilt's density over the flow's ``(n, tilts)``, at rows ``x``."""
