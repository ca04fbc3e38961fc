"""What is decided about a series before its layers are fitted, and how rows become arrays."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triflow.observed import Observed
from triflow.series.cells import CellChannels
from triflow.series.clock import Clock
from triflow.series.courses import Courses, Sorted
from triflow.series.lags import Lags
from triflow.series.memory import Memory
from triflow.series.numbers import youth
from triflow.series.units import NumberCodec
from triflow.tables.codec import Codec
from triflow.tables.schema.contexts import ContextCodec, as_frame

_HARMONICS = (1, 2)
_AGES_WITH_INDICATORS = 3


class Record(NamedTuple):
    """Some courses as arrays over their slots. NaN is a hole.

    Attributes:
        numbers: ``(slots, d)``, on their lines.
        cells: ``(slots, m)``: the rows of the table's flow.
        known: ``(slots, g)``: the context that is known ahead.
        constants: ``(courses, s)``: what is constant within a course.
    """

    courses: Courses
    numbers: np.ndarray
    cells: np.ndarray
    known: np.ndarray
    constants: np.ndarray

    def windows(self, starts: np.ndarray, stops: np.ndarray) -> "Record":
        """Give a record with one course for each of these ranges of slots."""
        lengths = stops - starts
        slots = np.arange(lengths.sum()) + (stops - lengths.cumsum()).repeat(lengths)
        courses = Courses(lengths, self.courses.ticks[slots], slots[:0])
        constants = self.constants[self.courses.of_slots[starts]]
        return Record(courses, self.numbers[slots], self.cells[slots], self.known[slots], constants)


@dataclass(frozen=True)
class Design:
    """The parts that a series' columns play.

    Attributes:
        columns: The columns of a sample, in the training frame's order.
        clock: That of the time column, if there is one.
        key: The name of the column that says whose each row is, if there is one.
        is_panel: Whether the courses are many and short. They then have only cells, and can end.
        step: The ticks between slots if the series is regular, and else None.
        gap: The name of the cells' column with the gap to the next row, if there is no step.
        usual_gap: The commonest gap.
        cycles: The periods, in ticks, whose phases the layers see.
        constants: Encodes the columns that do not change within a course.
        known: Encodes the context.
        cells: Encodes the cells, if there are any.
        means: The mean ``(c,)`` of each channel, which stands in for a past that was not seen.
    """

    columns: list[Any]
    clock: Clock | None
    key: Any
    is_panel: bool
    step: float | None
    gap: Any
    usual_gap: float
    lags: Lags = Lags()
    cycles: Sequence[float] = ()
    constants: ContextCodec | None = None
    known: ContextCodec | None = None
    numbers: NumberCodec | None = None
    cells: Codec | None = None
    channels: CellChannels = CellChannels(())
    means: Sequence[float] = ()

    @property
    def number_count(self) -> int:
        """How many columns are modelled as numbers: d."""
        return len(self.numbers.units) if self.numbers else 0

    @property
    def bounds(self) -> np.ndarray:
        """The least and the greatest value ``(2, d)`` of each number, on its line."""
        units = self.numbers.units if self.numbers else []
        return np.reshape([column.ends for column in units], (-1, 2)).T

    def with_gaps(self, frame: pd.DataFrame, rows: Sorted) -> pd.DataFrame:
        """Add the gap's column to a user's rows, if the model has one."""
        if self.gap is None:
            return frame
        return frame.assign(**{self.gap: rows.gaps[rows.order.argsort()]})

    def cell_rows(self, frame: pd.DataFrame, names: Sequence[Any]) -> pd.DataFrame | Observed:
        """Give these columns as the table takes them. Only in a panel is a hole a value."""
        cells = frame[[*names]]
        return cells if self.is_panel or not cells.isna().any(axis=None) else Observed(cells)

    def record(
        self, frame: pd.DataFrame, rows: Sorted, courses: Courses, context: Any, argument: str
    ) -> Record:
        """Encode a user's rows, with their gaps, and a context for each."""
        nothing = np.empty((len(frame), 0))
        numbers = cells = nothing
        if self.numbers:
            numbers, _ = self.numbers.to_line(self.numbers.values(frame, argument))
        if self.cells:
            cells = self.cells.rows_of(self.cells.schema.encode(frame, argument))
        constants = nothing[: len(courses.lengths)]
        if self.constants:
            self.constants.schema.check_covered(frame, argument)
            constants = self.constants.encode(first_rows(frame, rows))
        known = self.encode_known(context, len(frame))
        numbers, cells, known = map(courses.spread, (numbers, cells, known))
        return Record(courses, numbers, cells, known, constants)

    def encode_known(self, context: Any, rows: int) -> np.ndarray:
        """Give the features ``(rows, g)`` of a user's context."""
        if self.known is None:
            if context is not None:
                raise ValueError("context is not expected: this model was fitted without one")
            return np.empty((rows, 0))
        if context is None:
            raise ValueError(f"context is missing: this model needs {[*self.known.schema.columns]}")
        if len(context) != rows:
            raise ValueError(f"context has {len(context):,} rows, and needs {rows:,}")
        return self.known.encode(as_context(context))

    def new_memory(self, courses: int) -> Memory:
        return Memory(self.lags.smoothers, courses, len(self.means))

    def present(self, numbers: np.ndarray, cells: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Give the channels ``(n, c)`` of some rows."""
        return np.hstack([numbers, self.channels.of(cells), known])

    def filled(self, recalled: np.ndarray) -> np.ndarray:
        """Put each channel's mean where smoothers ``(n, k, c)`` have seen nothing, in place."""
        np.copyto(recalled, np.array(self.means), where=np.isnan(recalled))
        return recalled

    def outside(self, ticks: np.ndarray, constants: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Give what n rows are told ``(n, u)``: the phases, the constants and the context."""
        turns = ticks[:, None] / np.array(self.cycles) % 1
        phases = 2 * np.pi * np.hstack([harmonic * turns for harmonic in _HARMONICS])
        return np.hstack([np.sin(phases), np.cos(phases), constants, np.nan_to_num(known)])

    def cell_context(
        self,
        recalled: np.ndarray,
        outside: np.ndarray,
        ages: np.ndarray,
        ticks: np.ndarray,
        first_ticks: np.ndarray,
    ) -> np.ndarray:
        """Give the context of the cells of n rows. It begins with that of a panel's first rows."""
        if not self.is_panel:
            return np.column_stack(
                [outside, self.channels.context(recalled, self.number_count), youth(ages)]
            )
        early = ages[:, None] == np.arange(1, _AGES_WITH_INDICATORS + 1)
        progress = [ages, np.log1p(ages), ticks - first_ticks, early]
        return np.column_stack([outside, ticks, *progress, self.channels.context(recalled, 0)])

    def to_config(self) -> dict[str, Any]:
        """Describe it in JSON, but for the cells, which their table model holds."""
        config = {
            name: value for name, value in vars(self).items() if name not in ("cells", "channels")
        }
        for name in ("constants", "known", "numbers"):
            config[name] = config[name] and config[name].to_config()
        return config | {"clock": self.clock and dataclasses.asdict(self.clock)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Design":
        def lenient(saved: dict[str, Any]) -> ContextCodec:
            return dataclasses.replace(ContextCodec.from_config(saved), lenient=True)

        readers: dict[str, Any] = {
            "clock": Clock.from_config,
            "lags": Lags._make,
            "constants": lenient,
            "known": ContextCodec.from_config,
            "numbers": NumberCodec.from_config,
        }
        return cls(
            **config | {name: config[name] and read(config[name]) for name, read in readers.items()}
        )


def first_rows(frame: pd.DataFrame, rows: Sorted) -> pd.DataFrame:
    """Give the first row of each course."""
    _, firsts = np.unique(rows.courses, return_index=True)
    return frame.iloc[rows.order[firsts]]


def as_context(context: Any) -> pd.DataFrame:
    """Give a context as a frame."""
    return as_frame(context.numpy(force=True) if hasattr(context, "detach") else context)
