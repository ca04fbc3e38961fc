"""Decide which free columns to solve for, and from which equations, by Gaussian elimination.

A column with a formula or a base has the equation ``expression + distance - column = 0``. The
distance is what rounding adds to a formula, or what the column adds to its base. If the column is
given, it is the *target* of that equation, which is solved for its last *free* (not given) column.
Expressions name only earlier columns, so all else in it has been drawn by then. ``solutions.py``
asks for one plan for each pattern of given cells, and carries out its steps.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from triflow.tables.rules.linear import Linear
from triflow.tables.rules.solving.terms import Distance, Term


class State(enum.IntEnum):
    """What the evidence says of a cell."""

    UNKNOWN = 0
    PRESENT = 1
    GIVEN = 2
    FORCED = 3
    MISSING = 4

    @property
    def is_free(self) -> bool:
        return self in (State.UNKNOWN, State.PRESENT)


class LotterySpec(NamedTuple):
    """Which outcomes a column's ``Lottery`` has, besides "solve for the column"."""

    column: int
    with_point_masses: bool
    with_missing: bool


class Step(NamedTuple):
    """How one column gets its value.

    Given ``total == fare + tip``, a solved tip is 0 only if the drawn fare is exactly the total,
    although a tip of 0 may be common. So a random choice, the *lottery*, may first set the tip to
    such a point mass, and the fare is then solved for instead. Being missing is a point mass too.

    A value of several columns, such as a time, takes one step for each *digit*: week, day, clock.

    Attributes:
        lottery: The column, and its lottery.
        later_lotteries: Those of later columns. The step is taken only if all chose a point mass.
        equation: The expression that must equal 0.
        target: The given column whose equation it comes from.
        is_first: Whether the column is the first digit of a value, such as the week of a time.
        is_last: Whether it is the last. A plain number is both.
    """

    lottery: LotterySpec
    later_lotteries: tuple[LotterySpec, ...]
    equation: Linear
    target: int
    is_first: bool = True
    is_last: bool = True


