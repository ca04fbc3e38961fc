"""Choose and fit the flow's column type for one part of a table. ``tables/design.py`` calls this.

A *part* is a data frame's column as numbers. A ``Mixed`` column's law first picks an *outcome*:
missing, a category, a *spike* (a point mass), or the *body*, which holds all other numbers.

Only what is possible, such as a bound or a list of categories, is read off all rows. All that makes
one value likelier than another comes from the training rows.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr

from triflow.columns import ColumnType
from triflow.columns.mixed import SPIKE_SHARE, Mixed
from triflow.columns.outcomes import BODY, FIRST_CATEGORY, MISSING
from triflow.columns.segments import POINT, Segments
from triflow.columns.types import Continuous
from triflow.observed import Readings
from triflow.supports import Interval, Real, Support
from triflow.tables.margins.cutting import fit_segments
from triflow.tables.margins.grids import Range, find_range
from triflow.tables.margins.histogram import UNSEEN_ROWS, Histogram
from triflow.tables.margins.precisions import find_precisions
from triflow.tables.margins.preferences import Preference
from triflow.tables.margins.seasons import find_seasons
from triflow.tables.privacy.persons import FEWEST_PERSONS, Persons
from triflow.tables.schema.parts import MOST_LOGITS, Part

_NO_BOUND = 1e30  # A larger bound is only the limit of the dtype.
_NEARLY_ZERO = 1e-36  # A smaller bound stands for zero.

_MOST_SPIKES = 48  # Each costs the column's layer an output, and every later layer an input.
_SPIKE_ROWS = 20  # With fewer rows, a layer could not learn what a spike's probability depends on.
# Given many rows, every common value of a short list is a spike. Without that, samples differ
# from real rows in which values of such a list go together.
_SHORT_LIST, _ROWS_FOR_A_LIST = 32, 5000

# Later layers see an indicator, or *flag*, for each of a column's 256 commonest categories, or for
# each of its 8 commonest numbers that has at least 5% of the rows.
_CATEGORY_FLAGS, _NUMBER_FLAGS, _FLAGGED_SHARE = 256, 8, 0.05
# A rare value's flag is scaled up, at most to this, or the weights' prior would switch it off.
_LARGEST_FLAG = 5
# Later layers see at most this many sine waves of a column. Each wave doubles the number of values
# that they can tell apart, so a column with few values gets fewer, which keeps the networks small.
_FREQUENCIES, _FREQUENCIES_IF_LONG = 6, 8
LONG_TABLE = 10_000  # So many rows can fill larger networks, which then make finer samples.


class Sample(NamedTuple):
    """The rows that a table's margins and rules are fitted to.

    Attributes:
        values: The parts ``(parts, n)``.
        training: Whether each row trains, or is held out.
        weights: The rows' weights.
        persons: The person that each row is about.
        tail_rng: In a bootstrap's refit, the generator that draws each tail from its posterior.
        inexact: The readings ``(n,)`` of each part that has censored or noisy cells. Its other
            cells are holes there. ``values`` has only a guess for such a cell.
    """

    values: np.ndarray
    training: np.ndarray
    weights: np.ndarray
    persons: Persons
    tail_rng: np.random.Generator | None = None
    inexact: Mapping[int, Readings] = {}

    def take(self, rows: np.ndarray) -> "Sample":
        """Give the rows that a mask selects."""
        inexact = {part: readings.take(rows) for part, readings in self.inexact.items()}
        training, weights, persons = (
            self.training[rows],
            self.weights[rows],
            self.persons.take(rows),
        )
        return Sample(self.values[:, rows], training, weights, persons, self.tail_rng, inexact)


def type_of(
    column: int, part: Part, all_values: np.ndarray, sample: Sample, must_be_mixed: bool
) -> ColumnType:
    """Fit the type of the flow's ``column``, from its values ``(n,)`` in all rows.

    It is ``Continuous`` if it has no grid, missing values or point masses, and else ``Mixed``.
    With ``must_be_mixed``, it is always ``Mixed``.

    Examples:
        >>> values = np.repeat([0, 1, np.nan], [60, 30, 10])
        >>> sample = Sample(values[None], np.full(100, True), np.ones(100), Persons())
        >>> type_of(0, Part("smoker", levels=2), values, sample, must_be_mixed=False).shares
        [0.1, 0.0, 0.6, 0.3]
    """
    categories = min(part.levels or 0, MOST_LOGITS)
    if part.levels is not None:  # Categories that get no logit are modelled as numbers in the body.
        part = Part(part.label, low=categories, high=part.levels - 1, step=1)
    # A person's repeats of a number count once, or one patient's height would be a point mass.
    persons = Persons() if categories else sample.persons
    values, weights = _training_rows(all_values, sample, persons)
    all_values = persons.without_repeats(all_values)

    outcomes = _outcomes_of(values, categories)
    all_outcomes = _outcomes_of(all_values, categories)
    masses = np.bincount(outcomes, weights, FIRST_CATEGORY + categories)
    # An outcome that only held-out rows have must still be possible.
    masses[np.setdiff1d(all_outcomes, outcomes)] = UNSEEN_ROWS

    segments = None
    spikes = np.zeros(0)
    if masses[BODY]:
        numbers = all_values[all_outcomes == BODY]
        span = find_range(numbers, part)
        in_body = outcomes == BODY
        body, body_weights = values[in_body], weights[in_body]
        could_be_smooth = not (must_be_mixed or span.step or masses[MISSING])
        if could_be_smooth and len(body) > FEWEST_PERSONS and not _has_point_masses(numbers, span):
            return Continuous(support_of(span.low, span.high))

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
    most_frequencies = _FREQUENCIES_IF_LONG if len(sample.training) >= LONG_TABLE else _FREQUENCIES
    frequencies = min(most_frequencies, (len(distinct) - 1).bit_length())
    return Mixed(
        column=column,
        shares=(masses / masses.sum()).tolist(),
        segments=segments,
        heaps=spikes.tolist(),
        frequencies=frequencies if segments else 0,
        flags=_flags(distinct, rows, spikes, categories > 0),
    )


def whole_number_type(
    column: int, values: np.ndarray, weights: np.ndarray, low: int, high: int
) -> ColumnType:
    """Fit the type of whole numbers ``(n,)`` in a known range, such as a picture's pixels."""
    sample = Sample(values[None], np.full(len(values), True), weights, Persons())
    return type_of(column, Part(column, low=low, high=high, step=1), values, sample, True)


