"""Complete rows before any flow exists, by a normal model of their levels.

Calibration needs complete rows, and so does a table's choice of margins. A *level* is a value after
its margin. The model is fitted by drawing each column's unknown cells given the others, and taking
the moments anew, round after round (Tanner and Wong 1987). Such rounds cost far less than a flow's,
so they do most of the slow work of finding the linear relations.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.cdfs import Mixture
from triflow.cdfs.functions import log_mass_between, log_odds_between, logistic_noise
from triflow.cdfs.normal import log_odds_to_normal, normal_log_density, normal_to_log_odds
from triflow.columns import Margins, column_for
from triflow.columns.fitting import fit_insets, fit_margins, outline_columns
from triflow.columns.ties import folded_into
from triflow.observed import Readings
from triflow.supports import Periodic, Real, Support

_ROUNDS = (5, 40)  # These are the fewest and the most.
_CELLS_IN_ALL_ROUNDS = 2**21  # This sets the rounds of a long table.
_FAR_SCORE = 1e3  # It stands for the open end of a range.
_RIDGE = 0.1  # Times (columns / rows) ** 2, it is added to each level's variance.
_VAGUE = 10.0  # A reading whose error is so many times its column's spread says next to nothing.
_PRECISE_SHARE = 0.25  # That spread is taken from this share of the readings, the most precise.


def first_guess(
    readings: Readings,
    context: Tensor,
    supports: Sequence[Support],
    generator: torch.Generator,
    weights: Tensor | None = None,
) -> Tensor:
    """Give rows ``(n, d)`` that agree with their readings, given contexts and row weights.

    An exact cell keeps its value, and one without a value is NaN. Guesses lie on no grid.

    Examples:
        >>> from triflow import Observed
        >>> _, readings = Observed([[1.0], [2.0], [math.nan]], low=5).checked("x")
        >>> guess = first_guess(readings, torch.zeros(3, 0), [Real()], torch.Generator())
        >>> guess[:2].tolist(), bool(guess[2] >= 5)
        ([[1.0], [2.0]], True)
    """
    exact = Readings.exact(context)
    by_column = Readings(*(torch.cat(pair, 1).T for pair in zip(readings, exact, strict=True)))
    by_column = _without_vague(by_column)
    on_line = [Real() if isinstance(support, Periodic) else support for support in supports]
    on_line += [Real()] * context.shape[1]

    # As in calibration, bent margins suit most data, but only straight ones keep a sharp line.
    shares = context.new_ones(len(context)).double() if weights is None else weights
    both = _margins(by_column, on_line)
    guesses = [_guess(by_column, margins, shares / shares.sum(), generator) for margins in both]
    values, _ = max(guesses, key=lambda guess: guess.score)
    values = torch.stack([*map(folded_into, supports, values)], 1)

    low, high, noise = readings
    values = values.clamp(low, high).where(noise == 0, values)
    values = values.clamp(*values.new_tensor([s.interior(values.dtype) for s in supports]).T)
    return values.where(readings.is_uncertain, low).masked_fill(low > high, math.nan)


def _without_vague(readings: Readings) -> Readings:
    """Make holes of those readings ``(k, n)`` whose errors would pass for their column's tails."""
    typical, noise = _typical_values(readings), readings.noise
    errors = noise.masked_fill(typical.isnan(), math.nan)
    small_error = errors.nanquantile(_PRECISE_SHARE, 1, keepdim=True)
    precise = typical.where(noise <= small_error, math.nan)
    spread = (precise - precise.nanmedian(1, keepdim=True).values).abs().nanmean(1, keepdim=True)
    is_vague = (noise > _VAGUE * spread.maximum(small_error)) & (spread > 0)
    return readings.with_holes(is_vague)


def _typical_values(readings: Readings) -> Tensor:
    """Give the middle or the one finite end of each range ``(k, n)``, and NaN if it has neither.

    A limit far beyond all that was seen says little, so it is moved to the edge of what was seen.
    """
    ends = torch.stack([readings.low, readings.high])
    typical = ends.masked_fill(ends.isinf(), math.nan).nanmean(0)
    has_no_value = readings.low > readings.high
    least = readings.high.masked_fill(has_no_value, math.inf).amin(1, keepdim=True)
    greatest = readings.low.masked_fill(has_no_value, -math.inf).amax(1, keepdim=True)
    return typical.clamp(least, greatest).where(least < greatest, typical)


