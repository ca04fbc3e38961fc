"""What the layers learn from."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from triflow.adversarial import stage_game
from triflow.columns.laws import Conditionals
from triflow.flow.layers import Layers
from triflow.training import recipe
from triflow.training.feed import Batch
from triflow.training.optimizer import Learner


def _jittered(layers: Layers, rows: float, batch: Batch, noise: torch.Generator) -> Conditionals:
    """The layers' laws, with Gaussian dropout."""
    strength = recipe.DROPOUT * min(
        recipe.DROPOUT_ROWS * (batch.x.shape[1] + batch.context.shape[1]) / rows, 1
    )

    def jitter(hidden: Tensor) -> Tensor:
        # The stages share the noise, which costs far less than a draw for each.
        return hidden * hidden.new_empty(hidden.shape[1:]).normal_(1, strength, generator=noise)

    return layers(batch.inputs, batch.anchors, jitter=jitter)


class Likelihood:
    """The generator maximises the likelihood of the real rows."""

    def __init__(self, layers: Layers, rows: float) -> None:
        self.rows, self.generator = rows, Learner(layers, rows)
        self.learners = [self.generator]

    def losses(self, batch: Batch, noise: torch.Generator) -> list[Tensor]:
        """The loss ``(stages,)`` of each learner."""
        laws = _jittered(self.generator.layers, self.rows, batch, noise)
        return [-laws.log_densities(batch.points[None])[0].mean(-1)]


class StageGames:
    """Each layer plays against a critic layer, on real and fake values that share a real prefix.

    Unless ``hybrid`` is set the generator has no prior and no likelihood term: the discriminator
    is all that moves it.
    """

    def __init__(self, layers: Layers, rows: float, hybrid: bool = False) -> None:
        self.rows, self.hybrid = rows, hybrid
        self.critic = Learner(copy.deepcopy(layers), rows)
        self.generator = (
            Learner(layers, rows)
            if hybrid
            else Learner(layers, None, recipe.GENERATOR_PACE, self.critic)
        )
        self.learners = [self.generator, self.critic]

    def losses(self, batch: Batch, noise: torch.Generator) -> list[Tensor]:
        """The loss ``(stages,)`` of each learner."""
        laws = self.generator.layers(batch.inputs, batch.anchors)
        fakes = [laws.fakes(noise) for _ in range(recipe.FAKES_A_ROW)]
        values = torch.stack([batch.points[..., : fakes[0].shape[-1]], *fakes])
        generator_density = laws.log_densities(values)

        # Both of the critic's terms are least at the true density, and together they are steadier.
        critic_density = _jittered(self.critic.layers, self.rows, batch, noise).log_densities(
            values
        )
        logit = stage_game.discriminator_logit(critic_density, generator_density)
        critic_loss = stage_game.discriminator_loss(logit) - critic_density[0].mean(-1)

        # Against the live critic the generator would learn its jitter too, as a blur.
        with torch.no_grad():
            steady_density = self.critic.averaged(batch.inputs, batch.anchors).log_densities(values)
            logit = stage_game.discriminator_logit(steady_density, generator_density)
        generator_loss = stage_game.generator_loss(logit, generator_density)
        if self.hybrid:
            # Near the optimum the Jensen-Shannon divergence is a quarter of Kullback-Leibler's.
            generator_loss = 4 * generator_loss - generator_density[0].mean(-1)
        return [generator_loss, critic_loss]


Objective = Likelihood | StageGames

OBJECTIVES: dict[str, Callable[[Layers, float], Objective]] = {
    "adversarial": StageGames,
    "likelihood": Likelihood,
    "hybrid": partial(StageGames, hybrid=True),
}
