"""A column's marginal law, as a map between its levels and their exact normal scores.

Levels are only roughly normal, and far from it in the tails. A copula needs the ranks themselves.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from triflow.columns.outline import Outline

_KNOT_SPACING = 0.5  # Between normal scores this far apart, the map is straight.
FARTHEST_SCORE = 8.0  # Beyond this, one minus a probability rounds to one in float64.


class Margin(NamedTuple):
    """A piecewise linear map. Its ``levels`` and ``scores`` both ascend."""

    levels: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, levels: Tensor, weights: Tensor, chances: Tensor, far: Tensor) -> "Margin | None":
        """Fit it to the rows, and beyond them to the tails that the flow will be given.

        Args:
            levels: The rows' levels ``(n,)``.
            weights: Their weights.
            chances: ``(knots, 2)``: probabilities in the lower and the upper tail, or zeros.
            far: ``(knots, 2)``: the quantiles of those probabilities, the lower ones mirrored.

        Returns:
            None if the rows are too few, or have too few distinct values.
        """
        outline = Outline.of(levels.numpy(), weights.numpy(), most_clusters=0)
        if not outline.tail_share:
            return None
        reach = -scipy.special.ndtri(outline.tail_share)
        scores = np.linspace(-reach, reach, 2 * math.ceil(reach / _KNOT_SPACING) + 1)
        margin = cls(outline.quantiles(scipy.special.ndtr(scores)), scores)
        if not (np.diff(margin.levels) > 0).all():
            return None
        for side in range(2):
            mirrored = cls(-margin.levels[::-1], -margin.scores[::-1])
            margin = mirrored._with_upper_tail(chances[:, side].numpy(), far[:, side].numpy())
        return margin

    def to_scores(self, levels: Tensor) -> Tensor:
        """Give the normal scores of levels."""
        return interpolate(levels, self.levels, self.scores)

    def to_levels(self, scores: Tensor) -> Tensor:
        """Invert ``to_scores``."""
        return interpolate(scores, self.scores, self.levels)

    def _with_upper_tail(self, chances: np.ndarray, far: np.ndarray) -> "Margin":
        """Add the far quantiles that lie beyond the rows', and then go straight on."""
        levels, scores = [*self.levels], [*self.scores]
        for level, score in zip(far, -scipy.special.ndtri(chances), strict=True):
            if level > levels[-1] and scores[-1] + _KNOT_SPACING / 2 < score < FARTHEST_SCORE:
                levels.append(level)
                scores.append(score)
        slope = (levels[-1] - levels[-3]) / (scores[-1] - scores[-3])
        last_level = levels[-1] + slope * (FARTHEST_SCORE - scores[-1])
        return Margin(np.r_[levels, last_level], np.r_[scores, FARTHEST_SCORE])


def interpolate(x: Tensor, knots: np.ndarray, values: np.ndarray) -> Tensor:
    """Interpolate linearly between ascending knots, and stay level beyond them."""
    return torch.from_numpy(np.interp(x.numpy(), knots, values))
