"""Split a user's rows into a plain frame and the readings of its inexact cells.

A cell is *inexact* if it is censored or noisy. That is said by text such as "<0.5", or by an
``Observed``. Fitting and the queries both begin with ``Seen.of``, so that no later step meets
either form. ``Schema.encode_readings`` puts the readings into the units of the parts.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from pandas.api import types

from triflow.observed import Observed, Readings
from triflow.tables import dtypes
from triflow.tables.io import limits, text
from triflow.tables.kinds import IGNORE, Kind, Number, as_kind
from triflow.tables.privacy.identifiers import NUMBER_CONTENT
from triflow.tables.schema.numbers import as_floats
from triflow.tables.schema.schema import Schema, check_frame
from triflow.tables.schema.stated import refuse_stated, stated_by_column, with_stated

TableRows: TypeAlias = pd.DataFrame | Observed

_FIRST_CELLS = 20  # A word among so many cells rules a column out, with no look at the rest.


@dataclass(frozen=True)
class Seen:
    """What is known of each cell of n rows.

    Attributes:
        frame: The exact cells. An inexact one is missing here, in a column of numbers or durations.
        written: The rows as the user gave them.
        inexact: For each column that has inexact cells, readings ``(n,)`` in which all other cells
            are holes. They are in the column's units, or in microseconds.
        holes_are_unknown: Whether a missing cell hides a value, in place of being an outcome.
        in_text: The columns that had limits written as text.

    Examples:
        >>> seen = Seen.of(pd.DataFrame({"lead": ["<=0.5", "0.7", "1.9"]}), "frame", Schema(), {})
        >>> seen.frame["lead"].tolist(), seen.inexact["lead"].high.tolist()
        ([nan, 0.7, 1.9], [0.5, inf, inf])
    """

    frame: pd.DataFrame
    written: pd.DataFrame
    inexact: dict[Any, Readings] = field(default_factory=dict)
    holes_are_unknown: bool = False
    in_text: set[Any] = field(default_factory=set)

    @classmethod
    def of(
        cls,
        rows: TableRows,
        argument: str,
        schema: Schema,
        kinds: Mapping[Any, Kind | str] | None = None,
    ) -> "Seen":
        """Check and split the rows that came in this argument.

        The ``schema`` says what its columns are. Others are read only if there are ``kinds``, as
        for a fit. If those do not say what a column is, its cells decide.
        """
        written, is_observed = frame_of(rows), isinstance(rows, Observed)
        check_frame(written, argument)
        stated = stated_by_column(rows, written) if isinstance(rows, Observed) else {}
        exact, inexact, in_text = {}, {}, set()
        for name, dtype in zip(written.columns.tolist(), written.dtypes.tolist(), strict=True):
            may_be_inexact = name in stated or dtype.kind in "OU"
            if not (may_be_inexact and _is_modelled(name, schema, kinds)):
                continue
            holds_numbers = _holds_numbers(name, schema, kinds or {})
            if holds_numbers is False and name not in stated:
                continue
            cells, readings = dtypes.plain(written[name]), _nothing(len(written))
            if holds_numbers is not False and _has_limits(cells, bool(holds_numbers)):
                cells, readings = _split_limits(name, cells)
                in_text.add(name)
            if name in stated and holds_numbers is None:
                holds_numbers = _may_be_measured(cells)
            if name in stated and holds_numbers:
                fitted = schema.columns[name].dtype if name in schema.columns else str(cells.dtype)
                cells, readings = with_stated(name, cells, fitted, readings, stated[name])
            elif name in stated:
                refuse_stated(name, cells, stated[name])
            if not readings.is_hole.all():
                exact[name], inexact[name] = cells, readings
        return cls(_with_columns(written, exact), written, inexact, is_observed, in_text)

    def __len__(self) -> int:
        return len(self.frame)

    def take(self, rows: np.ndarray) -> "Seen":
        """Select rows by a mask or by their positions."""
        taken = {name: readings.take(rows) for name, readings in self.inexact.items()}
        inexact = {name: cells for name, cells in taken.items() if not cells.is_hole.all()}
        frame, written = self.frame.iloc[rows], self.written.iloc[rows]
        return replace(self, frame=frame, written=written, inexact=inexact)

    def followed_by(self, later: "Seen") -> "Seen":
        """Append other rows with the same columns."""
        inexact = {}
        for name in self.inexact | later.inexact:
            pairs = zip(self.readings_of(name), later.readings_of(name), strict=True)
            inexact[name] = Readings(*map(torch.cat, pairs))
        frame = pd.concat([self.frame, later.frame])
        written = pd.concat([self.written, later.written])
        return Seen(frame, written, inexact, self.holes_are_unknown, self.in_text | later.in_text)

    def keeping_signs(self, schema: Schema, kinds: Mapping[Any, Kind | str]) -> "Seen":
        """Let limits in text end at zero, in a new column of one sign without a declared bound."""
        signed = {
            name: _of_one_sign(readings, self.frame[name], kinds.get(name))
            for name, readings in self.inexact.items()
            if name in self.in_text and name not in schema.columns
        }
        return replace(self, inexact=self.inexact | signed)

    def kinds_like_these(self, declared: Mapping[Any, Kind | str]) -> dict[Any, Kind | str]:
        """Give the kinds with which further rows are split as these were."""
        found = {
            name: "number" if _may_be_measured(dtypes.plain(cells)) else "category"
            for name, cells in self.frame.items()
        }
        return {**found, **declared}

    @property
    def is_plain(self) -> bool:
        """Whether ``frame`` says all that is known."""
        return not (self.inexact or self.holes_are_unknown)

    def readings_of(self, name: Any) -> Readings:
        """Give a column's readings ``(n,)``, which are all holes if it has no inexact cell."""
        return self.inexact.get(name) or _nothing(len(self))

    @property
    def shown(self) -> pd.DataFrame:
        """The rows as a message is to quote them."""
        written, marked = self.written, {}
        for name, readings in self.inexact.items():
            is_unwritten = written[name].isna().to_numpy() & ~readings.is_hole.numpy()
            marked[name] = written[name].astype(object).mask(is_unwritten, "(censored)")
        return _with_columns(written, marked)