class Planner:
    """The plan for one pattern of evidence: a ``State`` for each column in any equation."""

    def __init__(self, terms: Mapping[int, Term], states: Mapping[int, State]) -> None:
        self.terms = terms
        self.states = states

    def steps(self) -> Iterator[Step]:
        """Give a step for each column that is solved for, in no particular order."""
        solved, taken = self._eliminate()
        for target, digits in solved.items():
            first, last = min(digits), max(digits)
            if first == last:
                yield from self._with_point_masses(digits[last], target, taken)
                continue
            for column, equation in digits.items():
                missing = column == first and self._may_be_missing(column)
                spec = LotterySpec(column, with_point_masses=False, with_missing=missing)
                yield Step(spec, (), equation, target, column == first, column == last)

    def _eliminate(self) -> tuple[dict[int, dict[int, Linear]], set[int]]:
        """Choose the columns to solve for.

        Returns:
            ``{target: {column to solve for: its equation}}``, with several columns only for digits;
            and the set of all columns that are *taken*: solved for, or set by their own formula.
        """
        equations = dict(self._equations())
        # A free column with a formula needs no step: the sweep gives it its formula's value.
        pivots = {
            column: equation
            for column, equation in equations.items()
            if self.states[column].is_free and not self.terms[column].relations.has_base
        }
        solved, taken = {}, set(pivots)
        targets = [column for column in equations if self.states[column] == State.GIVEN]
        while targets:
            target = targets.pop()
            equation = equations[target]
            # Substitute for the last free column as long as another equation determines it.
            while (free := self._free_in(equation)) and (last := free[-1]) in pivots:
                equation -= pivots[last] * (equation.terms[last] / pivots[last].terms[last])
            # Skip a target with nothing left to solve for. A last column that is taken but is no
            # pivot is a leading digit, whose equation is too rough to substitute.
            if not free or last in taken:
                continue
            pivots[last] = equation
            solved[target] = self._digits(equation, free, taken)
            taken.update(solved[target])
            # A solved column is as good as given, so if it has a base it becomes a target too. That
            # takes its normal score to draw a distance, which a column that may be missing cannot
            # spare: its lottery uses that score.
            if last in equations and not self.terms[last].column.missing_share:
                targets.append(last)
        return solved, taken

    def _equations(self) -> Iterator[tuple[int, Linear]]:
        """Give each column's equation, unless a missing value or an intervention makes it void."""
        for column, term in self.terms.items():
            if not term.expression or self.states[column] in (State.MISSING, State.FORCED):
                continue
            linear = term.expression.linear
            terms = {
                source: factor
                for source, factor in linear.terms.items()
                if self.states[source] != State.MISSING
            }
            if term.expression.skip_missing or len(terms) == len(linear.terms):
                equation = Linear(terms, linear.constant) - Linear.of(column)
                if term.is_rounded or term.relations.has_base:
                    equation += Linear.of(Distance(column))
                yield column, equation

    def _free_in(self, equation: Linear) -> list[int]:
        return [
            column
            for column in self.terms
            if column in equation.terms and self.states[column].is_free
        ]

    def _may_be_missing(self, column: int) -> bool:
        return self.states[column] == State.UNKNOWN and self.terms[column].column.missing_share > 0

    def _greatest_mass(self, column: int) -> float:
        """Give the share of a term's greatest point mass, or 0 if it has none."""
        term = self.terms[column]
        shares = term.point_masses[1].tolist()
        if self._may_be_missing(column) and counts_as_zero(self.terms, column):
            shares.append(term.column.missing_share)
        return max(shares, default=0.0)

    def _digits(self, equation: Linear, free: Sequence[int], taken: set[int]) -> dict[int, Linear]:
        """Give equations for the last free column, and for any leading digits before it.

        A column is a leading digit if one step of it is more than all later digits can make up, as
        a week is for its days and their seconds. It is solved for with those at their least.
        """
        *earlier, later = free
        digits = {later: equation}
        least = most = 0.0  # The range of what the later digits add to the equation.
        for column in reversed(earlier):
            later_factor, factor = equation.terms[later], equation.terms[column]
            ends = [later_factor * end for end in self.terms[later].mixed.ends]
            least += min(ends)
            most += max(ends)
            is_digit = abs(factor) > most - least and not self.terms[later].relations.has_base
            if column in taken or not is_digit or not self.terms[column].step:
                break
            equation -= Linear({later: later_factor})
            digits[column] = equation + (least if factor > 0 else most)
            later = column
        return digits

    def _with_point_masses(self, equation: Linear, target: int, taken: set[int]) -> Iterator[Step]:
        """Give steps for the last free column, and for the earlier ones that back it up.

        If a column's lottery chooses a point mass, the free column before it is solved for instead.
        This chain ends at the column with the smallest point masses, and is added to ``taken``.
        """
        *earlier, last = self._free_in(equation)
        chain = [last]
        for column in reversed(earlier):
            # The later lotteries rely on the equation, so this column must not void it as missing.
            may_void = self._may_be_missing(column) and not counts_as_zero(self.terms, column)
            derived = any(self.terms[term].relations.is_derived for term in (column, last))
            if may_void or derived or column in taken or not self._greatest_mass(chain[-1]):
                break
            chain.append(column)
        if len(chain) > 1:
            del chain[chain.index(min(chain, key=self._greatest_mass)) + 1 :]
        taken.update(chain)
        specs = [
            LotterySpec(column, column != chain[-1], self._may_be_missing(column))
            for column in chain
        ]
        for index, spec in enumerate(specs):
            yield Step(spec, tuple(specs[:index]), equation, target)


def counts_as_zero(terms: Mapping[int, Term], column: int) -> bool:
    """Tell whether every equation with this column reads a missing value in it as 0."""
    expressions = [term.expression for term in terms.values() if term.expression]
    readers = [expression for expression in expressions if column in expression.columns]
    return not terms[column].expression and all(reader.skip_missing for reader in readers)
