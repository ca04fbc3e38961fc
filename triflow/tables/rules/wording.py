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


def written(expression: Linear, survey: Survey, unit_of: Any) -> str:
    """Write an expression, with its positive terms first.

    It has the unit of the column ``unit_of``. If that is a time, a constant 300 reads "5 minutes".
    """
    quantities = survey.quantities
    in_seconds = quantities[unit_of].in_seconds
    summands = [
        (factor, _product(quoted(name), abs(factor), quantities[name].in_seconds, in_seconds))
        for name, factor in sorted(expression.terms.items(), key=lambda term: term[1] < 0)
    ]
    if expression.constant or not summands:
        write = duration if in_seconds else _number
        summands.append((expression.constant, write(abs(expression.constant))))
    text = " ".join(f"{'-' if value < 0 else '+'} {words}" for value, words in summands)
    return text.removeprefix("+ ")


def _product(name: str, factor: Fraction, column_in_seconds: bool, sum_in_seconds: bool) -> str:
    """Write one term of a sum, such as ``2 * fare``, for a positive factor.

    If only one of the column and the sum is in seconds, the factor converts between them, and is
    written as a duration: ``nights * 1 day`` among times, and ``wait / 1 hour`` among numbers.
    """
    if sum_in_seconds and not column_in_seconds:
        return f"{name} * {duration(factor)}"
    if column_in_seconds and not sum_in_seconds:
        return f"{name} / {duration(1 / factor)}"
    if factor == 1:
        return name
    has_long_decimals = 10**_MOST_DECIMALS % factor.denominator != 0
    if factor.numerator == 1 and has_long_decimals:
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
