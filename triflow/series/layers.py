"""A series' fitted pieces, and what their layers see of courses that are known throughout."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from triflow.flow import TriangularFlow
from triflow.positions import View
from triflow.series.cells import StepTable
from triflow.series.design import Design, Record
from triflow.series.numbers import Moment, Numbers, Recalled


@dataclass(frozen=True)
class Layers:
    """All that gives the law of a row, given the earlier ones.

    Attributes:
        numbers: With ``flow``, the law of the numbers, if there are any.
        table: The law of the cells, if there are any.
        first_table: That of a panel's first rows.
    """

    design: Design
    numbers: Numbers | None = None
    flow: TriangularFlow | None = None
    table: StepTable | None = None
    first_table: StepTable | None = None

    def tables(self, ages: np.ndarray) -> Iterator[tuple[StepTable, tuple[np.ndarray, slice]]]:
        """Yield each table that serves rows of these ages, with the index of its contexts."""
        is_first = (ages == 0) & (self.first_table is not None)
        for table, rows in ((self.first_table, is_first), (self.table, ~is_first)):
            if table and rows.any():
                yield table, (rows, slice(table.flow.context))


class Replay:
    """Goes through a record, and keeps what each slot recalls.

    Attributes:
        present: The slots' channels ``(slots, c)``.
        channels: Their smoothers ``(slots, k, c)``.
        memory: Its state at the end of each course. ``size_memory`` is that for the numbers' sizes.
    """

    def __init__(self, design: Design, record: Record, numbers: Numbers | None = None) -> None:
        courses = record.courses
        self.design = design
        self.record = record
        self.numbers = numbers
        self.present = design.present(record.numbers, record.cells, record.known)
        self.memory = design.new_memory(len(courses.lengths))
        self.channels = design.filled(self.memory.run(courses.numbers, self.present))
        self.outside = design.outside(
            courses.ticks, record.constants[courses.numbers], record.known
        )
        self.size_memory = None
        if numbers:
            errors = numbers.errors(self.channels, self.present)
            changes = numbers.changes(self.channels, record.numbers, errors, courses.ages)
            self.size_memory = numbers.new_memory(design.lags, len(courses.lengths))
            sizes = self.size_memory.run(courses.numbers, changes)
            self.recalled = Recalled(self.channels, sizes, courses.ages, self.outside)

    @cached_property
    def cell_contexts(self) -> np.ndarray:
        """The context of the cells in each of the user's rows."""
        courses = self.record.courses
        first_ticks = courses.ticks[courses.starts][courses.numbers]
        arrays = self.channels, self.outside, courses.ages, courses.ticks, first_ticks
        return self.design.cell_context(*arrays)[courses.slots]

    def number_views(self) -> Iterator[View]:
        """Yield the view from each number, in all slots."""
        assert self.numbers
        moment = Moment(self.numbers, self.recalled, self.present)
        for column in range(len(self.numbers)):
            yield moment.look(column)
            moment.reveal(column)
