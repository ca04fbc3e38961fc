"""Sort a user's rows into *courses*: the rows of one series or person, in time order.

A regular series has a *slot* for each step in time, also where the user's rows skip one. In any
other course, the slots are the rows. All arrays over slots hold one course after another.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from triflow import checks, memory
from triflow.observed import Observed
from triflow.series.clock import Clock, gaps_between
from triflow.tables import dtypes
from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.schema.schema import check_frame

GRID_TOLERANCE = 0.02  # A regular series' gaps are whole numbers of steps, to within this.
_BYTES_A_SLOT = 1000  # About this much is remembered and seen at each, for each column.


def as_frame(x: Any, argument: str) -> pd.DataFrame:
    """Give rows as a frame, whose columns are numbered if they came as an array."""
    if isinstance(x, Observed):
        if any(limit is not None for limit in (x.low, x.high, x.noise)):
            raise TypeError(f"{argument} can have holes, but no censored or noisy values")
        x = x.x
    if isinstance(x, pd.Series):
        x = x.to_frame()
    if not isinstance(x, pd.DataFrame):
        values = checks.as_gappy_tensor(x, argument).numpy(force=True)
        if values.ndim not in (1, 2):
            raise ValueError(
                f"{argument} must have shape (T, d), not {values.shape}; pass several series as "
                "one frame, with groups"
            )
        x = pd.DataFrame(values)
    check_frame(x, argument)
    if x.empty:
        raise ValueError(f"{argument} has no rows")
    return x.rename_axis("time") if is_timed(x) and x.index.name is None else x


def with_labels(frame: pd.DataFrame, groups: Any) -> tuple[pd.DataFrame, Any]:
    """Give the frame and the name of its column of groups. Labels become the column "group"."""
    if groups is None or groups is False:
        return frame, None
    if checks.is_column_name(groups):
        return frame, groups
    checks.as_group_codes(groups, len(frame))  # This refuses other shapes.
    name = unused_name("group", frame)
    return frame.assign(**{name: np.ravel(groups)}), name


def unused_name(name: str, frame: pd.DataFrame) -> str:
    """Give a name for a further column."""
    while name in frame.columns:
        name += "_"
    return name


def is_timed(frame: pd.DataFrame) -> bool:
    """Tell whether a frame's index is its times."""
    return isinstance(frame.index, pd.DatetimeIndex)


def column_of(frame: pd.DataFrame, name: Any, option: str, argument: str) -> pd.Series:
    """Give the column, or else the level of the index, that an option names."""
    if name in frame.columns:
        return frame[name]
    if name in frame.index.names:
        return frame.index.get_level_values(name).to_series(frame.index)
    raise ValueError(
        f"{option} names {name!r}, which is not in {argument}, whose columns are {[*frame.columns]}"
    )


class Sorted(NamedTuple):
    """A user's n rows in the order of their courses and times.

    Attributes:
        order: Each row's position among the user's.
        courses: The number of its course. Courses are numbered as they first appear.
        ticks: Its time.
        keys: Each course's label.
    """

    order: np.ndarray
    courses: np.ndarray
    ticks: np.ndarray
    keys: pd.Series

    @classmethod
    def of(cls, frame: pd.DataFrame, clock: Clock | None, key: Any, argument: str) -> "Sorted":
        """Sort rows by a time column and a column of keys. Either may be None."""
        labels = pd.Series(np.zeros(len(frame), int))
        if key is not None:
            labels = column_of(frame, key, "groups", argument)
        courses, _ = pd.factorize(dtypes.plain(labels))
        if (courses < 0).any():
            row = frame.index[courses.argmin()]
            raise ValueError(f"column {key!r} has no key in row {row!r}; drop that row")
        ticks = pd.Series(courses).groupby(courses).cumcount().to_numpy(float)
        if clock:
            ticks = clock.ticks(column_of(frame, clock.name, "time", argument))
        order = np.lexsort((ticks, courses))
        _, first_rows = np.unique(courses, return_index=True)
        return cls(order, courses[order], ticks[order], labels.iloc[first_rows])

    @property
    def gaps(self) -> np.ndarray:
        """The ticks ``(n,)`` from each row to the next of its course, and NaN after the last."""
        goes_on = np.diff(self.courses) == 0
        return np.append(np.where(goes_on, gaps_between(self.ticks), np.nan), np.nan)

    def check_times_differ(self, frame: pd.DataFrame, may_repeat: bool = False) -> None:
        """Refuse two rows of a course at one time, unless that may be, and many courses do it."""
        repeats = np.flatnonzero(self.gaps == 0)
        if may_repeat and len(np.unique(self.courses[repeats])) >= FEWEST_PERSONS:
            return
        if len(repeats):
            first, second = frame.index[self.order[repeats[0] : repeats[0] + 2]]
            cure = "drop or merge them" if len(self.keys) > 1 else "merge them, or pass groups"
            raise ValueError(
                f"{len(repeats):,} times are repeated within a series, as in the rows {first!r} "
                f"and {second!r}; {cure}"
            )


@dataclass(frozen=True)
class Courses:
    """The slots of some courses.

    Attributes:
        lengths: The number of slots ``(courses,)`` in each.
        ticks: The time ``(slots,)`` of each slot.
        slots: The slot ``(n,)`` of each of the user's rows, in the user's order.
    """

    lengths: np.ndarray
    ticks: np.ndarray
    slots: np.ndarray

    @classmethod
    def of(cls, rows: Sorted, step: float | None, frame: pd.DataFrame) -> "Courses":
        """Lay rows out. With a ``step``, they must lie whole steps apart."""
        moves = np.ones(len(rows.order))
        if step:
            moves = np.nan_to_num(rows.gaps / step, nan=1)
            if (
                is_off := ~np.isclose(moves, moves.round().clip(1), rtol=0, atol=GRID_TOLERANCE)
            ).any():
                raise ValueError(
                    f"the time after that of row {frame.index[rows.order[is_off.argmax()]]!r} is "
                    "not a whole number of the model's steps later; resample the rows"
                )
        slots_taken = moves.round().astype(np.int64)  # A row takes its slot and any skipped ones.
        count = int(slots_taken.sum())
        size = _BYTES_A_SLOT * float(count) * frame.columns.size
        memory.check_memory(size, f"a series of {count:,} times", torch.device("cpu"))
        places = slots_taken.cumsum() - slots_taken
        steps_after_row = np.arange(count) - places.repeat(slots_taken)
        ticks = rows.ticks.repeat(slots_taken) + steps_after_row * (step or 0)
        lengths = np.bincount(rows.courses.repeat(slots_taken))
        return cls(lengths, ticks, places[rows.order.argsort()])

    @cached_property
    def starts(self) -> np.ndarray:
        """The first slot of each course."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def of_slots(self) -> np.ndarray:
        """The index of each slot's course."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @cached_property
    def ages(self) -> np.ndarray:
        """For each slot, how many of its course come before it."""
        return np.arange(len(self.ticks)) - self.starts[self.of_slots]

    @property
    def slots_left(self) -> np.ndarray:
        """For each slot, how many of its course come after it."""
        return self.lengths[self.of_slots] - 1 - self.ages

    def spread(self, by_row: np.ndarray) -> np.ndarray:
        """Put values ``(n, k)`` of the user's rows into their slots. Other slots get NaN."""
        by_slot = np.full((len(self.ticks), by_row.shape[1]), np.nan)
        by_slot[self.slots] = by_row
        return by_slot
