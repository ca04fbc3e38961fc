"""Draw normal noise in proportion to a weight, and check the result.

Importance sampling is tried first. Where it falls short, the weight is tempered: each condition
gets a population, cut into islands that resample alone. The spread between the islands then
measures the effective sample size, which weights alone would overstate.

Tensors are ``(conditions, islands, particles, ...)``, on the CPU.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from triflow.inference.importance import (
    Sample,
    Weigh,
    adapt,
    effective_size,
    resample,
    tempering,
    weigh_all,
)

_ISLANDS = 8
_PARTICLES = (192, 8192)  # of a condition: when there are many, and when there are few
_MOST_TEMPERED = 2048  # unless the draws are more
_PARTICLES_AT_ONCE = 2**16
# Times the particles, and whether they are tempered. Where weights come in spikes, as a sum in
# cents gives them, moves find little, and many plain draws do better.
_ATTEMPTS = ((1, True), (32, False), (4, True), (512, False), (16, True), (8192, False))
_MOST_PARTICLES = 2**21  # of one condition
_HOPELESS = 2**16  # if none of so many meets a condition, it is given up
# The log weight of each rule that a particle breaks. Tempering can then mend them one at a time.
BROKEN = -1e4
_MOST_TEMPERATURES = 40
_LEAST_EFFECTIVE = (16, 400)


class ConditioningError(ValueError):
    """No sample of good quality could be drawn for a condition."""


@dataclass(frozen=True)
class Demand:
    """What a sample must be.

    Attributes:
        each: The effective particles for each draw. With 4, next to none is repeated.
        strict: Whether a poor sample is an error. Otherwise any is taken that meets the condition.
        attempts: How many of the ever harder attempts are made.
        rivals: The number of conditions that share the time.
    """

    each: float
    strict: bool
    attempts: int = len(_ATTEMPTS)
    rivals: int = 1


DISTINCT = Demand(4, strict=True)  # rows that a user sees
FOR_STATISTICS = Demand(0.5, strict=True)
FOR_HOLES = Demand(4, strict=False, attempts=4)
ROUGH = Demand(0.5, strict=False, attempts=2)


def draw_noise(
    weigh: Weigh,
    conditions: Tensor,
    width: int,
    draws: int,
    generator: torch.Generator,
    demand: Demand = DISTINCT,
) -> Sample:
    """Noise ``(conditions, draws, width)``. A condition that goes badly is tried again, harder."""
    least = min(
        max(4 * _PARTICLES[1] // max(len(conditions), demand.rivals), _PARTICLES[0]), _PARTICLES[1]
    )
    size = max(least, math.ceil(min(1.5, 2 * demand.each) * draws))
    tempered = max(min(least, _MOST_TEMPERED), math.ceil(1.5 * draws))
    wanted, parts = max(demand.each * draws, least / 4), []
    for some in conditions.split(max(_PARTICLES_AT_ONCE // size, 1)):
        sample = adapt(weigh, some, (draws, width), size, wanted, generator)
        enough = wanted if demand.strict else wanted / 3
        poor = (sample.effective < enough) | (sample.log_evidence < BROKEN / 2)
        _improve(sample, poor, weigh, some, tempered, wanted, generator, demand, 0)
        parts.append(sample)
    return Sample(*map(torch.cat, zip(*parts, strict=True)))


def anneal(weigh: Weigh, width: int, size: int, generator: torch.Generator) -> Tensor:
    """One condition's particles, as far as tempering gets them. None is left if all weigh 0."""
    population = _Population(weigh, torch.arange(1), size, width, generator)
    population.draw(2, math.inf, moves=4)
    return population.noise[population.log_weights > -math.inf]


