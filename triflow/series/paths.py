"""Draw courses row by row: the futures of real ones, or new ones from their start."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from triflow import positions
from triflow.series.cells import CellRows, completed, gaps_in
from triflow.series.design import Record
from triflow.series.layers import Layers, Replay
from triflow.series.memory import Memory
from triflow.series.numbers import Moment, Recalled
from triflow.series.sizes import Changes
from triflow.series.starts import Starts

# A forecast draws the numbers that a history lacks at its end, in up to so many rows.
_MOST_ROWS_TO_FILL = 256
_ROUNDING = 1e-7  # Sums of gaps may exceed an equal tick by this much.
# Courses are drawn in chunks whose state has about so many floats. Each number of a path takes
# roughly this many more, besides its memory.
_STATE_AT_ONCE, _FLOATS_A_NUMBER = 2**23, 64


class Rows(NamedTuple):
    """Drawn rows: ``ticks (...)``, ``numbers (..., d)`` and ``cells (..., m)``."""

    ticks: np.ndarray
    numbers: np.ndarray
    cells: np.ndarray


class Paths:
    """The state of n courses that are being drawn.

    Attributes:
        ticks: The time ``(n,)`` of each one's next row. It is NaN once a course has ended.
        constants: ``(n, s)``.
        bounds: ``(2, n, d)``: the bounds of the numbers, on their lines.
        number_contexts: What the layer saw of each number ``(n, c)`` in the latest row.
    """

    def __init__(
        self,
        layers: Layers,
        memories: list[Memory],
        ticks: np.ndarray,
        first_ticks: np.ndarray,
        constants: np.ndarray,
        generator: torch.Generator,
    ) -> None:
        self.layers = layers
        self.memories = memories
        self.ticks = ticks
        self.first_ticks = first_ticks
        self.constants = constants
        self.generator = generator
        self.number_contexts: list[torch.Tensor] = []
        self.bounds = layers.design.bounds[:, None].repeat(len(ticks), 1)

    @classmethod
    def new(
        cls, layers: Layers, ticks: np.ndarray, constants: np.ndarray, generator: torch.Generator
    ) -> "Paths":
        """Begin courses that have no past."""
        memories = [layers.design.new_memory(len(ticks))]
        if layers.numbers:
            memories.append(
                Changes.new_memory(layers.design.lags, len(ticks), layers.design.number_count)
            )
        return cls(layers, memories, ticks, ticks, constants, generator)

    def keep(self, courses: np.ndarray) -> None:
        """Go on with these courses, which may repeat."""
        self.memories = [memory.take(courses) for memory in self.memories]
        self.ticks = self.ticks[courses]
        self.first_ticks = self.first_ticks[courses]
        self.constants = self.constants[courses]
        self.bounds = self.bounds[:, courses]

    def advance(self, known: np.ndarray, must_go_on: bool, real: Rows | None = None) -> Rows:
        """Draw each course's next row, given its context ``(n, g)`` and any ``real`` values.

        With ``must_go_on``, no course ends at this row.
        """
        layers, design = self.layers, self.layers.design
        memory, *change_memories = self.memories
        recalled = design.filled(memory.recall())
        ticks, ages = self.ticks, memory.ages.copy()
        outside = design.outside(ticks, self.constants, known)

        cells = np.empty((len(ticks), 0))
        if layers.table:
            contexts = design.cell_context(recalled, outside, ages, ticks, self.first_ticks)
            cells = self._draw_cells(contexts, ages, must_go_on, real)
        numbers = real.numbers if real else np.full((len(ticks), design.number_count), np.nan)
        present = design.present(numbers, cells, known)
        if layers.numbers and layers.flow:
            (change_memory,) = change_memories
            past = Recalled(recalled, change_memory.recall(), ages, outside)
            moment = Moment(layers.numbers, past, present, self._finish)
            positions.draw(layers.flow, moment, range(design.number_count), self.generator)
            self.number_contexts = moment.contexts
            present[:, : design.number_count] = numbers = moment.values
            change_memory.remember(layers.numbers.changes(recalled, present, moment.errors, ages))
        memory.remember(present)

        gaps = design.step or self._gaps(cells)
        self.ticks = ticks + (np.nan_to_num(gaps, nan=design.usual_gap) if must_go_on else gaps)
        return Rows(ticks, numbers, cells)

    def _finish(self, column: int, drawn: np.ndarray) -> np.ndarray:
        """Bound and round a number's draws, so that a path's history looks like a real one."""
        assert self.layers.design.numbers
        units = self.layers.design.numbers.units[column]
        line, _ = units.to_line(units.from_line(drawn.clip(*self.bounds[..., column])))
        return line

    def _gaps(self, cells: np.ndarray) -> np.ndarray:
        design = self.layers.design
        assert design.cells
        return gaps_in(design.cells, design.gap, cells)

    def _draw_cells(
        self, contexts: np.ndarray, ages: np.ndarray, must_go_on: bool, real: Rows | None
    ) -> np.ndarray:
        design = self.layers.design
        assert design.cells
        drawn = CellRows(contexts, len(design.cells.learned))
        for table, at in self.layers.tables(ages):
            positions.draw(table.flow, drawn, [at], self.generator)
        cells, is_known = drawn.rows, np.zeros(drawn.rows.shape, bool)
        gap_columns = [] if design.step else design.cells.columns_behind(design.gap)

        # Some rows are drawn again, given some of their cells.
        is_redrawn = np.zeros(len(cells), bool)
        if real:
            is_known = ~np.isinf(real.cells) if design.is_panel else np.isfinite(real.cells)
            is_known[:, gap_columns] &= ~np.isnan(real.cells[:, gap_columns])
            cells = np.where(is_known, real.cells, cells)
            is_redrawn = is_known.any(1) & ~is_known.all(1)
        elif must_go_on and gap_columns:
            is_redrawn = np.isnan(self._gaps(cells))
            is_known[:] = True
            is_known[:, gap_columns] = False
        for table, (rows, width) in self.layers.tables(ages):
            if (rows := rows & is_redrawn).any():
                given = cells[rows], is_known[rows], contexts[rows, width]
                cells[rows] = completed(table, *given, self.generator, gap_columns)
        return cells


def futures(
    layers: Layers, history: Record, known: np.ndarray, count: int, generator: torch.Generator
) -> Rows:
    """Draw ``count`` futures of each course, as arrays ``(courses, count, steps, ...)``.

    ``known`` is their context ``(courses, steps, g)``.
    """
    courses, design = history.courses, layers.design
    stops = courses.starts + courses.lengths
    to_fill = _rows_to_fill(history, design.step is None)
    shape = len(stops), count, known.shape[1]
    drawn = Rows(
        np.empty(shape), *(np.empty((*shape, a.shape[1])) for a in (history.numbers, history.cells))
    )

    state = design.new_memory(1).state.size + _FLOATS_A_NUMBER * design.number_count
    size = max(_STATE_AT_ONCE // (state * count), 1)
    for rows in np.unique(to_fill):
        alike = np.flatnonzero(to_fill == rows)
        for chosen in np.split(alike, range(size, len(alike), size)):
            paths = _paths_after(layers, history, chosen, rows, generator)
            paths.keep(np.arange(len(chosen)).repeat(count))
            for slots in (stops[chosen].repeat(count) - back for back in range(rows, 0, -1)):
                paths.ticks = courses.ticks[slots]
                real = Rows(paths.ticks, history.numbers[slots], history.cells[slots])
                paths.advance(history.known[slots], True, real)
            for step in range(shape[2]):
                row = paths.advance(known[chosen, step].repeat(count, 0), True)
                for whole, part in zip(drawn, row, strict=True):
                    whole[chosen, :, step] = part.reshape(len(chosen), count, *part.shape[1:])
    return drawn


def generated_contexts(
    layers: Layers, history: Record, known: np.ndarray, count: int, generator: torch.Generator
) -> torch.Tensor:
    """Give the contexts ``(rows, c)`` that the numbers' layer meets along such futures."""
    courses = np.arange(len(known))
    paths = _paths_after(layers, history, courses, 0, generator)
    paths.keep(courses.repeat(count))
    contexts = []
    for of_step in known.swapaxes(0, 1):
        paths.advance(of_step.repeat(count, 0), True)
        contexts += paths.number_contexts
    return torch.cat(contexts)


