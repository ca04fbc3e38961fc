"""Choose how to split a time into parts, when it follows another time closely or exactly.

A time is usually three numbers, its *parts*: a week, a day of the week and a time of day. Only the
first can be modelled as a distance from another time, its *base*. So for a time that follows its
base within days or minutes, the first part had better count days or *moments* (microseconds). That
choice is its *calendar* (see ``schema/times.py``). ``near.py`` and ``formula.py`` ask for it.
"""

from typing import Any

import numpy as np

from triflow.tables.rules.linear import Linear
from triflow.tables.rules.statistics import entropy
from triflow.tables.rules.survey import DAY, Survey

_LONGEST_IN_MOMENTS = 120 * 365 * DAY  # Over a longer span, float64 would lose microseconds.
_MOMENT_COST = 0.3  # In nats. A count of moments hides the time of day from its own layer.
_ON_USED_WEEKDAYS = 0.999  # This share of simulated times must be on weekdays that occur.
_HALF_A_MONTH = 0.5  # A month's end is counted as its middle.


def calendar_entropies(survey: Survey, target: Any, base: Linear) -> dict[str, float]:
    """Give, for each calendar that can serve a time, the entropy that is left given its base."""
    time = survey.quantities[target]
    pairs = np.array([time.values, survey.at(base)])
    values, starts = pairs[:, ~np.isnan(pairs).any(0)]
    distances = values - starts
    if time.is_monthly:
        return {"month": entropy(distances, _HALF_A_MONTH)}

    days, start_days = values // DAY, starts // DAY
    weeks_later = days // 7 - start_days // 7
    days_later = days - start_days
    weekdays = days % 7
    clock_entropy = entropy(values % DAY, time.resolution)

    # A count of days or moments could put a delivery on a Sunday when no real one is. To simulate
    # its samples, each start gets the distance of another row.
    def keeps_weekdays(drawn_days: np.ndarray) -> bool:
        return np.isin(drawn_days % 7, weekdays).mean() > _ON_USED_WEEKDAYS

    half = len(values) // 2
    entropies = {"week": entropy(weeks_later, 1) + entropy(weekdays, 1) + clock_entropy}
    if keeps_weekdays(start_days + np.roll(days_later, half)):
        entropies["day"] = entropy(days_later, 1) + clock_entropy
    fits_in_floats = np.ptp(values) < _LONGEST_IN_MOMENTS
    if fits_in_floats and keeps_weekdays((starts + np.roll(distances, half)) // DAY):
        entropies["moment"] = entropy(distances, time.resolution) + _MOMENT_COST
    return entropies
