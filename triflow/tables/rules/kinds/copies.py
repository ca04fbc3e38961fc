"""Find the parts that are constant, or that copy one other part up to a factor and a shift.

A part is one of the numbers that encode a column. These ones are *carried*: computed from their
source instead of being learned (see ``carried.py``). No rule can read them, so they are found
before the search for rules, by the correlations of all parts.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from triflow.tables.rules.carried import Carried
from triflow.tables.rules.statistics import correlations, grid_step, observed
from triflow.tables.rules.survey import Survey

_SCREENED_ROWS = 500  # Candidates are picked on so many rows, and then checked on all.
_LEAST_CORRELATION = 0.999  # Rounding keeps a copy's correlation just below 1.
_LEAST_STRIDE = 1 - 1e-9  # A step of the source must move a rounded copy by 1, up to float error.


def find_carried(
    survey: Survey, in_flow: Collection[int], is_wanted: Callable[[set[Any]], bool]
) -> dict[int, Carried]:
    """Find the new parts that can be carried, apart from those that must stay ``in_flow``.

    ``is_wanted`` is given the columns of a copy and its source, and says whether to take it.
    """
    guessed = survey.sample.inexact.keys()
    candidates = [part for part in survey.new_parts if part not in in_flow and part not in guessed]
    carried = _constants(survey, candidates)
    may_be_copy = np.zeros(survey.schema.size, dtype=bool)
    may_be_copy[[part for part in candidates if not survey.parts[part].learned]] = True
    is_alike = abs(correlations(survey.values[:, :_SCREENED_ROWS])) > _LEAST_CORRELATION
    for source, part in np.argwhere(np.triu(is_alike & may_be_copy, 1)).tolist():
        is_readable = not (source in carried or source in survey.carried or source in guessed)
        if is_readable and not survey.parts[source].private and part not in carried:
            copy = _as_copy(survey, part, source)
            if copy and is_wanted({survey.owner[part], survey.owner[source]}):
                carried[part] = copy
    # A part is copied from another column only if its whole column is carried. Two times that
    # share just their date keep all parts, so that rules between them can still be found.
    return {
        part: copy
        for part, copy in carried.items()
        if copy.source in (span := survey.spans[survey.owner[part]]) or carried.keys() >= {*span}
    }


def _constants(survey: Survey, candidates: list[int]) -> dict[int, Carried]:
    """Find the parts with only one value.

    A constant can be missing, as the time of day is where a date is missing. Its source
    is then an earlier part of its column, which is missing in the same rows.
    """
    constants: dict[int, Carried] = {}
    for part in candidates:
        values = observed(survey.values[part])
        if not len(values) or np.ptp(values):
            continue
        if len(values) < survey.row_count:
            for source in range(survey.spans[survey.owner[part]].start, part):
                copy = Carried(part, source, shift=values[0])
                if source not in constants and _holds(copy, survey):
                    constants[part] = copy
        elif len(constants) + 1 < survey.schema.size:  # A flow needs at least one column.
            constants[part] = Carried(part, part, shift=values[0])
    return constants


def _as_copy(survey: Survey, part: int, source: int) -> Carried | None:
    """Give a part as the copy of a source, if all rows agree with that."""
    if levels := survey.category_counts[source]:
        copy = Carried(part, source, table=[*map(float, range(levels)), None])
        return copy if _holds(copy, survey) else None
    if survey.category_counts[part]:
        return None
    x, y = survey.values[[source, part]]
    low, high = np.nanargmin(x), np.nanargmax(x)
    factor = (y[high] - y[low]) / (x[high] - x[low])
    copy = Carried(part, source, factor, y[low] - factor * x[low], survey.parts[part].step != 0)
    source_step = survey.parts[source].step
    if source_step is None:
        source_step = grid_step(x)
    # A condition on the copy is solved for the source, so rounding must not merge two values.
    merges_values = copy.whole and abs(factor) * source_step < _LEAST_STRIDE
    return copy if not merges_values and _holds(copy, survey) else None


def _holds(copy: Carried, survey: Survey) -> bool:
    return bool(copy.holds(*survey.values[[copy.part, copy.source]]).all())
