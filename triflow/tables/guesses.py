"""Put a first guess into each censored or noisy cell of a table's rows.

Margins, bounds and tails are fitted to those rows. The exact values alone would end where the
censoring begins. No rule is read off a guess, and training draws the cells anew from their
readings. ``fitting.py`` calls ``with_guesses`` as it encodes the rows.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import scipy
import torch
from torch import Tensor

from triflow.observed import Readings
from triflow.supports import Real, Support
from triflow.tables.margins.column_types import Sample, support_of
from triflow.tables.margins.grids import Range, find_range
from triflow.tables.queries.conditions import Translator
from triflow.tables.schema.inexact import Seen, with_inexact
from triflow.tables.schema.parts import Part
from triflow.training.incomplete.first_guess import first_guess


def with_guesses(
    sample: Sample,
    seen: Seen,
    parts: Sequence[Part],
    fitted: Translator | None,
    contexts: np.ndarray,
    generator: torch.Generator,
) -> Sample:
    """Fill the inexact cells of the rows, given their other cells and their contexts ``(n, c)``.

    A ``fitted`` model draws those in its own columns, so that they keep to its supports and rules.
    """
    values, given = sample.values.copy(), torch.tensor(contexts)
    first_new = fitted.codec.schema.size if fitted else 0
    if fitted and (trained := [part for part in sample.inexact if part < first_new]):
        drawn = fitted.completed(seen, given, generator)
        for part in trained:
            values[part] = np.where(sample.inexact[part].is_hole, values[part], drawn[part])
    if new := {part: cells for part, cells in sample.inexact.items() if part >= first_new}:
        _fill_from_a_normal_model(values, new, parts, given, generator)
    return sample._replace(values=values)


def _fill_from_a_normal_model(
    values: np.ndarray,
    unfilled: Mapping[int, Readings],
    parts: Sequence[Part],
    contexts: Tensor,
    generator: torch.Generator,
) -> None:
    """Write guesses into ``values`` ``(parts, n)``, for the cells that have these readings."""
    spans = {part: _span(values[part], parts[part], unfilled[part]) for part in unfilled}
    allowed = {part: _within(unfilled[part], spans[part], parts[part]) for part in unfilled}

    widened = {part: _before_rounding(allowed[part], spans[part]) for part in unfilled}
    exact = torch.from_numpy(values).T.nan_to_num(math.nan, math.nan, math.nan)
    varies = exact.nan_to_num(math.inf).amin(0) < exact.nan_to_num(-math.inf).amax(0)
    used = sorted({*unfilled, *varies.nonzero()[:, 0].tolist()})
    readings = with_inexact(Readings.exact(exact), widened).take((..., used))
    supports = [_support(spans[part]) if part in spans else Real() for part in used]
    guesses = first_guess(readings, contexts, supports, generator).T.numpy()

    for part, span in spans.items():
        low, high, noise = (tensor.numpy() for tensor in allowed[part])
        guess = guesses[used.index(part)].clip(*parts[part].limits)
        guess = span.floor(guess + span.step / 2).clip(span.low, span.high)
        guess = np.where(noise == 0, guess.clip(low, high), guess)
        values[part] = np.where(unfilled[part].is_hole, values[part], guess)


def _span(values: np.ndarray, part: Part, readings: Readings) -> Range:
    """Give a part's grid, from its exact values ``(n,)``, and the bounds of its guesses."""
    exact = values[~np.isnan(values)]
    low, high = (np.r_[exact, ends[~readings.is_hole].numpy()] for ends in readings[:2])
    grid = find_range(exact if len(exact) else np.zeros(1), part)
    lowest = _lower_bound(low, high, grid) if part.low is None else part.low
    highest = -_lower_bound(-high, -low, grid.mirrored()) if part.high is None else part.high
    first, last = _on_the_grid(np.array(lowest), np.array(highest), grid)
    return grid._replace(low=float(first), high=float(last))


def _lower_bound(low: np.ndarray, high: np.ndarray, grid: Range) -> float:
    """Guess a column's lower bound from the ends ``(n,)`` of its cells: it keeps its sign, or not.

    Where only open ranges could be negative, it does if a log-normal law beats a normal one.
    """
    is_open = np.isinf(low)
    if (low[~is_open] < 0).any():
        return -math.inf
    if is_open.any():
        if high.min() <= 0:
            return -math.inf
        with np.errstate(divide="ignore"):
            log_low, log_high = np.log(low.clip(min=0)), np.log(high)
        log_slopes = -log_high[low == high].sum()
        if _normal_fit(log_low, log_high) + log_slopes < _normal_fit(low, high):
            return -math.inf
    # Zero itself is possible if it was seen, or if some range holds no greater value.
    above_zero = grid.above(0.0) if grid.step else 0.0
    return above_zero if high.min() >= above_zero else 0.0


def _normal_fit(low: np.ndarray, high: np.ndarray) -> float:
    """Give the log-likelihood of the best normal law for values within these ends ``(n,)``."""
    ends = torch.from_numpy(np.stack([low, high]))
    finite = ends[ends.isfinite()]
    centre, spread = finite.mean(), finite.std()

    def loss(parameters: np.ndarray) -> float:
        shift, log_scale = parameters
        errors = Readings(ends[0], ends[1], (spread * math.exp(log_scale)).expand(len(low)))
        return -float(errors.log_likelihoods(centre + spread * shift).sum())

    start = {"initial_simplex": [[0, 0], [-1, 0], [0, 1]], "fatol": 0.1, "xatol": 0.1}
    return -scipy.optimize.minimize(loss, [0, 0], method="Nelder-Mead", options=start).fun


def _on_the_grid(low: np.ndarray, high: np.ndarray, span: Range) -> tuple[np.ndarray, np.ndarray]:
    """Give the first and the last value of the grid in each range. An open end stays open."""
    with np.errstate(invalid="ignore"):
        first, last = span.ceil(low), span.floor(high)
    return np.where(np.isinf(low), low, first), np.where(np.isinf(high), high, last)


def _within(readings: Readings, span: Range, part: Part) -> Readings:
    """Shrink each range to the values of the span in it, and refuse one that holds none."""
    low, high, noise = (tensor.numpy() for tensor in readings)
    first, last = _on_the_grid(low.clip(min=span.low), high.clip(max=span.high), span)
    is_range = (noise == 0) & ~readings.is_hole.numpy()
    if (is_empty := is_range & (first > last)).any():
        ends = [f"{end[is_empty][0] / part.unit:.10g}" for end in (low, high)]
        raise ValueError(
            f"column {part.label!r} has a censored cell from {ends[0]} to {ends[1]}, where its "
            "bounds and its rounding leave no value; correct the cell, or declare other bounds or "
            "no rounding in kinds"
        )
    low, high = np.where(is_range, [first, last], [low, high])
    return Readings(torch.from_numpy(low), torch.from_numpy(high), readings.noise)


def _before_rounding(readings: Readings, span: Range) -> Readings:
    """Give the readings for a guess off the grid, where a value stands for all that round to it.

    A noisy reading beyond a bound is mirrored at it, or such guesses would make a point mass there.
    """
    low, high, noise = readings
    mirrored = (2 * low.clamp(span.low, span.high) - low).clamp(span.low, span.high)
    is_point = low == high
    low, high = mirrored.where(is_point, low), mirrored.where(is_point, high)
    return Readings(low - span.step / 2, high + span.step / 2, noise)


def _support(span: Range) -> Support:
    """Give the support of the guesses before they are rounded."""
    return support_of(span.low, span.high, span.step)