def new_courses(
    layers: Layers, starts: Starts, count: int, generator: torch.Generator
) -> tuple[pd.DataFrame, np.ndarray, Rows]:
    """Draw so many whole courses. Give their starts, each row's course, and the rows in order."""
    design, shortest = layers.design, starts.shortest
    firsts, longest = starts.draw(count, generator)
    ticks = (
        design.clock.nearest_ticks(firsts[design.clock.name]) if design.clock else np.zeros(count)
    )
    constants = design.constants.encode(firsts) if design.constants else np.empty((count, 0))
    paths, courses = Paths.new(layers, ticks, constants, generator), np.arange(count)
    numbers: list[np.ndarray] = []
    rows: list[Rows] = []
    while len(courses):
        must_go_on = len(rows) + 1 < shortest
        rows.append(paths.advance(np.empty((len(courses), 0)), must_go_on))
        numbers.append(courses)
        is_in_time = paths.ticks <= starts.latest + _ROUNDING  # An ended course has NaN.
        goes_on = is_in_time & (len(rows) < longest[courses])
        if not goes_on.all():
            courses = courses[goes_on]
            paths.keep(np.flatnonzero(goes_on))
    all_numbers = np.concatenate(numbers)
    order = all_numbers.argsort(kind="stable")
    return (
        firsts,
        all_numbers[order],
        Rows(*(np.concatenate(a)[order] for a in zip(*rows, strict=True))),
    )


