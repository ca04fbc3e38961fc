"""Draw normal noise in proportion to a weight, by tempering: resample, move, and check the result.

Each condition gets a population, cut into islands that resample alone. The spread between the
islands then measures the effective sample size, which weights alone would overstate.

Tensors are ``(conditions, islands, particles, ...)``, on the CPU.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# (noise (n, k), the condition of each row (n,)) -> log weights (n,)
Weigh = Callable[[Tensor, Tensor], Tensor]

_ISLANDS = 8
_PARTICLES = (256, 4096)  # for one draw: when there are many conditions, and when there are few
_PARTICLES_AT_ONCE = 2**16
# Times the particles, and whether they are tempered. Where weights come in spikes, as a sum in
# cents gives them, moves find little, and many plain draws do better.
_ATTEMPTS = ((1, True), (32, False), (4, True), (512, False), (16, True), (8192, False))
_MOST_PARTICLES = 2**21  # of one condition
# The log weight of each rule that a particle breaks. Tempering can then mend them one at a time.
BROKEN = -1e4
_MOST_TEMPERATURES = 40
_LEAST_EFFECTIVE = (16, 400)


class ConditioningError(ValueError):
    """No sample of good quality could be drawn for a condition."""


def draw_noise(
    weigh: Weigh, conditions: Tensor, width: int, draws: int, generator: torch.Generator
) -> Tensor:
    """``(conditions, draws, width)``. A condition that goes badly is tried again, harder."""
    noise = torch.empty(len(conditions), draws, width)
    least = min(max(2 * _PARTICLES[1] // len(conditions), _PARTICLES[0]), _PARTICLES[1])
    size = max(least, math.ceil(1.5 * draws))
    for some in torch.arange(len(conditions)).split(max(_PARTICLES_AT_ONCE // size, 1)):
        noise[some] = _draw(weigh, conditions[some], width, draws, size, generator, _ATTEMPTS)
    return noise


def _draw(
    weigh: Weigh,
    conditions: Tensor,
    width: int,
    draws: int,
    size: int,
    generator: torch.Generator,
    attempts: tuple[tuple[int, bool], ...],
) -> Tensor:
    (effort, tempered), *later = attempts
    count = min(effort * size, max(_MOST_PARTICLES * 8 // max(width, 8), size))
    population = _Population(weigh, conditions, count, width, generator)
    noise, effective = population.draw(draws, moves=round(6 * effort**0.5) * tempered)
    needed = min(max(draws // 20, _LEAST_EFFECTIVE[0]), _LEAST_EFFECTIVE[1])
    poor = (~(effective >= needed)).nonzero()[:, 0]
    if len(poor) and not later:
        raise ConditioningError(
            f"the condition is too unlikely under the model: {count:,} particles gave an "
            f"effective sample size of {effective[poor[0]]:.0f}, and {needed} are needed. Check "
            "its values and units, or fit with the given columns first in order, which is exact"
        )
    # Few at a time, so that a hopeless condition is reported before the others are worked on.
    for some in poor.split(max(_PARTICLES_AT_ONCE // (later[0][0] * size), 1)) if len(poor) else ():
        noise[some] = _draw(weigh, conditions[some], width, draws, size, generator, tuple(later))
    return noise


class _Population:
    def __init__(
        self, weigh: Weigh, conditions: Tensor, size: int, width: int, generator: torch.Generator
    ) -> None:
        self.weigh, self.conditions, self.generator = weigh, conditions, generator
        count = len(conditions)
        self.noise = self._normal((count, _ISLANDS, math.ceil(size / _ISLANDS), width))
        self.log_weights = self._weigh(self.noise, torch.arange(count))
        self.log_masses = torch.zeros(count, _ISLANDS, dtype=torch.float64)
        self.power = torch.zeros(count, 1, 1, dtype=torch.float64)
        self.stride = torch.ones(count, 1, 1, 1)

    def draw(self, draws: int, moves: int) -> tuple[Tensor, Tensor]:
        """Each condition's draws, and the effective size behind them. No moves, no tempering."""
        weights = self.log_weights.flatten(1).softmax(1)
        effective = 1 / weights.square().sum(1)
        # Where the weights are even enough, resampling alone repeats almost nothing.
        tempered = ~(effective >= max(4 * draws, 3 * _LEAST_EFFECTIVE[0]))
        best = self.log_weights.flatten(1).amax(1)
        tempered |= best < BROKEN / 2
        which = (tempered & (best > -math.inf) & bool(moves)).nonzero()[:, 0]
        for _ in range(_MOST_TEMPERATURES):
            if not len(which):
                break
            self._heat(which)
            self._move(which, moves)
            which = which[self.power[which, 0, 0] < 1]
        shares = self.log_masses.softmax(1).nan_to_num(1 / _ISLANDS)
        even = shares.repeat_interleave(self.noise.shape[2], dim=1) / self.noise.shape[2]
        places = self._resample(even.where(tempered[:, None], weights), draws)
        places = places[:, torch.randperm(draws, generator=self.generator)]
        noise = self.noise.flatten(1, 2).take_along_dim(places[..., None], dim=1)

        reached = self._effective_size(shares, noise) * (self.power[:, 0, 0] == 1)
        reached *= self.log_weights.flatten(1).gather(1, places).amin(1) > BROKEN / 2
        return noise, reached.where(tempered, effective)

    def _heat(self, which: Tensor) -> None:
        """Raise the weights' power as far as keeps half of the sample effective, and resample."""
        log_weights, power = self.log_weights[which], self.power[which]
        alive = (log_weights > -math.inf).sum((1, 2))

        def keeps_half(step: Tensor) -> Tensor:
            weights = (step * log_weights).flatten(1).softmax(1)
            return (weights.square().sum(1) * alive <= 2)[:, None, None]

        step, ratio = 1 - power, 2.0**16
        whole = keeps_half(step)
        for _ in range(10):  # bisection of the step's logarithm
            step = (step * ratio).where(keeps_half(step), step / ratio).minimum(1 - power)
            ratio **= 0.5
        step = (1 - power).where(whole, step)
        self.power[which] = (power + step).where(step < 1 - power, 1)
        self.log_masses[which] += (step * log_weights).logsumexp(2)
        weights = (step * log_weights).softmax(2).nan_to_num(1 / log_weights.shape[2])
        places = self._resample(weights, weights.shape[2])
        self.noise[which] = self.noise[which].take_along_dim(places[..., None], dim=2)
        self.log_weights[which] = log_weights.gather(2, places)

    def _move(self, which: Tensor, rounds: int) -> None:
        """Metropolis steps, until the particles have left their starts behind."""
        start, last = self.noise[which], self.power[which, 0, 0] == 1
        unmoved = torch.ones(start.shape[:3], dtype=torch.bool)
        for done in range(1, 3 * rounds + 1):
            unmoved &= ~self._step(which, *self._fitted_proposal(which), adapt=True)
            unmoved &= ~self._step(which, *self._blind_proposal(which), adapt=False)
            now, before = (x - x.mean(2, keepdim=True) for x in (self.noise[which], start))
            memory = torch.cosine_similarity(now.flatten(1, 2), before.flatten(1, 2)).amax(1)
            stuck = unmoved.float().mean((1, 2)) > torch.where(last, 0.02, 0.2)
            going = ((memory > 0.5) & (done < rounds)) | (stuck & (last | (done < rounds)))
            which, start, last, unmoved = (x[going] for x in (which, start, last, unmoved))
            if not len(which):
                break

    def _step(self, which: Tensor, proposal: Tensor, log_ratio: Tensor, adapt: bool) -> Tensor:
        new, old = self._weigh(proposal, which), self.log_weights[which]
        chance = (log_ratio + self.power[which] * (new - old)).exp()
        taken = self._uniform(old.shape) < chance
        self.noise[which] = proposal.where(taken[..., None], self.noise[which])
        self.log_weights[which] = new.where(taken, old)
        if adapt:
            rate = taken.float().mean((1, 2)).view(-1, 1, 1, 1)
            self.stride[which] = (self.stride[which] * (3 * (rate - 0.35)).exp()).clamp(1e-4, 4)
        return taken

    def _fitted_proposal(self, which: Tensor) -> tuple[Tensor, Tensor]:
        """A Crank-Nicolson step within a normal law fitted to the other half of the islands."""
        noise = self.noise[which]
        halves = noise.view(len(noise), 2, -1, noise.shape[3])
        others = halves.flip(1).double()
        mean = others.mean(2, keepdim=True)
        variances, axes = torch.linalg.eigh((others - mean).mT @ (others - mean) / others.shape[2])
        # A variance that chance could explain is taken to be the prior's.
        chance = 1.5 * math.sqrt(others.shape[3] / others.shape[2])
        deviations = variances.clamp(min=1e-12).sqrt()[:, :, None]
        deviations = deviations.where((deviations - 1).abs() > chance, 1)
        white = (halves - mean) @ axes / deviations
        strides = (self.stride[which] * self._normal((*white.shape[:3], 1)).exp()).clamp(max=1)
        moved = (1 - strides**2).sqrt() * white + strides * self._normal(white.shape)
        proposal = (mean + moved * deviations @ axes.mT).float()
        squares = (moved**2 - white**2 - proposal**2 + halves**2).sum(3)
        return proposal.view_as(noise), 0.5 * squares.view(noise.shape[:3])

    def _blind_proposal(self, which: Tensor) -> tuple[Tensor, Tensor]:
        """A step that keeps the prior, in a random part of the columns. It can change mode."""
        noise = self.noise[which]
        part, length = self._uniform((2, *noise.shape[:3], 1))
        chosen = self._uniform(noise.shape) * noise.shape[3] ** part
        strides = (3 - 6 * length).exp().clamp(max=1) * (chosen <= chosen.amin(3, True).clamp(1))
        proposal = (1 - strides**2).sqrt() * noise + strides * self._normal(noise.shape)
        return proposal, torch.zeros(noise.shape[:3])

    def _effective_size(self, shares: Tensor, drawn: Tensor) -> Tensor:
        """The least that the islands' weights, their means and the repeated draws allow."""
        noise, shares = self.noise.double(), shares[..., None]
        means = noise.mean(2)
        gaps = (means - (shares * means).sum(1, keepdim=True)).square()
        islands = 1 / shares.square().sum(1)
        variance = (shares * (noise.var(2) + gaps)).sum(1)
        by_means = variance / (shares.square() * gaps).sum(1) * (1 - 1 / islands)
        size = by_means.minimum(islands * noise.shape[2]).amin(1)
        repeats = (drawn.double().sum(2).sort().values.diff() == 0).sum(1)
        poor = (islands[:, 0] < 2.5) | (repeats > 0.05 * drawn.shape[1] + 0.5)
        return size.where(~poor, islands[:, 0]).nan_to_num(0)

    def _resample(self, weights: Tensor, count: int) -> Tensor:
        ticks = (torch.arange(count) + self._uniform((*weights.shape[:-1], 1)).double()) / count
        totals = weights.cumsum(-1)
        return torch.searchsorted(totals, ticks * totals[..., -1:], right=True)

    def _weigh(self, noise: Tensor, which: Tensor) -> Tensor:
        conditions = self.conditions[which].repeat_interleave(noise[0, ..., 0].numel())
        log_weights = self.weigh(noise.flatten(0, 2), conditions).cpu().double()
        return log_weights.nan_to_num(-math.inf, -math.inf, -math.inf).view(noise.shape[:3])

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self.generator)
