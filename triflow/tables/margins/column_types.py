"""Choose and fit the flow's column type for one part of a table. ``tables/design.py`` calls this.

Only what is possible, such as a bound or a list of categories, is read off all rows. All that makes
one value likelier than another comes from the training rows.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from triflow.columns import ColumnType
from triflow.columns.mixed import SPIKE_SHARE, Mixed
from triflow.columns.outcomes import BODY, FIRST_CATEGORY, MISSING
from triflow.columns.segments import Segments
from triflow.columns.types import Continuous
from triflow.supports import Interval, Real, Support
from triflow.tables.margins.cutting import fit_segments
from triflow.tables.margins.grids import Range, find_range
from triflow.tables.margins.histogram import UNSEEN_ROWS, Histogram
from triflow.tables.margins.precisions import find_precisions
from triflow.tables.margins.preferences import Preference
from triflow.tables.margins.seasons import find_seasons
from triflow.tables.privacy.persons import FEWEST_PERSONS, Persons
from triflow.tables.schema.parts import MOST_LOGITS, Part

# A bound beyond the first number is only the dtype's, and one within the second stands for zero.
_NO_BOUND, _NEARLY_ZERO = 1e30, 1e-36

_MOST_SPIKES = 48  # Each costs the column's layer an output, and every later layer an input.
_SPIKE_ROWS = 20  # With fewer rows, a layer could not learn what a spike's probability depends on.

# Later layers see a flag for so many categories, or for so many numbers that each have this share.
_CATEGORY_FLAGS, _NUMBER_FLAGS, _FLAGGED_SHARE = 256, 8, 0.05
_LARGEST_FLAG = 5  # A rare flag is made larger, or the prior would switch it off, but only so far.
# Later layers see a level through at most so many waves. Each doubles the values that they can tell
# apart, so a column with few values needs fewer, and keeps their networks small.
_FREQUENCIES = 6


class Sample(NamedTuple):
    """The rows that a table's margins and rules are fitted to.

    Attributes:
        values: The parts ``(parts, n)``.
        training: Whether each row trains, or is held out.
        weights: The rows' weights.
        persons: Whose each row is.
        tail_rng: For a refit of the bootstrap, what draws each tail from its posterior.
    """

    values: np.ndarray
    training: np.ndarray
    weights: np.ndarray
    persons: Persons
    tail_rng: np.random.Generator | None = None


def type_of(
    column: int, part: Part, everything: np.ndarray, sample: Sample, stepped: bool
) -> ColumnType:
    """Fit the type of the flow's ``column``, which has ``everything`` ``(n,)`` as its values.

    It is ``Continuous`` if it can be, unless the caller needs it ``stepped``, and else ``Mixed``.

    Examples:
        >>> values = np.repeat([0, 1, np.nan], [60, 30, 10])
        >>> sample = Sample(values[None], np.full(100, True), np.ones(100), Persons())
        >>> type_of(0, Part("smoker", levels=2), values, sample, stepped=False).shares
        [0.1, 0.0, 0.6, 0.3]
    """
    categories = min(part.levels or 0, MOST_LOGITS)
    if part.levels is not None:  # The categories without a logit are the body, by their codes.
        part = Part(part.label, low=categories, high=part.levels - 1, step=1)
    # A person's repeats of a number count once, or one patient's height would be a point mass.
    persons = Persons() if categories else sample.persons
    values, weights = _training_rows(everything, sample, persons)
    everything = persons.without_repeats(everything)

    outcomes = _outcomes_of(values, categories)
    all_outcomes = _outcomes_of(everything, categories)
    masses = np.bincount(outcomes, weights, FIRST_CATEGORY + categories)
    masses[np.setdiff1d(all_outcomes, outcomes)] = UNSEEN_ROWS

    segments = None
    spikes = np.zeros(0)
    if masses[BODY]:
        numbers = everything[all_outcomes == BODY]
        span = find_range(numbers, part)
        in_body = outcomes == BODY
        body, body_weights = values[in_body], weights[in_body]
        could_be_smooth = not (stepped or span.step or masses[MISSING])
        if could_be_smooth and len(body) > FEWEST_PERSONS and not _has_point_masses(numbers, span):
            return Continuous(_support_of(span))

        preference = find_preference(body, span, part)
        fit = functools.partial(
            fit_segments,
            body,
            span=span,
            preference=preference,
            tails=part.tails,
            rng=sample.tail_rng,
        )
        segments = fit(body_weights)
        if not categories:
            spikes = _find_spikes(body, segments)
        if len(spikes):  # Most of a spike's weight moves from the body to its outcome.
            moved = np.where(body == spikes[:, None], SPIKE_SHARE * body_weights, 0)
            segments = fit(body_weights - moved.sum(0))
            masses[BODY] -= moved.sum()
            masses = np.r_[masses, moved.sum(1)]

    distinct, rows = _commonest_first(values)
    frequencies = min(_FREQUENCIES, (len(distinct) - 1).bit_length())
    return Mixed(
        column=column,
        shares=(masses / masses.sum()).tolist(),
        segments=segments,
        heaps=spikes.tolist(),
        frequencies=frequencies if segments else 0,
        flags=_flags(distinct, rows, spikes, categories > 0),
    )


def find_preference(values: np.ndarray, span: Range, part: Part) -> Preference:
    """Find the seasons of dates ``(n,)``, or the precisions of rounded numbers."""
    if not span.step or span.closed:
        return Preference(span.step)
    if part.year:
        return find_seasons(values, span, part.year)
    return find_precisions(values, span.step)


def _training_rows(
    everything: np.ndarray, sample: Sample, persons: Persons
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training values without a person's repeats, and weights whose mean is 1."""
    values = everything[sample.training]
    weights = persons.take(sample.training).weights(values, sample.weights[sample.training])
    is_counted = weights > 0
    weights = weights[is_counted]
    return values[is_counted], weights / weights.mean()


