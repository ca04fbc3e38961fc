"""Rules as text that ``parsing`` reads back."""

from fractions import Fraction
from typing import Any

from triflow.tables.rules.linear import Linear
from triflow.tables.rules.survey import Survey

SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}


def quoted(name: Any) -> str:
    return name if isinstance(name, str) and name.isidentifier() else f"`{name}`"


def inequality(linear: Linear, survey: Survey) -> str:
    """With no negative term on either side."""
    above, below = ({n: s * f for n, f in linear.terms.items() if s * f > 0} for s in (1, -1))
    if below and (not above or linear.constant > 0):
        left, sign, right = Linear(below), "<=", Linear(above, linear.constant)
    else:
        left, sign, right = Linear(above), ">=", Linear(below, -linear.constant)
    like = next(iter(left.terms))
    return f"{expression(left, survey, like)} {sign} {expression(right, survey, like)}"


def equality(target: Any, linear: Linear, survey: Survey) -> str:
    if linear.constant and set(linear.terms.values()) == {-1}:  # such as shares that add up to 1
        terms = {name: Fraction(1) for name in survey.quantities if name in {target, *linear.terms}}
        sides = Linear(terms), Linear({}, linear.constant)
    else:
        sides = Linear.of(target), linear
    return " == ".join(expression(side, survey, target) for side in sides)


def expression(linear: Linear, survey: Survey, like: Any) -> str:
    """``like`` is a column with the expression's unit."""
    timed, words = survey.quantities[like].in_seconds, []
    for name, factor in sorted(linear.terms.items(), key=lambda term: term[1] < 0):
        size, own = abs(factor), survey.quantities[name].in_seconds
        if own != timed:
            word = (
                f"{quoted(name)} {'*' if timed else '/'} {_duration(size if timed else 1 / size)}"
            )
        elif size.numerator == 1 and size.denominator > 1 and 10**6 % size.denominator:
            word = f"{quoted(name)} / {size.denominator}"
        else:
            word = f"{_number(size)} * " * (size != 1) + quoted(name)
        words.append(("- " if factor < 0 else "+ ") + word)
    if linear.constant or not words:
        size = abs(linear.constant)
        words.append(
            ("- " if linear.constant < 0 else "+ ") + (_duration if timed else _number)(size)
        )
    return " ".join(words).removeprefix("+ ")


def _number(value: Fraction) -> str:
    return f"{float(value):.15g}"


def _duration(seconds: Fraction) -> str:
    unit = next((u for u, own in SECONDS.items() if seconds and not seconds % own), "second")
    count = seconds / SECONDS[unit]
    return f"{_number(count)} {unit}" + "s" * (count != 1)
