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
from triflow.series.sizes import Changes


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
        memory: Its state at each course's end. ``change_memory`` is that of the ``Changes``.
    """

    def __init__(self, design: Design, record: Record, numbers: Numbers | None = None) -> None:
        courses = record.courses
        self.design = design
        self.record = record
        self.numbers = numbers
        self.present = design.present(record.numbers, record.cells, record.known)
        self.memory = design.new_memory(len(courses.lengths))
        self.channels = design.filled(self.memory.run(courses.of_slots, self.present))
        self.outside = design.outside(
            courses.ticks, record.constants[courses.of_slots], record.known
        )
        self.change_memory = None
        if numbers:
            self.change_memory = Changes.new_memory(
                design.lags, len(courses.lengths), design.number_count
            )
            errors = numbers.linear.errors_of(self.channels, self.present)
            changes = numbers.changes(self.channels, self.present, errors, courses.ages)
            changes = self.change_memory.run(courses.of_slots, changes)
            self.recalled = Recalled(self.channels, changes, courses.ages, self.outside)

    @cached_property
    def cell_contexts(self) -> np.ndarray:
        """The context of the cells in each of the user's rows."""
        courses = self.record.courses
        first_ticks = courses.ticks[courses.starts][courses.of_slots]
        arrays = self.channels, self.outside, courses.ages, courses.ticks, first_ticks
        return self.design.cell_context(*arrays)[courses.slots]

    def number_views(self) -> Iterator[View]:
        """Yield the view from each number, in all slots."""
        assert self.numbers
        moment = Moment(self.numbers, self.recalled, self.present)
        for column in range(self.numbers.width):
            yield moment.look(column)
            moment.reveal(column)