def bounds_after(layers: Layers, history: Record) -> np.ndarray:
    """Give the numbers' bounds ``(2, courses, d)``. A history that breaks one is free of it."""
    low, high = layers.design.bounds
    is_below, is_above = (
        np.logical_or.reduceat(is_beyond, history.courses.starts)
        for is_beyond in (history.numbers < low, history.numbers > high)
    )
    return np.array([np.where(is_below, -np.inf, low), np.where(is_above, np.inf, high)])


def _paths_after(
    layers: Layers, history: Record, chosen: np.ndarray, left_out: int, generator: torch.Generator
) -> Paths:
    """Give the state of the chosen courses, without so many of their last rows."""
    courses = history.courses
    starts = courses.starts[chosen]
    stops = starts + courses.lengths[chosen]
    replay = Replay(layers.design, history.windows(starts, stops - left_out), layers.numbers)
    memories = [memory for memory in (replay.memory, replay.change_memory) if memory]
    ticks = courses.ticks[stops - 1] + (layers.design.step or 0)
    paths = Paths(
        layers, memories, ticks, courses.ticks[starts], history.constants[chosen], generator
    )
    paths.bounds = bounds_after(layers, history.windows(starts, stops))
    return paths


def _rows_to_fill(history: Record, has_gaps: bool) -> np.ndarray:
    """Count the last rows of each course in which something must be drawn before its future."""
    courses = history.courses
    is_seen = np.c_[
        ~np.isnan(history.numbers), ~np.isnan(np.c_[history.numbers, history.cells]).all(1)
    ]
    last_seen = np.minimum.reduceat(
        np.where(is_seen, courses.slots_left[:, None], np.inf), courses.starts
    )
    # A number that was never seen is not drawn for the whole history. The last gap is unknown.
    unseen = np.where(np.isinf(last_seen), 0, last_seen).max(1)
    needed = unseen.clip(int(has_gaps), _MOST_ROWS_TO_FILL)
    # Courses with equal counts are drawn together, so the counts go up to powers of four.
    rounded = np.where(needed > 0, 4 ** np.ceil(np.log2(needed.clip(1)) / 2), 0)
    return np.minimum(rounded, courses.lengths).astype(int)
