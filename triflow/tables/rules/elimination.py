"""Turn inequalities into bounds on their last parts, such that no row can reach a dead end.

If x must lie between a and b, then a must be at most b, and that is a bound on the later of those
two. This is Fourier-Motzkin elimination, from the last part to the first.
"""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from triflow.tables.rules.linear import Linear

_MOST_BOUNDS = 24  # of one part; the count could otherwise square with each step
_FAR = 10  # times the rows' range; no draw comes near such a bound

Ends = tuple[float, float]


def eliminate(
    stated: list[Linear],
    order: list[int],
    given: dict[int, list[Linear]],
    ends: Callable[[int], Ends],
    values: np.ndarray,
) -> dict[int, list[Linear]]:
    """For each part, the expressions that are at least 0 and end with it.

    Args:
        stated: Expressions in parts that must be at least 0.
        order: The parts, in the flow's order.
        given: For some parts, further expressions that the flow keeps by other means.
        ends: A part's least and greatest value.
        values: The rows, all of which a derived bound must allow.
    """
    place = {part: index for index, part in enumerate(order)}
    bounds: dict[int, dict[tuple, Linear]] = {part: {} for part in order}

    def add(linear: Linear, derived: bool) -> None:
        linear = linear * linear.scale
        if not linear.terms or _always_holds(linear, ends):
            return
        own, key = (
            bounds[max(linear.terms, key=place.__getitem__)],
            (*sorted(linear.terms.items()),),
        )
        if key in own and own[key].constant <= linear.constant:
            return
        if not derived or (len(own) < _MOST_BOUNDS and matters(linear, values)):
            own[key] = linear

    for linear in stated:
        add(linear, False)
    for part in reversed(order):
        known = [*bounds[part].values(), *given.get(part, ())]
        if known:
            known += between(Linear.of(part), ends(part))
        for low in (own for own in known if own.terms[part] > 0):
            for high in (own for own in known if own.terms[part] < 0):
                add(high.solved_for(part) - low.solved_for(part), True)
    return {part: [*own.values()] for part, own in bounds.items() if own}


def between(linear: Linear, ends: Ends) -> list[Linear]:
    """The inequalities that keep it within those of its ends that are more than a float's."""
    return [
        (linear - end) * sign for sign, end in zip((1, -1), ends, strict=True) if abs(end) < 2**51
    ]


def matters(linear: Linear, values: np.ndarray) -> bool:
    """Whether all rows keep it at least 0, and yet come near to that."""
    own = linear.at(values)
    own = own[~np.isnan(own)]
    return bool(len(own) and 0 <= own.min() <= _FAR * np.ptp(own))


def _always_holds(linear: Linear, ends: Callable[[int], Ends]) -> bool:
    worst = [(factor, ends(part)[factor < 0]) for part, factor in linear.terms.items()]
    if not all(abs(end) < 2**51 for _, end in worst):
        return False
    return linear.constant + sum(factor * Fraction(end) for factor, end in worst) >= 0
