"""The particles of ``tempering``, and the Metropolis moves that spread them after resampling.

Both kinds of move are preconditioned Crank-Nicolson steps (Cotter et al., 2013), which keep a
normal law in any dimension. One is fitted to the particles, and so follows a narrow ridge. The
other, the *blind* move, ignores the other particles and can leap to another mode.

A step takes x to ``sqrt(1 - stride**2) * x + stride * noise``, so a *stride* of 1 draws afresh.
A *condition* is one independent problem of the batch, and ``active`` holds indices of conditions.
"""

import torch
from torch import Tensor

from triflow.inference.sampler.weights import Weigh, weigh_particles

_ACCEPTANCE = 0.35  # The fitted move's stride is steered towards this rate.
_TUNING_GAIN = 3.0  # The log stride changes by this multiple of the rate's error.
_STRIDE_LIMITS = (1e-4, 4.0)  # Each step scatters the tuned stride, and then caps it at 1.
_BLIND_LOG_STRIDE = 3.0  # A blind move's log stride is uniform within this distance of 0.
_MOST_CORRELATION = 0.5  # Particles that are less correlated with their starts have moved enough.
_MOST_UNMOVED = 0.02  # In tempering's last step, moves go on until at most this share is unmoved.
_FINAL_PATIENCE = 3  # The last step may take this multiple of the moves, as users see its result.
_SAMPLING_ERROR = 1.5  # A deviation's relative error is up to this times sqrt(width / particles).
# A stride is shortened to no less than this share, since copies of a few particles look narrow
# along most axes and must still spread.
_LEAST_SHORTENING_FACTOR = 0.2
_LEAST_VARIANCE = 1e-12  # Float32 noise cannot resolve a smaller variance.


