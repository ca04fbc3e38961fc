"""The rational-quadratic spline of Durkan et al. (2019), as a CDF family.

This module places the knots, and ``rational`` evaluates and inverts the spline through them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from triflow.cdfs.base import CDF
from triflow.cdfs.functions import logistic_log_density, running_sums, squash, unsquash
from triflow.cdfs.normal import normal_to_log_odds
from triflow.cdfs.rational import Knots
from triflow.checks import check_count

_Y_REACH = 4.0
_LOG_ODDS_REACH = 10.0  # The standard normal law has about these log-odds at _Y_REACH.
_HALF_STEP = 0.05  # The normal law's slopes are central differences over twice this length.
_RANGE = (-4.0, 4.0)  # The logs of the widths, heights and slopes are squashed into this.


@dataclass(frozen=True)
class Spline(CDF):
    """Log-odds that are a monotone rational-quadratic spline of y, with a closed-form inverse.

    The spline maps [-4, 4] onto [-10, 10] and goes on as straight lines with learned slopes. The
    density is continuous, with kinks at the knots. Zero parameters give a logistic law.

    Examples:
        >>> Spline(2).log_odds(torch.tensor([1.0]), torch.zeros(Spline(2).size, 1))
        tensor([2.5000])
    """

    bins: int = 12

    def __post_init__(self) -> None:
        object.__setattr__(self, "bins", check_count(self.bins, "bins", 1))

    @property
    def size(self) -> int:
        return 3 * self.bins + 1

    def start(self, quantiles: Tensor) -> Tensor:
        """Start close to the standard normal law, whatever the quantiles."""
        knots = torch.linspace(-_Y_REACH, _Y_REACH, self.bins + 1)
        heights = normal_to_log_odds(knots).diff()
        rises = normal_to_log_odds(knots + _HALF_STEP) - normal_to_log_odds(knots - _HALF_STEP)
        slopes = rises / (2 * _HALF_STEP)
        ratios = [
            torch.ones(self.bins),
            heights / heights.mean(),
            slopes * _Y_REACH / _LOG_ODDS_REACH,
        ]
        return unsquash(torch.cat(ratios).log(), *_RANGE)[:, None].expand(-1, quantiles.shape[1])

    def knots(self, parameters: Tensor) -> Knots:
        """Return the positions, log-odds and slopes of the knots, each ``(bins + 1, *batch)``."""
        widths, heights, slopes = parameters.split([self.bins, self.bins, self.bins + 1])
        return Knots(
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
        return self.knots(parameters).inverse(log_odds)

    def _curve(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        return self.knots(parameters).curve(y)


def _partition(logits: Tensor, reach: float) -> Tensor:
    """Return edges from exactly -reach to reach. No gap is more than e^8 times another."""
    ends = running_sums(squash(logits, *_RANGE).exp())
    return ends / ends[-1] * (2 * reach) - reach
