"""What the layers learn from."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triflow.adversarial import stage_game
from triflow.columns.laws import Conditionals
from triflow.flow.layers import Layers
from triflow.training import recipe
from triflow.training.feed import Batch
from triflow.training.optimizer import Learner, ModuleLearner


def jittered(layers: Layers, scarcity: float, batch: Batch, noise: torch.Generator) -> Conditionals:
    """The layers' laws, with Gaussian dropout."""
    strength = recipe.DROPOUT * scarcity

    def jitter(hidden: Tensor) -> Tensor:
        # The stages share the noise, which costs far less than a draw for each.
        return hidden * hidden.new_empty(hidden.shape[1:]).normal_(1, strength, generator=noise)

    return layers(batch.inputs, batch.anchors, jitter=jitter)


def stacked(*points: Tensor) -> Tensor:
    """Real points are padded to the flow's longest, and draws are not."""
    width = min(own.shape[-1] for own in points)
    return torch.stack([own[..., :width] for own in points])


def critics_loss(
    critic: Conditionals,
    steady: Conditionals,
    generator: Conditionals,
    real: Tensor,
    weights: Tensor | float,
    noise: torch.Generator,
) -> Tensor:
    """The critics' side of the game, on these real points.

    D takes ``steady``, their moving average. With its own density, a critic that had overshot would
    see D near 1, where real values no longer pull it back.
    """
    values = stacked(real, critic.fakes(noise))
    density = critic.log_densities(values)
    logit = stage_game.discriminator_logit(
        steady.log_densities(values), generator.log_densities(values)
    )
    return stage_game.discriminator_loss(logit, density, recipe.CRITIC_GAIN * weights)


def generators_loss(generator: Conditionals, values: Tensor, critic_density: Tensor) -> Tensor:
    """The generator's side, on as many draws from the critic as from itself."""
    density = generator.log_densities(values)
    return stage_game.generator_loss(
        stage_game.discriminator_logit(critic_density, density), density
    )


def _likelihood_loss(laws: Conditionals, batch: Batch) -> Tensor:
    return -laws.log_densities(batch.points[None])[0].mean(-1)


class Objective(ABC):
    """Learners that take their steps together. The generator is the first."""

    generator: Learner
    learners: Sequence[Learner | ModuleLearner]
    stopping_rule = recipe.ALONE

    @abstractmethod
    def losses(self, batch: Batch, noise: torch.Generator) -> list[Tensor]:
        """The loss of each learner, for each stage unless they are tied."""

    def prepare(
        self, real: Iterator[Batch], steps: range, noise: torch.Generator
    ) -> Iterator[Batch]:
        """The batches of these steps."""
        return real

    def keep(self, stages: Tensor) -> None:
        """Drop the stages that this mask leaves out."""
        for learner in self.learners:
            if isinstance(learner, Learner):
                learner.keep(stages)

    def state_dict(self) -> dict[str, Any]:
        return {"learners": [learner.state_dict() for learner in self.learners]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for learner, saved in zip(self.learners, state["learners"], strict=True):
            learner.load_state_dict(saved)


class Likelihood(Objective):
    """The generator maximises the likelihood of the real rows."""

    def __init__(self, layers: Layers, rows: float, scarcity: float) -> None:
        self.scarcity, self.generator = scarcity, Learner(layers, rows, recipe.stride(scarcity))
        self.learners = [self.generator]

    def losses(self, batch: Batch, noise: torch.Generator) -> list[Tensor]:
        laws = jittered(self.generator.layers, self.scarcity, batch, noise)
        return [_likelihood_loss(laws, batch)]


class StageGames(Objective):
    """Each layer plays against one critic layer, on real prefixes.

    Both learn from the game alone, and only the critic has a prior. With ``hybrid``, both have a
    prior and maximise the likelihood too.
    """

    def __init__(self, layers: Layers, rows: float, scarcity: float, hybrid: bool = False) -> None:
        self.scarcity, self.hybrid, stride = scarcity, hybrid, recipe.stride(scarcity)
        self.critic = Learner(copy.deepcopy(layers), rows, stride)
        self.generator = (
            Learner(layers, rows, stride)
            if hybrid
            else Learner(
                layers,
                None,
                min(stride, recipe.GENERATOR_STRIDE),
                recipe.GENERATOR_PACE,
                self.critic,
            )
        )
        self.learners = [self.generator, self.critic]

    def losses(self, batch: Batch, noise: torch.Generator) -> list[Tensor]:
        generator = self.generator.layers(batch.inputs, batch.anchors)
        critic = jittered(self.critic.layers, self.scarcity, batch, noise)
        # Each plays against the other's moving average, or it would learn that one's noise.
        with torch.no_grad():
            steady = self.critic.averaged(batch.inputs, batch.anchors)
            opponent = self.generator.averaged(batch.inputs, batch.anchors)
            played = stacked(steady.fakes(noise), generator.fakes(noise))
            steady_density = steady.log_densities(played)
        critic_loss = critics_loss(critic, steady, opponent, batch.points, 1.0, noise)
        generator_loss = generators_loss(generator, played, steady_density)
        if not self.hybrid:
            return [generator_loss, critic_loss]
        # Near the optimum the Jensen-Shannon divergence is a quarter of Kullback-Leibler's.
        return [
            4 * generator_loss + _likelihood_loss(generator, batch),
            (critic_loss + _likelihood_loss(critic, batch)) / 2,
        ]


OBJECTIVES: dict[str, Callable[[Layers, float, float], Objective]] = {
    "adversarial": StageGames,
    "likelihood": Likelihood,
    "hybrid": partial(StageGames, hybrid=True),
}