class Population:
    """For each condition, particles that follow one of tempering's intermediate laws.

    That law's density is the normal one times ``exp(power * log_weight)`` where the violation is at
    most ``threshold``, and 0 elsewhere. Methods work in place, on the ``active`` conditions.
    """

    def __init__(
        self, weigh: Weigh, conditions: Tensor, start: Tensor, generator: torch.Generator
    ) -> None:
        self.weigh = weigh
        self.conditions = conditions
        self.generator = generator
        self.noise = start.clone()
        self.log_weight, self.violation = weigh_particles(weigh, start, conditions)
        self.power = torch.zeros(len(start), dtype=torch.float64)
        self.threshold = self.power + torch.inf
        self.stride = torch.ones(len(start))

    def keep(self, active: Tensor, survivors: Tensor) -> None:
        """Replace the particles by those with the indices ``survivors`` ``(active, particles)``."""
        for field in (self.noise, self.log_weight, self.violation):
            field[active] = field[active[:, None], survivors]

    def move(self, active: Tensor, moves: int) -> None:
        """Move the particles until they are little correlated with their starts.

        It takes at most ``moves`` rounds. At power 1, more follow while too many have not moved.
        """
        start = self.noise.clone()
        for done in range(1, _FINAL_PATIENCE * moves + 1):
            if not len(active):
                break
            rate = self._accept(active, *self._fitted_proposal(active))
            stride = self.stride[active] * (_TUNING_GAIN * (rate - _ACCEPTANCE)).exp()
            self.stride[active] = stride.clamp(*_STRIDE_LIMITS)
            self._accept(active, self._blind_proposal(self.noise[active]), 0.0)

            before = start[active]
            after = self.noise[active]
            unmoved = (before == after).all(2).float().mean(1)
            continues = (self.power[active] == 1) & (unmoved > _MOST_UNMOVED)
            if done < moves:
                continues |= _correlation(before, after) > _MOST_CORRELATION
            active = active[continues]

    def _accept(self, active: Tensor, proposal: Tensor, log_ratio: Tensor | float) -> Tensor:
        """Take one Metropolis step, and return each condition's rate of acceptance.

        ``log_ratio`` is the log of the Hastings ratio without the ratio of the weights.
        """
        log_weight, violation = weigh_particles(self.weigh, proposal, self.conditions[active])
        gain = self.power[active, None] * (log_weight - self.log_weight[active])
        accepted = self._uniform(gain.shape).log() < gain + log_ratio
        accepted &= violation <= self.threshold[active, None]
        self.noise[active] = proposal.where(accepted[..., None], self.noise[active])
        self.log_weight[active] = log_weight.where(accepted, self.log_weight[active])
        self.violation[active] = violation.where(accepted, self.violation[active])
        return accepted.float().mean(1)

    def _fitted_proposal(self, active: Tensor) -> tuple[Tensor, Tensor]:
        """Return a step within a fitted normal law, and the log of its Hastings ratio.

        Each half of the particles uses the law of the other half, so that no particle's move
        depends on where it is. Copies must therefore lie side by side, as ``resample`` leaves them.
        """
        halves = self.noise[active].double().unflatten(1, (2, -1))
        mean, axes, deviation, axis_ratios = _principal_axes(halves.flip(1))
        # At power 0 the target is a truncated normal law, whose tail a fitted law would propose too
        # seldom. The step then keeps the standard normal law, and is shortened along narrow axes.
        is_weighted = self.power[active, None, None, None] > 0
        centre = mean.where(is_weighted, 0)
        scales = (deviation * axis_ratios).where(is_weighted, 1)
        shortening = axis_ratios.clamp(_LEAST_SHORTENING_FACTOR, 1).where(~is_weighted, 1)
        scatter = self._normal(halves[..., :1].shape).exp()
        stride = self.stride[active, None, None, None] * scatter * shortening

        white = (halves - centre) @ axes / scales
        moved = self._step(white, stride)
        proposal = centre + (moved * scales) @ axes.mT
        log_ratio = (moved**2 - white**2 - proposal**2 + halves**2).sum(3) / 2
        return proposal.flatten(1, 2).to(self.noise), log_ratio.flatten(1)

    def _blind_proposal(self, particles: Tensor) -> Tensor:
        """Propose new positions for particles: a step in a random subset of their coordinates.

        The stride is log-uniform. ``_step`` caps it at 1, which draws those coordinates afresh.
        """
        conditions, size, width = particles.shape
        sparsity, length = self._uniform((2, conditions, size, 1))
        inclusion_probability = width**-sparsity  # It is log-uniform between 1 / width and 1.
        lots = self._uniform(particles.shape)
        # The coordinate with the smallest lot is always included, so that no subset is empty.
        is_included = (lots < inclusion_probability) | (lots == lots.amin(2, keepdim=True))
        stride = (_BLIND_LOG_STRIDE * (2 * length - 1)).exp()
        return self._step(particles, stride).where(is_included, particles)

    def _step(self, white: Tensor, stride: Tensor) -> Tensor:
        """Return a Crank-Nicolson step, which keeps the standard normal law."""
        stride = stride.clamp(max=1)
        return (1 - stride**2).sqrt() * white + stride * self._normal(white.shape)

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self.generator)


def _principal_axes(noise: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Describe particles ``(..., n, width)`` by a normal law.

    Returns:
        The mean ``(..., 1, width)``, the axes as the columns of ``(..., width, width)``, the
        typical deviation ``(..., 1, 1)``, and each axis's multiple of it ``(..., 1, width)``. A
        multiple that differs from 1 by no more than its sampling error is set to 1.
    """
    size, width = noise.shape[-2:]
    mean = noise.mean(-2, keepdim=True)
    centred = noise - mean
    variances, axes = torch.linalg.eigh(centred.mT @ centred / size)
    variances = variances.clamp(min=_LEAST_VARIANCE).unsqueeze(-2)
    deviation = variances.mean(-1, keepdim=True).sqrt()
    axis_ratios = variances.sqrt() / deviation
    is_significant = (axis_ratios - 1).abs() > _SAMPLING_ERROR * (width / size) ** 0.5
    return mean, axes, deviation, axis_ratios.where(is_significant, 1)


def _correlation(before: Tensor, after: Tensor) -> Tensor:
    """Return the greatest correlation of any column, for two sets ``(conditions, n, width)``."""
    first, second = (noise - noise.mean(1, keepdim=True) for noise in (before, after))
    return torch.cosine_similarity(first, second).amax(1)
