"""Match a trained flow's tails to the estimated ones, by setting the knots of its ``Stretch``.

For each tail, ``columns/knots.py`` has stored some probabilities. Each has a *band*: the range of
levels (values after the margin) in which the quantile of that probability should lie.
``far_quantiles.py`` measures the layer's actual quantiles, the *images*. Each image gets a knot in
or near its band, which the stretch maps to it. Lower tails are mirrored into upper ones throughout.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from triflow.columns.stretch import KNOTS, Stretch
from triflow.flow.calibration.far_quantiles import (
    ALLOWED_OVERSHOOT,
    FEWEST_DRAWS,
    TRUSTED_PROBABILITY,
    Draws,
    draw_far,
)
from triflow.flow.calibration.stretch_costs import stretch_costs
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.rows import Rows, RowSource

_FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES = 2**13, 2**17, 2**22  # These bound the draws of one round.
_SEED = 2**40  # It is unlike a user's seed, whose draws should not be those that set the tails.
_TIGHT_SPREAD = (
    0.2  # A column whose regression leaves a smaller spread is all but fixed by its parents.
)
_STEEPEST = 4.0  # Where too few draws measure the images, a tail is widened by at most this factor.
_GENTLEST = 0.02  # A smaller slope between two knots would leave a gap in the density.
# A tail's scale is at least this, since an estimate that misses a lump can fall far too fast.
_LEAST_SCALE = 0.1
_LEAST_SEPARATION = 1e-5  # Knots keep this relative distance, so that they differ in float32 too.
# If the stretched law is right, then by Markov's inequality all rows together lose this many nats
# to it with a probability of at most 5%.
_COST_BY_CHANCE = math.log(20)


class _Tail(NamedTuple):
    """One measured tail. Its arrays have an entry for each knot.

    Attributes:
        side: 0 for the lower tail, and 1 for the upper.
        column: The column's index in the data.
        probabilities: The probability of lying beyond each knot.
        images: The layer's quantiles of those probabilities.
        targets: The levels at which those quantiles should lie.
        scale: The distance over which the estimated tail's probability first falls by a factor e.
    """

    side: int
    column: int
    probabilities: np.ndarray
    images: np.ndarray
    targets: np.ndarray
    scale: float


@torch.no_grad()
def match_tails(
    coordinates: Coordinates,
    layers: Layers,
    stages: Sequence[int],
    sample: Rows,
    effort: float,
    sources: Sequence[RowSource] = (),
) -> None:
    """Set these stages' tails from about ``effort`` draws, with the contexts of the ``sample``.

    If a tail's stretch lowers the log-likelihood of the real rows in ``sources`` by more than
    chance would, it is set again, to begin beyond the outermost of those rows.
    """
    stretch = coordinates.margins.stretch
    has_knots = stretch.chances.any(0).any(0)[coordinates.order].tolist()
    stages = [stage for stage in stages if has_knots[stage]]
    if not stages:
        return
    columns = coordinates.context + coordinates.wiring.stages
    affordable = min(effort, _MOST_ROWS, _MOST_VALUES / columns)
    rows = int(max(affordable, _FEWEST_ROWS))
    generator = torch.Generator().manual_seed(_SEED)

    # A column's tails depend on those of its parents, so two short rounds come first.
    for count in (rows // 4, rows // 4, rows):
        draws = draw_far(coordinates, layers, stages, sample, count, generator)
        tails = [
            tail
            for stage, stage_draws in zip(stages, draws, strict=True)
            for tail in _measure(coordinates, stage, stage_draws)
        ]
        for tail in tails:
            _match(stretch, tail, start=tail.images[0])

    costs, outermost = stretch_costs(coordinates, layers, sources)
    for tail in tails:
        if costs[tail.column, tail.side] > _COST_BY_CHANCE:
            _match(stretch, tail, start=outermost[tail.column, tail.side])


def _measure(coordinates: Coordinates, stage: int, draws: Draws) -> list[_Tail]:
    """Find the images and targets of a stage's tails, but for those without bands or draws."""
    stretch = coordinates.margins.stretch
    column = int(coordinates.order[stage])
    is_tight = bool(coordinates.spread[coordinates.context + stage] < _TIGHT_SPREAD)
    stored = torch.stack([stretch.chances, stretch.least, stretch.most])[..., column]
    bands = stored.permute(2, 0, 1).cpu().double().numpy()

    tails = []
    for side, side_draws in enumerate([draws.mirrored(), draws]):
        probabilities, least, most = bands[side]
        if probabilities[0] and len(draws.levels) >= FEWEST_DRAWS:
            images = _spread_untrusted(side_draws.upper_quantiles(probabilities), probabilities)
            targets = _targets(images, least, most, coordinates.context > 0, is_tight)
            scale = (most[1] - most[0]) / math.log(probabilities[0] / probabilities[1])
            scale = max(scale, _LEAST_SCALE)
            tails.append(_Tail(side, column, probabilities, images, targets, scale))
    return tails


