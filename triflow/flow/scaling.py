"""The fixed map of each column from its own units and range to a standard one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from triflow.cdfs.bernstein import CUBE_WIDTH
from triflow.supports import Periodic, Real, Support

# A knee this many spreads out makes the map linear. Bounded columns get it, because their
# logarithm already gives heavy tails.
LINEAR_KNEE = 1e4
_DEFAULT_KNEE = 4.0


class Scaling(nn.Module):
    """t = gain * asinh((y - centre) / knee) - shift, where y is x mapped from its support.

    The map is linear within a knee of the centre and logarithmic beyond, which turns a family's
    exponential tails into power laws. Tensors hold one column a row: ``(d, n)``.

    ``centre`` is the sum of two rows that each fit in float32, so that a cast cannot move it. A
    periodic column is not bent: its t is its angle y.
    """

    centre: Tensor
    knee: Tensor
    gain: Tensor
    shift: Tensor
    margins: Tensor
    periodic: Tensor | None

    def __init__(self, supports: Sequence[Support]) -> None:
        super().__init__()
        self.supports = tuple(supports)
        self.bounded = [column for column, kind in enumerate(supports) if kind != Real()]
        knee = torch.tensor([_DEFAULT_KNEE if kind == Real() else LINEAR_KNEE for kind in supports])
        self.register_buffer("centre", torch.zeros(2, len(supports)))
        self.register_buffer("knee", knee)
        self.register_buffer("gain", knee.clone())
        self.register_buffer("shift", torch.zeros(len(supports)))
        # How far inside its lower and upper bound a value on that bound is read.
        self.register_buffer("margins", torch.full((2, len(supports)), 1e-6))
        periodic = [[isinstance(kind, Periodic)] for kind in supports]
        flags = torch.tensor(periodic) if [True] in periodic else None
        self.register_buffer("periodic", flags, persistent=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """t and log dt/dx of leading columns. A value beyond a bound is read as one on it."""
        largest = torch.finfo(x.dtype).max / 4
        y, log_slope = self.to_line(x)
        coarse, fine, knee, gain, shift = (
            values[: len(x), None].to(x.dtype)
            for values in (*self.centre, self.knee, self.gain, self.shift)
        )
        centred = y - coarse - fine
        ratio = (centred.clamp(-largest, largest) / knee).clamp(-largest, largest)
        # torch.asinh is not vectorised on the CPU; this form is several times as fast.
        sign = torch.ones_like(ratio).copysign(ratio.detach())
        size, root = ratio * sign, torch.hypot(ratio, ratio.new_ones(()))
        t = torch.log1p(size + size * (size / (1 + root))) * sign * gain - shift
        bend = (gain.log() - knee.log()) - root.log()
        if self.periodic is not None:
            t, bend = (
                y.where(self.periodic[: len(x)], t),
                bend.masked_fill(self.periodic[: len(x)], 0),
            )
        return t, log_slope + bend

    def inverse(self, t: Tensor) -> Tensor:
        """x, finite and strictly inside its support."""
        largest = torch.finfo(t.dtype).max
        reach = 80.0 if t.dtype == torch.float32 else 700.0
        angle = ((t + self.shift[:, None]) / self.gain[:, None]).clamp(-reach, reach)
        y = angle.sinh() * self.knee[:, None] + self.centre[1, :, None] + self.centre[0, :, None]
        y = y.clamp(-largest, largest)
        if self.periodic is not None:
            y = t.where(self.periodic, y)
        if not self.bounded:
            return y
        columns = list(y)
        for column in self.bounded:
            support = self.supports[column]
            columns[column] = support.from_line(columns[column]).clamp(*support.interior(t.dtype))
        return torch.stack(columns)

    def to_line(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """y and log dy/dx."""
        bounded = [column for column in self.bounded if column < len(x)]
        if not bounded:
            return x, 0.0
        columns, log_slopes = list(x), list(torch.zeros_like(x))
        for column in bounded:
            support, value = self.supports[column], columns[column]
            margins = self.margins[:, column].to(x.dtype) * (not isinstance(support, Periodic))
            value = torch.where(value <= support.low, support.low + margins[0], value)
            value = torch.where(value >= support.high, support.high - margins[1], value)
            value = value.clamp(*support.interior(x.dtype))
            columns[column], log_slopes[column] = support.to_line(value)
        return torch.stack(columns), torch.stack(log_slopes)


class CubeScaling(nn.Module):
    """The scaling of a flow on the unit cube. It is linear, so bounds on a density carry over."""

    def __init__(self, supports: Sequence[Support]) -> None:
        super().__init__()
        self.supports = tuple(supports)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """t and log dt/dx."""
        return (x.clamp(0, 1) - 0.5) * CUBE_WIDTH, torch.full_like(x, math.log(CUBE_WIDTH))

    def inverse(self, t: Tensor) -> Tensor:
        """x, strictly inside the cube."""
        return (t / CUBE_WIDTH + 0.5).clamp(*self.supports[0].interior(t.dtype))
