"""What a user can say about a column, in place of what would be inferred."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from triflow import checks


@dataclass(frozen=True)
class Number:
    """A number. What is None is inferred.

    Args:
        low: The least possible value; ``-math.inf`` for none.
        high: The greatest.
        step: The grid that values are rounded to, such as 0.01; 0 for none.
    """

    low: float | None = None
    high: float | None = None
    step: float | None = None

    def __post_init__(self) -> None:
        low = -math.inf if self.low is None else self.low
        if not low < (math.inf if self.high is None else self.high):
            raise ValueError(f"a Number needs low < high, not {self.low} and {self.high}")
        if self.step:
            checks.check_between(self.step, "step", 0, math.inf)


@dataclass(frozen=True)
class Category:
    """One of the values seen in training, each kept by name however rare it is.

    Args:
        order: All values, if they have an order.
    """

    order: Sequence[Any] | None = None


@dataclass(frozen=True)
class Time:
    """A date, a time, or both.

    Args:
        format: For text, as for ``strptime``, such as "%d/%m/%Y".
        last_year: The latest year that a two-digit year can stand for.
    """

    format: str | None = None
    last_year: int | None = None

    def __post_init__(self) -> None:
        if self.last_year is not None:
            checks.check_count(self.last_year, "last_year", 100, 9999)


Kind = Number | Category | Time
IGNORE = "ignore"
MOST_COLUMNS = 2000
NAMED: dict[str, Kind] = {
    "number": Number(),
    "integer": Number(step=1),
    "continuous": Number(step=0),
    "category": Category(),
    "time": Time(),
}


def as_kind(value: Kind | str, column: Any) -> Kind | None:
    """The kind that a name stands for; None for a column to leave out."""
    if isinstance(value, Number | Category | Time):
        return value
    return NAMED.get(checks.check_choice(value, f"the kind of {column!r}", [*NAMED, IGNORE]))


def how_to_declare(column: Any, kind: str) -> str:
    """The option that declares a kind, for errors."""
    return f"kinds={{{column!r}: {kind!r}}} (--kind {f'{column}={kind}'!r})"
