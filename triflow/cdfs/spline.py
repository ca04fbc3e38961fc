"""The rational-quadratic spline of Durkan et al. (2019), as a CDF family."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from triflow.cdfs.base import CDF
from triflow.cdfs.functions import logistic_log_density, squash, unsquash
from triflow.cdfs.normal import normal_to_log_odds
from triflow.cdfs.rational import Piece
from triflow.checks import check_count

_Y_REACH = 4.0
_LOG_ODDS_REACH = 10.0
_RANGE = (-4.0, 4.0)  # of the logs of widths, heights and slopes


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
        return Piece.at(knots, (log_odds >= knots[1][1:-1]).sum(0)).inverse(log_odds)

    def _curve(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        knots = self.knots(parameters)
        return Piece.at(knots, (y >= knots[0][1:-1]).sum(0)).curve(y)


def _partition(logits: Tensor, reach: float) -> Tensor:
    """Edges from -reach to reach, exactly; no gap is more than e^8 times another."""
    ends = squash(logits, *_RANGE).exp().cumsum(0)
    return pad(ends / ends[-1], [0, 0] * (logits.ndim - 1) + [1, 0]) * (2 * reach) - reach