def frame_of(rows: TableRows) -> pd.DataFrame:
    """Give the frame itself, or the frame or the series that an ``Observed`` holds."""
    if not isinstance(rows, Observed):
        return rows
    return rows.x.to_frame() if isinstance(rows.x, pd.Series) else rows.x


def with_inexact(readings: Readings, inexact: Mapping[int, Readings]) -> Readings:
    """Put the inexact cells ``(n,)`` of some columns, by index, into readings ``(n, d)``."""
    merged = Readings(*(tensor.clone() for tensor in readings))
    for column, cells in inexact.items():
        for tensor, values in zip(merged, cells, strict=True):
            tensor[:, column] = tensor[:, column].where(cells.is_hole, values)
    return merged


def _with_columns(frame: pd.DataFrame, columns: Mapping[Any, pd.Series]) -> pd.DataFrame:
    """Replace some columns in a copy, by position. ``assign`` would take only text as names."""
    frame = frame.copy(deep=False) if columns else frame
    for name, cells in columns.items():
        frame[name] = cells.array
    return frame


def _nothing(count: int) -> Readings:
    high = torch.full((count,), math.inf, dtype=torch.float64, device="cpu")
    return Readings(-high, high, torch.zeros_like(high))


def _is_modelled(name: Any, schema: Schema, kinds: Mapping[Any, Kind | str] | None) -> bool:
    if name in schema.columns:
        return True
    return kinds is not None and name not in schema.left_out and kinds.get(name) != IGNORE


def _holds_numbers(name: Any, schema: Schema, kinds: Mapping[Any, Kind | str]) -> bool | None:
    """Say whether a column is fitted or declared as numbers, or give None if that is open."""
    if name in schema.columns:
        return schema.columns[name].kind == "number"
    return isinstance(as_kind(kinds[name], name), Number) if name in kinds else None


def _may_be_measured(cells: pd.Series) -> bool:
    content = types.infer_dtype(cells)
    return content in (*NUMBER_CONTENT, "timedelta64") or not cells.count()


def _has_limits(cells: pd.Series, holds_numbers: bool) -> bool:
    """Say whether some cells are censored values. Unless they hold numbers, they may be classes."""
    if cells.dtype.kind not in "OU":
        return False
    if not (holds_numbers or all(map(_is_number_or_limit, cells.head(_FIRST_CELLS).dropna()))):
        return False
    if not dtypes.is_flat(cells):
        return False
    counts = dtypes.without_categories(cells).value_counts().to_dict()
    if not any(map(limits.as_range, counts)):
        return False
    if holds_numbers:
        return True
    return all(map(_is_number_or_limit, counts)) and limits.is_measurement(counts)


def _is_number_or_limit(cell: Any) -> bool:
    return bool(limits.as_range(cell)) or text.is_number(str(cell))


def _split_limits(name: Any, cells: pd.Series) -> tuple[pd.Series, Readings]:
    """Give the exact cells as numbers, and the readings of those that are limits."""
    cells = cells.astype(object)
    codes, distinct = pd.factorize(cells)
    # The last range is that of a missing cell, whose code is -1.
    ranges = [limits.as_range(cell) or (-math.inf, math.inf) for cell in (*distinct, None)]
    low, high = torch.from_numpy(np.array(ranges)[codes]).T
    readings = Readings(low, high, torch.zeros_like(low))

    exact = cells.where(readings.is_hole.numpy())
    numbers = pd.Series(as_floats(exact, name, "float64"), cells.index)
    written = [str(cell) for cell in distinct if not limits.as_range(cell)]
    are_integers = written and all(map(text.is_integer, written))
    return numbers.astype("Int64") if are_integers else numbers, readings


def _of_one_sign(readings: Readings, numbers: pd.Series, kind: Kind | str | None) -> Readings:
    """Read "<0.5" among positive numbers as a small positive number, and likewise for negatives."""
    low, high, noise = readings
    declared = kind if isinstance(kind, Number) else Number()
    known = np.r_[numbers.dropna().to_numpy(float), low[low.isfinite()], high[high.isfinite()]]
    if declared.low is None and known.min() >= 0:
        low = low.masked_fill(low.isinf() & high.isfinite() & (high > 0), 0)
    if declared.high is None and known.max() <= 0:
        high = high.masked_fill(high.isinf() & low.isfinite() & (low < 0), 0)
    return Readings(low, high, noise)
