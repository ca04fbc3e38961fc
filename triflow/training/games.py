"""The steps of a game, by torch's operations."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.adversarial import stage_game
from triflow.cdfs.functions import Noise
from triflow.columns.laws import Conditionals
from triflow.flow.layers import Layers
from triflow.training.feed import Batch, Batches
from triflow.training.optimizer import Average, Learner, ModuleLearner

_CRITICS_OWN, _CRITICS_FOR_GENERATOR, _GENERATORS_OWN = range(3)  # a step's pairs of draws
_JITTER_ROWS = 256  # as in the kernels


class StepNoise(NamedTuple):
    """The noise of some steps, which all stages share.

    Attributes:
        draws: ``(steps, 3, 2, n)``: the picks and the log-odds of each pair of draws.
        jitter: Normal numbers ``(hidden units, 256)`` for dropout. Rows come in random order, so
            every run of 256 rows can use the same.
    """

    draws: Tensor
    jitter: Tensor
    generator: torch.Generator

    def fakes(self, laws: Conditionals, step: int, pair: int) -> list[Tensor]:
        """Two draws that mirror each other within one component.

        A single draw from a narrow component would pull on its location with great force, in a
        random direction. The pulls of such a pair all but cancel.
        """
        picks, log_odds = self.draws[step, pair]
        return [laws.fakes(Noise(picks, own, self.generator)) for own in (log_odds, -log_odds)]


class Game(ABC):
    """Learners that take their steps together.

    Attributes:
        penalty: Added to the first learner's loss.
    """

    learners: Sequence[Learner | ModuleLearner]
    penalty: Callable[[], Tensor] | None = None

    @abstractmethod
    def losses(self, batch: Batch, noise: StepNoise, step: int) -> list[Tensor]:
        """The loss of each learner, for each stage unless they are tied."""

    def draw_noise(self, steps: int, size: int, generator: torch.Generator) -> StepNoise:
        return StepNoise(torch.empty(0), torch.empty(0), generator)

    def play(self, batches: Batches, rates: Tensor, noise: StepNoise) -> Tensor:
        """A step on each batch, at rates ``(steps, stages, 1)``; gives the first learner's loss."""
        summed = rates.new_zeros(rates.shape[1])
        for step, own_rates in enumerate(rates):
            losses = self.losses(batches.batch(step), noise, step)
            totals = [loss.sum() for loss in losses]
            if self.penalty:
                totals[0] = totals[0] + self.penalty()
            for total, learner in zip(totals, self.learners, strict=True):
                total.backward(inputs=learner.parameters(), retain_graph=True)
            for learner in self.learners:
                learner.step(own_rates)
            summed += losses[0].detach()
        for learner in self.learners:
            if isinstance(learner, Learner):
                learner.flush_tiny_values()
        return summed


class Player(NamedTuple):
    """One side of a stage game, and what it learns from. With no loss it stands still.

    Attributes:
        layers: A ``Learner``, if it learns.
        game: The weight of its side of the game.
        likelihood: That of the real rows' negative log-likelihood.
        dropout: The standard deviation of the factors on its hidden units.
    """

    layers: Average
    game: float = 0.0
    likelihood: float = 0.0
    dropout: float = 0.0

    @property
    def learner(self) -> Learner | None:
        learns = self.game or self.likelihood
        return self.layers if learns and isinstance(self.layers, Learner) else None

    def run(self, batch: Batch, noise: StepNoise) -> tuple[Layers, Tensor]:
        """The layers that play, and their networks' outputs."""
        layers = self.learner.layers if self.learner else self.layers.averaged
        rows = torch.arange(len(batch.x), device=batch.x.device) % _JITTER_ROWS
        jitter = 1 + self.dropout * noise.jitter[:, rows] if self.dropout else None
        return layers, layers.networks(batch.inputs, jitter=jitter)

    def likelihood_loss(self, laws: Conditionals, batch: Batch) -> Tensor:
        if not self.likelihood:
            return batch.points.new_zeros(())
        return -self.likelihood * laws.log_density(batch.points).mean(-1)


