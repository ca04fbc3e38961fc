"""The query methods of ``TableModel``, which turn frames into evidence and back.

Each reads its arguments as evidence on the table's *parts* (the numbers that encode its columns),
has the ``Translator`` turn that into evidence on the flow, and calls its namesake in
``inference/queries.py``. ``flow/queries.py`` does the same for tensors, with the same keywords.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Seed
from triflow.flow import TriangularFlow
from triflow.flow.sweep import Sweep
from triflow.inference import queries
from triflow.inference.arguments import generator_of, query, row_labels, sort_given
from triflow.inference.conditional import Conditional
from triflow.inference.evidence import Evidence
from triflow.inference.posterior import Posterior
from triflow.observed import Observed
from triflow.tables import dtypes
from triflow.tables.codec import Codec
from triflow.tables.queries import frames
from triflow.tables.queries.conditions import Translator, check_possible, repeated
from triflow.tables.queries.given import evidence_of
from triflow.tables.queries.laws import column_law
from triflow.tables.queries.time_laws import time_law
from triflow.tables.schema.inexact import Seen, TableRows

_STACK_LEVEL = 5  # It makes a warning point past the decorators, to the caller's line.


class TableQueries(ABC):
    """The query methods of ``TableModel``, which inherits them.

    In each, ``context`` is a frame with one row or one for each row. ``seed`` is a number or a
    generator that makes the result repeatable, and a ``generator`` takes its place.

    Examples:
        >>> from triflow import fit_table
        >>> a, b = np.random.default_rng(0).integers(0, 5, (2, 300))
        >>> frame = pd.DataFrame({"a": a, "b": b, "total": a + b})
        >>> model = fit_table(frame, steps=1, progress=False)
        >>> model.sample(2, given={"a": 3, "total": 5}, seed=0)["b"].tolist()
        [2, 2]
        >>> model.conditional("total", {"a": [0, 3], "b": 1}).mean().tolist()
        [1.0, 4.0]
        >>> row = pd.DataFrame({"a": [1], "b": [2], "total": [3]})
        >>> model.impute(row.assign(b=np.nan), seed=0)["b"].tolist()
        [2]
        >>> model.counterfactual(row, do={"b": 4})["total"].tolist()
        [5]
        >>> model.marginal_log_prob(row[["total"]]).shape
        torch.Size([1])
        >>> model.blame(row.assign(total=30)).idxmax(axis=1).tolist()
        ['total']
    """

    codec: Codec
    flow: TriangularFlow

    @property
    @abstractmethod
    def complete(self) -> "TableQueries":
        """The model of the complete values."""

    @abstractmethod
    def _contexts(self, context: pd.DataFrame | None, rows: int | None) -> np.ndarray | None:
        """Encode one context, or one for each of so many rows."""

    @query
    @dtypes.takes_frames
    def sample(
        self,
        n: int,
        given: Mapping[Any, Any] | None = None,
        seed: Seed = None,
        *,
        context: pd.DataFrame | None = None,
        qmc: bool = False,
        identifiers: bool = False,
        do: Mapping[Any, Any] | None = None,
        generator: torch.Generator | None = None,
    ) -> pd.DataFrame:
        """Draw ``n`` new rows, with the training frame's names, order, dtypes and rounding.

        Args:
            n: The number of rows.
            given: ``{column: value}``, with one value, one for each row, an ``Interval`` or a set.
                None means missing, and text such as "<0.5" is a range.
            seed: Makes the draws repeatable.
            context: One context, or one for each row.
            qmc: Whether to use scrambled Sobol points. A power of two is the best count for them.
            identifiers: Whether to add made-up values for the columns left out as identifiers.
            do: ``{column: value}`` to set from outside. Only the columns that depend on it change.
            generator: In place of the seed.
        """
        n = checks.check_count(n, "n")
        translator, asked = self._translator, sort_given(given, do)
        contexts = self._context_rows(context, n)
        if qmc or any(asked):
            evidence = evidence_of(translator, asked, n)
            posterior = self._posterior(translator.for_flow(evidence), contexts, seed, generator)
            # Either all n rows share one row of evidence and its context, or each has its own.
            conditions = torch.arange(len(posterior)).expand(n)
            rows = queries.sample(posterior, conditions[:, None], qmc)
            frame = translator.to_frame(rows[:, 0], evidence)
        else:
            source = generator_of(seed, generator)
            if self.flow.context:
                rows = self.flow.sample(context=contexts.expand(n, -1), generator=source)
            else:
                rows = self.flow.sample(n, generator=source)
            frame = translator.to_frame(rows)
        if not identifiers:
            return frame
        maker = self.codec.schema.maker(checks.draw_seed(generator_of(seed, generator)))
        return maker.added_to(frame)

    @query
    @dtypes.takes_frames
    def conditional(
        self,
        column: Any,
        given: Any = None,
        context: Any = None,
        *,
        seed: Seed = 0,
        generator: torch.Generator | None = None,
    ) -> Conditional:
        """Give the law of a column in each of B rows.

        Args:
            column: Its name.
            given: A mapping as for ``sample``, with one value or B for each column, or B rows as a
                frame or ``Observed``. Of those, the column itself and the ones that were left out
                are not read, and a cell that the model cannot give is not used.
            context: One context, or B.
            seed: For a law that comes from draws.
            generator: In place of the seed.
        """
        model = self._model_for(given)
        translator, schema = model._translator, self.codec.schema
        schema.check_names([column], "column")
        if schema.columns[column].kind == "integer":
            raise TypeError(
                f"column {column!r} holds integers too long for a law in float64; draw them with "
                "sample(given=...)"
            )
        if isinstance(given, TableRows):
            seen = Seen.of(given, "given", schema)
            evidence, given = frames.predictors(translator, seen, column, context), seen.frame
        else:
            asked = sort_given(given, None)
            if column in asked.values:
                raise ValueError(f"given fixes {column!r}, the column whose law is asked for")
            evidence = evidence_of(translator, asked, None)
        # One row of evidence goes with any number of contexts.
        contexts = self._context_rows(context, None if len(evidence) == 1 else len(evidence))
        posterior = model._posterior(translator.for_flow(evidence), contexts, seed, generator)
        index = row_labels([given, context], len(posterior))
        if schema.columns[column].holds_times:
            return time_law(translator, evidence, posterior, column, index)
        return column_law(self.codec, posterior, column, index)

    @query
    @dtypes.takes_frames
    def impute(
        self,
        frame: TableRows,
        columns: Sequence[Any] | None = None,
        seed: Seed = None,
        *,
        context: pd.DataFrame | None = None,
        n: int | None = None,
        point: bool = False,
        structural: bool = False,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Copy a frame, with each missing cell drawn given its row, as if it had been observed.

        A cell stays missing if a rule says that its value does not exist. A cell that the model
        cannot give, such as an unseen category, stays as it is, and is not used.

        Args:
            frame: Rows with the model's columns. A censored cell is drawn within its range, and a
                noisy one is replaced by a true value.
            columns: The columns to fill. By default all that had a value in training.
            seed: Makes the draws repeatable.
            context: One context, or one for each row.
            n: If given, the result is a list of this many copies.
            point: Whether to put in the best single value in place of a draw: the mean of a number,
                or the likeliest category.
            structural: Has no effect. It is accepted for programs that were written for 0.2.0.
            generator: In place of the seed.
        """
        complete, schema = self.complete, self.codec.schema
        translator = complete._translator
        names = schema.check_names(schema.columns if columns is None else columns, "columns")
        n = None if n is None else checks.check_count(n, "n")
        seen = Seen.of(frame, "frame", schema)
        frame = seen.frame
        positions, evidence, wanted = frames.incomplete_rows(translator, seen, names)
        contexts = self._context_rows(context, len(frame)).expand(len(frame), -1)[positions]
        posterior = complete._posterior(translator.for_flow(evidence), contexts, seed, generator)
        groups = [group for name in schema.columns if (group := translator.columns_of(name))]
        drawn, met = queries.impute(posterior, wanted[:, self.codec.learned], n, point, groups)
        if len(failed := positions[~met.all(0).numpy()]):
            warnings.warn(
                f"no values were found that complete {len(failed):,} rows within the rules, such "
                f"as row {frame.index[failed[0]]!r}; their cells stay missing",
                stacklevel=_STACK_LEVEL,
            )
        copies = []
        for rows, completed in zip(drawn, met.numpy(), strict=True):
            decoded = translator.to_frame(rows[completed]).set_axis(positions[completed])
            copies.append(frames.filled(translator, seen, decoded, wanted[completed]))
        return copies[0] if n is None else copies

    @query
    @dtypes.takes_frames
    def counterfactual(
        self,
        frame: TableRows,
        do: Mapping[Any, Any],
        context: Any = None,
        *,
        seed: Seed = 0,
        generator: torch.Generator | None = None,
    ) -> pd.DataFrame:
        """Give the rows as they would have been with these values set.

        Each cell keeps its value of the conditional CDF. For a discrete cell, that value is drawn
        within the CDF's step, by ``seed``. So is the true value of a censored or noisy cell.
        """
        seen = Seen.of(frame, "frame", self.codec.schema)
        translator, contexts = self._translator, self._context_rows(context, len(seen))
        generator = generator_of(seed, generator)
        values = translator.completed(seen, contexts, generator)
        check_possible(self.codec, self.flow, values, seen.shown)
        frame = frames.completed(translator, seen, values)
        evidence = evidence_of(translator, sort_given(None, do), len(frame))
        settings = repeated(translator.for_flow(evidence), len(frame))
        posterior = self._posterior(settings, contexts, seed, generator)
        rows = queries.counterfactual(posterior, torch.from_numpy(self.codec.rows_of(values)))
        return frames.with_changes(translator, frame, translator.to_frame(rows, evidence))

    @query
    @dtypes.takes_frames
    def marginal_log_prob(
        self,
        frame: TableRows,
        context: Any = None,
        *,
        seed: Seed = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Give the log-probability ``(n,)`` of the cells that each row has, in any columns.

        A censored cell counts by the probability of its range, and a noisy one by the density of
        its reading.
        """
        seen = Seen.of(frame, "frame", self.codec.schema)
        if self.codec.schema.columns.keys().isdisjoint(seen.frame):
            raise ValueError(f"frame has none of the columns {[*self.codec.schema.columns]}")
        model = self._model_for(frame)
        evidence = frames.present_cells(model._translator, seen)
        totals = model._log_marginals(evidence, context, generator_of(seed, generator))
        _warn_of_impossible(totals, seen.frame.index)
        return totals

    @query
    @dtypes.takes_frames
    def blame(
        self,
        frame: TableRows,
        context: Any = None,
        *,
        seed: Seed = 0,
        generator: torch.Generator | None = None,
    ) -> pd.DataFrame:
        """Assume that one exact cell of each row is erroneous, and give each cell's probability."""
        model = self._model_for(frame)
        translator, schema = model._translator, self.codec.schema
        seen = Seen.of(frame, "frame", schema)
        frame = seen.frame
        contexts = self._context_rows(context, len(frame))
        rows = Evidence.observed(torch.from_numpy(self.codec.rows_of(schema.encode(frame))))
        evidence = frames.present_cells(translator, seen)
        impossible = translator.impossible(evidence)

        def suspect(name: Any) -> queries.Suspect:
            cell = translator.cells_of({name: True}, 1)
            return queries.Suspect(
                self.codec.columns_behind(name),
                others=translator.for_scoring(evidence.without(cell)),
                observed=(evidence.fixed & cell).any(1),
                impossible=(impossible & cell).any(1),
            )

        posterior = model._posterior(rows, contexts, seed, generator)
        shares = queries.blame(posterior, map(suspect, schema.columns))
        return pd.DataFrame(shares.numpy(), frame.index, list(schema.columns))

    @query
    def _log_prob_of_inexact(self, seen: Seen, context: Any) -> Tensor:
        """Give ``log_prob`` for rows of which some cell is censored, noisy or unknown."""
        evidence = self._translator.whole_rows(seen)
        totals = self._log_marginals(evidence, context, checks.as_generator(0))
        _warn_of_impossible(totals, seen.frame.index)
        return totals

    @query
    def _terms_of_inexact(self, seen: Seen, context: Any) -> pd.DataFrame:
        """Give ``conditional_log_probs`` for such rows: what each column adds to their total."""
        translator, schema = self._translator, self.codec.schema
        evidence = translator.whole_rows(seen)
        later = [*dict.fromkeys([*(schema.owners[p] for p in self.codec.learned), *schema.columns])]
        terms, before = {}, torch.zeros(len(seen), dtype=torch.float64)
        while later:
            name = later.pop(0)
            leading = evidence.without(translator.cells_of(dict.fromkeys(later, True), 1))
            totals = self._log_marginals(leading, context, checks.as_generator(0))
            terms[name], before = (totals - before).where(before.isfinite(), 0).numpy(), totals
        _warn_of_impossible(before, seen.frame.index)
        return pd.DataFrame(terms, seen.frame.index)[[*schema.columns]]

    def _log_marginals(
        self, evidence: Evidence, context: Any, generator: torch.Generator
    ) -> Tensor:
        """Give the log-probability ``(n,)`` of evidence on the parts."""
        contexts = self._context_rows(context, len(evidence))
        on_flow = self._translator.for_scoring(evidence)
        totals = queries.marginal_log_prob(self._posterior(on_flow, contexts, None, generator))
        if readings := evidence.readings:
            # A noisy reading has a density, which is to be in its column's units, not its part's.
            schema = self.codec.schema
            units = totals.new_tensor([schema.columns[name].unit for name in schema.owners])
            totals += (evidence.noisy & (readings.low == readings.high)).double() @ units.log()
        return totals

    def _model_for(self, rows: Any) -> "TableQueries":
        """Give the model that answers for these rows. ``Observed`` ones are of complete values."""
        return self.complete if isinstance(rows, Observed) else self

    @property
    def _translator(self) -> Translator:
        return Translator(self.codec, self.flow)

    def _context_rows(self, context: pd.DataFrame | None, rows: int | None) -> Tensor:
        """Encode the contexts as ``(1, c)`` or ``(rows, c)``. A model without any has c = 0."""
        contexts = self._contexts(context, rows)
        return torch.from_numpy(np.zeros((1, 0)) if contexts is None else contexts)

    def _posterior(
        self, evidence: Evidence, contexts: Tensor, seed: Seed, generator: Seed
    ) -> Posterior:
        """Condition the flow on evidence on its columns. A single row or context is repeated."""
        count = len(contexts) if len(evidence) == 1 else len(evidence)
        sweep = Sweep(self.flow.coordinates, self.flow.layers, self.flow.tilts)
        evidence, contexts = repeated(evidence, count), contexts.expand(count, -1)
        return Posterior(sweep, evidence, contexts, generator_of(seed, generator))


def _warn_of_impossible(totals: Tensor, index: pd.Index) -> None:
    if len(lost := index[totals.isinf().numpy()]):
        warnings.warn(
            f"{len(lost):,} of {len(totals):,} rows have -inf, such as row {lost[0]!r}: the model "
            "cannot give their cells, or no values were found that complete them within the rules",
            stacklevel=_STACK_LEVEL + 1,
        )
