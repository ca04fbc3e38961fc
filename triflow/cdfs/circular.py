"""The laws of periodic columns, whose density is smooth across the seam."""

import math

import torch
from torch import Tensor

from triflow.cdfs.base import CDF
from triflow.cdfs.functions import Noise, logistic_log_density, pick_component, squash, unsquash
from triflow.cdfs.roots import find_roots

_COMPONENTS = 12
_BASE_LOG_SCALE = -2.0
_SCALES = -7.0, 2.0  # the range of a log scale, around the base
_EDGE = math.pi / 2 - 1e-4


class Circular(CDF):
    """Angles in [-pi, pi]: a uniform law, and bumps in each of which tan(angle / 2) is logistic.

    The parameters are a turn of all bumps, the uniform law's logit, and the bumps' logits, centres
    and scales.
    """

    size = 2 + 3 * _COMPONENTS

    def start(self, quantiles: Tensor) -> Tensor:
        levels = (torch.arange(_COMPONENTS) + 0.5) / _COMPONENTS
        parameters = super().start(quantiles)
        centres = quantiles[(levels * len(quantiles)).long()]
        # Training could not close in on a narrow peak, so the bumps start no wider than it.
        log_scales = (4 * centres.diff(dim=0).median(0).values).log() - _BASE_LOG_SCALE
        parameters[2 + _COMPONENTS : -_COMPONENTS] = centres
        parameters[-_COMPONENTS:] = unsquash(log_scales.clamp(_SCALES[0] + 0.1, 0), *_SCALES)
        return parameters

    def log_density(self, y: Tensor, parameters: Tensor) -> Tensor:
        log_weights, centres, log_scales = _unpack(parameters)
        tangent, _ = _tangent(y - centres)
        bumps = logistic_log_density(tangent * (-log_scales).exp()) - log_scales
        bumps = (log_weights[1:] + bumps + tangent.square().log1p()).logsumexp(0) - math.log(2)
        return torch.logaddexp(bumps, log_weights[0] - math.log(math.tau))

    def log_odds(self, y: Tensor, parameters: Tensor) -> Tensor:
        log_weights, centres, log_scales = _unpack(parameters)
        weights, y = log_weights.exp(), y.clamp(-math.pi, math.pi)
        (here, turns), (seam, seam_turns) = _tangent(y - centres), _tangent(-math.pi - centres)
        here, seam = (((t * (-log_scales).exp()).sigmoid()) for t in (here, seam))
        # Whole turns are added last, so that they cannot round a small difference away.
        below = (weights[1:] * (here - seam + (turns - seam_turns)).clamp(min=0)).sum(0)
        above = (weights[1:] * (seam - here + (seam_turns + 1 - turns)).clamp(min=0)).sum(0)
        below = below + weights[0] * (math.pi + y) / math.tau
        above = above + weights[0] * (math.pi - y) / math.tau
        return below.clamp(min=1e-30).log() - above.clamp(min=1e-30).log()

    @torch.no_grad()
    def draw(self, parameters: Tensor, noise: Noise) -> Tensor:
        log_weights, centres, log_scales = _unpack(parameters)
        chosen = pick_component(log_weights.roll(-1, 0).exp(), noise.picks)  # the uniform law last
        bump = chosen.clamp(max=_COMPONENTS - 1)
        centre, log_scale = (part.gather(0, bump)[0] for part in (centres, log_scales))
        angle = centre + 2 * (log_scale.exp() * noise.log_odds).atan()
        angle -= math.tau * (angle / math.tau).round()
        return angle.where(chosen[0] < _COMPONENTS, math.pi * (noise.log_odds / 2).tanh())

    def solve(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        high = torch.full_like(log_odds, math.pi)
        start = (log_odds / 2).tanh() * high
        return find_roots(self._curve, (parameters,), log_odds, -high, high, start)


def _unpack(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    turn, uniform, logits, centres, scales = parameters.split([1, 1, *[_COMPONENTS] * 3])
    # The uniform part keeps a share, so that every angle has a density and a quantile.
    logits = torch.cat([squash(uniform, -10.0, 6.0) - 3, logits.log_softmax(0)])
    return logits.log_softmax(0), centres + turn, squash(scales, *_SCALES) + _BASE_LOG_SCALE


def _tangent(angle: Tensor) -> tuple[Tensor, Tensor]:
    """tan(angle / 2), kept finite, and the whole turns in the angle."""
    turns = (angle / math.tau).round()
    return (angle / 2 - math.pi * turns).clamp(-_EDGE, _EDGE).tan(), turns
