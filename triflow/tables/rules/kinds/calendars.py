"""Choose how to split a time into parts, when it follows another time closely or exactly.

A time is usually a week, a day of the week and a time of day. Only its first part can be modelled
as a distance from a base. So a time that follows its base within days or minutes is better counted
in days or in moments (see ``schema/times.py``). ``near.py`` and ``formula.py`` ask which will do.
"""

from typing import Any

import numpy as np

from triflow.tables.rules.linear import Linear
from triflow.tables.rules.statistics import entropy
from triflow.tables.rules.survey import DAY, Survey

_LONGEST_IN_MOMENTS = 120 * 365 * DAY  # Over a longer span, float64 would lose microseconds.
_MOMENT_COST = 0.3  # In nats. A count of moments hides the time of day from its own layer.
_ON_USED_WEEKDAYS = 0.999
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

    # A count of days or moments knows no weekdays. It serves only if a start and the distance of
    # some other row hardly ever add up to a weekday that no row has.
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
