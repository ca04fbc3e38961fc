"""A fitted column turns its cells into *parts*, rows of float64 with NaN for missing, and back.

A number is one part, in units of its last decimal. A category is one part, its code. A time has a
part for its week or month, one for the day within that, and one for the time of day.
"""

import math
from typing import Any, NamedTuple

from triflow.columns.tails import Tails

MOST_LOGITS = 64  # So many categories of a column get a logit each. Rarer ones share a line.
IMPOSSIBLE = math.inf  # lies outside every support, so it stands for a cell that has no value


class Part(NamedTuple):
    """What is known of a part before its values are looked at. What is None is to be inferred."""

    label: Any
    levels: int | None = None  # if it is a category
    low: float | None = None
    high: float | None = None
    step: float | None = None
    limits: tuple[float, float] = (-1e290, 1e290)  # of its dtype
    unit: float = 1.0
    pool: int | None = None  # the code that stands for all rare categories
    private: bool = False  # nothing may be looked up from it
    learned: bool = False  # it may not be looked up from another
    tails: Tails = (None, None)
    from_zero: bool = False  # zero is a value like any other, as midnight is
    year: float | None = None  # how many of its units make a year, if it counts through a calendar
