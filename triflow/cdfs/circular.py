"""The laws of periodic columns, whose density is smooth across the *seam*, where pi meets -pi.

A periodic column uses this family, and not the flow's. ``kernels/laws.py`` has its twin.
"""

import math

import torch
from torch import Tensor

from triflow.cdfs.base import CDF
from triflow.cdfs.functions import Noise, logistic_log_density, pick_component, squash, unsquash
from triflow.cdfs.roots import find_roots

COMPONENTS = 12
_SIZES = [1, 1, COMPONENTS, COMPONENTS, COMPONENTS]  # See the parameters in ``Circular``.
# A parameter of 0 gives the base value. Others give the base plus an offset within the range.
BASE_LOG_SCALE = -2.0
LOG_SCALE_RANGE = (-7.0, 2.0)
# The uniform law keeps a weight, so that every angle has a density and a quantile.
BASE_UNIFORM_LOGIT = -3
UNIFORM_LOGIT_RANGE = (-10.0, 6.0)
_OVERLAP = 4  # A bump starts with this multiple of the spacing of the bumps as its scale.
_NARROWEST_START = -6.9  # This lies inside the range, whose ends would need infinite parameters.
EDGE = math.pi / 2 - 1e-4  # It keeps a tangent finite.
_LEAST_MASS = 1e-30  # It keeps the log-odds finite at the seam.


class Circular(CDF):
    """Angles in [-pi, pi]: a uniform law, and bumps in each of which tan(angle / 2) is logistic.

    The parameters are a rotation of all bumps, the uniform law's logit, and the bumps' logits,
    centres and scales.
    """

    size = sum(_SIZES)

    def start(self, quantiles: Tensor) -> Tensor:
        """Put the bumps at equally spaced quantiles."""
        probabilities = (torch.arange(COMPONENTS) + 0.5) / COMPONENTS
        centres = quantiles[(probabilities * len(quantiles)).long()]
        # Training could not close in on a narrow peak, so the bumps start no wider than it.
        spacing = centres.diff(dim=0).median(0).values
        log_scales = ((_OVERLAP * spacing).log() - BASE_LOG_SCALE).clamp(_NARROWEST_START, 0)
        parameters = super().start(quantiles)
        *_, start_centres, start_scales = parameters.split(_SIZES)
        start_centres.copy_(centres)
        start_scales.copy_(unsquash(log_scales, *LOG_SCALE_RANGE))
        return parameters

    def log_density(self, y: Tensor, parameters: Tensor) -> Tensor:
        log_weights, centres, log_scales = _unpack(parameters)
        tangent, _ = _tangent(y - centres)
        of_tangent = logistic_log_density(tangent * (-log_scales).exp()) - log_scales
        # The slope of tan(y / 2) is (1 + tan^2) / 2.
        bumps = (log_weights[1:] + of_tangent + tangent.square().log1p()).logsumexp(0) - math.log(2)
        return torch.logaddexp(bumps, log_weights[0] - math.log(math.tau))

    def log_odds(self, y: Tensor, parameters: Tensor) -> Tensor:
        log_weights, centres, log_scales = _unpack(parameters)
        uniform_weight, bump_weights = log_weights.exp().split([1, COMPONENTS])
        inverse_scales = (-log_scales).exp()
        y = y.clamp(-math.pi, math.pi)

        def bump_cdfs(angle: Tensor | float) -> tuple[Tensor, Tensor]:
            tangent, turns = _tangent(angle - centres)
            return (tangent * inverse_scales).sigmoid(), turns

        def log_mass(of_bumps: Tensor, arc: Tensor) -> Tensor:
            in_bumps = (bump_weights * of_bumps.clamp(min=0)).sum(0)
            mass = in_bumps + uniform_weight[0] * arc / math.tau
            return mass.clamp(min=_LEAST_MASS).log()

        here, turns = bump_cdfs(y)
        seam, seam_turns = bump_cdfs(-math.pi)
        # Whole turns are added last, so that they cannot round a small difference away.
        log_below = log_mass(here - seam + (turns - seam_turns), math.pi + y)
        log_above = log_mass(seam - here + (seam_turns + 1 - turns), math.pi - y)
        return log_below - log_above

    def draw(self, parameters: Tensor, noise: Noise) -> Tensor:
        log_weights, centres, log_scales = _unpack(parameters.detach())
        # The uniform law is moved to the end, so that indices below it are those of the bumps.
        chosen = pick_component(log_weights.roll(-1, 0).exp(), noise.picks)
        bump = chosen.clamp(max=COMPONENTS - 1)
        scale = log_scales.gather(0, bump).exp()
        angle = centres.gather(0, bump) + 2 * (scale * noise.log_odds).atan()
        angle -= math.tau * (angle / math.tau).round()
        return angle.where(chosen < COMPONENTS, _uniform_quantile(noise.log_odds))[0]

    def solve(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        high = torch.full_like(log_odds, math.pi)
        start = _uniform_quantile(log_odds)
        return find_roots(self._curve, (parameters,), log_odds, -high, high, start)


def _unpack(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log weights, the uniform law's first, and the bumps' centres and log scales."""
    rotation, uniform, logits, centres, raw_scales = parameters.split(_SIZES)
    uniform_logit = squash(uniform, *UNIFORM_LOGIT_RANGE) + BASE_UNIFORM_LOGIT
    log_weights = torch.cat([uniform_logit, logits.log_softmax(0)]).log_softmax(0)
    return log_weights, centres + rotation, squash(raw_scales, *LOG_SCALE_RANGE) + BASE_LOG_SCALE


def _uniform_quantile(log_odds: Tensor) -> Tensor:
    return math.pi * (log_odds / 2).tanh()


def _tangent(angle: Tensor) -> tuple[Tensor, Tensor]:
    """Return tan(angle / 2), and the whole turns in the angle."""
    turns = (angle / math.tau).round()
    return (angle / 2 - math.pi * turns).clamp(-EDGE, EDGE).tan(), turns
