"""Turn inequalities into bounds on single parts, so that sampling never meets an empty range.

Parts, the flow's columns, are drawn one after another. If x must lie between earlier values a and
b, then a must be at most b, and that is a bound on the later of those two. This is Fourier-Motzkin
elimination, from the last part to the first. ``relating.py`` calls it. Here an *inequality* is an
expression that must be at least 0, and a part's *ends* are its least and its greatest value.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from triflow.tables.rules.linear import Linear
from triflow.tables.rules.statistics import observed

_MOST_BOUNDS = 24  # Without this limit for one part, the count could square with each step.
_FAR = 10  # No draw comes near a bound that is this many times the rows' range away.
_LARGEST_END = 2**51  # A larger end is only a limit of float64, and counts as infinite.

Ends = tuple[float, float]
UNBOUNDED = -math.inf, math.inf


class Bounds(NamedTuple):
    """Expressions in earlier parts: a part is at least each low, and at most each high."""

    lows: list[Linear]
    highs: list[Linear]

    @classmethod
    def of(cls, part: int, inequalities: Iterable[Linear]) -> "Bounds":
        bounds = cls([], [])
        for inequality in inequalities:
            side = bounds.lows if inequality.terms[part] > 0 else bounds.highs
            side.append(inequality.solved_for(part))
        return bounds


def eliminate(
    inequalities: list[Linear],
    positions: Mapping[int, int],
    ends: Mapping[int, Ends],
    guaranteed: Mapping[int, list[Linear]],
    values: np.ndarray,
) -> dict[int, Bounds]:
    """Give the bounds of each part that needs any.

    Args:
        inequalities: What must hold among the parts.
        positions: The position of each part in the flow's order.
        ends: The least and the greatest value of each part that the inequalities name.
        guaranteed: For some parts, inequalities that need no bound, as a formula ensures them.
        values: The rows ``(parts, n)``, all of which a derived bound must allow.

    Examples:
        If two shares add up to at most 1, and the second is at least 0.25, that bounds the first:

        >>> at_most_one = -Linear.of(0) - Linear.of(1) + 1
        >>> rows = np.array([[0.1, 0.7], [0.5, 0.3]])
        >>> eliminate([at_most_one], {0: 0, 1: 1}, {0: (0, 1), 1: (0.25, 1)}, {}, rows)[0]
        Bounds(lows=[], highs=[Linear(terms={}, constant=Fraction(3, 4))])
    """
    # Inequalities are filed under their last part. Of those with equal terms, the tightest stays.
    tightest: dict[int, dict[frozenset, Linear]] = defaultdict(dict)

    def add(inequality: Linear, is_derived: bool) -> None:
        inequality *= inequality.scale
        if not inequality.terms or _always_holds(inequality, ends):
            return
        of_last_part = tightest[max(inequality.terms, key=positions.__getitem__)]
        terms = frozenset(inequality.terms.items())
        if terms in of_last_part and of_last_part[terms].constant <= inequality.constant:
            return
        # A given inequality must be kept. A derived one only prevents empty ranges, and may go.
        if not is_derived or (len(of_last_part) < _MOST_BOUNDS and matters(inequality, values)):
            of_last_part[terms] = inequality

    for inequality in inequalities:
        add(inequality, is_derived=False)
    result = {}
    for part in sorted(ends, key=positions.__getitem__, reverse=True):
        imposed = [*tightest[part].values()]
        if imposed:
            result[part] = Bounds.of(part, imposed)
        known = [*imposed, *guaranteed.get(part, ()), *between(Linear.of(part), ends[part])]
        for low, high in itertools.product(*Bounds.of(part, known)):
            add(high - low, is_derived=True)
    return result


def between(expression: Linear, ends: Ends) -> list[Linear]:
    """Give ``low <= expression <= high`` as inequalities, with none for an infinite end."""
    signs = zip((1, -1), ends, strict=True)
    return [(expression - end) * sign for sign, end in signs if abs(end) < _LARGEST_END]


def matters(inequality: Linear, values: np.ndarray) -> bool:
    """Say whether all rows ``(parts, n)`` keep an inequality, and yet come near to breaking it."""
    room = observed(inequality.at(values))
    return bool(len(room) and 0 <= room.min() <= _FAR * np.ptp(room))


def _always_holds(inequality: Linear, ends: Mapping[int, Ends]) -> bool:
    """Say whether an inequality holds for all values of the parts between their ends."""
    least = inequality.constant
    for part, factor in inequality.terms.items():
        low, high = ends[part]
        worst = low if factor > 0 else high
        if abs(worst) >= _LARGEST_END:
            return False
        least += factor * Fraction(worst)
    return least >= 0
