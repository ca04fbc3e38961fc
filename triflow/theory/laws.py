"""Laws with an exact density and an exact Rosenblatt map, to measure fits against.

A subclass gives the CDF and the density of one value, given the value in the column before it.
``ReferenceLaw`` chains that conditional law along the columns.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.special import ndtr

from triflow import checks
from triflow.cdfs.functions import logistic_log_density, uniform_noise
from triflow.cdfs.roots import find_roots
from triflow.checks import Data
from triflow.supports import Interval, Real, Support

_LARGEST_VALUE = 1e300  # Infinite values are clamped to this, so that no formula gives NaN.
_FARTHEST_LOG_ODDS = 40  # Beyond them, a float64 probability has rounded to 1.
_WAVE_AMPLITUDE = 0.8
_KINK_RISE = 4


class ReferenceLaw(ABC):
    """A Markov chain along the columns, in float64 on the CPU, with a flow's method names.

    The first column takes 0 as the value before it.

    Examples:
        >>> law = Waves(2)
        >>> law.rosenblatt(law.inverse_rosenblatt([0.25, 0.5]))
        tensor([0.2500, 0.5000], dtype=torch.float64)
    """

    support: Support = Interval(0, 1)
    # The quantile of every float64 probability lies in this interval.
    _root_bracket: tuple[float, float] = (0.0, 1.0)

    def __init__(self, features: int = 1) -> None:
        self.features = checks.check_count(features, "features", minimum=1)
        self.supports = (self.support,) * self.features

    @abstractmethod
    def _cdf(self, x: Tensor, before: Tensor) -> Tensor:
        """Return the CDF of each value, given the value before it."""

    @abstractmethod
    def _log_density(self, x: Tensor, before: Tensor) -> Tensor:
        """Return the log of that CDF's slope."""

    def log_prob(self, x: Data) -> Tensor:
        """Return the log density ``(...)`` of rows ``(..., d)``."""
        points = self._as_points(x, "x")
        outside = ((points < self.support.low) | (points > self.support.high)).any(-1)
        return (
            self._log_density(*self._with_previous(points)).sum(-1).masked_fill(outside, -math.inf)
        )

    def rosenblatt(self, x: Data) -> Tensor:
        """Return the conditional CDFs ``(..., d)`` of rows ``(..., d)``."""
        points = self._as_points(x, "x")
        return self._cdf(*self._with_previous(points)).clamp(0, 1)

    @torch.no_grad()
    def inverse_rosenblatt(self, u: Data) -> Tensor:
        """Find the rows whose ``rosenblatt`` is u, to rounding in u and without gradients."""
        points = self._as_points(u, "u", 0, 1)
        targets = points.reshape(-1, self.features).T

        def curve(x: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
            return self._cdf(x, before[0]), self._log_density(x, before[0]).exp()

        low, high = (torch.full_like(targets[0], end) for end in self._root_bracket)
        columns = [torch.zeros_like(low)]
        for target in targets:
            start = low + (high - low) * target
            columns.append(find_roots(curve, (columns[-1][None],), target, low, high, start))
        return torch.stack(columns[1:], dim=1).view(points.shape)

    def sample(
        self, n: int | Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw rows ``(*n, d)``."""
        shape = (*checks.check_sample_shape(n), self.features)
        like = torch.empty(0, dtype=torch.float64, device="cpu")
        return self.inverse_rosenblatt(uniform_noise(shape, like, generator))

    def _as_points(
        self, value: Data, name: str, low: float = -math.inf, high: float = math.inf
    ) -> Tensor:
        points = checks.as_points(value, name, self.features).cpu().double()
        checks.check_range(points, name, low, high, f"it must lie in [{low}, {high}]")
        return points

    def _with_previous(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return rows ``(..., d)`` clamped to the support, and the same shifted by one column."""
        x = x.nan_to_num(0, _LARGEST_VALUE, -_LARGEST_VALUE).clamp(
            self.support.low, self.support.high
        )
        return x, pad(x[..., :-1], (1, 0))


class Waves(ReferenceLaw):
    """On the cube, infinitely smooth: f(x | before) = 1 + 0.8 cos(2 pi (x - before))."""

    def _cdf(self, x: Tensor, before: Tensor) -> Tensor:
        waves = (math.tau * (x - before)).sin() + (math.tau * before).sin()
        return x + _WAVE_AMPLITUDE / math.tau * waves

    def _log_density(self, x: Tensor, before: Tensor) -> Tensor:
        return (_WAVE_AMPLITUDE * (math.tau * (x - before)).cos()).log1p()


class Kink(ReferenceLaw):
    """On the cube, of adjustable smoothness s: f(x | before) is proportional to 1 + 4 r^s.

    Here r = max(x - c, 0) / (1 - c) and c = 1/4 + before / 2. The density is C^{k,alpha} exactly
    where k + alpha <= s.
    """

    def __init__(self, features: int = 1, smoothness: float = 1.5) -> None:
        super().__init__(features)
        self.smoothness = checks.check_between(smoothness, "smoothness", 0, math.inf)

    def _cdf(self, x: Tensor, before: Tensor) -> Tensor:
        ramp, mass = self._ramp(x, before)
        return (x + mass * ramp ** (self.smoothness + 1)) / (1 + mass)

    def _log_density(self, x: Tensor, before: Tensor) -> Tensor:
        ramp, mass = self._ramp(x, before)
        return (_KINK_RISE * ramp**self.smoothness).log1p() - mass.log1p()

    def _ramp(self, x: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        """Return r, and the integral of 4 r^s over the unit interval."""
        corner = 0.25 + 0.5 * before
        length = 1 - corner
        return (x - corner).relu() / length, _KINK_RISE * length / (self.smoothness + 1)


class TwoModes(ReferenceLaw):
    """On the line, infinitely smooth: sin(before), plus -1 or 1, plus normal noise of scale 1/2."""

    support = Real()
    _root_bracket = (-7.0, 7.0)

    def _cdf(self, x: Tensor, before: Tensor) -> Tensor:
        return ndtr(self._scores(x, before)).mean(0)

    def _log_density(self, x: Tensor, before: Tensor) -> Tensor:
        return (-0.5 * self._scores(x, before).square()).logsumexp(0) - 0.5 * math.log(math.tau)

    def _scores(self, x: Tensor, before: Tensor) -> Tensor:
        """Return x in the standard units of each mode, ``(2, ...)``."""
        centred = x - before.sin()
        return 2 * torch.stack([centred - 1, centred + 1])


class Logistic(ReferenceLaw):
    """On the line: independent columns of density exp(-x/s) / (s (1 + exp(-x/s))^2)."""

    support = Real()

    def __init__(self, features: int = 1, scale: float = 1.0) -> None:
        super().__init__(features)
        self.scale = checks.check_between(scale, "scale", 0, math.inf)
        farthest = _FARTHEST_LOG_ODDS * self.scale
        self._root_bracket = (-farthest, farthest)

    def _cdf(self, x: Tensor, before: Tensor) -> Tensor:
        return (x / self.scale).sigmoid()

    def _log_density(self, x: Tensor, before: Tensor) -> Tensor:
        return logistic_log_density(x / self.scale) - math.log(self.scale)
