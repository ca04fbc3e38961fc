"""The smooth map that brings a column's bulk near to a standard normal law."""

from typing import NamedTuple

import torch
from torch import Tensor


class Bend(NamedTuple):
    """t = gain * asinh(y / knee) - shift: linear within a knee of zero, and logarithmic beyond."""

    knee: Tensor
    gain: Tensor
    shift: Tensor

    def curve(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """t and log dt/dy."""
        largest = torch.finfo(y.dtype).max / 4
        ratio = (y.clamp(-largest, largest) / self.knee).clamp(-largest, largest)
        # torch.asinh is not vectorised on the CPU; this form is several times as fast.
        sign = torch.ones_like(ratio).copysign(ratio.detach())
        size, root = ratio * sign, torch.hypot(ratio, ratio.new_ones(()))
        t = torch.log1p(size + size * (size / (1 + root))) * sign * self.gain - self.shift
        return t, (self.gain.log() - self.knee.log()) - root.log()

    def inverse(self, t: Tensor) -> Tensor:
        reach = 80.0 if t.dtype == torch.float32 else 700.0
        return ((t + self.shift) / self.gain).clamp(-reach, reach).sinh() * self.knee
