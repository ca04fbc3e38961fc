"""Collect what the rules say about each column of a flow, as that column's ``Relations``.

The flow's columns are *parts*, the numbers that encode a table's columns. Each rule applies itself
to a ``Restrictions``. Inequalities are at first only collected there: once the parts' ranges are
known, ``elimination.py`` turns them into bounds. ``design.py`` then wraps each restricted column
with its relations, and ``applying/`` enforces them row by row.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from triflow.columns import ColumnType
from triflow.tables.margins.grids import find_range
from triflow.tables.rules.applying.relations import ABSENT, PRESENT, Case, Cases, Form, Relations
from triflow.tables.rules.applying.wrapper import mixed_of
from triflow.tables.rules.elimination import UNBOUNDED, Ends, between, eliminate, matters
from triflow.tables.rules.kinds.rule import Rule
from triflow.tables.rules.kinds.states import States
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.statistics import observed
from triflow.tables.rules.survey import Survey
from triflow.tables.schema.times import TimeColumn

_NO_RELATIONS = Relations()


@dataclass
class Restrictions:
    """What some rules say about the new parts of a flow. ``add_bounds`` completes it.

    Attributes:
        survey: The table.
        column: For each learned part, its index among the flow's columns.
        ruled: The parts that some rule reads or restricts.
        relations: What restricts each part.
        inequalities: Expressions in parts that must be at least 0.
        guaranteed: For a part with a formula, the inequalities that the formula implies.
    """

    survey: Survey
    column: dict[int, int]
    ruled: set[int] = field(default_factory=set)
    relations: dict[int, Relations] = field(default_factory=dict)
    inequalities: list[Linear] = field(default_factory=list)
    guaranteed: dict[int, list[Linear]] = field(default_factory=dict)

    @classmethod
    def of(cls, survey: Survey, rules: Iterable[Rule], learned: list[int]) -> "Restrictions":
        """Apply the rules to a flow whose columns are the ``learned`` parts, in that order."""
        restrictions = cls(survey, {part: column for column, part in enumerate(learned)})
        for rule in rules:
            rule.apply(restrictions)
            restrictions.ruled.update(rule.parts)
        for name in survey.new_columns:
            restrictions._tie_missing_parts(name)
        return restrictions

    def form(self, expression: Linear, step: float = 0.0, skip_missing: bool = False) -> Form:
        """Turn an expression in parts into one that is evaluated on the flow's tensors."""
        linear = expression.expanded(lambda part: Linear.of(self.column[part]))
        return Form.of(linear, step, skip_missing)

    def relations_of(self, part: int) -> Relations:
        """Give what restricts a part so far, which may be nothing."""
        return self.relations.get(part, _NO_RELATIONS)

    def update(self, part: int, **fields: Any) -> None:
        """Set some fields of a part's relations."""
        self.relations[part] = replace(self.relations_of(part), **fields)

    def add_cases(self, part: int, states: States, cases: list[Case]) -> None:
        """Restrict a part by ``cases[state]`` in each row. Runs of equal cases are stored once."""
        changes = [state for state in range(1, states.missing) if cases[state] != cases[state - 1]]
        edges = [float(states.edges[state - 1]) for state in changes]
        distinct = [cases[state] for state in (0, *changes, states.missing)]
        earlier = self.relations_of(part).cases
        self.update(part, cases=[*earlier, Cases(self.form(states.key), edges, distinct)])

    def distances(self, part: int) -> np.ndarray | None:
        """Give a part's values ``(n,)`` less the base of its ``near`` rule, or None without one."""
        relations = self.relations_of(part)
        if not relations.has_base:
            return None
        rows = torch.from_numpy(self.survey.values[[*self.column]])
        return self.survey.values[part] - relations.base_at(rows).numpy()

    def add_bounds(self, types: Mapping[int, ColumnType]) -> None:
        """Turn the inequalities into bounds in ``relations``. ``types`` gives each part's range."""
        survey = self.survey
        inequalities = [*self.inequalities]
        ends: dict[int, Ends] = {}
        for part in self.ruled:
            mixed = mixed_of(types[part])
            assert mixed
            ends[part] = mixed.ends
            if self.relations_of(part).has_base:
                # Its margin models the distance from the base, and so does not bound the part.
                ends[part] = UNBOUNDED
                inequalities += self._range_of(part)

        bounds = eliminate(inequalities, self.column, ends, self.guaranteed, survey.values)
        for part, (lows, highs) in bounds.items():
            if part in survey.new_parts:
                self.update(part, lows=[*map(self.form, lows)], highs=[*map(self.form, highs)])

    def _range_of(self, part: int) -> list[Linear]:
        """Give a part's range as inequalities, without an end that is far from all its values."""
        values = self.survey.values
        span = find_range(observed(values[part]), self.survey.parts[part])
        ends = between(Linear.of(part), (span.low, span.high))
        return [inequality for inequality in ends if matters(inequality, values)]

    def _tie_missing_parts(self, name: Any) -> None:
        """Make a column's later parts missing exactly where its first part is.

        A time's date and clock are also missing where it is a sentinel, such as 9999-12-31.
        """
        survey = self.survey
        column, span = survey.schema.columns[name], survey.spans[name]
        learned = [part for part in span if part in self.column]
        for part in learned[1:]:
            if np.isnan(survey.values[part]).any():
                # The three cases are for a first part that is below 1, at least 1, and missing.
                # If a time has sentinels, its first part numbers them from 1, and is else 0.
                states = States.of_codes(learned[0], 2)
                is_of_date = isinstance(column, TimeColumn) and part in span[column.calendar_parts]
                if_above_zero = ABSENT if column.sentinels and is_of_date else PRESENT
                self.add_cases(part, states, [PRESENT, if_above_zero, ABSENT])
