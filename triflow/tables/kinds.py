"""What a user can declare about a column, in place of what would be inferred.

``fit_table`` and ``read_table`` take these as ``kinds={name: kind}``. Whatever a declaration
leaves open is inferred in ``schema/``, which fits the columns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from triflow import checks

MOST_COLUMNS = 2000  # A wider frame or file is refused.


@dataclass(frozen=True)
class Number:
    """A number. Each argument that is None is inferred from the data.

    Args:
        low: The least possible value; ``-math.inf`` for none.
        high: The greatest possible value; ``math.inf`` for none.
        step: The grid that values are rounded to, such as 0.01; 0 for none.

    Examples:
        >>> kinds = {"price": Number(low=0, step=0.01)}
    """

    low: float | None = None
    high: float | None = None
    step: float | None = None

    def __post_init__(self) -> None:
        low, high = self.bounds
        if not low < high:
            raise ValueError(f"a Number needs low < high, not {self.low} and {self.high}")
        if self.step:
            checks.check_between(self.step, "step", 0, math.inf)

    @property
    def bounds(self) -> tuple[float, float]:
        """The declared bounds, with infinity for one that is not declared."""
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        return low, high


@dataclass(frozen=True)
class Category:
    """One of the values seen in training, each kept by name however rare it is.

    Args:
        order: All values, if they have an order.

    Examples:
        >>> kinds = {"size": Category(["S", "M", "L"])}
    """

    order: Sequence[Any] | None = None


@dataclass(frozen=True)
class Time:
    """A date, a time, or both.

    Args:
        format: For text, as for ``strptime``, such as "%d/%m/%Y".
        last_year: The latest year that a two-digit year can stand for.

    Examples:
        >>> kinds = {"born": Time("%d/%m/%y", last_year=2025)}
    """

    format: str | None = None
    last_year: int | None = None

    def __post_init__(self) -> None:
        if self.last_year is not None:
            checks.check_count(self.last_year, "last_year", 100, 9999)


Kind = Number | Category | Time
IGNORE = "ignore"
NAMED: dict[str, Kind] = {
    "number": Number(),
    "integer": Number(step=1),
    "continuous": Number(step=0),
    "category": Category(),
    "time": Time(),
}


def as_kind(value: Kind | str, column: Any) -> Kind | None:
    """Give the kind that a user's value stands for, or None for a column to leave out."""
    if isinstance(value, Number | Category | Time):
        return value
    return NAMED.get(checks.check_choice(value, f"the kind of {column!r}", [*NAMED, IGNORE]))


def how_to_declare(column: Any, kind: str) -> str:
    """Write the option that declares this kind, for an error or a warning to suggest."""
    return f"kinds={{{column!r}: {kind!r}}} (--kind {f'{column}={kind}'!r})"
