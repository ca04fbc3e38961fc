"""Write names and linear expressions as text that ``parsing.py`` reads back.

Each kind of rule builds its text from these pieces, and the summary writes durations the same way.
"""

from fractions import Fraction
from typing import Any

from triflow.tables.rules.linear import Linear
from triflow.tables.rules.survey import SECONDS, Survey

_MOST_DECIMALS = 6  # A factor such as 1/12, which needs more, is written as a division.


def quoted(name: Any) -> str:
    """Write a column's name, in backticks unless it is an identifier.

    Examples:
        >>> quoted("fare"), quoted("list price"), quoted(7)
        ('fare', '`list price`', '`7`')
    """
    return name if isinstance(name, str) and name.isidentifier() else f"`{name}`"


def written(expression: Linear, survey: Survey, like: Any) -> str:
    """Write an expression whose unit is that of the column ``like``, with positive terms first."""
    quantities = survey.quantities
    in_seconds = quantities[like].in_seconds
    summands = [
        (factor, _product(quoted(name), abs(factor), quantities[name].in_seconds, in_seconds))
        for name, factor in sorted(expression.terms.items(), key=lambda term: term[1] < 0)
    ]
    if expression.constant or not summands:
        write = duration if in_seconds else _number
        summands.append((expression.constant, write(abs(expression.constant))))
    text = " ".join(f"{'-' if value < 0 else '+'} {words}" for value, words in summands)
    return text.removeprefix("+ ")


def _product(name: str, factor: Fraction, name_in_seconds: bool, sum_in_seconds: bool) -> str:
    """Write a column times a positive factor, which is a duration where it changes the unit."""
    if sum_in_seconds and not name_in_seconds:
        return f"{name} * {duration(factor)}"
    if name_in_seconds and not sum_in_seconds:
        return f"{name} / {duration(1 / factor)}"
    if factor == 1:
        return name
    if factor.numerator == 1 and 10**_MOST_DECIMALS % factor.denominator:
        return f"{name} / {factor.denominator}"
    return f"{_number(factor)} * {name}"


def _number(value: Fraction) -> str:
    return f"{float(value):.15g}"


def duration(seconds: Fraction) -> str:
    """Write a duration in the longest unit that divides it.

    Examples:
        >>> duration(Fraction(5400)), duration(Fraction(-86_400)), duration(Fraction(1, 4))
        ('90 minutes', '-1 day', '0.25 seconds')
    """
    dividing = (unit for unit, length in SECONDS.items() if seconds and not seconds % length)
    unit = next(dividing, "second")
    count = seconds / SECONDS[unit]
    return f"{_number(count)} {unit}{'' if abs(count) == 1 else 's'}"
