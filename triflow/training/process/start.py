"""Broad laws for the game to start from, as the user gives no scale for the true rows.

All have independent columns. A column with two bounds is uniform. One with a single bound is
lognormal in its distance from that bound, and one with none is normal.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.supports import Support
from triflow.training.process.simulator import Simulator

_SCALES = [10 ** (power / 2) for power in range(-6, 13)]  # They run from 0.001 to a million.
_BROADENING = 1.2  # A start that is placed like the observations is this much wider than they are.
_FEWEST_OUTPUTS = 16  # Fewer cannot show how well a start covers the real observations.


class Start(NamedTuple):
    """A law, given by each column's mean and standard deviation ``(d,)`` on its support's line."""

    supports: Sequence[Support]
    means: Tensor
    deviations: Tensor

    @classmethod
    def of_scale(cls, supports: Sequence[Support], scale: float) -> "Start":
        """Give the law whose values lie about ``scale`` from their one bound, or else from 0."""
        sides = torch.tensor([math.isfinite(s.low) - math.isfinite(s.high) for s in supports])
        means = sides.double() * math.log(scale)
        return cls(supports, means, torch.ones_like(means).where(sides != 0, scale))

    @classmethod
    def around(cls, supports: Sequence[Support], observations: Tensor) -> "Start":
        """Give a law like the margins of those observations ``(n, d)`` that are in the supports."""
        columns = zip(supports, observations.double().T, strict=True)
        lines = torch.stack([support.to_line(values)[0] for support, values in columns])
        lines = lines.where(lines.isfinite(), math.nan)
        means = lines.nanmean(1)
        deviations = (lines - means[:, None]).square().nanmean(1).sqrt()
        return cls(supports, means.nan_to_num(0), _BROADENING * deviations.nan_to_num(1))

    def from_normal(self, scores: Tensor, dtype: torch.dtype) -> Tensor:
        """Turn standard normal scores ``(n, d)`` into rows strictly inside the supports."""
        lines = self.means + self.deviations * scores
        columns = []
        for support, line, score in zip(self.supports, lines.T, scores.T, strict=True):
            width = support.high - support.low
            if math.isfinite(width):
                values = support.low + width * torch.special.ndtr(score)
            else:
                values = support.from_line(line)
            columns.append(values.to(dtype).clamp(*support.interior(dtype)))
        return torch.stack(columns, dim=1)


def try_starts(
    simulator: Simulator, supports: Sequence[Support], real: Tensor, scores: Tensor
) -> tuple[int, list[tuple[Start, Tensor]]]:
    """Give the process's ``row_multiple``, and the starts that it works on with their outputs.

    It must work on rows of unit scale. At other scales it may overflow, or drop every row.
    """
    unit = Start.of_scale(supports, 1).from_normal(scores, simulator.dtype)
    multiple = simulator.row_multiple(unit)
    count = len(scores) // multiple * multiple
    simulator(unit[:count])

    starts = [Start.around(supports, real)] if real.shape[1] == len(supports) else []
    starts += [Start.of_scale(supports, scale) for scale in _SCALES]
    if all(math.isfinite(support.high - support.low) for support in supports):
        starts = starts[:1]  # They are all the same uniform law.
    trials = []
    for start in starts:
        with suppress(ValueError):
            outputs = simulator(start.from_normal(scores[:count], simulator.dtype))
            if len(outputs) >= _FEWEST_OUTPUTS:
                trials.append((start, outputs))
    if not trials:
        raise ValueError(
            f"observe dropped nearly all of {count:,} rows, at every scale that was tried; declare "
            "supports that lie where it sees them"
        )
    return multiple, trials
