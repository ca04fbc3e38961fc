"""Mixtures of logistic laws: the default family, infinitely smooth.

``kernels/laws.py`` and ``kernels/draws.py`` have its twin, and import its constants.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from triflow import modes
from triflow.cdfs.base import CDF
from triflow.cdfs.functions import (
    Noise,
    logistic_log_density,
    mixture_log_odds,
    pick_component,
    squash,
    unsquash,
)
from triflow.cdfs.roots import find_by_digits, find_roots
from triflow.checks import check_count

BASE_LOG_SCALE = -1.3  # A component whose raw scale is 0 has this log scale.
LOG_SCALE_RANGE = (-8.0, 2.3)  # Other raw scales add an offset within this range.
# Below these log-odds, float32 probabilities come close to underflow, so the search must use logs.
FAR_TAIL = -50.0

# At the start, a component's scale is a multiple of the width of its share of the quantiles.
_BASE_SCALE = math.exp(BASE_LOG_SCALE)
_OVERLAP = 3
_NARROWEST_START, _WIDEST_START = 1e-3, 2  # These are multiples of the base scale.
_CONTRACTION = 0.08  # The locations shrink towards 0, as the components' scales add variance.


@dataclass(frozen=True)
class Mixture(CDF):
    """F(y) = sum over k of w_k sigmoid((y - location_k) / scale_k).

    Sampling picks a component, so it needs no root search; the inverse takes a few Newton steps.
    The parameters are the components' logits, then their locations, and then their raw scales.

    Examples:
        >>> parameters = torch.tensor([[0.0], [0.0], [-1.0], [3.0], [0.0], [0.0]])
        >>> Mixture(2).log_odds(torch.tensor([1.0]), parameters).sigmoid()
        tensor([0.5000])
    """

    components: int = 12

    def __post_init__(self) -> None:
        object.__setattr__(self, "components", check_count(self.components, "components", 1))

    @property
    def size(self) -> int:
        return 3 * self.components

    def start(self, quantiles: Tensor) -> Tensor:
        """Put equal weights at equally spaced quantiles, narrower where those crowd together."""
        count = len(quantiles)
        halves = 2 * self.components
        marks = quantiles[(torch.arange(halves + 1) * count // halves).clamp(max=count - 1)]
        widths = marks[::2].diff(dim=0)
        relative_scales = (_OVERLAP * widths / _BASE_SCALE).clamp(_NARROWEST_START, 1)
        locations = marks[1::2] * (1 - _CONTRACTION * relative_scales)

        # The outermost components are widened until they reach the extreme quantiles.
        ends = [0, -1]
        extreme_log_odds = math.log(2 * count / self.components + 2)
        needed = (quantiles[ends] - locations[ends]).abs() / extreme_log_odds / _BASE_SCALE
        relative_scales[ends] = needed.clamp(max=_WIDEST_START).maximum(relative_scales[ends])
        raw_scales = unsquash(relative_scales.log(), *LOG_SCALE_RANGE)
        return torch.cat([torch.zeros_like(locations), locations, raw_scales])

    def log_scales(self, raw: Tensor) -> Tensor:
        """Turn the last third of the parameters into the components' log scales."""
        return squash(raw, *LOG_SCALE_RANGE) + BASE_LOG_SCALE

    def log_density(self, y: Tensor, parameters: Tensor) -> Tensor:
        log_weights, log_scales, z = self._standardise(y, parameters)
        return (log_weights - log_scales + logistic_log_density(z)).logsumexp(0)

    def log_odds(self, y: Tensor, parameters: Tensor) -> Tensor:
        log_weights, _, z = self._standardise(y, parameters)
        return mixture_log_odds(log_weights, z)

    def sample(self, parameters: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.draw(parameters, Noise.fresh(parameters.shape[1:], parameters, generator))

    def draw(self, parameters: Tensor, noise: Noise) -> Tensor:
        logits, locations, raw_scales = parameters.detach().chunk(3)
        chosen = pick_component(_relative_weights(logits), noise.picks)
        scale = self.log_scales(raw_scales.gather(0, chosen)[0]).exp()
        return locations.gather(0, chosen)[0].addcmul(scale, noise.log_odds)

    def solve(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        if not modes.is_eager(log_odds, parameters):
            return self._solve_by_digits(log_odds, parameters)
        logits, locations, raw_scales = parameters.chunk(3)
        # The upper half is mirrored, so that only small probabilities, which are precise, matter.
        sign = torch.ones_like(log_odds).copysign_(-log_odds)
        target = (log_odds * sign).clamp_(min=FAR_TAIL)
        locations = locations * sign
        scales = self.log_scales(raw_scales).exp_()
        weights = _relative_weights(logits)
        weights /= weights.sum(0)
        bracket = _bracket(target, weights, locations, scales)
        arguments = (weights, locations, scales.reciprocal_())
        y = find_roots(_lower_curve, arguments, target, *bracket) * sign

        is_far = log_odds.abs() > -FAR_TAIL
        if is_far.any():
            y[is_far] = self._solve_in_logs(log_odds[is_far], parameters[:, is_far])
        return y

    def _solve_in_logs(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        """Solve more slowly than ``solve``, but accurately however far out in a tail."""
        logits, locations, raw_scales = parameters.chunk(3)
        scales = self.log_scales(raw_scales).exp_()
        bracket = _bracket(log_odds, logits.softmax(0), locations, scales)
        return find_roots(self._curve, (parameters,), log_odds, *bracket)

    def _solve_by_digits(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        """Solve in a fixed number of operations, mirrored as in ``solve`` and for any tail."""
        logits, locations, raw_scales = parameters.chunk(3)
        sign = torch.ones_like(log_odds).copysign(-log_odds)
        target = log_odds * sign
        locations = locations * sign
        scales = self.log_scales(raw_scales).exp()
        log_weights = logits.log_softmax(0)
        low, high, _ = _bracket(target, log_weights.exp(), locations, scales)
        arguments = (log_weights - logsigmoid(target), locations, scales)
        return find_by_digits(_scaled_cdf, arguments, torch.ones_like(target), low, high) * sign

    def _standardise(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each component's log weight and log scale, and y in its standard units."""
        logits, locations, raw_scales = parameters.chunk(3)
        log_scales = self.log_scales(raw_scales)
        return logits.log_softmax(0), log_scales, (y - locations) * (-log_scales).exp()


def _bracket(
    log_odds: Tensor, weights: Tensor, locations: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return two bounds on a mixture's quantile and a guess, from its components' quantiles."""
    quantiles = torch.addcmul(locations, scales, log_odds)
    return quantiles.amin(0), quantiles.amax(0), (quantiles * weights).sum(0)


def _relative_weights(logits: Tensor) -> Tensor:
    """Return weights without gradients or a fixed sum. Softmax would change their memory layout."""
    return (logits - logits.amax(0)).mul_(1 / math.log(2)).exp2_()


def _scaled_cdf(y: Tensor, log_weights: Tensor, locations: Tensor, scales: Tensor) -> Tensor:
    """Return a mixture's CDF for weights that are divided by the probability that is sought.

    It is 1 at the root, so any overflow or underflow is too far from there to matter.
    """
    return (log_weights + logsigmoid((y - locations) / scales)).exp().sum(0)


def _lower_curve(
    y: Tensor, weights: Tensor, locations: Tensor, inverse_scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a mixture's log-odds and their slope, which are precise below the median."""
    probabilities = (y - locations).mul_(inverse_scales).sigmoid_()
    masses = probabilities * weights
    cdf = masses.sum(0).clamp_(max=1)
    density = masses.addcmul_(masses, probabilities, value=-1).mul_(inverse_scales).sum(0)
    survival = 1 - cdf
    return (cdf / survival).log_(), density.div_(cdf * survival)
