"""The questions that a table model answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from triflow import checks
from triflow.checks import Seed
from triflow.inference.conditional import Conditional
from triflow.tables.queries.questions import Questions
from triflow.tables.schema import dtypes


class TableQueries:
    """The query methods of ``TableModel``."""

    @torch.no_grad()
    @dtypes.takes_frames
    def sample(
        self: Any,
        n: int,
        given: Mapping[Any, Any] | None = None,
        seed: Seed = None,
        *,
        context: pd.DataFrame | None = None,
        qmc: bool = False,
        identifiers: bool = False,
        do: Mapping[Any, Any] | None = None,
    ) -> pd.DataFrame:
        """``n`` new rows, with the training frame's names, order, dtypes and rounding.

        Args:
            n: The number of rows.
            given: ``{column: value}``, with one value, one for each row, an ``Interval`` or a set.
                None means missing.
            seed: Makes the draws repeatable.
            context: One context, or one for each row.
            qmc: Whether to use scrambled Sobol points. A power of two is the best count for them.
            identifiers: Whether the columns that were left out as such come back, made up.
            do: ``{column: value}`` to set from outside. Only the columns that depend on it change.
        """
        n = checks.check_count(n, "n")
        rows = self._questions(context, n, seed).sample(n, given, do, qmc)
        if not identifiers:
            return rows
        return self.schema.maker(checks.draw_seed(checks.as_generator(seed))).added_to(rows)

    @torch.no_grad()
    @dtypes.takes_frames
    def conditional(
        self: Any, column: Any, given: Any = None, context: Any = None, *, seed: Seed = 0
    ) -> Conditional:
        """The law of a column in each of B rows.

        Args:
            column: Its name.
            given: A mapping as for ``sample``, with one value or B for each column, or a frame of B
                rows. Of a frame, the column itself and those that were left out are not read.
            context: One context, or B.
            seed: For a law that comes from draws.
        """
        return self._questions(context, None, seed).conditional(column, given, context)

    @torch.no_grad()
    @dtypes.takes_frames
    def impute(
        self: Any,
        frame: pd.DataFrame,
        columns: Sequence[Any] | None = None,
        seed: Seed = None,
        *,
        context: pd.DataFrame | None = None,
        n: int | None = None,
        point: bool = False,
        structural: bool = False,
    ) -> Any:
        """A copy with each missing cell drawn given the row's others, as if it had been observed.

        A cell that the model cannot give, such as an unseen category, stays, and is not used.

        Args:
            frame: Rows with the model's columns.
            columns: The columns to fill. By default all that had a value in training.
            seed: Makes the draws repeatable.
            context: One context, or one for each row.
            n: If given, the result is a list of this many copies.
            point: Whether to put in the best single value in place of a draw: the mean of a number,
                or the likeliest category.
            structural: Whether to fill also the holes where like rows next to never have a value,
                such as the joint income of a single applicant. One that a rule demands stays.
        """
        names = self.schema.check_names(
            self.schema.columns if columns is None else columns, "columns"
        )
        shape = checks.check_copies_wanted(
            () if n is None else (checks.check_count(n, "n"),), point
        )
        copies = self._questions(context, len(frame), seed).impute(frame, names, shape, structural)
        return copies[0] if n is None else copies

    @torch.no_grad()
    @dtypes.takes_frames
    def counterfactual(
        self: Any,
        frame: pd.DataFrame,
        do: Mapping[Any, Any],
        context: Any = None,
        *,
        seed: Seed = 0,
    ) -> pd.DataFrame:
        """The rows as they would have been with these values set.

        Each cell keeps its rank. A discrete cell's is drawn within its step, by ``seed``.
        """
        return self._questions(context, len(frame), seed).counterfactual(frame, do)

    @torch.no_grad()
    @dtypes.takes_frames
    def marginal_log_prob(
        self: Any, frame: pd.DataFrame, context: Any = None, *, seed: Seed = 0
    ) -> torch.Tensor:
        """The log-probability ``(n,)`` of the cells that each row has. A column may be absent."""
        return self._questions(context, len(frame), seed).marginal_log_prob(frame)

    @torch.no_grad()
    @dtypes.takes_frames
    def blame(
        self: Any, frame: pd.DataFrame, context: Any = None, *, seed: Seed = 0
    ) -> pd.DataFrame:
        """If one cell of a row is a stray value, the chance that it is each."""
        return self._questions(context, len(frame), seed).blame(frame)

    def _questions(self: Any, context: Any, rows: int | None, seed: Seed) -> Questions:
        contexts = self._contexts(context, rows)
        own = torch.from_numpy(np.zeros((1, 0)) if contexts is None else contexts)
        return Questions(self.codec, self.flow, own, checks.as_generator(seed))
