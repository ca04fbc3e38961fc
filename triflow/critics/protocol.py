"""What a guest is given, and what it gives: conditional quantiles of a column's *level*.

A level is a value after its margin. A guest states a law by its quantiles at the normal scores
``NODES``. ``as_outputs`` turns those into the outputs that a layer's network would give for that
law, so that the game, its kernel and every kind of column treat a guest as they treat a layer.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from triflow.cdfs.functions import unsquash
from triflow.cdfs.mixture import BASE_LOG_SCALE, LOG_SCALE_RANGE
from triflow.columns import laws
from triflow.critics.margin import Margin

# A standard normal law is within 0.001 nats of a mixture of logistic laws that lie at the inner
# nodes, with these scales and weights.
COMPONENTS = 12
_SPACING = 0.65
_SCALE = 0.35 * _SPACING
NODES = _SPACING * (torch.arange(COMPONENTS + 2, dtype=torch.float64, device="cpu") - 6.5)
_COMPONENT_VARIANCE = (torch.pi * _SCALE) ** 2 / 3
_LOGITS = -NODES[1:-1].square() / (2 * (1 - _COMPONENT_VARIANCE))
# Beyond so many of its scales, a component has as much mass as the law has beyond an outer node.
_SCALES_TO_AN_END = _LOGITS.log_softmax(0) - torch.special.log_ndtr(NODES[0])
_INSIDE = 0.99  # A log scale stays within this part of its range, whose ends cannot be reached.


class Cases(NamedTuple):
    """One stage's training rows, as a regression problem in float64.

    Attributes:
        inputs: ``(n, p)``: the levels and the indicators of the stage's parents.
        levels: ``(n,)``: those of the stage's column.
        weights: ``(n,)``: positive, with the effective number of rows as their sum.
        folds: ``(n,)``: each row's fold. There are at least two.
        margins: The margin of each input, or None for an indicator, and then the column's.
    """

    inputs: Tensor
    levels: Tensor
    weights: Tensor
    folds: Tensor
    margins: list[Margin | None]

    def take(self, rows: Tensor | slice) -> "Cases":
        """Give these rows."""
        *by_row, margins = self
        inputs, levels, weights, folds = (field[rows] for field in by_row)
        return Cases(inputs, levels, weights, folds, margins)

    def held_out(self, predict: Callable[["Cases", Tensor], Tensor]) -> Tensor:
        """Give ``predict(other rows, inputs)``, ``(any, n)``, for each fold's inputs in turn."""
        folds = self.folds.unique()
        results = [predict(self.take(self.folds != f), self.inputs[self.folds == f]) for f in folds]
        return torch.cat(results, 1)[:, self.folds.argsort(stable=True).argsort()]


class Guest(Protocol):
    """A conditional law of one column's level."""

    def quantiles(self, inputs: Tensor) -> Tensor:
        """Give the levels ``(nodes, n)`` at the ``NODES``, given inputs ``(n, p)``."""

    def held_out_quantiles(self) -> Tensor:
        """Give the same for its own cases, each as if its fold had been left out.

        The few numbers that tune a guest are not fitted again, which flatters it a little.
        """


def as_outputs(points: Tensor, components: int, width: int) -> Tensor:
    """Give a layer's outputs ``(width, n)`` for mixtures with these quantiles ``(nodes, n)``.

    The map from normal scores to quantiles moves and stretches each component of the normal law.
    Any components beyond ``COMPONENTS`` get no weight, and any further outputs are zero.

    Examples:
        >>> location, *_ = as_outputs(3 + 2 * NODES[:, None], components=12, width=38)
        >>> location.round(decimals=3).item()
        3.0
    """
    slopes = (points[2:] - points[:-2]) / (2 * _SPACING)
    # A component in a gap between two modes is wide, and its tail must not outlast the law's.
    room = torch.minimum(points[1:-1] - points[0], points[-1] - points[1:-1])
    scales = torch.minimum(_SCALE * slopes, room / _SCALES_TO_AN_END[:, None].to(points))
    log_scales = scales.clamp(min=torch.finfo(points.dtype).tiny).log() - BASE_LOG_SCALE
    middle = slice(COMPONENTS // 2 - 1, COMPONENTS // 2 + 1)
    location = points[1:-1][middle].mean(0)
    log_scale = _within(log_scales.mean(0), laws.LOG_SCALE_RANGE)

    outputs = points.new_zeros(width, points.shape[1])
    outputs[0], outputs[1] = location, unsquash(log_scale, *laws.LOG_SCALE_RANGE)
    shape = outputs[laws.LOCATION_AND_SCALE :][: 3 * components].unflatten(0, (3, components))
    shape[0, COMPONENTS:] = laws.NEVER
    logits, offsets, raw_scales = shape[:, :COMPONENTS]
    logits.copy_(_LOGITS[:, None])
    offsets.copy_((points[1:-1] - location) / log_scale.exp())
    raw_scales.copy_(unsquash(_within(log_scales - log_scale, LOG_SCALE_RANGE), *LOG_SCALE_RANGE))
    return outputs


def _within(log_scales: Tensor, bounds: tuple[float, float]) -> Tensor:
    low, high = bounds
    return log_scales.clamp(_INSIDE * low, _INSIDE * high)
