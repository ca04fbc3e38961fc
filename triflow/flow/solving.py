"""Conditions on a column that has a formula or a base.

Particles would all but never meet such a condition by luck. So the last free column of its equation
is not drawn: it is solved for, and scored like a given one. For a base, the distance in that
equation is drawn from its margin, and the weight is divided by its probability there. For a rounded
formula, the distance is what was rounded off, and is drawn evenly.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtr

from triflow.columns import ColumnType, Mixed
from triflow.columns.outcomes import MISSING
from triflow.columns.segments import POINT, Segments
from triflow.flow.sampler import Known

_FREE, _FIXED, _ABSENT = range(3)
# The factors of a sum that is 0. A key is a column, ~column for its distance, or None for 1.
Equation = dict[int | None, float]


class Solution(NamedTuple):
    """How the rows of some conditions get one column's value.

    Attributes:
        floored: Whether it is rounded down, as the week is of a time whose day comes later.
        first: Whether it is the first that its equation gives, and so decides on a hole.
        distance: The column whose distance is drawn for it, if it is the last.
    """

    conditions: Tensor
    column: int
    equation: Equation
    floored: bool = False
    first: bool = True
    distance: int | None = None


class Solver:
    """``types`` are those of a flow whose relations name only columns of lower index."""

    def __init__(self, types: Sequence[ColumnType], known: Known) -> None:
        self.types = {own.column: own for own in types if isinstance(own, Mixed)}
        self.equations = {c: found for c, own in self.types.items() if (found := _equation(own))}
        keys = {key for own in self.equations.values() for key in own}
        columns = sorted(key for key in keys if key is not None and key >= 0)
        self.leeways = {c: self._leeway(c) for c in self.equations if _is_rounded(self.types[c])}
        self.solutions: list[Solution] = []
        if columns:
            states = (known.fixed * (1 + known.values.isnan()))[:, columns]
            patterns, which = states.unique(dim=0, return_inverse=True)
            for index, pattern in enumerate(patterns.tolist()):
                self.solutions += self._plan(
                    dict(zip(columns, pattern, strict=True)), which == index
                )
        self.solutions.sort(key=lambda own: own.column)

    def noisy(self, like: Tensor) -> Tensor:
        """The columns ``(conditions, d)`` whose noise draws a distance."""
        marks = torch.zeros_like(like)
        for own in self.solutions:
            for key in own.equation:
                if key is not None and key < 0:
                    marks[own.conditions, ~key] = True
        return marks

    def solve(
        self, known: Known, conditions: Tensor, noise: Tensor, draw: Callable[[int], Tensor]
    ) -> Tensor:
        """Fix the solved cells in place, and give what that adds to the log weights.

        ``draw`` gives the values ``(n, k)`` of k leading columns, and ``noise`` ``(n, d)`` is normal.
        """
        log_weights, drawn = known.values.new_zeros(len(noise)), known.values[:, :0]
        noise = noise.to(known.values)
        for own in self.solutions:
            if not len(rows := own.conditions[conditions].nonzero()[:, 0].to(noise.device)):
                continue
            total = known.values.new_full((len(rows),), own.equation.get(None, 0.0))
            for key, factor in own.equation.items():
                if key is None or key == own.column:
                    continue
                if key < 0:
                    total += factor * self._distance(~key, noise[rows, ~key])
                    continue
                given = known.fixed[rows, key].all()
                if not given and drawn.shape[1] < own.column:
                    drawn = draw(own.column)
                total += factor * (known.values if given else drawn)[rows, key]
            x = -total / own.equation[own.column]
            if own.floored:
                x = x.floor()
            elif any(key is not None and ~key in self.leeways for key in own.equation):
                x = self.types[own.column].on_grid(x)
            elif self.types[own.column].grid[0]:  # only the arithmetic's own error
                x = x.round().where((x - x.round()).abs() < 1e-6, x)
            rows, x = rows[~x.isnan()], x[~x.isnan()]  # a hole among the others leaves it free
            if own.first and self.types[own.column].shares[MISSING]:  # a coin chooses the hole
                tossed = ~known.present[rows, own.column]
                x = x.masked_fill(tossed & (noise[rows, own.column] < 0), math.nan)
                log_weights[rows[tossed]] += math.log(2)
            if own.distance is not None and own.distance not in self.leeways:
                used = rows[~x.isnan()]
                log_weights[used] -= _log_chance(
                    self._margin(own.distance), noise[used, own.distance]
                )
            known.values[rows, own.column], known.fixed[rows, own.column] = x, True
        return log_weights

    def _distance(self, column: int, z: Tensor) -> Tensor:
        if column in self.leeways:
            return (2 * ndtr(z) - 1) * self.leeways[column]
        return self._margin(column).decode(z)

    def _leeway(self, column: int) -> float:
        """Half a step, and half of a source's, so that each value that fits is equally likely."""
        equation = self.equations[column]
        sources = [key for key in equation if key is not None and key >= 0 and key != column]
        steps = [abs(equation[key] / equation[column]) * self.types[key].grid[0] for key in sources]
        timed = {part for key in sources for part, _ in self.types[key].timeline[:-1]}
        return (
            0.5
            + max(step for key, step in zip(sources, steps, strict=True) if key not in timed) / 2
        )

    def _margin(self, column: int) -> Segments:
        margin = self.types[column].segments
        assert margin
        return margin

    def _plan(self, states: dict[int, int], conditions: Tensor) -> Iterator[Solution]:
        """By Gaussian elimination. A free column's formula is its own solution."""
        usable = {
            column: {key: f for key, f in own.items() if states.get(key) != _ABSENT}  # type: ignore[arg-type]
            for column, own in self.equations.items()
            if all(states.get(key) != _ABSENT or _skips(self.types[column], key) for key in own)  # type: ignore[arg-type]
        }
        pivots = {
            c: own for c, own in usable.items() if states[c] == _FREE and not self.types[c].has_base
        }
        waiting = [column for column in usable if states[column] == _FIXED]
        while waiting:
            equation = usable[target := waiting.pop()]
            while (free := sorted(k for k in equation if states.get(k) == _FREE)) and free[
                -1
            ] in pivots:  # type: ignore[arg-type, type-var]
                pivot = pivots[free[-1]]
                ratio = equation[free[-1]] / pivot[free[-1]]
                equation = {
                    k: equation.get(k, 0) - ratio * pivot.get(k, 0) for k in equation | pivot
                }
                equation = {
                    k: f
                    for k, f in equation.items()
                    if abs(f) > 1e-12 * abs(pivot.get(k, 0) * ratio)
                }
            if not free:
                continue
            found = [*self._digits(equation, free, conditions)]
            found = found[: ([own.column in pivots for own in found] + [True]).index(True)]
            pivots |= {own.column: equation for own in found}
            yield found[0]._replace(
                first=len(found) == 1, distance=target if ~target in equation else None
            )
            yield from (own._replace(first=own is found[-1]) for own in found[1:])
            # A solved column with a base of its own would in turn be missed by luck.
            if free[-1] in usable and not self.types[free[-1]].shares[MISSING]:
                waiting.append(free[-1])

    def _digits(
        self, equation: Equation, free: list[int], conditions: Tensor
    ) -> Iterator[Solution]:
        """The last free column, and those before it that count in steps beyond its whole range."""
        yield Solution(conditions, free[-1], equation)
        low = high = 0.0
        for later, column in zip(free[::-1], free[-2::-1], strict=False):
            ends = [equation[later] * end for end in self.types[later].ends]
            low, high = low + min(ends), high + max(ends)
            if abs(equation[column]) <= high - low or not self.types[column].grid[0]:
                return
            if self.types[later].has_base:
                return
            equation = {key: factor for key, factor in equation.items() if key != later}
            constant = equation.get(None, 0.0) + (low if equation[column] > 0 else high)
            yield Solution(conditions, column, equation | {None: constant}, floored=True)


