"""The smooth map that brings the bulk of a continuous column near to a standard normal law.

``fitting.py`` chooses a bend for each column, and ``margins.py`` applies all of them at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Bend(NamedTuple):
    """The map t = gain * asinh(y / knee) - shift. Its fields broadcast against the values.

    It is about linear for |y| < knee and logarithmic beyond, so it shortens heavy tails.

    Examples:
        >>> bend = Bend(*torch.tensor([2.0, 1.0, 0.0]))
        >>> levels, _ = bend.curve(torch.tensor([0.2, 2000.0]))
        >>> levels
        tensor([0.0998, 7.6009])
    """

    knee: Tensor
    gain: Tensor
    shift: Tensor

    def curve(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return t and log dt/dy, both in the shape of ``y``."""
        largest = torch.finfo(y.dtype).max / 4  # The sums below must not overflow.
        ratio = (y.clamp(-largest, largest) / self.knee).clamp(-largest, largest)

        # torch.asinh is not vectorised on the CPU, and this form is several times as fast.
        one = torch.ones_like(ratio)
        sign = one.copysign(ratio.detach())
        size = ratio * sign
        root = torch.hypot(ratio, one)
        asinh = torch.log1p(size + size * (size / (1 + root))) * sign

        log_slope = (self.gain.log() - self.knee.log()) - root.log()
        return asinh * self.gain - self.shift, log_slope

    def inverse(self, t: Tensor) -> Tensor:
        """Return the y that ``curve`` maps to ``t``."""
        limit = 80.0 if t.dtype == torch.float32 else 700.0  # Beyond this, sinh overflows.
        return ((t + self.shift) / self.gain).clamp(-limit, limit).sinh() * self.knee

    def slopes(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return dt/dy at t, and the derivative of its logarithm in t."""
        ratio = self.inverse(t) / self.knee
        root = torch.hypot(ratio, torch.ones_like(ratio))
        return self.gain / self.knee / root, -ratio / root / self.gain
