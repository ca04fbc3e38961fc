"""Conditions on a column that has a formula or a base.

Particles would all but never meet such a condition by luck. So the last free column of its equation
is not drawn: it is solved for, and scored like a given one. For a base, the distance in that
equation is drawn from its margin, and the weight is divided by the chance of all distances that
give the same value. For a rounded formula, the distance is what was rounded off, drawn evenly.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr, ndtr

from triflow.columns import ColumnType, Mixed
from triflow.columns.relations import Form
from triflow.columns.segments import Segments
from triflow.inference.known import Known

_FREE, _FIXED, _ABSENT, _FORCED = range(4)
_ONE = 2**31
_HALF = 0.4871  # for rounding, and uneven, so that no distance falls on the edge of a cell
# The factors of a sum that is 0. A key is a column, ~column for its distance, or _ONE.
Equation = dict[int, float]


class Solution(NamedTuple):
    """How the rows of some conditions get one column's value.

    Attributes:
        target: The column whose equation it comes from.
        first: Whether it is the first that the equation gives, and so decides on a hole.
        last: Whether it is the last. Others are rounded down, as a time's week is.
    """

    conditions: Tensor
    column: int
    equation: Equation
    target: int
    first: bool
    last: bool


class Solver:
    """``types`` are those of a flow whose relations name only columns of lower index."""

    def __init__(self, types: Sequence[ColumnType], known: Known) -> None:
        self.types = {own.column: own for own in types if isinstance(own, Mixed)}
        self.forms: dict[int, Form] = {}
        self.rounded: set[int] = set()
        for column, own in self.types.items():
            if (relations := own.relations) and relations.formula:
                self.forms[column] = relations.formula
                self.rounded |= set() if relations.exact else {column}
            elif relations and relations.base and relations.exact:
                self.forms[column] = relations.base
        distinct: dict[str, Solution] = {}
        if columns := sorted(set(self.forms).union(*(own.columns for own in self.forms.values()))):
            states = (known.fixed * _FIXED).masked_fill(known.forced, _FORCED)
            states = states.masked_fill(known.fixed & known.values.isnan(), _ABSENT)[:, columns]
            patterns, which = states.unique(dim=0, return_inverse=True)
            for index, pattern in enumerate(patterns.tolist()):
                for found in self._plan(dict(zip(columns, pattern, strict=True)), which == index):
                    alike = distinct.setdefault(
                        repr(found[1:]), found._replace(conditions=which < 0)
                    )
                    alike.conditions.logical_or_(found.conditions)
        self.solutions = sorted(distinct.values(), key=lambda own: own.column)
        self.involved = torch.zeros(
            len(known.values), dtype=torch.bool
        )  # which conditions have any
        for solution in self.solutions:
            self.involved |= solution.conditions

    def noisy(self, like: Tensor) -> Tensor:
        """The columns ``(conditions, d)`` whose noise draws a distance."""
        marks = torch.zeros_like(like)
        for own in self.solutions:
            for key in (key for key in own.equation if key < 0):
                marks[own.conditions, ~key] = True
        return marks

    def solve(
        self,
        known: Known,
        conditions: Tensor,
        noise: Tensor,
        draw: Callable[[int, Tensor], Tensor],
        columns: range,
    ) -> Tensor:
        """Fix these columns' solved cells in place, and give what that adds to the log weights.

        ``draw`` gives the values of k leading columns in some rows. ``noise`` ``(n, d)`` is normal.
        """
        log_weights = known.values.new_zeros(len(noise))
        for own in (own for own in self.solutions if own.column in columns):
            if not len(rows := own.conditions[conditions].nonzero()[:, 0].to(noise.device)):
                continue
            read = [key for key in own.equation if 0 <= key < _ONE and key != own.column]
            values, fixed, z = known.values[rows], known.fixed[rows], noise[rows].to(known.values)
            if free := [key for key in read if not fixed[:, key].all()]:
                count = max(free) + 1
                values[:, :count] = values[:, :count].where(fixed[:, :count], draw(count, rows))
            x = self._value(own, values, z)
            rows, x, z = (part[~x.isnan()] for part in (rows, x, z))  # a hole leaves it free
            if own.last and self.types[own.target].has_base:
                x, log_chance = self._on_grid(own, x, z[:, own.target])
            else:
                x, log_chance = self._rounded(own, x), torch.full_like(x, self._log_chance(own))
            if own.first and self.types[own.column].missing_share:  # a coin chooses its own hole
                tossed = ~known.present[rows, own.column]
                x = x.masked_fill(tossed & (z[:, own.column] < 0), math.nan)
                log_weights[rows[tossed]] += math.log(2)
            log_weights[rows] -= log_chance.where(~x.isnan(), 0)
            known.values[rows, own.column], known.fixed[rows, own.column] = x, True
            known.forced[rows, own.column] = False
        return log_weights

    def _value(self, own: Solution, values: Tensor, z: Tensor) -> Tensor:
        total = torch.full_like(values[:, 0], own.equation.get(_ONE, 0.0))
        for key, factor in own.equation.items():
            if key not in (_ONE, own.column):
                total += factor * (self._distance(~key, z[:, ~key]) if key < 0 else values[:, key])
        return -total / own.equation[own.column]

    def _rounded(self, own: Solution, x: Tensor) -> Tensor:
        step, origin = self.types[own.column].grid
        if not own.last:
            return x.floor()
        if step and any(~key in self.rounded for key in own.equation):
            return ((x - origin) / step).round() * step + origin
        return x.round().where((x - x.round()).abs() < 1e-6, x) if step else x

    def _log_chance(self, own: Solution) -> float:
        """That of a value from a formula. Without a step it is a density, in the value's units."""
        step, factor = self.types[own.column].grid[0], own.equation[own.column]
        roundings = [key for key in own.equation if ~key in self.rounded]
        if not own.last or (step and not roundings):
            return 0.0
        # The widest rounding spreads the values evenly. Without one, the target's units change.
        widths = [abs(own.equation[key]) * self._reach(~key) for key in roundings]
        width = max(widths, default=self.forms[own.target].divisor) / abs(factor)
        return min(math.log(step / width), 0) if step else -math.log(width)

    def _on_grid(self, own: Solution, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The values nearest to x, and their chance or density. ``z`` drew the distance."""
        margin, (step, origin) = self._margin(own.target), _common_grid(self.types[own.column])
        distance, slope = margin.decode(z), -own.equation[~own.target] / own.equation[own.column]
        if not step:
            log_normal = -0.5 * (z.square() + math.log(math.tau))
            return x, margin.encode(distance).log_size + log_normal - math.log(abs(slope))
        below = _HALF if own.first else 1e-6  # the digits before it were rounded down
        value = ((x - origin) / step + below).floor() * step + origin
        ends = (distance + (value + step * (side - below) - x) / slope for side in (0, 1))
        return value, _log_mass(margin, *torch.stack([*ends]).aminmax(dim=0))

    def _distance(self, column: int, z: Tensor) -> Tensor:
        if column in self.rounded:
            return (ndtr(z) - 0.5) * self._reach(column)
        return self._margin(column).decode(z)

    def _reach(self, column: int) -> float:
        """A rounding reaches half a source's step further, so that all that fit are as likely."""
        form = self.forms[column]
        coarse = {part for key in form.columns for part, _ in self.types[key].timeline[:-1]}
        terms = zip(form.columns, form.factors, strict=True)
        step = max(abs(f) * self.types[key].grid[0] for key, f in terms if key not in coarse)
        return 1 + step / form.divisor

    def _margin(self, column: int) -> Segments:
        margin = self.types[column].segments
        assert margin
        return margin

    def _equation(self, column: int, states: dict[int, int]) -> Equation | None:
        """None if a known hole or an intervention has made it void."""
        form = self.forms[column]
        terms = {
            k: f for k, f in zip(form.columns, form.factors, strict=True) if states[k] != _ABSENT
        }
        lacking = len(terms) < len(form.columns) and not form.skip_missing
        if states[column] in (_ABSENT, _FORCED) or lacking:
            return None
        if column in self.rounded or self.types[column].has_base:
            terms[~column] = form.divisor
        return terms | {_ONE: form.constant, column: -form.divisor}

    def _plan(self, states: dict[int, int], conditions: Tensor) -> Iterator[Solution]:
        """By Gaussian elimination. A free column's formula is its own solution."""
        equations = {c: own for c in self.forms if (own := self._equation(c, states))}
        pivots = {
            column: own
            for column, own in equations.items()
            if states[column] == _FREE and not self.types[column].has_base
        }
        waiting, taken = [column for column in equations if states[column] == _FIXED], {*pivots}
        while waiting:
            equation = equations[target := waiting.pop()]
            while (free := _free_in(equation, states)) and free[-1] in pivots:
                equation = _without(equation, free[-1], pivots[free[-1]])
            if free and free[-1] in taken:  # a leading digit, whose equation has later columns too
                continue
            digits = self._digits(equation, free, taken)
            pivots |= dict.fromkeys(free[-1:], equation)
            taken |= {*digits}
            for place, (column, own) in enumerate(digits.items()):
                yield Solution(
                    conditions, column, own, target, place == len(digits) - 1, place == 0
                )
            # A solved column with a base of its own would in turn be missed by luck.
            if free and free[-1] in equations and not self.types[free[-1]].missing_share:
                waiting.append(free[-1])

    def _digits(
        self, equation: Equation, free: list[int], taken: Collection[int]
    ) -> dict[int, Equation]:
        """For the last free column, and those before it that count in steps beyond its range."""
        found, low, high = dict.fromkeys(free[-1:], equation), 0.0, 0.0
        for later, column in zip(free[::-1], free[-2::-1], strict=False):
            ends = [equation[later] * end for end in self.types[later].ends]
            low, high = low + min(ends), high + max(ends)
            bounded = abs(equation[column]) > high - low and not self.types[later].has_base
            if column in taken or not (bounded and self.types[column].grid[0]):
                break
            equation = {key: factor for key, factor in equation.items() if key != later}
            constant = equation.get(_ONE, 0.0) + (low if equation[column] > 0 else high)
            found[column] = equation | {_ONE: constant}
        return found


def _free_in(equation: Equation, states: dict[int, int]) -> list[int]:
    return sorted(key for key in equation if states.get(key) == _FREE)


def _without(equation: Equation, column: int, pivot: Equation) -> Equation:
    taken = {key: factor * equation[column] / pivot[column] for key, factor in pivot.items()}
    left = {key: equation.get(key, 0) - taken.get(key, 0) for key in equation | pivot}
    return {key: own for key, own in left.items() if abs(own) > 1e-12 * abs(taken.get(key, 0))}


def _common_grid(own: Mixed) -> tuple[float, float]:
    """Like its ``grid``, but fine enough for a cap, and for any base."""
    step, origin = own.grid
    if not step or not own.segments or own.is_derived:
        return float(step > 0), 0.0
    offsets = (own.segments.first - origin).astype(np.int64)
    return float(np.gcd.reduce(offsets, initial=int(step))), origin


def _log_mass(margin: Segments, low: Tensor, high: Tensor) -> Tensor:
    """The chance that normal noise gives a value in this range."""
    first, last = margin.snap(low, high)
    lower, upper = margin.encode(first).lower, margin.encode(last).upper
    far, near = (-lower).where(lower > 0, upper), (-upper).where(lower > 0, lower)
    return log_ndtr(far) + (-(log_ndtr(near) - log_ndtr(far)).expm1()).log()
