"""What is known of a table's rows, as conditions on its flow."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch

from triflow.columns import Mixed
from triflow.flow import TriangularFlow
from triflow.inference.known import Choices, Known, Span
from triflow.tables.codec import Codec
from triflow.tables.rules.carried import Carried
from triflow.tables.schema.parts import IMPOSSIBLE
from triflow.tables.summary import summarise


@dataclass
class Wanted:
    """Parts ``(parts, m)`` that are ``fixed``, or else perhaps known to be ``present``.

    Attributes:
        forced: The fixed parts that an intervention has set.
        ranges: The ends of some parts' ranges.
        sets: The values that some parts may have, among which NaN means missing.
        spans: The ranges of times, in the flow's columns.
    """

    values: np.ndarray
    fixed: np.ndarray
    present: np.ndarray
    forced: list[int] = field(default_factory=list)
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)
    sets: dict[int, np.ndarray] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)

    @property
    def has_limits(self) -> bool:
        return bool(self.ranges or self.sets or self.spans)

    def take(self, rows: np.ndarray) -> "Wanted":
        """A copy of these conditions. One condition stands for all."""
        rows = rows % max(self.fixed.shape[1], 1)
        values, fixed, present = (own[:, rows] for own in (self.values, self.fixed, self.present))
        return replace(self, values=values, fixed=fixed, present=present)

    def for_flow(self, codec: Codec) -> Known:
        """A condition on a part that is carried along is one on its source."""
        column = {part: index for index, part in enumerate(codec.learned)}
        x, fixed, present = (
            torch.from_numpy(np.ascontiguousarray(part[codec.learned].T))
            for part in (self.values, self.fixed, self.present)
        )
        # A hole gets a value because it is asked for, which must not move the row's other holes.
        forced = present & ~fixed
        forced[:, [column[part] for part in self.forced]] = True
        ranges = {column[part]: own for part, own in self.ranges.items() if part in column}
        present[:, [*ranges]] = True
        choices = {}
        for part, own in self.sets.items():
            if part in column:
                values = torch.from_numpy(np.nan_to_num(own, nan=np.inf)).unique()
                everything = torch.ones(len(x), len(values), dtype=torch.bool)
                choices[column[part]] = Choices(values, everything, everything[:, 0].clone())
        for copy in codec.carried:
            if copy.table is not None and (fits := self._fitting_codes(copy)) is not None:
                source = column[copy.source]
                choices[source] = left = _narrowed(choices.get(source), torch.from_numpy(fits))
                if not left.allowed.any(1).all() and self.has_limits:
                    raise ValueError("given is impossible: no category meets all of it")
                # A hole that is all that is left stays one.
                present[:, source] &= left.allowed[:, left.values.isfinite()].any(1)
        return Known(
            x.where(fixed, 0), fixed, present & ~fixed, forced, ranges, choices, self.spans
        )

    def _fitting_codes(self, copy: Carried) -> np.ndarray | None:
        """``(m, codes + 1)``: which of its source's codes give a looked-up part what is wanted."""
        table = np.array(copy.table, dtype=float)
        own, fixed = (part[copy.part, :, None] for part in (self.values, self.fixed))
        # A hole that is to be filled rules out no code: where the entry is missing, it stays.
        fits = ~fixed | np.isclose(own, table, 0, 0, True)
        if copy.part in self.ranges:
            fits &= (table >= self.ranges[copy.part][0]) & (table <= self.ranges[copy.part][1])
        if copy.part in self.sets:
            fits &= np.isclose(self.sets[copy.part][:, None], table, 0, 0, True).any(0)
        return None if fits.all() else fits

    def with_copies_solved(self, codec: Codec, flow: TriangularFlow) -> "Wanted":
        """A condition on a copy is one on its source."""
        values, fixed, present = self.values.copy(), self.fixed.copy(), self.present.copy()
        for copy in codec.carried:
            if copy.factor:
                solved = (values[copy.part] - copy.shift) / copy.factor
                source = flow.types[codec.learned.index(copy.source)]
                if isinstance(source, Mixed) and source.segments and source.segments.discrete.all():
                    solved = solved.round()
                np.copyto(values[copy.source], solved, where=fixed[copy.part] & ~fixed[copy.source])
                fixed[copy.source] |= fixed[copy.part]
                present[copy.source] |= present[copy.part]
        return replace(self, values=values, fixed=fixed, present=present)

    def impossible(self, codec: Codec, flow: TriangularFlow) -> np.ndarray:
        """The fixed parts that the model cannot give. A copy answers for its source's bounds."""
        solved = self.with_copies_solved(codec, flow)
        values, fixed = solved.values, solved.fixed
        bad = np.zeros(values.shape, dtype=bool)
        rows = torch.from_numpy(np.where(fixed, values, IMPOSSIBLE)[codec.learned])
        for own, x, part in zip(flow.types, rows, codec.learned, strict=True):
            wrong = ~own.is_possible(x)
            if isinstance(own, Mixed) and own.relations:
                wrong |= own.breaks_relations(rows)
            bad[part] = wrong.numpy() & fixed[part]
            x[wrong] = IMPOSSIBLE  # which later columns take as unknown
        for copy in codec.carried:
            own, known = values[copy.part], fixed[copy.source] & ~bad[copy.source]
            bad[copy.part] = ~copy.holds(own, np.where(known, values[copy.source], 0))
            bad[copy.part] &= known | (copy.source == copy.part)
            if copy.table is not None:
                listed = np.nan_to_num(np.array(copy.table, dtype=float), nan=-np.inf)
                bad[copy.part] |= ~np.isin(np.where(np.isnan(own), -np.inf, own), listed)
            elif copy.factor:
                bad[copy.part] |= bad[copy.source] & ~self.fixed[copy.source]
        return bad & self.fixed


def _narrowed(before: Choices | None, fits: torch.Tensor) -> Choices:
    """The choices of a column of categories, less those that do not fit."""
    codes = torch.arange(fits.shape[1], dtype=torch.float64)
    codes[-1] = torch.inf
    if before:
        places = torch.searchsorted(codes, before.values)
        return before._replace(allowed=before.allowed & fits[:, places])
    return Choices(codes, fits, 2 * fits.sum(1) <= fits.shape[1])


def check_possible(
    codec: Codec, flow: TriangularFlow, values: np.ndarray, frame: pd.DataFrame
) -> None:
    """Refuse parts ``(parts, n)`` that the model cannot give."""
    fixed = np.ones(values.shape, dtype=bool)
    refuse(Wanted(values, fixed, ~fixed).impossible(codec, flow), codec, flow, frame, "frame")


def refuse(
    bad: np.ndarray, codec: Codec, flow: TriangularFlow, frame: pd.DataFrame, argument: str
) -> None:
    """Raise for the first of the ``bad`` parts ``(parts, n)``, if there is one."""
    for name, rows in codec.by_column(bad).items():
        if rows.any():
            kind, support, _, rules = summarise(codec, flow).loc[name]
            pool = getattr(codec.schema.columns[name], "pool", None)
            hint = f"; rare categories go by the name {pool!r}" * bool(pool)
            hint += f", or breaks a rule: {rules}" * bool(rules)
            raise ValueError(
                f"{argument} has {frame[name].tolist()[rows.argmax()]!r} in column {name!r}, which "
                f"is outside its support ({kind}: {support}){hint}"
            )