def find_preference(values: np.ndarray, span: Range, part: Part) -> Preference:
    """Find the seasons of dates ``(n,)``, or the precisions of rounded numbers."""
    if not span.step or span.closed:
        return Preference(span.step)
    if part.year:
        return find_seasons(values, span, part.year)
    return find_precisions(values, span.step)


def _training_rows(
    all_values: np.ndarray, sample: Sample, persons: Persons
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training values without a person's repeats, and weights whose mean is 1."""
    values = all_values[sample.training]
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


def support_of(low: float, high: float, step: float = 0.0) -> Support:
    """Give the support of values that round to within bounds. One that the dtype sets is none."""
    ends = low - step / 2, high + step / 2
    low, high = (0.0 if abs(end) < _NEARLY_ZERO else end for end in ends)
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

    With an outcome, a point mass can be likelier in some rows than in others. The body's smooth law
    could not change its probability without changing that of the values beside it.
    """
    distinct, rows = _commonest_first(body)
    if len(distinct) <= 2:  # The law's location alone can favour either of them.
        return np.zeros(0)
    stands_out = segments.spikes(np.diff(ndtr(segments.edges)))
    is_spike = np.isin(distinct, segments.first[stands_out])
    if len(distinct) <= _SHORT_LIST and len(body) >= _ROWS_FOR_A_LIST:
        is_spike = segments.encode(torch.from_numpy(distinct)).width.numpy() > POINT
    is_spike &= rows >= max(_SPIKE_ROWS, FEWEST_PERSONS)
    return np.sort(distinct[is_spike][:_MOST_SPIKES])


def _flags(
    distinct: np.ndarray, rows: np.ndarray, spikes: np.ndarray, is_category: bool
) -> list[tuple[float | None, float]]:
    """Return the values that later layers see an indicator of, each with the indicator's size.

    Those are the commonest values, the spikes, and None if values are missing.
    """
    shares = rows / rows.sum()
    is_flagged = np.arange(len(rows)) < (_CATEGORY_FLAGS if is_category else _NUMBER_FLAGS)
    if not is_category:
        is_flagged &= (shares >= _FLAGGED_SHARE) & (rows >= FEWEST_PERSONS)
    is_flagged |= np.isin(distinct, spikes) | np.isnan(distinct)
    sizes = np.sqrt(0.5 / shares).clip(max=_LARGEST_FLAG)
    flags = np.c_[distinct, sizes][is_flagged].tolist()
    return [(None if math.isnan(value) else value, size) for value, size in flags]
