"""A user's questions to a table model, as conditions on its flow."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow.flow import Conditional, TriangularFlow
from triflow.inference.conditioning import Conditions, sobol_scores
from triflow.inference.holes import best_rows, fault_log_weights, fault_shares, structural_holes
from triflow.inference.particles import FOR_HOLES, ROUGH
from triflow.inference.questions import rerun
from triflow.modes import plain_mode
from triflow.tables.codec import Codec
from triflow.tables.queries.conditions import Wanted, check_possible
from triflow.tables.queries.given import wanted_of
from triflow.tables.queries.holes import cells_of, evidence_of, holes_of
from triflow.tables.queries.laws import check_predictable, table_law
from triflow.tables.queries.time_laws import time_law
from triflow.tables.schema import dtypes
from triflow.tables.schema.guessing import check_frame
from triflow.tables.schema.microseconds import holds_times


@dataclass(frozen=True)
class Questions:
    """``contexts`` has one row, or one for each row that is asked about."""

    codec: Codec
    flow: TriangularFlow
    contexts: Tensor
    generator: torch.Generator

    @plain_mode()
    def sample(self, n: int, given: Any, do: Any, qmc: bool) -> pd.DataFrame:
        wanted, width = wanted_of(self.codec, self.flow, given, do, n), self.flow.features
        if n and (wanted.fixed.any() or wanted.has_limits or qmc):
            conditions = self._conditions(wanted)
            noise = sobol_scores(n, width, self.generator) if qmc else None
            return self._decode(
                wanted, conditions.draw(torch.arange(n) % len(conditions), noise=noise)
            )
        shape, contexts = ((), self.contexts) if self.flow.context else ((n,), None)
        shape = shape if len(self.contexts) == n else (n,)
        rows = self.flow.sample(shape, contexts, generator=self.generator).reshape(n, width)
        return self.codec.schema.decode(self.codec.parts_of(rows.cpu().numpy()))

    @plain_mode()
    def conditional(self, column: Any, given: Any, context: Any) -> Conditional:
        check_predictable(self.codec, column)
        schema = self.codec.schema
        if isinstance(given, pd.DataFrame):
            spare = {*schema.left_out, *getattr(context, "columns", ())} - {*schema.columns}
            names = schema.check_names((n for n in given if n not in {column, *spare}), "given")
            wanted = evidence_of(self.codec, self.flow, given, names, column)
        else:
            wanted = wanted_of(self.codec, self.flow, given, None, None)
            if given is not None and column in given and wanted.fixed[schema.parts[column]].any():
                raise ValueError(f"given fixes {column!r}, the column whose law is asked for")
        conditions, frames = self._conditions(wanted), [given, context]
        if not holds_times(schema.columns[column]):
            return table_law(self.codec, conditions, column, frames)
        return time_law(self.codec, conditions, column, frames, partial(self._log_joints, wanted))

    @plain_mode()
    def impute(
        self, frame: pd.DataFrame, names: list[Any], shape: tuple[int, ...] | None, structural: bool
    ) -> list[pd.DataFrame]:
        """As many copies as the shape has, or without one the best single values."""
        wanted, rows = holes_of(self.codec, self.flow, frame, names)
        count, contexts = math.prod(shape or ()), self.contexts
        if not len(rows) or not count:
            return [frame.copy() for _ in range(count)]
        own = replace(self, contexts=contexts if len(contexts) == 1 else contexts[rows])
        conditions = own._conditions(wanted)
        if not structural and (stay := structural_holes(conditions).T.numpy()).any():
            for name in names:
                if columns := self._columns(name):
                    parts = self.codec.schema.parts[name]
                    wanted.fixed[parts] |= stay[columns[0]]
                    wanted.present[parts] &= ~stay[columns[0]]
            conditions = own._conditions(wanted)
        if shape is None:
            wholes = map(self._columns, self.codec.schema.columns)
            drawn = best_rows(conditions, [whole for whole in wholes if len(whole) > 1])
        else:
            drawn = conditions.draw(torch.arange(len(rows)).repeat(count), FOR_HOLES).cpu()
        valued = conditions.known.fixed & ~conditions.known.values.isnan()
        failed = (drawn.isnan().all(1) & valued.any(1).repeat(count)).numpy()
        if failed.any():
            warnings.warn(
                f"no values were found that complete {len({*np.tile(rows, count)[failed]}):,} rows "
                f"within the rules, such as row {frame.index[rows[failed.argmax() % len(rows)]]!r}"
                "; their holes stay",
                stacklevel=5,
            )
        places = np.flatnonzero(~failed)
        decoded = self._decode(wanted, drawn[places], places).set_axis(places)
        return [
            _filled(frame, names, decoded[places // len(rows) == copy], rows)
            for copy in range(count)
        ]

    @plain_mode()
    def counterfactual(self, frame: pd.DataFrame, do: Any) -> pd.DataFrame:
        values = self.codec.schema.encode(frame)
        check_possible(self.codec, self.flow, values, frame)
        wanted = wanted_of(self.codec, self.flow, None, do, len(frame))
        conditions = self._conditions(wanted, len(frame))
        rows = rerun(self.flow, conditions, torch.from_numpy(values[self.codec.learned].T))
        changed, result = self._decode(wanted, rows).set_axis(frame.index), frame.copy()
        after = self.codec.schema.encode(changed)
        for name, differ in self.codec.by_column(~np.isclose(values, after, 0, 0, True)).items():
            if differ.any():
                result[name] = changed[name]
                if getattr(self.codec.schema.columns[name], "pool", None):  # a rare name stays
                    result[name] = changed[name].where(differ > 0, frame[name].array)
        return result

    @plain_mode()
    def marginal_log_prob(self, frame: pd.DataFrame) -> Tensor:
        check_frame(frame, "frame")
        if not (names := [name for name in self.codec.schema.columns if name in frame]):
            raise ValueError(f"frame has none of the columns {[*self.codec.schema.columns]}")
        totals = self._log_marginals(cells_of(self.codec, frame, names), FOR_HOLES.attempts)
        if len(lost := totals.isinf().nonzero()[:, 0]):
            warnings.warn(
                f"{len(lost):,} of {len(totals):,} rows have -inf, such as row "
                f"{frame.index[int(lost[0])]!r}: the model cannot give their cells, or no values "
                "were found that complete them within the rules",
                stacklevel=5,
            )
        return totals

    @plain_mode()
    def blame(self, frame: pd.DataFrame) -> pd.DataFrame:
        schema, values = self.codec.schema, self.codec.schema.encode(frame)
        whole, parts = cells_of(self.codec, frame, schema.columns), []
        if not len(frame):
            return pd.DataFrame(0.0, frame.index, [*schema.columns])
        x = torch.from_numpy(values[self.codec.learned].T)
        stray = np.zeros(values.shape)
        stray[self.codec.learned] = fault_log_weights(self._conditions(whole), x).T.numpy()
        for copy in self.codec.carried:
            stray[copy.part] = stray[copy.source] * (copy.factor != 0 or copy.table is not None)
        for name, own in schema.parts.items():
            others = replace(whole, fixed=whole.fixed.copy())
            others.fixed[own] = False
            weights = self._log_marginals(others, 1).numpy() + stray[own].sum(0)
            parts.append(np.where(frame[name].notna(), weights, -np.inf))
        impossible = [*self.codec.by_column(whole.impossible(self.codec, self.flow)).values()]
        shares = fault_shares(*(torch.from_numpy(np.array(own).T) for own in (parts, impossible)))
        return pd.DataFrame(shares.numpy(), frame.index, [*schema.columns])

    def _log_joints(self, wanted: Wanted, rows: np.ndarray, parts: dict[int, np.ndarray]) -> Tensor:
        """The log marginals of these conditions, with further parts fixed."""
        own = wanted.take(rows)
        for part, values in parts.items():
            own.values[part], own.fixed[part] = values, True
        contexts = self.contexts[rows % len(self.contexts)]
        return replace(self, contexts=contexts)._log_marginals(own, ROUGH.attempts)

    def _log_marginals(self, wanted: Wanted, attempts: int) -> Tensor:
        possible = torch.from_numpy(~wanted.impossible(self.codec, self.flow).any(0))
        totals = torch.full((len(possible),), -math.inf, dtype=torch.float64)
        conditions = self._conditions(wanted.with_copies_solved(self.codec, self.flow))
        own = conditions.take(possible.nonzero()[:, 0])
        totals[possible] = own.log_marginals(replace(ROUGH, attempts=attempts))
        return totals

    def _columns(self, name: Any) -> list[int]:
        """Those of the flow."""
        learned = self.codec.learned
        return [learned.index(part) for part in self.codec.schema.parts[name] if part in learned]

    def _conditions(self, wanted: Wanted, count: int | None = None) -> Conditions:
        sizes = {wanted.fixed.shape[1], len(self.contexts)} - {1}
        if len(sizes) > 1:
            raise ValueError(
                f"context has {len(self.contexts):,} rows; pass one, or one a row: "
                f"{wanted.fixed.shape[1]:,}"
            )
        count = min(sizes, default=1) if count is None else count
        # One condition is translated once, however many contexts share it.
        rows = torch.arange(count) % max(wanted.fixed.shape[1], 1)
        known = wanted.for_flow(self.codec).take(rows)
        flow, contexts = self.flow, self.contexts.expand(count, -1)
        return Conditions(flow.coordinates, flow.layers, known, contexts, self.generator)

    def _decode(self, wanted: Wanted, rows: Tensor, places: Any = None) -> pd.DataFrame:
        """The rows take the conditions in turn, unless ``places`` says which."""
        own = wanted.take(np.arange(len(rows)) if places is None else places)
        parts = self.codec.parts_of(rows.cpu().numpy())
        return self.codec.schema.decode(np.where(own.fixed, own.values, parts))


def _filled(
    frame: pd.DataFrame, names: list[Any], drawn: pd.DataFrame, rows: np.ndarray
) -> pd.DataFrame:
    """The index of ``drawn`` counts through ``rows``, which are places in the frame."""
    filled, own = frame.reset_index(drop=True), drawn.set_axis(rows[drawn.index % len(rows)])
    for name in names:
        if len(holes := own[name][filled[name].isna().to_numpy()[own.index]].dropna()):
            filled[name] = dtypes.with_filled(filled[name], holes)
    return filled.set_axis(frame.index)
