"""The flow's column type for one part of a table.

Only what is possible, such as a bound or a list of categories, is read off all rows. All that makes
one value likelier than another comes from the training rows.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr

from triflow.columns import ColumnType, Continuous, Mixed
from triflow.columns.mixed import HEAP_SHARE
from triflow.columns.segments import POINT, Segments
from triflow.columns.tails import drawing
from triflow.supports import Interval, Real
from triflow.tables.margins.cutting import fit_segments, has_point_masses
from triflow.tables.margins.grids import Range, find_range
from triflow.tables.margins.precisions import find_precisions
from triflow.tables.margins.preferences import Preference
from triflow.tables.margins.seasons import find_seasons
from triflow.tables.privacy.persons import Persons
from triflow.tables.schema.parts import Part
from triflow.tables.schema.text import FEWEST_PERSONS
from triflow.training.recipe import MANY_ROWS

MOST_LOGITS = 64  # categories of one column; the rarer ones share its line
_MOST_FLAGS = 256
_UNSEEN_ROWS = 0.5  # for an outcome that only validation rows have
_MOST_HEAPS, _HEAP_ROWS, _SHORT_LIST = 48, 20, 32
_NO_BOUND = 1e30


class Sample(NamedTuple):
    """A table's parts ``(parts, n)``, and for each row whether it trains, its weight and person."""

    values: np.ndarray
    training: np.ndarray
    weights: np.ndarray
    persons: Persons
    tail_rng: np.random.Generator | None = None  # for a bootstrap, which draws each tail


def type_of(
    column: int, part: Part, everything: np.ndarray, sample: Sample, stepped: bool
) -> ColumnType:
    """The type of a part with these values. It is continuous if it can be, unless ``stepped``."""
    logits = min(part.levels or 0, MOST_LOGITS)
    values, weights = everything[sample.training], sample.weights[sample.training]
    # A person's repeats count once, or one patient's height would be a point mass.
    persons = Persons() if logits else sample.persons
    weights = persons.take(sample.training).weights(values, weights)
    values, weights = values[weights > 0], weights[weights > 0]
    weights = weights / weights.mean()
    everything = persons.without_repeats(everything)
    if part.levels is not None:
        part = Part(part.label, low=logits, high=part.levels - 1, step=1)

    def outcomes(x: np.ndarray) -> np.ndarray:
        listed = (x >= 0) & (x < logits)
        return np.where(listed, 2 + np.nan_to_num(x), ~np.isnan(x)).astype(int)

    body, segments = outcomes(values) == 1, None
    heaps, taken = np.zeros(0), 0 * weights
    if len(known := everything[outcomes(everything) == 1]):
        span = find_range(known, part)
        smooth = not (stepped or span.step or np.isnan(everything).any())
        if smooth and body.sum() > FEWEST_PERSONS and not has_point_masses(known):
            low, high = (
                math.copysign(math.inf, end) if abs(end) > _NO_BOUND else end * (abs(end) > 1e-36)
                for end in span[1:3]
            )
            return Continuous(
                Real() if math.isinf(low) and math.isinf(high) else Interval(low, high)
            )
        rng = sample.tail_rng or drawing.get()
        preference = find_preference(values[body], span, part)
        segments = fit_segments(values[body], weights[body], span, preference, part.tails, rng)
        if not logits and len(heaps := _find_heaps(values[body], segments)):
            taken = HEAP_SHARE * weights * (body & np.isin(values, heaps))
            left = (weights - taken)[body]
            segments = fit_segments(values[body], left, span, preference, part.tails, rng)
            # A stretch that began at a cluster would move a heap near it out of its cell.
            outer = ndtr(segments.encode(torch.from_numpy(heaps[[0, -1]])).level.numpy() * [1, -1])
            segments.clusters[outer < 6 * segments.clusters] = 0

    shares = np.bincount(outcomes(values), weights, 2 + logits)
    shares = np.where(
        shares > 0, shares, _UNSEEN_ROWS * np.isin(range(2 + logits), outcomes(everything))
    )
    shares = np.r_[shares, [taken[values == heap].sum() for heap in heaps]]
    shares[1] -= taken.sum()
    distinct, rows = np.unique(values, return_counts=True)
    common = np.argsort(-rows, kind="stable")[: _MOST_FLAGS if logits else 8]
    flagged = [i for i in common if logits or rows[i] >= max(0.05 * len(values), FEWEST_PERSONS)]
    flagged += [i for i in np.flatnonzero(np.isin(distinct, heaps)) if i not in flagged]
    if np.isnan(distinct[-1]) and len(distinct) - 1 not in flagged:
        flagged.append(len(distinct) - 1)
    # A rare flag is made larger, or the prior would switch it off.
    sizes = np.sqrt(0.5 * len(values) / rows).clip(max=5).tolist()
    frequencies = min(8 if len(sample.training) >= 10_000 else 6, (len(distinct) - 1).bit_length())
    return Mixed(
        column=column,
        shares=(shares / shares.sum()).tolist(),
        segments=segments,
        heaps=heaps.tolist(),
        frequencies=frequencies if segments else 0,
        flags=[(None if np.isnan(distinct[i]) else float(distinct[i]), sizes[i]) for i in flagged],
    )


def find_preference(values: np.ndarray, span: Range, part: Part) -> Preference:
    """The seasons of a date, or the precisions of a rounded number."""
    if not span.step or span.closed:
        return Preference(span.step)
    if part.year:
        return find_seasons(values, span, part.year)
    return find_precisions(values, span.step)


def _find_heaps(values: np.ndarray, segments: Segments) -> np.ndarray:
    """Common values that stand out from their neighbours; given many rows, all of a short list."""
    distinct, rows = np.unique(values, return_counts=True)
    chosen = np.isin(distinct, segments.first[segments.spikes(np.diff(ndtr(segments.edges)))])
    if len(distinct) <= _SHORT_LIST and len(values) >= MANY_ROWS:
        chosen = segments.encode(torch.from_numpy(distinct)).width.numpy() > POINT
    chosen &= (rows >= _HEAP_ROWS) & (len(distinct) > 2)
    return np.sort(distinct[chosen][np.argsort(-rows[chosen], kind="stable")[:_MOST_HEAPS]])
