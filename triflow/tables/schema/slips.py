"""Find the grid of a rounded column although a few values, the *slips*, miss it.

One price of 19.999 among thousands in cents must not give the column a third decimal: that would
spread each price's probability over ten cells, and would show that one person's value. So slips are
rounded to the grid of the other values. ``numbers.py`` and ``tables/margins`` build on this.
"""

import math
from collections import Counter

import numpy as np

from triflow.tables.privacy.persons import FEWEST_PERSONS

# Up to four slips may make up the first share of a column's rows, and any number the second share.
_SLIP_SHARE_IF_FEW, _SLIP_SHARE = 0.02, 0.002
_MANY_VALUES = 20  # With no more distinct values, a common one at an end is not taken for a cap.
# Steps are proposed by several disjoint sets of values, so that some sets have no slip.
_TRIALS, _TRIAL_VALUES = 7, 8
_FEWEST_TRIAL_VALUES = 4  # If the sets would be smaller, only the common values propose a step.


def few_enough(is_odd: np.ndarray, counts: np.ndarray) -> bool:
    """Say whether the distinct values that ``is_odd`` marks have few enough rows to be slips."""
    rows, odd_counts = counts.sum(), counts[is_odd]
    allowed = max(min(FEWEST_PERSONS - 1, _SLIP_SHARE_IF_FEW * rows), _SLIP_SHARE * rows)
    return bool(odd_counts.sum() <= allowed and odd_counts.max(initial=0) < FEWEST_PERSONS)


def without_caps(counts: np.ndarray) -> slice:
    """Give a slice of ascending distinct values that omits the first or the last if it is common.

    Such a value may be a *cap*: a limit that values were clipped to, which need not be on the grid.
    """
    if len(counts) <= _MANY_VALUES:
        return slice(None)
    low_cap, high_cap = (counts[[0, -1]] >= FEWEST_PERSONS).tolist()
    return slice(int(low_cap), len(counts) - high_cap)


def coarse_grid(wholes: np.ndarray, counts: np.ndarray) -> tuple[int, int] | None:
    """Find the step and offset of a grid that only slips miss, among distinct whole numbers."""
    inner = without_caps(counts)
    wholes, counts = wholes[inner].astype(np.int64), counts[inner]
    if len(wholes) >= _FEWEST_TRIAL_VALUES * _TRIALS:
        trials = [wholes[start::_TRIALS][:_TRIAL_VALUES] for start in range(_TRIALS)]
    else:
        trials = [wholes[counts >= FEWEST_PERSONS]]

    votes: Counter[tuple[int, int]] = Counter()
    for values in trials:
        step = math.gcd(*np.diff(values))
        if step > 1:
            votes[step, int(values[0] % step)] += 1
    for (step, offset), _ in votes.most_common():
        is_odd = wholes % step != offset
        if is_odd.any() and few_enough(is_odd, counts) and (~is_odd).sum() >= _TRIAL_VALUES:
            return step, offset
    return None