def _outcomes_of(values: np.ndarray, categories: int) -> np.ndarray:
    """Say for each value whether it is missing, in the body, or which category it is."""
    is_category = (values >= 0) & (values < categories)
    outcomes = np.where(is_category, FIRST_CATEGORY + values, BODY)
    return np.where(np.isnan(values), MISSING, outcomes).astype(int)


def _has_point_masses(numbers: np.ndarray, span: Range) -> bool:
    return bool(Histogram.of(numbers, np.ones(len(numbers)), span).is_point_mass.any())


def _support_of(span: Range) -> Support:
    low, high = (0.0 if abs(end) < _NEARLY_ZERO else end for end in (span.low, span.high))
    if low < -_NO_BOUND and high > _NO_BOUND:
        return Real()
    return Interval(-math.inf if low < -_NO_BOUND else low, math.inf if high > _NO_BOUND else high)


def _commonest_first(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values, NaN among them, and how many rows have each."""
    distinct, rows = np.unique(values, return_counts=True)
    order = np.argsort(-rows, kind="stable")
    return distinct[order], rows[order]


def _find_spikes(body: np.ndarray, segments: Segments) -> np.ndarray:
    """Return the ascending point masses that get an outcome each.

    A smooth law on the line cannot make one cell likelier than its neighbours in some rows only.
    """
    distinct, rows = _commonest_first(body)
    if len(distinct) <= 2:  # The law's location alone can favour either of them.
        return np.zeros(0)
    stands_out = segments.spikes(np.diff(ndtr(segments.edges)))
    is_spike = np.isin(distinct, segments.first[stands_out])
    is_spike &= rows >= max(_SPIKE_ROWS, FEWEST_PERSONS)
    return np.sort(distinct[is_spike][:_MOST_SPIKES])


def _flags(
    distinct: np.ndarray, rows: np.ndarray, spikes: np.ndarray, is_category: bool
) -> list[tuple[float | None, float]]:
    """Return the values that later layers see an indicator of, each with the indicator's size.

    They are the commonest ones, the spikes, and None if values are missing.
    """
    shares = rows / rows.sum()
    is_flagged = np.arange(len(rows)) < (_CATEGORY_FLAGS if is_category else _NUMBER_FLAGS)
    if not is_category:
        is_flagged &= (shares >= _FLAGGED_SHARE) & (rows >= FEWEST_PERSONS)
    is_flagged |= np.isin(distinct, spikes) | np.isnan(distinct)
    sizes = np.sqrt(0.5 / shares).clip(max=_LARGEST_FLAG)
    flags = np.c_[distinct, sizes][is_flagged].tolist()
    return [(None if math.isnan(value) else value, size) for value, size in flags]