def _spread_untrusted(images: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Keep the steps between images from shrinking where too few draws measure them.

    Far out, the draws miss rare routes into a tail. Several knots could then share one image, and a
    draw just beyond it would pass them all.
    """
    steps = np.diff(images[1:])  # The first step is left out, as it may span a gap.
    steps = np.where(probabilities[2:] > TRUSTED_PROBABILITY, steps, np.maximum.accumulate(steps))
    return np.r_[images[:2], images[1] + steps.cumsum()]


def _targets(
    images: np.ndarray, least: np.ndarray, most: np.ndarray, has_context: bool, is_tight: bool
) -> np.ndarray:
    """Return where the layer's quantiles should go, given the band of the estimated ones."""
    if is_tight:
        # The column follows its parents closely, and a stretch would break that relation. So only
        # a far too heavy tail is shortened, and each quantile only to the top of the next band.
        if (images < most + ALLOWED_OVERSHOOT).all():
            return images
        return images.clip(max=np.r_[most[1:], 2 * most[-1] - most[-2]])
    # New contexts will reach further than the training ones, so with a context the draws can only
    # show that a tail is too heavy.
    return images.clip(None if has_context else least, most)


def _match(stretch: Stretch, tail: _Tail, start: float) -> None:
    """Make a tail's stretch the identity up to the level ``start``, and lead it to the targets."""
    if not start > 0:  # It could overlap the other tail's stretch, or is NaN.
        return
    is_beyond = tail.images > start
    images = np.r_[start, tail.images[is_beyond]]
    knots = np.r_[start, tail.targets[is_beyond]]

    # The layer scores a row at its image. So a tail is shortened gradually, at most to the
    # logarithm of its length, and a row just beyond the start keeps nearly its density.
    knots = knots.clip(min=start + tail.scale * np.log1p((images - start) / tail.scale))
    # Where too few draws measure the images, a steep stretch could send a draw far too far out.
    steepest_steps = _STEEPEST * np.diff(images)
    for knot in np.flatnonzero(tail.probabilities[is_beyond] <= TRUSTED_PROBABILITY):
        knots[knot + 1] = min(knots[knot + 1], knots[knot] + steepest_steps[knot])
    knots = _ascending(knots, 0)
    images = _ascending(images, _GENTLEST * np.diff(knots))

    spare = np.arange(KNOTS - len(knots)) + 1  # The knots left over go on with a slope of 1.
    for buffer, values in ((stretch.knots, knots), (stretch.images, images)):
        buffer[:, tail.side, tail.column] = buffer.new_tensor(np.r_[values, values[-1] + spare])


def _ascending(values: np.ndarray, least_steps: np.ndarray | float) -> np.ndarray:
    """Raise values as little as possible, so that they ascend by at least these steps."""
    floor = np.r_[0, np.cumsum(least_steps + _LEAST_SEPARATION * (1 + abs(values[1:])))]
    return np.maximum.accumulate(values - floor) + floor
