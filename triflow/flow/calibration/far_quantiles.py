"""Measure the far quantiles of a flow's layers by importance sampling, for ``matching.py``.

In each row, the noise of one or two stages is made much wider, and the row is weighted down for it.
That reaches probabilities which millions of plain draws would not. The draws are measured as
*stretched levels*: values after their margin and its stretch, which is how a layer sees them.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow.cdfs.functions import logistic_log_density, logistic_noise, widen
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.flow.sweep import Sweep
from triflow.rows import Rows

TRUSTED_PROBABILITY = 3e-6  # The draws find a quantile well down to about here.
# A draw may overshoot its target by this much, as a level. With a tighter limit, the tail would be
# shortened so much that real outliers got too little density.
ALLOWED_OVERSHOOT = 3.0

_WIDENING = 5.0  # Widened noise is multiplied by this.
# So many stages of a row are widened on average, but no stage in more than this share of the rows.
_WIDE_STAGES, _LARGEST_WIDE_SHARE = 1.5, 0.4
_FARTHEST = 25.0  # These log-odds have a probability of 1e-11, which is beyond the last knot.
# Beyond the 10th largest draw, the tail is taken to be exponential, as a layer's is. Its scale is
# measured between the 40th largest and the 10th.
_LAST_RANK, _SLOPE_RANK = 10, 40
FEWEST_DRAWS = 10 * _SLOPE_RANK  # Among fewer, those ranks would not lie in the tail.


class Draws(NamedTuple):
    """One stage's stretched levels ``(n,)`` in descending order, with their importance weights."""

    levels: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, levels: np.ndarray, weights: np.ndarray) -> "Draws":
        order = np.argsort(-levels)
        return cls(levels[order].astype(float), weights[order])

    def mirrored(self) -> "Draws":
        return Draws(-self.levels[::-1], self.weights[::-1])

    def upper_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the levels that are exceeded with these descending probabilities."""
        levels = self.levels
        depths = -np.log(self.weights.cumsum() / self.weights.sum())
        slope = (levels[_LAST_RANK] - levels[_SLOPE_RANK]) / (
            depths[_LAST_RANK] - depths[_SLOPE_RANK]
        )
        target_depths = -np.log(probabilities)
        ranks = np.searchsorted(-depths, -target_depths).clip(min=_LAST_RANK)
        quantiles = levels[ranks] + slope * (target_depths - depths[_LAST_RANK]).clip(min=0)
        # The stretch does not shorten a tail beyond its last knot, and one far draw can ruin a
        # sample's moments. So the last quantile is raised to near the third largest draw.
        quantiles[-1] = max(quantiles[-1], levels[2] - ALLOWED_OVERSHOOT)
        return quantiles


def draw_far(
    coordinates: Coordinates,
    layers: Layers,
    stages: list[int],
    sample: Rows,
    count: int,
    generator: torch.Generator,
) -> list[Draws]:
    """Draw ``count`` rows with the contexts of the ``sample``, and return these stages' levels.

    Only draws from a layer's continuous law are returned, and no categories or point masses.
    """
    rows = torch.multinomial(sample.weights, count, replacement=True, generator=generator)
    noise, weights = widened_noise(coordinates.wiring.stages, count, generator)
    sweep = Sweep(coordinates, layers)
    like = coordinates.spread
    pieces = []
    for chunk, log_odds in zip(rows.split(sweep.chunk), noise.split(sweep.chunk, 1), strict=True):
        levels = sweep.invert(sample.context[chunk].to(like), log_odds.to(like)).lines
        stretched, _ = coordinates.margins.stretch(levels[stages], coordinates.order[stages])
        pieces.append(stretched.float().cpu())

    draws = []
    spikes = layers.spike_levels[stages].float().cpu().numpy()
    for stage_levels, spike_levels in zip(torch.cat(pieces, 1).numpy(), spikes, strict=True):
        is_smooth = ~(np.isnan(stage_levels) | np.isin(stage_levels, spike_levels))
        draws.append(Draws.of(stage_levels[is_smooth], weights[is_smooth]))
    return draws


def widened_noise(stages: int, rows: int, generator: torch.Generator) -> tuple[Tensor, np.ndarray]:
    """Return partly widened logistic noise ``(stages, rows)``, and the rows' importance weights."""
    probability = min(_WIDE_STAGES / stages, _LARGEST_WIDE_SHARE)
    noise = logistic_noise((stages, rows), torch.empty(0, device="cpu"), generator)
    noise, log_ratios = widen(noise, logistic_log_density, _WIDENING, probability, generator)
    return noise.clamp(-_FARTHEST, _FARTHEST), np.exp(-log_ratios.sum(0).numpy())
