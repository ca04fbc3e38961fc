"""Judge whether the least value of an expression is a true bound, or only the extreme so far.

At a true bound the rows are dense right up to it, whereas an unbounded tail thins out. The *edge*
is a window of the lowest rows, to which both laws are fitted. ``order.py`` asks for the bound, and
for how many new rows would be expected beyond it. ``edge_screen.py`` picks the expressions that are
worth the question.
"""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.rules.kinds.rule import LEAST_EVIDENCE
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.statistics import TINY, observed
from triflow.tables.rules.survey import SECONDS, Quantity, Survey

# An edge is judged by this many rows next to it. A table with fewer than ``_FULL_WINDOWS`` rows
# gets windows that are smaller in proportion.
_NARROW_WINDOW, _WIDE_WINDOW, _FULL_WINDOWS = 30, 120, 250
_SHARP = 5.0  # An edge is sharp if cutting the tail there gains this many nats.
_FLAT = 0.15  # It is flat if the wide window gains so many nats a row. A uniform law gains 0.3.
_ALONG = 3  # Along an edge, the columns must vary by this many times the window's width.
_ROWS_FOR_FADING = 1200  # With fewer, the wide window takes in the bulk, where any law fades.

# These are the prior odds that a bound is true.
_ODDS_BETWEEN_TIMES, _ODDS_AT_ZERO, _ODDS_ELSEWHERE = 20, 0.05, 0.005
_ROUNDING_RISK = 0.05  # So many new rows are expected below a bound that is a rounded guess.
_MOST_BEYOND = 1.5  # Of n new rows, about one is below the least of n old ones, under any law.
_SLOPES = np.arange(-20.25, 40, 0.5)  # A cut tail is fitted with these slopes. None of them is 0.
_LEAST_DEPTH = 1e-3  # This keeps logarithms finite where all rows tie.


class Bound(NamedTuple):
    """A lower bound, and how many rows of a new table of the same size would be below it."""

    value: Fraction
    risk: float


def lower_bound(survey: Survey, expression: Linear) -> Bound | None:
    """Give a lower bound of an expression in columns, or None if the rows suggest none.

    It is the least value if the rows end there abruptly and several persons hold it, or a round
    number just below a flat edge, or else 0 if no value is negative.
    """
    values = survey.at(expression)
    present = observed(values)
    if len(present) < 2 * LEAST_EVIDENCE:
        return None
    least = present.min()
    # A bound that shuffled columns would keep too says nothing about how they are related.
    if (survey.at(expression, survey.shuffled) < least).sum() < LEAST_EVIDENCE:
        return None

    members = [survey.quantities[name] for name in expression.terms]
    # Rows in which all members are 0 tie at the edge, but say nothing about it.
    is_telling = np.isfinite(values) & np.any([member.values for member in members], axis=0)
    rows = _lowest_row_of_each_person(survey, values, is_telling)
    if len(rows) < LEAST_EVIDENCE:
        return None
    finest = min(members, key=lambda member: member.step)

    def edges_at(bound: float) -> tuple[_Edge, _Edge]:
        distances, step = values[rows] - bound, float(finest.step)
        return _Edge.of(distances, _NARROW_WINDOW, step), _Edge.of(distances, _WIDE_WINDOW, step)

    narrow, wide = edges_at(least)
    is_joint = _vary_along_edge(members, rows[: narrow.rows], narrow.width)
    is_sharp = is_joint and narrow.sharpness >= _SHARP
    is_flat = is_joint and narrow.sharpness > 1
    is_flat = is_flat and wide.sharpness >= max(_FLAT * wide.rows, 2 * _SHARP)

    risk = 0.0
    if (is_sharp or is_flat) and survey.persons.count_among(values == least) >= FEWEST_PERSONS:
        scale = survey.in_parts(expression).scale
        bound = round(least * scale) / scale if finest.step else Fraction(least)
    elif is_flat and not 0 <= least < narrow.width:  # So near to 0, the density may just fade.
        bound = _round_number_below(float(least), float(narrow.width / narrow.rows), finest)
        risk = _ROUNDING_RISK
    elif least >= 0:
        bound = Fraction(0)
    else:
        return None

    # The risk is the rows that an unbounded tail would put beyond the bound, times the posterior
    # probability of such a tail.
    narrow, wide = edges_at(float(bound))
    cut_gain = narrow.sharpness + _SHARP if is_flat else narrow.sharpness
    fading_gain = wide.fading * min(len(rows) / _ROWS_FOR_FADING, 1)
    odds_at_zero = _ODDS_BETWEEN_TIMES if members[0].is_time else _ODDS_AT_ZERO
    log_odds = math.log(_ODDS_ELSEWHERE if bound else odds_at_zero) + max(cut_gain, fading_gain)
    risk += min(narrow.beyond, _MOST_BEYOND) * expit(-log_odds)
    return Bound(bound, risk * is_telling.sum() / len(rows))


