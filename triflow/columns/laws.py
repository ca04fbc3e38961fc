"""How a network's outputs become conditional laws, for the columns that have a density.

Each column names a ``Law``. ``flow/layers.py`` calls it with the networks' outputs, and gets a
batch ``(stages, n)`` of one-dimensional laws. Those work on *points* ``(..., stages, n, size)``.
Here a point has one number, the column's residual. In training, a censored value has three: the
ends of its range, and its width. ``outcomes.py`` has the laws with longer ones, for columns with
categories, missing values or point masses (*spikes*). Only those laws use ``Tables``, and
*anchors*, which are their inputs besides the network's outputs.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from triflow.cdfs import CDF
from triflow.cdfs.circular import Circular
from triflow.cdfs.functions import Noise, squash
from triflow.columns.segments import POINT

NEVER = -1e4  # This logit has a probability of zero in any precision.
LOG_SCALE_RANGE = (-7.0, 2.5)  # A scale can neither vanish nor explode.
LOCATION_AND_SCALE = 2  # These outputs come before a family's own parameters.


class Kind(IntEnum):
    """The kinds of law, as the kernels number them."""

    LINE = 0
    MIXED = 1
    DISCRETE = 2
    CIRCLE = 3
    TRUNCATED = 4


class Conditionals(Protocol):
    """A batch ``(stages, n)`` of one-dimensional laws, as scoring and training use it."""

    def log_density(self, points: Tensor) -> Tensor:
        """Give the log densities ``(..., stages, n)`` of points ``(..., stages, n, size)``."""

    def log_odds(self, points: Tensor, within: Tensor) -> Tensor:
        """Give the log-odds of the CDF, a fraction ``within`` of the way up any step in it."""

    def fakes(self, noise: Noise) -> Tensor:
        """Draw points for a discriminator, encoded just as real values are, without gradients."""


class Invertible(Conditionals, Protocol):
    """A batch of laws of one kind, as the sweep over the columns uses it."""

    def quantile(self, log_odds: Tensor) -> Tensor:
        """Give the points at which the CDFs reach these log-odds ``(stages, n)``."""

    def sample(self, noise: Noise) -> Tensor:
        """Draw points without gradients, which needs no root search in most families."""

    def given_present(self, rows: Tensor) -> tuple["Invertible", Tensor]:
        """Condition the marked rows on not being missing, and give the log-probability of that."""


class Tables(NamedTuple):
    """The constants of a flow's laws with outcomes. Each tensor has a padded row for each stage.

    Attributes:
        log_shares: ``(stages, outcomes)``: the log of each outcome's share of the training rows.
        spike_levels: ``(stages, outcomes)``: each spike's level on the line; NaN for others.
        starts: ``(stages, segments)``: where the margin's segments start on the line.
        widths: ``(stages, segments)``: the width of each segment's cells.
        most_spikes: The greatest number of spikes that a stage has.
    """

    log_shares: Tensor
    spike_levels: Tensor
    starts: Tensor
    widths: Tensor
    most_spikes: int


@dataclass(frozen=True)
class Law:
    """A family that is moved and scaled. Its outputs are the location, the scale and the shape.

    The further fields are its rows of the flow's ``Tables``, which only a law with outcomes has.
    """

    cdf: CDF
    shares: Sequence[float] = ()
    spikes: Sequence[float] = ()
    starts: Sequence[float] = ()
    widths: Sequence[float] = ()

    @property
    def kind(self) -> Kind:
        return Kind.LINE

    @property
    def spike_levels(self) -> list[float]:
        """For each outcome, its level on the line if it is a spike, and otherwise NaN."""
        return [math.nan] * (len(self.shares) - len(self.spikes)) + [*self.spikes]

    @property
    def outputs(self) -> int:
        """The number of its network's outputs that it reads."""
        return LOCATION_AND_SCALE + self.cdf.size + len(self.shares)

    def start(self, quantiles: Tensor) -> Tensor:
        """Give leading outputs ``(outputs, stages)`` that fit the quantiles ``(m, stages)``."""
        return pad(self.cdf.start(quantiles), [0, 0, LOCATION_AND_SCALE, 0])

    def __call__(
        self, outputs: Tensor, anchors: Tensor, tables: Tables, stages: tuple[int, ...]
    ) -> Invertible:
        """Give the laws of ``stages`` of this kind, from outputs ``(outputs, stages, n)``."""
        location, log_scale, shape, _ = self.split(outputs)
        return Smooth(self.cdf, location, log_scale, shape)

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Split outputs into the location, the log scale, the family's parameters and the rest."""
        rest = len(outputs) - LOCATION_AND_SCALE - self.cdf.size
        location, scale, shape, logits = outputs.split([1, 1, self.cdf.size, rest])
        return location.squeeze(0), squash(scale.squeeze(0), *LOG_SCALE_RANGE), shape, logits


def tabulate(laws: Sequence[Law]) -> Tables:
    """Gather the constants of a flow's laws, one a stage."""

    def padded(rows: Iterable[Sequence[float]], filler: float) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.get_default_dtype()) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=filler)

    return Tables(
        log_shares=padded((law.shares for law in laws), 0).log().clamp(min=NEVER),
        spike_levels=padded((law.spike_levels for law in laws), math.nan),
        starts=padded((law.starts for law in laws), math.inf),
        widths=padded((law.widths for law in laws), 1).clamp(min=POINT),
        most_spikes=max(len(law.spikes) for law in laws),
    )