def _improve(
    sample: Sample,
    poor: Tensor,
    weigh: Weigh,
    conditions: Tensor,
    size: int,
    wanted: float,
    generator: torch.Generator,
    demand: Demand,
    attempt: int,
) -> None:
    """Draw the poor conditions again, in place."""
    (effort, tempered), (_, draws, width) = _ATTEMPTS[attempt], sample.noise.shape
    count = min(effort * size, max(_MOST_PARTICLES * 8 // max(width, 8), size))
    needed = min(max(draws // 20, _LEAST_EFFECTIVE[0]), _LEAST_EFFECTIVE[1]) if demand.strict else 1
    # Few at a time, so that a hopeless condition is reported before the others are worked on.
    for some in (
        poor.nonzero()[:, 0].split(max(_PARTICLES_AT_ONCE // count, 1)) if poor.any() else ()
    ):
        population = _Population(weigh, conditions[some], count, width, generator)
        own = population.draw(
            draws, wanted, round((6 if demand.strict else 2) * effort**0.5) * tempered
        )
        short = ~(own.effective >= needed)
        unmet = own.log_evidence.maximum(sample.log_evidence[some]) < BROKEN / 2
        hopeless = count >= _HOPELESS and bool(unmet.all())
        if short.any() and attempt + 1 < demand.attempts and not hopeless:
            _improve(
                own, short, weigh, conditions[some], size, wanted, generator, demand, attempt + 1
            )
        elif short.any() and demand.strict:
            raise ConditioningError(
                f"the condition is impossible or too unlikely: {count:,} particles gave an "
                f"effective sample size of {own.effective[short][0]:.0f}, and {needed} are needed. "
                "Check its values and units, or fit with the given columns first in order, which "
                "is exact"
            )
        better = own.log_evidence > sample.log_evidence[some] + BROKEN / 2
        for whole, part in zip(sample, own, strict=True):
            whole[some[better]] = part[better]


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

    def draw(self, draws: int, wanted: float, moves: int) -> Sample:
        """With no moves, or where ``wanted`` particles are effective, there is no tempering."""
        plain, best = self.log_weights.flatten(1).softmax(1), self.log_weights.flatten(1).amax(1)
        tempered = ~(effective_size(plain) >= wanted) | (best < BROKEN / 2)
        tempered &= (best > -math.inf) & bool(moves)
        which = tempered.nonzero()[:, 0]
        earlier = [torch.full_like(best, -math.inf)] * 3
        for _ in range(_MOST_TEMPERATURES):
            if not len(which):
                break
            self._heat(which)
            self._move(which, moves)
            earlier.append(best := self.log_weights.flatten(1).amax(1))
            # A gap to a range that has stopped closing will not close.
            stalled = (best < 1.01 * BROKEN) & (best - earlier[-4] < 0.02 * (BROKEN - best))
            which = which[(self.power[which, 0, 0] < 1) & ~stalled[which]]
        left = ((1 - self.power) * self.log_weights).nan_to_num(-math.inf, None, -math.inf)
        log_weights = (self.log_masses[..., None] + left).flatten(1)
        weights = log_weights.softmax(1).nan_to_num(0)
        places = resample(weights, draws, self.generator)
        places = places[:, torch.randperm(draws, generator=self.generator)]
        noise = self.noise.flatten(1, 2).take_along_dim(places[..., None], dim=1)

        shares = self.log_masses.softmax(1).nan_to_num(1 / _ISLANDS)
        reached = effective_size(weights)
        reached = self._effective_size(shares, noise).minimum(reached).where(tempered, reached)
        reached *= self.log_weights.flatten(1).gather(1, places).amin(1) > BROKEN / 2
        return Sample(noise, reached, log_weights.logsumexp(1) - math.log(weights.shape[1]))

    def _heat(self, which: Tensor) -> None:
        """Raise the weights' power as far as keeps half of the sample effective, and resample."""
        log_weights, power = self.log_weights[which], self.power[which]
        alive = (log_weights > -math.inf).sum((1, 2))
        step = tempering(log_weights.flatten(1), 1 - power.flatten(), alive / 2)[:, None, None]
        self.power[which] = (power + step).where(step < 1 - power, 1)
        self.log_masses[which] += (step * log_weights).logsumexp(2) - math.log(log_weights.shape[2])
        weights = (step * log_weights).softmax(2).nan_to_num(1 / log_weights.shape[2])
        places = resample(weights, weights.shape[2], self.generator)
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

    def _weigh(self, noise: Tensor, which: Tensor) -> Tensor:
        return weigh_all(self.weigh, noise, self.conditions[which])

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self.generator)