def may_end_abruptly(
    values: np.ndarray, steps: np.ndarray, errors: np.ndarray, spreads: np.ndarray
) -> np.ndarray:
    """Say for k differences of two columns whether ``lower_bound`` could find a sharp or flat edge.

    Args:
        values: Each person's least value ``(k, persons)``.
        steps: The step of the finer column ``(k,)``.
        errors: How far the values may be off through rounding ``(k,)``.
        spreads: The range of the narrower column ``(k,)``.
    """
    present = np.count_nonzero(~np.isnan(values), axis=1)
    narrow_ends, wide_ends = (_window_end(size, present) for size in (_NARROW_WINDOW, _WIDE_WINDOW))
    count = wide_ends.max() + 1
    lowest = np.sort(np.partition(values, count - 1)[:, :count])
    distances = lowest - lowest[:, :1]

    def widths(ends: np.ndarray) -> np.ndarray:
        return np.maximum(distances[np.arange(len(ends)), ends], 2 * steps) + steps

    may_be_joint = spreads >= _ALONG * (widths(narrow_ends) - 2 * errors)
    is_shared = (distances <= 2 * errors[:, None]).sum(1) >= FEWEST_PERSONS
    # Further rows that tie with a window's last are left out, which only makes it seem flatter.
    middles = distances.mean(1, where=np.arange(count) <= wide_ends[:, None]) + steps / 2
    may_be_flat = _gain_of_a_cut(1 - middles / widths(wide_ends).clip(TINY)) >= _FLAT
    return may_be_joint & (is_shared | may_be_flat)


class _Edge(NamedTuple):
    """The rows next to a bound, and how much better bounded laws fit them than an exponential.

    Attributes:
        width: How far from the bound these rows reach.
        rows: How many they are.
        sharpness: The log-likelihood that is gained by cutting the tail off at the bound.
        fading: The log-likelihood gained by a power law, whose density falls to 0 at the bound.
        beyond: The rows to be expected beyond the bound, if the tail runs on.
    """

    width: float
    rows: int
    sharpness: float
    fading: float
    beyond: float

    @classmethod
    def of(cls, distances: np.ndarray, window: int, step: float) -> "_Edge":
        """Fit about ``window`` of the ascending distances from the bound, which have this step."""
        last = max(distances[_window_end(window, len(distances))], 2 * step)
        # A value fills its cell of the grid, so it counts from the middle of that.
        middles = distances[distances <= last + step / 2] + step / 2
        width, rows = last + step, len(middles)
        depth, mean_log = 1.0, -1.0
        if width:
            # The tail starts at the window's inner end, and has the bound at a depth of 1.
            fractions = middles / width
            depth = max(1 - fractions.mean(), _LEAST_DEPTH)
            mean_log = min(np.log(fractions.clip(1e-12)).mean(), -_LEAST_DEPTH)
        # These are the greatest mean log-likelihoods of the exponential and of the power law.
        running_on = -math.log(depth) - 1
        power = -math.log(-mean_log) - mean_log - 1
        sharpness = rows * _gain_of_a_cut(np.array(depth)).item()
        fading = rows * (power - running_on)
        return cls(width, rows, sharpness, fading, beyond=rows * math.exp(-1 / depth))


def _window_end(window: int, rows: Any) -> Any:
    """Give the place of a window's last row, among so many sorted rows."""
    return np.minimum(window, window * rows // _FULL_WINDOWS)


def _gain_of_a_cut(depths: np.ndarray) -> np.ndarray:
    """Give the nats a row that a tail with this mean depth gains, if it is cut at a depth of 1."""
    depths = depths.clip(_LEAST_DEPTH)
    cut = (np.log(_SLOPES / -np.expm1(-_SLOPES)) - _SLOPES * depths[..., None]).max(-1)
    running_on = -np.log(depths) - 1
    return (cut - running_on).clip(0)


def _lowest_row_of_each_person(survey: Survey, values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Give the indices of the marked rows by ascending value, with only one for each person."""
    rows = np.flatnonzero(among)[values[among].argsort()]
    for numbers in survey.persons.numberings:
        rows = rows[np.sort(np.unique(numbers[rows], return_index=True)[1])]
    return rows


def _vary_along_edge(members: list[Quantity], rows: np.ndarray, width: float) -> bool:
    """Say whether at least two of the columns range widely among the rows at an edge.

    Otherwise the columns' separate bounds explain the edge, as when ``b - a`` is least only where
    b is at its minimum and a at its maximum.
    """
    low, high = np.quantile([member.values[rows] for member in members], [0.1, 0.9], axis=1)
    return bool(np.sort(high - low)[-2] >= _ALONG * width > 0)


def _round_number_below(least: float, gap: float, member: Quantity) -> Fraction:
    """Choose a bound just below the least value, so that the bound reveals no person's value.

    The rows at the edge are a ``gap`` apart, so the true bound is most likely within six gaps. If
    that range holds a strikingly round number, that is the bound. Otherwise the bound is
    three gaps below, rounded down to a power of ten that is about one gap.
    """
    reach = 6 * gap
    durations = [*map(Fraction, SECONDS.values())] if member.in_seconds else []
    longest = max(Fraction(reach), member.step)
    unit = next((length for length in durations if length <= longest), Fraction(1))
    fine = unit * Fraction(10) ** math.floor(math.log10(4 * gap / unit))
    for coarse in (*durations, 10 * fine, 100 * fine):
        bound = math.floor(least / coarse) * coarse
        if coarse >= 2 * reach and least - bound <= reach:
            return bound
    fine = max(fine, member.step)
    return math.floor((least - reach / 2) / fine) * fine
