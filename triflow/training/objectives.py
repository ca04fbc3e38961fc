"""What the layers learn from."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from triflow import adversarial
from triflow.flow.layers import Layers
from triflow.training.optimizer import Learner


class Likelihood:
    """The generator maximises the likelihood of the real rows."""

    def __init__(self, layers: Layers, prior_strength: float) -> None:
        self.generator = Learner(layers, prior_strength)
        self.learners = [self.generator]

    def losses(self, inputs: Tensor, real: Tensor, noise: torch.Generator) -> list[Tensor]:
        """The loss ``(stages,)`` of each learner."""
        return [-self.generator.layers(inputs).log_density(real).mean(-1)]


class StageGames:
    """Each layer plays against a critic layer, on real and fake values that share a real prefix."""

    def __init__(self, layers: Layers, prior_strength: float, hybrid: bool = False) -> None:
        self.hybrid = hybrid
        self.critic = Learner(copy.deepcopy(layers), prior_strength)
        self.generator = Learner(layers, prior_strength if hybrid else 0.0)
        self.learners = [self.generator, self.critic]

    def losses(self, inputs: Tensor, real: Tensor, noise: torch.Generator) -> list[Tensor]:
        """The loss ``(stages,)`` of each learner."""
        laws = self.generator.layers(inputs)
        values = torch.stack([real, laws.sample(noise)])
        generator_density = laws.log_density(values)
        critic_density = self.critic.layers(inputs).log_density(values)
        logit = adversarial.discriminator_logit(critic_density, generator_density)
        # Both of the critic's terms are least at the true density, and together they are steadier.
        critic_loss = 2 * adversarial.discriminator_loss(logit) - critic_density[0].mean(-1)
        # Near the optimum the divergence is a quarter of the likelihood's excess.
        generator_loss = adversarial.generator_loss(logit, generator_density)
        if self.hybrid:
            generator_loss = 4 * generator_loss - generator_density[0].mean(-1)
        return [generator_loss, critic_loss]


Objective = Likelihood | StageGames

OBJECTIVES: dict[str, Callable[[Layers, float], Objective]] = {
    "adversarial": StageGames,
    "likelihood": Likelihood,
    "hybrid": partial(StageGames, hybrid=True),
}