@dataclass
class StageGame(Game):
    """Each layer of a generator against a committee of critic layers, which may be one or none.

    Attributes:
        stages: The flow's stage that each of the generator's layers is.
        seats: ``(committee, stages)``: the layer of the critics that each one is, or -1 for one
            that has stopped. They are listed critic by critic.
    """

    stages: Tensor
    generator: Player
    critics: Player | None = None
    seats: Tensor = torch.zeros(0, 0, dtype=torch.int64, device="cpu")

    def __post_init__(self) -> None:
        self.folds, self.places = (self.seats >= 0).nonzero().T.to(self.stages.device)
        self.listed = self.places.tolist()
        players = self.generator, self.critics
        self.learners: list[Learner] = [own.learner for own in players if own and own.learner]

    def draw_noise(self, steps: int, size: int, generator: torch.Generator) -> StepNoise:
        networks = self.generator.layers.averaged.networks
        noise = Noise.fresh((steps, 3, size), networks.biases[0], generator)
        jitter = noise.picks.new_empty(sum(networks.shape[1:-1]), _JITTER_ROWS)
        return StepNoise(torch.stack(noise[:2], 2), jitter.normal_(generator=generator), generator)

    def losses(self, batch: Batch, noise: StepNoise, step: int) -> list[Tensor]:
        """D takes the critics' moving averages.

        With its own density, a critic that had overshot would see D near 1, where real values no
        longer pull it back.
        """
        generator, critics, losses = self.generator, self.critics, []
        own = batch.of_stages(self.stages)
        with torch.set_grad_enabled(generator.learner is not None):
            layers, outputs = generator.run(own, noise)
        laws = layers.conditionals(outputs, range(len(outputs)), own.anchors)
        if not critics:
            return [generator.likelihood_loss(laws, own)]
        seated = own.of_stages(self.places)
        with torch.no_grad():
            steady = critics.layers.averaged(seated.inputs, seated.anchors)
        if generator.learner:
            loss = self._generators_loss(laws, steady, noise, step)
            losses.append(generator.game * loss + generator.likelihood_loss(laws, own))
        if critics.learner:
            opponent = layers.conditionals(
                outputs.detach()[self.places], self.listed, seated.anchors
            )
            layers, outputs = critics.run(seated, noise)
            laws = layers.conditionals(outputs, range(len(outputs)), seated.anchors)
            values = _stacked(seated.points, *noise.fakes(laws, step, _CRITICS_OWN))
            logit = stage_game.discriminator_logit(
                steady.log_density(values), opponent.log_density(values)
            )
            seen = batch.folds != self.folds[:, None] if len(self.seats) > 1 else 1.0
            loss = stage_game.discriminator_loss(logit, laws.log_density(values), seen)
            losses.append(critics.game * loss + critics.likelihood_loss(laws, seated))
        return losses

    def _generators_loss(
        self, laws: Conditionals, steady: Conditionals, noise: StepNoise, step: int
    ) -> Tensor:
        """The discriminator has the critics' mean density. The rows draw from each in turn."""
        committee = len(self.seats)
        rows = torch.arange(noise.draws.shape[-1], device=noise.draws.device)
        turns = (rows + self.learners[0].steps) % committee
        theirs = [
            draws.unflatten(0, (committee, -1))[turns, :, rows].transpose(0, 1)
            for draws in noise.fakes(steady, step, _CRITICS_FOR_GENERATOR)
        ]
        values = _stacked(*theirs, *noise.fakes(laws, step, _GENERATORS_OWN))
        each = steady.log_density(values.repeat(1, committee, 1, 1)).unflatten(1, (committee, -1))
        density = laws.log_density(values)
        logit = stage_game.discriminator_logit(each.logsumexp(1) - math.log(committee), density)
        return stage_game.generator_loss(logit, density)


def _stacked(*points: Tensor) -> Tensor:
    """Real points are padded to the flow's longest, and draws are not."""
    width = min(own.shape[-1] for own in points)
    return torch.stack([own[..., :width] for own in points])
