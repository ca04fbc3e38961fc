"""The rational-quadratic spline of Durkan et al. (2019), as a CDF family."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from triflow.cdfs.base import CDF
from triflow.cdfs.functions import logistic_log_density, squash, unsquash
from triflow.cdfs.normal import normal_to_log_odds
from triflow.checks import check_count

_Y_REACH = 4.0
_LOG_ODDS_REACH = 10.0
_RANGE = (-4.0, 4.0)  # of the logs of widths, heights and slopes


class _Bin(NamedTuple):
    left: Tensor
    width: Tensor
    bottom: Tensor
    height: Tensor
    left_slope: Tensor
    right_slope: Tensor


@dataclass(frozen=True)
class Spline(CDF):
    """Log-odds that are a monotone rational-quadratic spline of y, with a closed-form inverse.

    The spline maps [-4, 4] onto [-10, 10] and goes on as straight lines with learned slopes. The
    density is continuous, with kinks at the knots. Zero parameters give a logistic law.
    """

    bins: int = 12

    def __post_init__(self) -> None:
        object.__setattr__(self, "bins", check_count(self.bins, "bins", 1))

    @property
    def size(self) -> int:
        return 3 * self.bins + 1

    def start(self, quantiles: Tensor) -> Tensor:
        """Close to the standard normal law, whatever the quantiles."""
        knots = torch.linspace(-_Y_REACH, _Y_REACH, self.bins + 1)
        heights = normal_to_log_odds(knots).diff()
        slopes = (normal_to_log_odds(knots + 0.05) - normal_to_log_odds(knots - 0.05)) / 0.1
        ratios = [
            torch.ones(self.bins),
            heights / heights.mean(),
            slopes * _Y_REACH / _LOG_ODDS_REACH,
        ]
        return unsquash(torch.cat(ratios).log(), *_RANGE)[:, None].expand(-1, quantiles.shape[1])

    def knots(self, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The positions, log-odds and slopes of the ``bins + 1`` knots."""
        widths, heights, slopes = parameters.split([self.bins, self.bins, self.bins + 1])
        return (
            _partition(widths, _Y_REACH),
            _partition(heights, _LOG_ODDS_REACH),
            squash(slopes, *_RANGE).exp() * (_LOG_ODDS_REACH / _Y_REACH),
        )

    def log_density(self, y: Tensor, parameters: Tensor) -> Tensor:
        log_odds, slope = self._curve(y, parameters)
        return logistic_log_density(log_odds) + slope.log()

    def log_odds(self, y: Tensor, parameters: Tensor) -> Tensor:
        return self._curve(y, parameters)[0]

    def solve(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        knots = self.knots(parameters)
        piece = _select(knots, (log_odds >= knots[1][1:-1]).sum(0))
        inside = log_odds.clamp(-_LOG_ODDS_REACH, _LOG_ODDS_REACH)
        rise = ((inside - piece.bottom) / piece.height).clamp(0, 1)
        # With r = share / (1 - share), the spline's equation is a r^2 + b r - c = 0.
        chord = piece.height / piece.width
        a, c = chord * (1 - rise), chord * rise
        b = piece.left_slope * (1 - rise) - piece.right_slope * rise
        # Take whichever form of the positive root has no cancellation.
        total = b.abs() + (b.square() + 4 * a * c).sqrt()
        share = torch.where(b > 0, 2 * c / (2 * c + total), total / (total + 2 * a))
        end_slope = torch.where(log_odds < 0, piece.left_slope, piece.right_slope)
        return piece.left + share * piece.width + (log_odds - inside) / end_slope

    def _curve(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        knots = self.knots(parameters)
        piece = _select(knots, (y >= knots[0][1:-1]).sum(0))
        inside = y.clamp(-_Y_REACH, _Y_REACH)
        share = (inside - piece.left) / piece.width
        rest = 1 - share
        chord = piece.height / piece.width
        below = share * (chord * share + piece.left_slope * rest)
        total = below + rest * (chord * rest + piece.right_slope * share)
        slope = (chord / total).square() * (
            piece.right_slope * share.square()
            + 2 * chord * share * rest
            + piece.left_slope * rest.square()
        )
        return piece.bottom + piece.height * below / total + slope * (y - inside), slope


def _partition(logits: Tensor, reach: float) -> Tensor:
    """Edges from -reach to reach, exactly; no gap is more than e^8 times another."""
    ends = squash(logits, *_RANGE).exp().cumsum(0)
    return pad(ends / ends[-1], [0, 0] * (logits.ndim - 1) + [1, 0]) * (2 * reach) - reach


def _select(knots: tuple[Tensor, Tensor, Tensor], index: Tensor) -> _Bin:
    pair = torch.stack([index, index + 1])
    (left, right), (bottom, top), (left_slope, right_slope) = (
        values.expand(-1, *index.shape).gather(0, pair) for values in knots
    )
    return _Bin(left, right - left, bottom, top - bottom, left_slope, right_slope)
