"""How a network's outputs become conditional laws.

Laws work on *points*: tensors ``(..., stages, n, k)``. For a column with a density, the first of
the k numbers is its residual. ``outcomes.py`` has the points of a column with steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from triflow.cdfs import CDF
from triflow.cdfs.circular import Circular
from triflow.cdfs.functions import Noise, squash

_LOG_SCALE_RANGE = (-7.0, 2.5)
LINE, MIXED, DISCRETE, CIRCLE, CUT = range(5)  # the kinds of law, as the kernels number them
FREE, RANGE, LOGITS = 2, slice(3, 6), 6  # places among the anchors


def log_scale_of(output: Tensor) -> Tensor:
    """A network's output as a log scale that can neither vanish nor explode."""
    return squash(output, *_LOG_SCALE_RANGE)


class Conditionals(Protocol):
    """A batch ``(stages, n)`` of one-dimensional laws."""

    def log_density(self, points: Tensor) -> Tensor: ...

    def log_odds(self, points: Tensor, within: Tensor | None) -> Tensor:
        """Of the CDF, a share ``within`` of the way up any step at the point."""

    def quantile(self, log_odds: Tensor) -> Tensor: ...

    def sample(self, noise: Noise) -> Tensor: ...

    def fakes(self, noise: Noise) -> Tensor:
        """Draws in the form that real values have."""


class Steps(NamedTuple):
    """What laws with steps need besides their networks' outputs.

    Attributes:
        anchors: ``(stages, n, 6 + outcomes)``: the predicted level, the spread around it, 0 if
            earlier columns force the value or else 1, the ends and the width of the range that
            they leave on the line, and the start of each logit.
        log_shares: ``(stages, outcomes, 1)``: each outcome's share of the training rows.
        starts: ``(stages, segments)``: where the margin's segments start on the line.
        widths: The width of their cells.
        places: Like ``log_shares``: a point in the cell of each heap, and NaN for other outcomes.
    """

    anchors: Tensor
    log_shares: Tensor
    starts: Tensor
    widths: Tensor
    places: Tensor


@dataclass(frozen=True)
class LineLaw:
    """A family, moved and stretched. The outputs are the location, the scale and its parameters."""

    cdf: CDF
    kind: ClassVar[int] = LINE

    def outputs(self, outcomes: int) -> int:
        """How many outputs it reads, if the flow's columns have at most this many outcomes."""
        return 2 + self.cdf.size

    def start(self, quantiles: Tensor) -> Tensor:
        """The leading outputs ``(outputs, stages)`` that start near these quantiles."""
        return pad(self.cdf.start(quantiles), [0, 0, 2, 0])

    def __call__(self, outputs: Tensor, steps: Steps | None) -> Conditionals:
        """``outputs`` is ``(outputs, stages, n)``."""
        location, scale, parameters, _ = outputs.split(
            [1, 1, self.cdf.size, len(outputs) - 2 - self.cdf.size]
        )
        return Smooth(self.cdf, location.squeeze(0), log_scale_of(scale.squeeze(0)), parameters)


@dataclass(frozen=True)
class FixedLaw(LineLaw):
    """A family on a bounded range, which has nowhere to move or stretch."""

    def __call__(self, outputs: Tensor, steps: Steps | None) -> Conditionals:
        zero = torch.zeros_like(outputs[0])
        return Smooth(self.cdf, zero, zero, outputs[2 : 2 + self.cdf.size])


@dataclass(frozen=True)
class CircleLaw(LineLaw):
    """Its family turns by itself, so all outputs are parameters."""

    cdf: CDF = Circular()
    kind = CIRCLE

    def outputs(self, outcomes: int) -> int:
        return self.cdf.size

    def start(self, quantiles: Tensor) -> Tensor:
        return self.cdf.start(quantiles)

    def __call__(self, outputs: Tensor, steps: Steps | None) -> Conditionals:
        zero = torch.zeros_like(outputs[0])
        return Smooth(self.cdf, zero, zero, outputs[: self.cdf.size])


Law = LineLaw


@dataclass(frozen=True)
class Smooth:
    """The laws of ``location + exp(log_scale) * y``, with y from ``cdf``."""

    cdf: CDF
    location: Tensor
    log_scale: Tensor
    parameters: Tensor

    def log_density(self, points: Tensor) -> Tensor:
        y = self.standardise(points[..., 0])
        parameters = self.parameters[(slice(None), *[None] * (y.ndim - self.location.ndim))]
        return self.cdf.log_density(y, parameters) - self.log_scale

    def log_mass(self, lower: Tensor, upper: Tensor, width: Tensor) -> Tensor:
        parameters = self.parameters[(slice(None), *[None] * (lower.ndim - self.location.ndim))]
        ends = self.standardise(lower), self.standardise(upper)
        return self.cdf.log_mass(*ends, width * (-self.log_scale).exp(), parameters)

    def log_odds(self, points: Tensor, within: Tensor | None = None) -> Tensor:
        return self.cdf.log_odds(self.standardise(points[..., 0]), self.parameters)

    def quantile(self, log_odds: Tensor) -> Tensor:
        return self._restore(self.cdf.quantile(log_odds.to(self.location.dtype), self.parameters))

    @torch.no_grad()
    def sample(self, noise: Noise) -> Tensor:
        return self._restore(self.cdf.draw(self.parameters, noise))

    fakes = sample

    def standardise(self, value: Tensor) -> Tensor:
        return (value.to(self.location.dtype) - self.location) * (-self.log_scale).exp()

    def _restore(self, y: Tensor) -> Tensor:
        return torch.addcmul(self.location, self.log_scale.exp(), y)[..., None]


@dataclass(frozen=True)
class Joined:
    """Batches of unlike laws as one. Each part comes with its stages' places in the whole.

    All stages draw from the same noise ``(n,)``.
    """

    parts: list[tuple[Tensor, Conditionals]]

    def log_density(self, points: Tensor) -> Tensor:
        return self._join(lambda at, laws: laws.log_density(points.index_select(-3, at)), -2)

    def log_odds(self, points: Tensor, within: Tensor | None) -> Tensor:
        def own(at: Tensor, laws: Conditionals) -> Tensor:
            return laws.log_odds(points[at], None if within is None else within[at])

        return self._join(own, -2)

    def quantile(self, log_odds: Tensor) -> Tensor:
        return self._join(lambda at, laws: laws.quantile(log_odds[at]), -3)

    def sample(self, noise: Noise) -> Tensor:
        return self._join(lambda _, laws: laws.sample(noise), -3)

    def fakes(self, noise: Noise) -> Tensor:
        return self._join(lambda _, laws: laws.fakes(noise), -3)

    def _join(self, function: Callable[[Tensor, Any], Tensor], axis: int) -> Tensor:
        results = [function(*part) for part in self.parts]
        if axis == -3:  # points, of which some may be shorter
            size = max(result.shape[-1] for result in results)
            results = [pad(result, [0, size - result.shape[-1]]) for result in results]
        places = torch.cat([at for at, _ in self.parts]).argsort()
        return torch.cat(results, axis).index_select(axis, places)
