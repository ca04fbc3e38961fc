"""Rule out, in bulk, the differences of two columns that cannot have a bound.

A wide table has thousands of such differences, and ``edges.lower_bound`` judges one at a time. What
it needs of each is checked here for many at once: shuffled rows must go beyond the real extreme,
and that extreme must either be on the right side of 0, or lie at an abrupt edge.
"""

from collections.abc import Sequence

import numpy as np

from triflow.tables.rules.kinds.edges import may_end_abruptly
from triflow.tables.rules.kinds.rule import LEAST_EVIDENCE
from triflow.tables.rules.survey import Quantity, Survey

_FLOAT_ERROR = 1e-15  # A difference is off by at most this share of its columns' sizes.
_VALUES_AT_ONCE = 2**16  # Arrays of this size stay in the processor's cache.


def may_be_bounded(survey: Survey, pairs: np.ndarray) -> np.ndarray:
    """Screen the pairs ``(k, 2)`` of indices into ``survey.magnitudes``.

    Returns:
        For each pair ``(k, 2)``, whether its second column less its first may have a lower bound,
        and whether it may have an upper one.
    """
    if not len(pairs):
        return np.zeros((0, 2), dtype=bool)
    used, places = np.unique(pairs, return_inverse=True)
    columns = _Columns(survey, [survey.quantities[survey.magnitudes[index]] for index in used])
    count = _VALUES_AT_ONCE // survey.row_count + 1
    batches = np.split(places.reshape(pairs.shape), range(count, len(pairs), count))
    return np.concatenate([columns.screen(*batch.T) for batch in batches])


class _Columns:
    """What the screen needs of m columns, as arrays ``(m, n)`` or ``(m,)``.

    Each person's rows are neighbours, and start at one of the ``first_rows``. Of several kinds of
    person, such as patients and doctors, only the kind with the fewest counts here.
    """

    def __init__(self, survey: Survey, members: Sequence[Quantity]) -> None:
        persons = survey.persons.numbers(survey.row_count)
        by_person = persons.argsort()
        _, self.first_rows = np.unique(persons[by_person], return_index=True)
        self.values = np.array([member.values[by_person] for member in members])
        self.is_zero = self.values == 0
        self.shuffled = np.array([member.in_parts.at(survey.shuffled) for member in members])
        self.steps = np.array([float(member.step) for member in members])
        self.errors = _FLOAT_ERROR * np.array([member.max_abs for member in members])
        self.spreads = np.nanmax(self.values, axis=1) - np.nanmin(self.values, axis=1)

    def screen(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Give the result ``(k, 2)`` of ``may_be_bounded`` for these columns ``(k,)``."""
        differences, by_chance = self.values[second], self.shuffled[second]
        differences -= self.values[first]
        by_chance -= self.shuffled[first]
        errors = self.errors[first] + self.errors[second]
        least, greatest = np.fmin.reduce(differences, axis=1), np.fmax.reduce(differences, axis=1)
        beyond = by_chance < (least - errors)[:, None], by_chance > (greatest + errors)[:, None]
        is_evident = np.array([[*map(np.count_nonzero, end)] for end in beyond]) >= LEAST_EVIDENCE
        result = is_evident & np.array([least >= -errors, greatest <= errors])

        ends, pairs = np.nonzero(is_evident & ~result)
        if len(pairs):
            first, second = first[pairs], second[pairs]
            values = differences[pairs]
            values *= np.where(ends, -1.0, 1.0)[:, None]  # An upper edge is the negative's lower.
            values[self.is_zero[first] & self.is_zero[second]] = np.nan
            if len(self.first_rows) < values.shape[1]:
                values = np.fmin.reduceat(values, self.first_rows, axis=1)
            steps = np.minimum(self.steps[first], self.steps[second])
            spreads = np.minimum(self.spreads[first], self.spreads[second])
            result[ends, pairs] = may_end_abruptly(values, steps, errors[pairs], spreads)
        return result.T
