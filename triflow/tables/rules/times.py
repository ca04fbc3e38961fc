"""Choose the calendar of a time that follows another closely, or exactly."""

from typing import Any

import numpy as np

from triflow.tables.rules.linear import Linear
from triflow.tables.rules.survey import Survey, entropy, resolution
from triflow.tables.rules.wording import SECONDS

_DAY, _WEEK = SECONDS["day"], SECONDS["week"]
_LONGEST_IN_MOMENTS = 120 * 365 * _DAY  # float64 holds no more microseconds


def costs(survey: Survey, target: Any, base: Linear) -> dict[str, float]:
    """For each calendar that can serve, the entropy that is left given the base.

    A count of days or moments from the base knows no weekdays, so it must not land on unused ones.
    """
    own = survey.quantities[target]
    values, starts, step = own.values, survey.at(base), resolution(own)
    if own.family[0]:  # monthly
        return {"month": entropy(values - starts, 0.5)}
    both = ~np.isnan(values - starts)
    values, starts = values[both], starts[both]
    clock, weekdays = entropy(values % _DAY, step), values // _DAY % 7
    found = {"week": entropy(values // _WEEK - starts // _WEEK, 1) + entropy(weekdays, 1) + clock}
    days, others = (
        values // _DAY - starts // _DAY,
        np.roll(np.arange(len(values)), len(values) // 2),
    )
    landings = {"day": starts // _DAY + days[others]}
    if np.ptp(values) < _LONGEST_IN_MOMENTS:
        landings["moment"] = (starts + (values - starts)[others]) // _DAY
    for calendar, landed in landings.items():
        if np.isin(landed % 7, weekdays).mean() > 0.999:
            found[calendar] = (
                entropy(days, 1) + clock
                if calendar == "day"
                else entropy(values - starts, step) + 0.3
            )
    return found