def _equation(own: Mixed) -> Equation | None:
    form = own.relations and (own.relations.formula or own.relations.base)
    if not (form and own.relations) or (own.has_base and not own.relations.exact):
        return None
    equation: Equation = {None: form.constant, own.column: -form.divisor}
    equation |= dict(zip(form.columns, form.factors, strict=True))
    return equation | {~own.column: form.divisor} if own.has_base or _is_rounded(own) else equation


def _is_rounded(own: Mixed) -> bool:
    return bool(own.relations and own.relations.formula and not own.relations.exact)


def _skips(own: Mixed, key: int | None) -> bool:
    """Whether its equation holds on without that column."""
    form = own.relations and (own.relations.formula or own.relations.base)
    return bool(form and form.skip_missing and key != own.column)


def _log_chance(margin: Segments, z: Tensor) -> Tensor:
    """The probability or density of the value that normal noise gives."""
    lower, upper, width, log_size, _ = margin.encode(margin.decode(z))
    far, near = (-lower).where(z > 0, upper), (-upper).where(z > 0, lower)
    mass = log_ndtr(far) + (-(log_ndtr(near) - log_ndtr(far)).expm1()).log()
    density = log_size - 0.5 * (z.square() + math.log(math.tau))
    return mass.where(width > 1e4 * POINT, density)
