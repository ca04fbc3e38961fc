"""The stage games: each layer of the generator against a critic, given the same prefixes.

The discriminator is D = c / (c + g), for the critic's density c and the generator's g. The critic
learns from D's cross-entropy, and the generator only through D. Many stages play at once: log
densities are ``(values, stages, n)``, where the values of a row share its prefix, and losses are
``(stages,)``. ``kernels/games.py``, in this package, plays the same games, with the same pulls. A
row's *prefix* is its context and the columns before a stage's own.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from triflow.adversarial.critics import Batch, Critic, Laws, LayerCritics, LayerLaws
from triflow.adversarial.games import Game, StepNoise
from triflow.adversarial.learners import Average, Learner
from triflow.cdfs.functions import Noise
from triflow.columns.laws import cat_padded
from triflow.columns.ranges import censored_alike

# A step makes three pairs of draws, each from its own noise. Their names say whose law is drawn
# from, and for whose loss.
PAIRS = 3
CRITIC_FOR_ITSELF, CRITIC_FOR_GENERATOR, GENERATOR_FOR_ITSELF = range(PAIRS)
# Rows come in random order, so each run of this many can use the same dropout, as in the kernels.
DROPOUT_ROWS = 256
_LOG_2 = math.log(2)
# A value's *pull* is its weight in the generator's gradient, (1 - D) log(2 (1 - D)). It is most
# negative at D = 1 - 1/(2e), which has this logit.
_LOGIT_OF_STRONGEST_PULL = math.log(2 * math.e - 1)


def discriminator_logit(critic_log_density: Tensor, generator_log_density: Tensor) -> Tensor:
    """Give the logit of D, which is held fixed in both players' gradients."""
    return (critic_log_density - generator_log_density).detach()


def discriminator_loss(
    logit: Tensor, critic_log_density: Tensor, weights: Tensor | float
) -> Tensor:
    """Give a loss whose gradient in the critic's weights is that of -E_real log D - E_g log(1 - D).

    Along the first axis come a row's real value and then the critic's draws. ``weights`` weigh the
    rows. With s = grad log c, the gradient is E_g[D s] - E_real[(1 - D) s]. As g D = c (1 - D) and
    E_c[s] = 0, the first term equals E_c[(1/2 - D) s], which has no noise where D = 1/2.
    """
    on_real = pull_of_real(logit[0]) * critic_log_density[0]
    on_draws = (pull_of_critics_draw(logit[1:]) * critic_log_density[1:]).mean(0)
    return ((on_draws + on_real) * weights).mean(-1)


def pull_of_real(logit: Tensor) -> Tensor:
    """Give D - 1: the derivative of the critic's loss in its log density of a real value."""
    return -(-logit).sigmoid()


def pull_of_critics_draw(logit: Tensor) -> Tensor:
    """Give 1/2 - D: the same for one of its own draws."""
    return (-logit).sigmoid() - 0.5


def generator_loss(
    logit: Tensor, generator_log_density: Tensor, weights: Tensor | float = 1.0
) -> Tensor:
    """Give the Jensen-Shannon divergence as D sees it, with the gradient of E_g log(2 (1 - D)) / 2.

    Half of the values are the critic's draws, and half the generator's: g is 2 (1 - D) times the
    density of that mixture. Where D = 1/2 the gradient is exactly zero.

    In the gradient, D is capped where a value's pull is strongest. Beyond that the pull would fade,
    and a rare mode that the generator had lost would stay lost.
    """
    # This term's value is zero, and it supplies all of the gradient.
    change = generator_log_density - generator_log_density.detach()
    return ((divergence(logit) + pull_on_generator(logit) * change) * weights).mean((0, -1))


def divergence(logit: Tensor) -> Tensor:
    """Give one value's part in the Jensen-Shannon divergence: log 2 less the entropy of D."""
    return _LOG_2 + logit.sigmoid() * logit + logsigmoid(-logit)


def pull_on_generator(logit: Tensor) -> Tensor:
    """Give the derivative of the generator's loss in its log density of a value."""
    logit_fake = -logit.clamp_max(_LOGIT_OF_STRONGEST_PULL)
    return logit_fake.sigmoid() * (logsigmoid(logit_fake) + _LOG_2)


class Player(NamedTuple):
    """A learner in a stage game, with the weights of its losses.

    Attributes:
        learner: Its layers and their optimiser.
        game: The weight of its side of the game.
        likelihood: The weight of the real rows' negative log-likelihood.
        dropout: The standard deviation of random factors on its hidden units.
    """

    learner: Learner
    game: float = 0.0
    likelihood: float = 0.0
    dropout: float = 0.0

    def laws(self, batch: Batch, noise: StepNoise) -> Laws:
        """Give the laws of its current weights, with dropout and with gradients."""
        layers = self.learner.layers
        factors = None
        if self.dropout:
            rows = torch.arange(len(batch.x), device=batch.x.device) % DROPOUT_ROWS
            factors = 1 + self.dropout * noise.dropout[:, rows]
        return LayerLaws(layers, layers.networks(batch.encoded.inputs, dropout=factors), batch)

    def loss(self, game_loss: Tensor | float, laws: Laws, batch: Batch) -> Tensor:
        """Weigh its loss in the game and its negative log-likelihood into one."""
        loss: Any = self.game * game_loss
        if self.likelihood:
            loss = loss - self.likelihood * laws.log_prob(batch.encoded.points).mean(-1)
        return loss


