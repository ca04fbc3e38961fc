"""The *parts* of a column: the float64 numbers that encode each cell, with NaN where it is missing.

A number is one part, in units of its last decimal, and a category is one part, its code. A time has
a part for its week or month, one for the day within that, and one for the time of day. Each part
later becomes a column of the flow, or is computed from another part (see ``tables/design.py``).
"""

import math
from typing import Any, NamedTuple

from triflow.columns.tails import Tails

IMPOSSIBLE = math.inf  # It lies outside every support, so it encodes a cell that cannot be.
# So many categories of a column get a logit each. The rarer ones share one outcome, within which
# their codes are modelled like a rounded number.
MOST_LOGITS = 64
LARGEST_WHOLE = 2.0**52  # Up to here, float64 holds all whole numbers and the halves between them.
LARGEST_REAL = 1e290  # A margin can still do arithmetic on this without an overflow.


class Part(NamedTuple):
    """What is known of a part before its margin is fitted. A bound or step of None is inferred.

    Attributes:
        label: Its name as a column of the flow.
        levels: The number of its codes, if it is a category.
        low: Its least possible value.
        high: Its greatest possible value.
        step: The spacing of its grid, or 0 if it is continuous.
        limits: The range that its column's dtype can hold.
        unit: Its value where the cell is 1, such as 100 for two decimals.
        pool: The code that stands for all rare categories.
        private: Whether it identifies people, so that nothing may be looked up from it.
        learned: Whether it must be a column of the flow, even if another part decides it.
        tails: The lower and the upper tail that the user has declared.
        from_zero: Whether zero is a value like any other, as midnight is.
        year: How many of its units make a year, if it counts through a calendar.
    """

    label: Any
    levels: int | None = None
    low: float | None = None
    high: float | None = None
    step: float | None = None
    limits: tuple[float, float] = (-LARGEST_REAL, LARGEST_REAL)
    unit: float = 1.0
    pool: int | None = None
    private: bool = False
    learned: bool = False
    tails: Tails = (None, None)
    from_zero: bool = False
    year: float | None = None