@dataclass(frozen=True)
class FixedLaw(Law):
    """A family on a bounded range. The location and scale outputs are ignored."""

    def __call__(
        self, outputs: Tensor, anchors: Tensor, tables: Tables, stages: tuple[int, ...]
    ) -> Invertible:
        _, _, shape, _ = self.split(outputs)
        return Smooth.in_place(self.cdf, shape)


@dataclass(frozen=True)
class CircleLaw(Law):
    """A law on the circle. Its family has locations of its own, so no output moves or scales it."""

    cdf: CDF = Circular()

    @property
    def kind(self) -> Kind:
        return Kind.CIRCLE

    @property
    def outputs(self) -> int:
        return self.cdf.size

    def start(self, quantiles: Tensor) -> Tensor:
        return self.cdf.start(quantiles)

    def __call__(
        self, outputs: Tensor, anchors: Tensor, tables: Tables, stages: tuple[int, ...]
    ) -> Invertible:
        return Smooth.in_place(self.cdf, outputs[: self.cdf.size])


@dataclass(frozen=True)
class Smooth:
    """The laws of ``location + exp(log_scale) * y``, where y follows ``cdf`` with ``parameters``.

    ``location`` and ``log_scale`` are ``(stages, n)``, and ``parameters`` is ``(size, stages, n)``.
    """

    cdf: CDF
    location: Tensor
    log_scale: Tensor
    parameters: Tensor

    @classmethod
    def in_place(cls, cdf: CDF, parameters: Tensor) -> "Smooth":
        """Give the family's own laws, neither moved nor scaled."""
        zero = torch.zeros_like(parameters[0])
        return cls(cdf, zero, zero, parameters)

    def log_density(self, points: Tensor) -> Tensor:
        """Give the log density of a value, and the log mean density over a range."""
        y = self._standardised(points[..., 0])
        log_density = self.cdf.log_density(y, self._parameters_for(y)) - self.log_scale
        if points.shape[-1] == 1:
            return log_density
        lower, upper, width = points[..., :3].to(y.dtype).unbind(-1)
        is_range = width > 0
        # A value gets a stand-in range, so that the unused branch has a finite gradient.
        upper, width = upper.where(is_range, lower + 1), width.where(is_range, 1)
        return (self.log_mass(lower, upper, width) - width.log()).where(is_range, log_density)

    def log_mass(self, lower: Tensor, upper: Tensor, width: Tensor) -> Tensor:
        """Give the log-probability of cells, whose ``upper - lower`` may have rounded to zero."""
        ends = self._standardised(lower), self._standardised(upper)
        return self.cdf.log_mass(*ends, width * self._rate, self._parameters_for(lower))

    def log_odds(self, points: Tensor, within: Tensor | None = None) -> Tensor:
        y = self._standardised(points[..., 0])
        return self.cdf.log_odds(y, self._parameters_for(y))

    def quantile(self, log_odds: Tensor) -> Tensor:
        return self._points(self.cdf.quantile(log_odds.to(self.location.dtype), self.parameters))

    def sample(self, noise: Noise) -> Tensor:
        with torch.no_grad():
            return self._points(self.cdf.draw(self.parameters, noise))

    fakes = sample

    def given_present(self, rows: Tensor) -> tuple["Smooth", Tensor]:
        return self, torch.zeros_like(self.location)

    @property
    def _rate(self) -> Tensor:
        return (-self.log_scale).exp()

    def _standardised(self, value: Tensor) -> Tensor:
        return (value.to(self.location.dtype) - self.location) * self._rate

    def _parameters_for(self, y: Tensor) -> Tensor:
        """Give the parameters an axis for each leading axis that ``y`` has."""
        leading = [None] * (y.ndim - self.location.ndim)
        return self.parameters[(slice(None), *leading)]

    def _points(self, y: Tensor) -> Tensor:
        return torch.addcmul(self.location, self.log_scale.exp(), y)[..., None]


@dataclass(frozen=True)
class Joined:
    """Batches of different kinds of law as one. All its stages draw at the same log-odds.

    Attributes:
        batches: Pairs of the indices that a batch's stages have in the whole, and the batch.
    """

    batches: list[tuple[Tensor, Conditionals]]

    def log_density(self, points: Tensor) -> Tensor:
        results = [laws.log_density(points.index_select(-3, at)) for at, laws in self.batches]
        return self._in_order(torch.cat(results, -2), -2)

    def log_odds(self, points: Tensor, within: Tensor) -> Tensor:
        results = [laws.log_odds(points[at], within[at]) for at, laws in self.batches]
        return self._in_order(torch.cat(results), 0)

    def fakes(self, noise: Noise) -> Tensor:
        picks = noise.picks.expand(sum(len(at) for at, _ in self.batches), -1)
        fakes = [laws.fakes(noise._replace(picks=picks[at])) for at, laws in self.batches]
        return self._in_order(cat_padded(fakes), 0)

    def _in_order(self, results: Tensor, axis: int) -> Tensor:
        stages = torch.cat([at for at, _ in self.batches])
        return results.index_select(axis, stages.argsort())


def cat_padded(pieces: Sequence[Tensor]) -> Tensor:
    """Join tensors along their first axis, after padding their last axes with zeros to one size."""
    if len(pieces) == 1:
        return pieces[0]
    size = max(piece.shape[-1] for piece in pieces)
    return torch.cat([pad(piece, [0, size - piece.shape[-1]]) for piece in pieces])
