"""Mixtures of logistic laws: the default family, infinitely smooth."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from triflow import modes
from triflow.cdfs.base import CDF
from triflow.cdfs.functions import Noise, logistic_log_density, pick_component, squash, unsquash
from triflow.cdfs.roots import find_roots
from triflow.checks import check_count

BASE_LOG_SCALE = -1.3
LOG_SCALE_RANGE = (-8.0, 2.3)  # around the base
# Below these log-odds, float32 probabilities near underflow and the search must use logs.
FAR_TAIL = -50.0


@dataclass(frozen=True)
class Mixture(CDF):
    """F(y) = sum over k of w_k sigmoid((y - location_k) / scale_k).

    Sampling picks a component, so it needs no root search; the inverse takes a few Newton steps.
    """

    components: int = 12

    def __post_init__(self) -> None:
        object.__setattr__(self, "components", check_count(self.components, "components", 1))

    @property
    def size(self) -> int:
        return 3 * self.components

    def start(self, quantiles: Tensor) -> Tensor:
        """Equal weights at equally spaced quantiles, and narrower where those crowd together."""
        count, parts = len(quantiles), 2 * self.components
        edges = quantiles[(torch.arange(parts + 1) * count // parts).clamp(max=count - 1)]
        narrowing = (3 * edges[::2].diff(dim=0) / math.exp(BASE_LOG_SCALE)).clamp(1e-3, 1)
        # Drawn in a little, because the components add a spread of their own.
        locations = edges[1::2] * (1 - 0.08 * narrowing)
        # The outermost are widened until they reach the extreme quantiles.
        reach = (quantiles[[0, -1]] - locations[[0, -1]]).abs() / math.log(
            2 * count / self.components + 2
        )
        narrowing[[0, -1]] = (
            (reach / math.exp(BASE_LOG_SCALE)).clamp(max=2).maximum(narrowing[[0, -1]])
        )
        raw_scales = unsquash(narrowing.log(), *LOG_SCALE_RANGE)
        return torch.cat([torch.zeros_like(locations), locations, raw_scales])

    def log_scales(self, raw: Tensor) -> Tensor:
        """The components' log scales, from their parameters."""
        return squash(raw, *LOG_SCALE_RANGE) + BASE_LOG_SCALE

    def log_density(self, y: Tensor, parameters: Tensor) -> Tensor:
        logits, locations, raw_scales = parameters.chunk(3)
        log_scales = self.log_scales(raw_scales)
        z = (y - locations) * (-log_scales).exp()
        return (logits.log_softmax(0) - log_scales + logistic_log_density(z)).logsumexp(0)

    def log_odds(self, y: Tensor, parameters: Tensor) -> Tensor:
        logits, locations, raw_scales = parameters.chunk(3)
        z = (y - locations) * (-self.log_scales(raw_scales)).exp()
        log_weights = logits.log_softmax(0)
        below, above = log_weights + logsigmoid(z), log_weights + logsigmoid(-z)
        return below.logsumexp(0) - above.logsumexp(0)

    def sample(self, parameters: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.draw(parameters, Noise.fresh(parameters.shape[1:], parameters, generator))

    @torch.no_grad()
    def draw(self, parameters: Tensor, noise: Noise) -> Tensor:
        logits, locations, raw_scales = parameters.chunk(3)
        chosen = pick_component(_relative_weights(logits), noise.picks)
        scale = self.log_scales(raw_scales.gather(0, chosen)[0]).exp()
        return locations.gather(0, chosen)[0].addcmul_(scale, noise.log_odds)

    def solve(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        if not modes.on_host(log_odds):
            return self._solve_in_logs(log_odds, parameters)
        far = log_odds.abs() > -FAR_TAIL
        logits, locations, raw_scales = parameters.chunk(3)
        # Mirror the upper half, so that only small probabilities, which are accurate, matter.
        sign = torch.ones_like(log_odds).copysign_(-log_odds)
        target = (log_odds * sign).clamp_(min=FAR_TAIL)
        locations, scales = locations * sign, self.log_scales(raw_scales).exp_()
        weights = _relative_weights(logits)
        weights /= weights.sum(0)
        # The mixture's quantile lies among those of its components.
        own = torch.addcmul(locations, scales, target)
        low, high, start = own.amin(0), own.amax(0), (own * weights).sum(0)
        arguments = (weights, locations, scales.reciprocal_())
        y = find_roots(_lower_curve, arguments, target, low, high, start) * sign
        if far.any():
            y[far] = self._solve_in_logs(log_odds[far], parameters[:, far])
        return y

    def _solve_in_logs(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        """Slower, but right however far out."""
        logits, locations, raw_scales = parameters.chunk(3)
        own = torch.addcmul(locations, self.log_scales(raw_scales).exp_(), log_odds)
        start = (own * logits.softmax(0)).sum(0)
        return find_roots(self._curve, (parameters,), log_odds, own.amin(0), own.amax(0), start)


def _relative_weights(logits: Tensor) -> Tensor:
    """Unnormalised weights, without gradients. Unlike softmax, this keeps the memory layout."""
    return (logits - logits.amax(0)).mul_(1 / math.log(2)).exp2_()


def _lower_curve(
    y: Tensor, weights: Tensor, locations: Tensor, inverse_scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Log-odds and their slope, accurate below the median."""
    probabilities = (y - locations).mul_(inverse_scales).sigmoid_()
    masses = probabilities * weights
    cdf = masses.sum(0).clamp_(max=1)
    density = masses.addcmul_(masses, probabilities, value=-1).mul_(inverse_scales).sum(0)
    survival = 1 - cdf
    return (cdf / survival).log_(), density.div_(cdf * survival)
