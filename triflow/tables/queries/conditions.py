"""Translate evidence on a table's parts to its flow, and the flow's rows back to a frame.

A *part* is one of the numbers that encode a table's column; a time has several. A part is either
*learned*, as a column of the flow, or *carried*: computed from one source part, as a linear copy, a
lookup in a table, or a constant. Evidence on a carried part is evidence on its source. All modules
of this package work through the ``Translator``; fitting and scoring use ``check_possible``.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow.columns import ColumnType
from triflow.flow import TriangularFlow
from triflow.flow.sweep import Sweep
from triflow.inference.evidence import Evidence, Factor, indices
from triflow.inference.posterior import Posterior
from triflow.inference.sampler import LENIENT, Weights
from triflow.modes import plain_mode
from triflow.observed import Readings
from triflow.tables import dtypes
from triflow.tables.codec import Codec
from triflow.tables.rules.applying.ruled import ruled_columns
from triflow.tables.schema.inexact import Seen, with_inexact
from triflow.tables.schema.parts import IMPOSSIBLE
from triflow.tables.summary import summarise


@dataclass(frozen=True)
class Translator:
    """A table model's codec and flow. Evidence here has a column for each *part* of the table."""

    codec: Codec
    flow: TriangularFlow

    def columns_of(self, name: Any) -> list[int]:
        """Give the flow's columns that are parts of this column of the table."""
        learned = self.codec.learned
        return [learned.index(part) for part in self.codec.schema.parts[name] if part in learned]

    def type_of(self, part: int) -> ColumnType:
        """Give the type that a learned part has in the flow."""
        return self.flow.types[self.codec.learned.index(part)]

    def cells_of(self, rows: Mapping[Any, Any], count: int) -> Tensor:
        """Make a mask ``(count, parts)`` from ``{column name: one flag, or one for each row}``."""
        cells = np.zeros((self.codec.schema.size, count), dtype=bool)
        for name, flags in rows.items():
            cells[self.codec.schema.parts[name]] = flags
        return torch.from_numpy(cells).T

    def observed(self, seen: Seen, rows: Mapping[Any, Any], exactly: bool = False) -> Evidence:
        """Observe some columns, each where it is inexact and in the rows flagged for it.

        With ``exactly``, an unknown category is not read as the pool of rare ones, and no number is
        rounded.
        """
        schema, frame = self.codec.schema, seen.frame
        if seen.holes_are_unknown:
            rows = {name: frame[name].notna().to_numpy() & flags for name, flags in rows.items()}
        values = np.zeros((schema.size, len(frame)))
        for name in rows:
            column = schema.columns[name]
            encode = column.encode_exactly if exactly else column.encode
            values[schema.parts[name]] = encode(dtypes.plain(frame[name]))
        evidence = Evidence.observed(torch.from_numpy(values).T, self.cells_of(rows, len(frame)))
        inexact = {name: seen.inexact[name] for name in rows if name in seen.inexact}
        return self._with_readings(evidence, schema.encode_readings(inexact))

    def whole_rows(self, seen: Seen) -> Evidence:
        """Observe all cells. A missing one is evidence too, unless holes are unknown."""
        self.codec.schema.check_covered(seen.frame)
        return self.observed(seen, dict.fromkeys(self.codec.schema.columns, True))

    def completed(self, seen: Seen, contexts: Tensor, generator: torch.Generator) -> np.ndarray:
        """Give the parts ``(parts, n)``, with a draw for each cell that is inexact or unknown.

        The contexts are ``(n, c)`` or ``(1, c)``. Such a cell becomes ``IMPOSSIBLE`` if the model
        has no value for it.
        """
        if seen.is_plain:
            return self.codec.schema.encode(seen.frame)
        evidence = self.whole_rows(seen)
        parts = evidence.values.T.numpy().copy()
        rows = indices(~evidence.fixed.all(1))
        evidence = evidence.take(rows)
        # An impossible cell is left out of the evidence, or its whole row would seem impossible.
        impossible = self.impossible(evidence)
        usable = self.for_flow(evidence.without(impossible))
        sweep = Sweep(self.flow.coordinates, self.flow.layers)
        posterior = Posterior(sweep, usable, contexts.expand(len(seen), -1)[rows], generator)
        with plain_mode(), torch.no_grad():
            (drawn,), (met,) = posterior.draw_each(1, LENIENT)
        is_drawn = (met[:, None] & ~impossible).T.numpy()
        draws = np.where(is_drawn, self.codec.parts_of(drawn.numpy()), IMPOSSIBLE)
        parts[:, rows.numpy()] = np.where(evidence.fixed.T, parts[:, rows.numpy()], draws)
        return parts

    def with_sources(self, evidence: Evidence, lookups: bool = True) -> Evidence:
        """Add what the evidence on carried parts implies for their sources.

        With ``lookups=False`` only linear copies are used, which alone have a factor other than 0.
        """
        for carried in self.codec.carried:
            if lookups or carried.factor:
                # A source has whole values if its grid has a step.
                whole_source = bool(carried.factor and self.type_of(carried.source).grid[0])
                evidence = carried.restrict_source(evidence, whole_source)
        return evidence

    def for_flow(self, evidence: Evidence) -> Evidence:
        """Give the same evidence on the flow's columns."""
        evidence, learned = self.with_sources(evidence), self.codec.learned
        sets = {
            learned.index(part): evidence.sets[part] for part in evidence.sets if part in learned
        }
        factors = tuple(map(self._on_columns, evidence.factors))
        low, high, may_be_missing, forced = (tensor[:, learned] for tensor in evidence.tensors)
        readings = evidence.readings and evidence.readings.take((..., learned))
        return Evidence(low, high, may_be_missing, forced, sets, factors, readings)

    def for_scoring(self, evidence: Evidence) -> Evidence:
        """Act as ``for_flow``, but give probability 0 to a row with a value that cannot occur."""
        possible = ~self.impossible(evidence).any(1)
        # An empty range on any one column, here the first, makes its row contradictory.
        high = torch.where(possible, math.inf, -math.inf)
        return self.for_flow(evidence).within(0, -high, high, may_be_missing=possible)

    def to_frame(self, rows: Tensor, evidence: Evidence | None = None) -> pd.DataFrame:
        """Decode the flow's rows ``(n, d)``. A carried part keeps any value that was given."""
        parts = self.codec.parts_of(rows.cpu().numpy())
        if evidence is not None:
            parts = np.where(evidence.fixed.T, evidence.values.T, parts)
        return self.codec.schema.decode(parts)

    def impossible(self, evidence: Evidence) -> Tensor:
        """Mark the parts ``(n, parts)`` whose value or range the model cannot give.

        A value is judged after the earlier ones, and a range only by its support.
        """
        solved = self.with_sources(evidence, lookups=False)
        parts = solved.values.where(solved.fixed, IMPOSSIBLE).T
        wrong = torch.zeros_like(parts, dtype=torch.bool)
        wrong[self.codec.learned] = self._impossible_columns(parts[self.codec.learned])
        # Unknown parts hold IMPOSSIBLE too, so `unusable` marks the unknown and the impossible.
        unusable = wrong.numpy()
        values = parts.numpy()
        given = evidence.fixed.T.numpy()
        for carried in self.codec.carried:
            part, source = carried.part, carried.source
            known = ~unusable[source] & (values[source] != IMPOSSIBLE)
            follows = carried.holds(values[part], np.where(known, values[source], 0))
            # A part is checked against a known source. A constant is its own source.
            unusable[part] = ~follows & (known | (source == part))
            if carried.table is not None:  # A lookup must be one of the entries of its table.
                unusable[part] |= ~pd.Index(values[part]).isin(np.array(carried.table, dtype=float))
            elif carried.factor:  # A copy is at fault if it alone implies an impossible source.
                unusable[part] |= unusable[source] & ~given[source]
        return torch.from_numpy(unusable & given).T | self._outside_supports(evidence)

    def by_column(self, cells: Tensor) -> dict[Any, np.ndarray]:
        """Turn a mask ``(n, parts)`` into a mask ``(n,)`` for each column with any marked part."""
        counts = self.codec.by_column(cells.T.numpy())
        return {name: count > 0 for name, count in counts.items() if count.any()}

    def refuse(self, cells: Tensor, frame: pd.DataFrame, argument: str) -> None:
        """Raise an error that names the first cell marked in ``(n, parts)``, if any is marked."""
        if not cells.any():
            return
        (name, rows), *_ = self.by_column(cells).items()
        kind, support, _, rules = summarise(self.codec, self.flow).loc[name]
        message = (
            f"{argument} has {frame[name].tolist()[rows.argmax()]!r} in column {name!r}, which "
            f"is outside its support ({kind}: {support})"
        )
        if pool := self.codec.schema.columns[name].pool:
            message += f"; rare categories go by the name {pool!r}"
        if rules:
            message += f", or breaks a rule: {rules}"
        raise ValueError(message)

    def _with_readings(self, evidence: Evidence, inexact: Mapping[int, Readings]) -> Evidence:
        """Put the readings ``(n,)`` of some parts into evidence of exact and unknown cells."""
        if not inexact:
            return evidence
        for part, readings in inexact.items():
            if readings.noise.any() and part not in self.codec.learned:
                name = self.codec.schema.owners[part]
                raise ValueError(
                    f"column {name!r} can have no noise, as it is constant or follows from another"
                )
        exact = Readings(evidence.low, evidence.high, torch.zeros_like(evidence.low))
        read = Evidence.read(with_inexact(exact, inexact))
        # A range that holds no value of its grid is impossible, and is not a missing cell.
        is_present = {self.codec.schema.owners[p]: ~cells.is_hole for p, cells in inexact.items()}
        may_be_missing = read.may_be_missing & ~self.cells_of(is_present, len(read))
        return replace(read, may_be_missing=may_be_missing)

    def _outside_supports(self, evidence: Evidence) -> Tensor:
        """Mark the ranges ``(n, parts)`` that hold no value of their part."""
        outside = torch.zeros_like(evidence.bounded)
        for part in indices(evidence.bounded.any(0)).tolist():
            is_other = torch.arange(outside.shape[1]) != part
            alone = self.with_sources(evidence.without(is_other))
            outside[:, part] = alone.contradictory
            for source in self.codec.columns_behind(self.codec.schema.owners[part]):
                least, most = self.flow.types[source].within(-math.inf, math.inf)
                low, high = (ends[:, self.codec.learned[source]] for ends in alone.tensors[:2])
                outside[:, part] |= (low > most) | (high < least)
        return outside & evidence.bounded

    def _impossible_columns(self, x: Tensor) -> Tensor:
        """Mark the flow's values ``(d, n)`` that lie outside their support, or break a rule."""
        ruled = {column.column: column for column in ruled_columns(self.flow.types)}
        x = x.clone()
        for index, column in enumerate(self.flow.types):
            wrong = ~column.is_possible(x[index])
            if index in ruled:
                wrong |= ruled[index].breaks_relations(x)
            x[index, wrong] = IMPOSSIBLE  # The rules of later columns read this as unknown.
        return x == IMPOSSIBLE

    def _on_columns(self, factor: Factor) -> Factor:
        """Turn a factor on the parts of one column into one on the flow's columns."""

        def weigh(rows: Tensor) -> Weights:
            return factor.weigh(torch.from_numpy(self.codec.parts_of(rows.numpy())).T)

        name = self.codec.schema.owners[factor.columns[0]]
        return Factor(self.codec.columns_behind(name), weigh)


def repeated(evidence: Evidence, count: int) -> Evidence:
    """Repeat one row of evidence ``count`` times. Evidence of ``count`` rows stays as it is."""
    return (
        evidence if len(evidence) == count else evidence.take(torch.zeros(count, dtype=torch.long))
    )


@plain_mode()
def check_possible(
    codec: Codec,
    flow: TriangularFlow,
    parts: np.ndarray,
    frame: pd.DataFrame,
    holes_are_unknown: bool = False,
) -> None:
    """Raise if one of the ``parts`` ``(parts, n)`` lies outside its support, or breaks a rule.

    They are the encoding of ``frame``, whose cell the error quotes.
    """
    translator = Translator(codec, flow)
    observe = Evidence.observed if holes_are_unknown else Evidence.complete
    evidence = observe(torch.from_numpy(parts).T)
    translator.refuse(translator.impossible(evidence), frame, "frame")
