"""Decide which free columns to solve for, and from which equations, by Gaussian elimination.

A column with a formula or a base has the equation ``expression + distance - column = 0``. If the
column is given, it is the *target* of that equation, which is solved for its last free column.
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


class Toss(NamedTuple):
    """A column's lottery: whether its common values are in it, and whether being missing is."""

    column: int
    common: bool
    missing: bool


class Step(NamedTuple):
    """How one column gets its value.

    A value solved for hits a point mass, such as a tip of 0, only if the other terms are exactly
    right. So a lottery may first set the column to a point mass, and an earlier column is then
    solved for in its place. Being missing is a point mass too.

    Attributes:
        toss: The column, and its lottery.
        later: The lotteries of the later columns, all of which must have fallen on a point mass.
        equation: What is 0.
        target: The given column whose equation it comes from.
        is_first: Whether it is the first digit of a value, such as the week of a time.
        is_last: Whether it is the last. A plain number is both.
    """

    toss: Toss
    later: tuple[Toss, ...]
    equation: Linear
    target: int
    is_first: bool = True
    is_last: bool = True


class Planner:
    """The plan for one pattern of ``states``, which has each column that an equation names."""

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
                toss = Toss(column, common=False, missing=missing)
                yield Step(toss, (), equation, target, column == first, column == last)

    def _eliminate(self) -> tuple[dict[int, dict[int, Linear]], set[int]]:
        """Give each target's equations by the column to solve for, and all the columns so taken."""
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
            while (free := self._free_in(equation)) and (last := free[-1]) in pivots:
                equation -= pivots[last] * (equation.terms[last] / pivots[last].terms[last])
            # A leading digit is taken although it is no pivot, as its equation is only rough.
            if not free or last in taken:
                continue
            pivots[last] = equation
            solved[target] = self._digits(equation, free, taken)
            taken.update(solved[target])
            # A solved column that has a base would in turn be missed by luck. One that may be
            # missing needs its score for its lottery, and has none left to draw its distance.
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

    def _concentration(self, column: int) -> float:
        """Give the share of a term's greatest point mass, or 0 if it has none."""
        term = self.terms[column]
        shares = term.point_masses[1].tolist()
        if self._may_be_missing(column) and counts_as_zero(self.terms, column):
            shares.append(term.column.missing_share)
        return max(shares, default=0.0)

    def _digits(self, equation: Linear, free: Sequence[int], taken: set[int]) -> dict[int, Linear]:
        """Give equations for the last free column, and for those that it follows as a digit.

        A column is a leading digit if one step of it is more than all later digits can make up, as
        a week is for its days and their seconds. It is solved for with those at their least.
        """
        *earlier, later = free
        digits, least, most = {later: equation}, 0.0, 0.0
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
        """Give the steps for the last free column, and for those solved for in its place.

        They go back to the column whose values are spread the most thinly, and join ``taken``.
        """
        *earlier, last = self._free_in(equation)
        chain = [last]
        for column in reversed(earlier):
            # The later lotteries are drawn before this one, which must not then void the equation.
            may_void = self._may_be_missing(column) and not counts_as_zero(self.terms, column)
            derived = any(self.terms[term].relations.is_derived for term in (column, last))
            if may_void or derived or column in taken or not self._concentration(chain[-1]):
                break
            chain.append(column)
        if len(chain) > 1:
            del chain[chain.index(min(chain, key=self._concentration)) + 1 :]
        taken.update(chain)
        tosses = [
            Toss(column, column != chain[-1], self._may_be_missing(column)) for column in chain
        ]
        for place, toss in enumerate(tosses):
            yield Step(toss, tuple(tosses[:place]), equation, target)


def counts_as_zero(terms: Mapping[int, Term], column: int) -> bool:
    """Tell whether a missing value in this column leaves all equations standing, as a 0."""
    expressions = [term.expression for term in terms.values() if term.expression]
    readers = [expression for expression in expressions if column in expression.columns]
    return not terms[column].expression and all(reader.skip_missing for reader in readers)