class StageGame(Game):
    """A generator learns against a critic of any kind. A lone layer critic can learn meanwhile.

    Args:
        stages: For each of the generator's layers, its stage in the flow.
        generator: The generator's player.
        critic: What it plays against. With None, the generator learns only from its likelihood.
        critic_player: The player of the critic's layers, if they learn in this game too.
    """

    def __init__(
        self,
        stages: Tensor,
        generator: Player,
        critic: Critic | None = None,
        critic_player: Player | None = None,
    ) -> None:
        self.stages = stages
        self.generator = generator
        self.critic = critic
        self.critic_player = critic_player
        self.learners = [player.learner for player in (generator, critic_player) if player]

    def draw_noise(self, steps: int, rows: int, generator: torch.Generator) -> StepNoise:
        return _draw_noise(self.generator.learner, steps, rows, generator)

    def losses(self, batch: Batch, noise: StepNoise) -> list[Tensor]:
        batch = batch.of_stages(self.stages)
        laws = self.generator.laws(batch, noise)
        if self.critic is None:
            return [self.generator.loss(0.0, laws, batch)]

        with torch.no_grad():
            critic_laws = self.critic.given(batch)
        values = _stacked(
            *_mirrored_draws(critic_laws, noise, CRITIC_FOR_GENERATOR),
            *_mirrored_draws(laws, noise, GENERATOR_FOR_ITSELF),
        )
        log_density = laws.log_prob(values)
        logit = discriminator_logit(critic_laws.log_prob(values), log_density)
        game_loss = generator_loss(logit, log_density, batch.weights)
        losses = [self.generator.loss(game_loss, laws, batch)]

        if self.critic_player:
            losses.append(_critic_loss(self.critic_player, critic_laws, laws, batch, noise, 1.0))
        return losses

    def keep(self, stages: Tensor) -> None:
        self.stages = self.stages[stages]
        self.generator.learner.keep(stages)
        if isinstance(self.critic, LayerCritics):
            self.critic = self.critic.keeping(stages)


class CriticsGame(Game):
    """The members of committees learn on real rows, against a generator that is held fixed.

    Each member has a discriminator of its own here, and learns nothing from the rows of its fold.
    """

    def __init__(
        self, stages: Tensor, generator: Average, critic: LayerCritics, critic_player: Player
    ) -> None:
        self.stages = stages
        self.generator = generator
        self.critic = critic
        self.critic_player = critic_player
        self.learners = [critic_player.learner]

    def draw_noise(self, steps: int, rows: int, generator: torch.Generator) -> StepNoise:
        return _draw_noise(self.generator, steps, rows, generator)

    def losses(self, batch: Batch, noise: StepNoise) -> list[Tensor]:
        places, layers = self.critic.places, self.generator.averaged
        batch = batch.of_stages(self.stages)
        by_member = batch.of_stages(places)
        with torch.no_grad():
            averaged_laws = self.critic.given(batch).members
            outputs = layers.networks(batch.encoded.inputs)[places]
            generator_laws = LayerLaws(layers, outputs, by_member, self.critic.listed_places)
        outside_fold = batch.folds != self.critic.members[:, None]
        player = self.critic_player
        return [_critic_loss(player, averaged_laws, generator_laws, by_member, noise, outside_fold)]


def _critic_loss(
    player: Player,
    averaged_laws: Laws,
    generator_laws: Laws,
    batch: Batch,
    noise: StepNoise,
    weights: Tensor | float,
) -> Tensor:
    """Give the loss of a critic's current weights. D is computed from their moving average."""
    laws = player.laws(batch, noise)
    values = _stacked(batch.encoded.points, *_mirrored_draws(laws, noise, CRITIC_FOR_ITSELF))
    values = censored_alike(values)  # Otherwise censoring alone would tell real values from draws.
    with torch.no_grad():
        logit = discriminator_logit(averaged_laws.log_prob(values), generator_laws.log_prob(values))
    return player.loss(discriminator_loss(logit, laws.log_prob(values), weights), laws, batch)


def _draw_noise(layers: Average, steps: int, rows: int, generator: torch.Generator) -> StepNoise:
    noise = Noise.fresh((steps, PAIRS, rows), layers.average, generator)
    draws = torch.stack([noise.picks, noise.log_odds], dim=2)
    units = sum(layers.averaged.networks.hidden_features)
    dropout = draws.new_empty(units, DROPOUT_ROWS).normal_(generator=generator)
    return StepNoise(draws, dropout, generator)


def _mirrored_draws(laws: Laws, noise: StepNoise, pair: int) -> list[Tensor]:
    """Make two draws that mirror each other within one component of a mixture.

    A single draw from a narrow component would pull on its location with great force, in a random
    direction. The pulls of such a pair all but cancel.
    """
    picks, log_odds = noise.draws[pair]
    return [laws.sample(Noise(picks, side, noise.generator)) for side in (log_odds, -log_odds)]


def _stacked(*points: Tensor) -> Tensor:
    """Stack points ``(stages, n, k)``, padded to the greatest k."""
    return cat_padded([point[None] for point in points])