def _margins(readings: Readings, supports: Sequence[Support]) -> list[Margins]:
    """Fit bent margins, and straight ones, to the typical values of readings ``(k, n)``."""
    typical = _typical_values(readings)
    is_known = ~typical.isnan()
    weights = (is_known | ~is_known.any(1, keepdim=True)).double()
    # The cells behind one limit count as one. As a pile they would pass for a sharp peak, beside
    # which all other values are a heavy tail.
    is_open = is_known & (readings.low.isinf() | readings.high.isinf())
    for column, cells in enumerate(is_open):
        _, limits, counts = typical[column, cells].unique(return_inverse=True, return_counts=True)
        weights[column, cells] /= counts[limits]
    typical = typical.where(is_known, typical.nanmedian(1, keepdim=True).values).nan_to_num(0)

    fitted = []
    # A support's logarithm would bend a line too, so straight margins ignore the supports.
    for straight, assumed in ((False, supports), (True, [Real()] * len(supports))):
        margins = Margins([column_for(support, Mixture()) for support in assumed]).double()
        fit_insets(margins, typical)
        outlines = outline_columns(margins, typical, weights, {}, most_clusters=0)
        fit_margins(margins, outlines, straight)
        fitted.append(margins)
    return fitted


class _Guess(NamedTuple):
    """Values ``(k, n)``, and the log-likelihood of the readings, each given the rest of its row."""

    values: Tensor
    score: float


def _guess(
    readings: Readings, margins: Margins, shares: Tensor, generator: torch.Generator
) -> _Guess:
    """Complete readings ``(k, n)`` under these margins. The rows' ``shares`` add up to 1."""
    typical = _typical_values(readings)
    levels, log_slopes = margins(typical.nan_to_num(0))
    levels = levels.masked_fill(typical.isnan(), 0)
    in_levels = _in_levels(readings, margins)
    unknown_rows = [is_unknown.nonzero()[:, 0] for is_unknown in in_levels.is_uncertain]

    fewest, most = _ROUNDS
    rounds = min(max(_CELLS_IN_ALL_ROUNDS // levels.numel(), fewest), most)
    # Closely related cells can only creep together. A ridge that falls over the first half of the
    # rounds lets them spread out first.
    least_ridge = _RIDGE * (len(levels) / levels.shape[1]) ** 2
    for ridge in least_ridge ** torch.linspace(0, 2, rounds).clamp(max=1).double():
        means, precision = _normal_model(levels, shares, ridge)
        for column, rows in enumerate(unknown_rows):
            if len(rows):
                variance = 1 / precision[column, column]
                errors = variance * precision[column] @ (levels[:, rows] - means)
                cells = in_levels.take((column, rows))
                predictions = levels[column, rows] - errors
                levels[column, rows] = _draw(predictions, variance, cells, generator)

    # Each reading is scored by its normal law given the other levels of its row.
    variances = 1 / precision.diag()[:, None]
    predictions = levels - variances * (precision @ (levels - means))
    deviations = (variances + in_levels.noise.square()).sqrt()
    ends = torch.stack([in_levels.low, in_levels.high])
    below, above = ((ends - predictions) / deviations).clamp(-_FAR_SCORE, _FAR_SCORE)
    is_point = readings.low == readings.high
    is_range = (readings.low < readings.high) & ~readings.is_hole
    log_densities = (normal_log_density(below) + log_slopes - deviations.log())[is_point]
    log_masses = log_mass_between(*(normal_to_log_odds(end[is_range]) for end in (below, above)))
    return _Guess(margins.inverse(levels), float(log_densities.sum() + log_masses.sum()))


def _in_levels(readings: Readings, margins: Margins) -> Readings:
    """Send readings ``(k, n)`` through the margins. A cell without a value becomes a hole."""
    low, high, noise = readings
    least, greatest = margins.bounds(low)
    is_range, has_no_value = low < high, low > high

    def level(values: Tensor) -> Tensor:
        return margins(values.nan_to_num(0, 0, 0))[0]

    typical = _typical_values(readings)
    return Readings(
        level(low).masked_fill(has_no_value | (is_range & (low <= least)), -math.inf),
        level(high).masked_fill(has_no_value | (is_range & (high >= greatest)), math.inf),
        (level(typical + noise) - level(typical - noise)).clamp(min=0) / 2,
    )


def _normal_model(levels: Tensor, shares: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """Give the means ``(k, 1)`` and the precision matrix of weighted levels ``(k, n)``."""
    means = levels @ shares[:, None]
    covariance = (levels - means) * shares @ (levels - means).T
    covariance.diagonal().add_(ridge)
    return means, covariance.inverse()


def _draw(means: Tensor, variance: Tensor, cells: Readings, generator: torch.Generator) -> Tensor:
    """Draw normal values given their readings: first each reading in its range, then the value."""
    low, high, noise = cells
    total = variance + noise.square()
    scores, further = torch.randn(2, len(means), dtype=means.dtype, generator=generator)
    if (is_range := (low < high) & ~cells.is_hole).any():
        ends = ((torch.stack([low, high]) - means) / total.sqrt())[:, is_range]
        ends = normal_to_log_odds(ends.clamp(-_FAR_SCORE, _FAR_SCORE))
        log_odds = logistic_noise(ends[0].shape, ends, generator)
        scores[is_range] = log_odds_to_normal(log_odds_between(ends[0], ends[1], log_odds))
    reading = (means + total.sqrt() * scores).clamp(low, high)
    return (
        means + variance / total * (reading - means) + (variance / total).sqrt() * noise * further
    )
