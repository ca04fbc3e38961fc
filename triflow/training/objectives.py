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
from triflow.training.optimizer import Learner, feature_lengths


def jittered(layers: Layers, rows: float, batch: Batch, noise: torch.Generator) -> Conditionals:
    """The layers' laws, with Gaussian dropout."""
    strength = recipe.DROPOUT * min(
        recipe.DROPOUT_ROWS * (batch.x.shape[1] + batch.context.shape[1]) / rows, 1
    )

    def jitter(hidden: Tensor) -> Tensor:
        # The stages share the noise, which costs far less than a draw for each.
        return hidden * hidden.new_empty(hidden.shape[1:]).normal_(1, strength, generator=noise)

    return layers(batch.inputs, batch.anchors, jitter=jitter)


def stacked(*points: Tensor) -> Tensor:
    """Real points are padded to the flow's longest, and draws are not."""
    width = min(own.shape[-1] for own in points)
    return torch.stack([own[..., :width] for own in points])


class Likelihood:
    """The generator maximises the likelihood of the real rows."""

    def __init__(self, layers: Layers, rows: float) -> None:
        self.rows, self.generator = rows, Learner(layers, rows)
        self.learners = [self.generator]

    def losses(self, batch: Batch, noise: torch.Generator) -> list[Tensor]:
        """The loss ``(stages,)`` of each learner."""
        laws = jittered(self.generator.layers, self.rows, batch, noise)
        return [-laws.log_densities(batch.points[None])[0].mean(-1)]


class StageGames:
    """Each layer plays against one critic layer, on real prefixes.

    Both learn from the game alone, and only the critic has a prior. With ``hybrid``, both have a
    prior and maximise the likelihood too.
    """

    def __init__(self, layers: Layers, rows: float, hybrid: bool = False) -> None:
        self.rows, self.hybrid = rows, hybrid
        self.critic = Learner(copy.deepcopy(layers), rows)
        self.generator = (
            Learner(layers, rows)
            if hybrid
            else Learner(layers, None, recipe.GENERATOR_PACE, self._feature_lengths if recipe.G1 else None)
        )
        self.learners = [self.generator, self.critic]

    def losses(self, batch: Batch, noise: torch.Generator) -> list[Tensor]:
        """The loss ``(stages,)`` of each learner."""
        generator = self.generator.layers(batch.inputs, batch.anchors)
        critic = jittered(self.critic.layers, self.rows, batch, noise)
        # Against the live critic the generator would learn its jitter too, as a blur.
        with torch.no_grad():
            steady = self.critic.averaged(batch.inputs, batch.anchors)
            judged = stacked(batch.points, critic.fakes(noise))
            played = stacked(steady.fakes(noise), generator.fakes(noise))
            steady_density = steady.log_densities(played)
            opposed = (self.generator.averaged(batch.inputs, batch.anchors) if recipe.AG else generator).log_densities(judged)

        density = critic.log_densities(judged)
        logit = stage_game.discriminator_logit(steady.log_densities(judged) if recipe.AC else density, opposed)
        critic_loss = stage_game.discriminator_loss(logit, density, recipe.CRITIC_GAIN)

        own_density = generator.log_densities(played)
        logit = stage_game.discriminator_logit(steady_density, own_density)
        generator_loss = stage_game.generator_loss(logit, own_density)
        if not self.hybrid:
            return [generator_loss, critic_loss]
        # Near the optimum the Jensen-Shannon divergence is a quarter of Kullback-Leibler's.
        return [
            4 * generator_loss - generator.log_densities(judged[:1])[0].mean(-1),
            (critic_loss - density[0].mean(-1)) / 2,
        ]

    def _feature_lengths(self) -> Tensor:
        return feature_lengths(self.critic.averaged)


OBJECTIVES: dict[str, Callable[[Layers, float], Likelihood | StageGames]] = {
    "adversarial": StageGames,
    "likelihood": Likelihood,
    "hybrid": partial(StageGames, hybrid=True),
}
