"""Set up the game that an objective asks for, with the recipe's priors and learning rates.

The loop calls these for a block without a committee, which ``committee.py`` sets up itself. The
games are those of ``triflow.adversarial``.
"""

import copy

import torch
from torch import Tensor, nn

from triflow import adversarial
from triflow.adversarial.critics import LayerCritics
from triflow.adversarial.games import Game
from triflow.adversarial.joint_game import JointGame, Spliced
from triflow.adversarial.learners import Learner, ModuleLearner
from triflow.adversarial.stage_game import Player, StageGame
from triflow.flow import TriangularFlow
from triflow.flow.inputs import without_embedding
from triflow.flow.layers import Layers
from triflow.training import recipe
from triflow.training.feed import Feed
from triflow.training.options import Task

_LOSSES = {"minimax": adversarial.minimax_loss, "non-saturating": adversarial.non_saturating_loss}


def stage_game(objective: str, feed: Feed, stages: Tensor, layers: Layers) -> Game:
    """Set up the stage games of these layers, each against one critic or, by likelihood, none.

    Under the adversarial objective both players learn from the game alone, and only the critic has
    a prior. Under the hybrid one, both have a prior and maximise the likelihood too.
    """
    dropout = recipe.dropout(feed.scarcity)
    step_length = recipe.step_length(feed.scarcity)
    rate_factor = recipe.rate_factor(feed.scarcity) * recipe.rate_for_many(feed.effective_rows)
    lasso_factor = 1.0
    if not all(column.has_density for column in feed.flow.types):
        lasso_factor, further_rate_factor = recipe.point_mass_factors(feed.scarcity)
        rate_factor *= further_rate_factor

    def with_prior(layers: Layers) -> Learner:
        learner = Learner(layers, feed.effective_rows, step_length, rate_factor)
        learner.lassos *= lasso_factor
        return learner

    if objective == "likelihood":
        return StageGame(stages, Player(with_prior(layers), likelihood=1, dropout=dropout))

    critic = with_prior(copy.deepcopy(layers))
    if objective == "hybrid":
        generator = Player(with_prior(layers), game=recipe.HYBRID_GAME, likelihood=1)
        # The critic learns half from the game, and half from the likelihood.
        critic_player = Player(critic, recipe.CRITIC_GAIN / 2, likelihood=0.5, dropout=dropout)
    else:
        follower = Learner(layers, None, recipe.GENERATOR_STEP_LENGTH, rate_factor, guide=critic)
        generator = Player(follower, game=1)
        critic_player = Player(critic, recipe.CRITIC_GAIN, dropout=dropout)

    playing = torch.ones_like(stages, dtype=torch.bool)[None]  # It is a committee of one.
    critics = LayerCritics(critic, playing)
    return StageGame(stages, generator, critics, critic_player)


def joint_game(
    flow: TriangularFlow, task: Task, stages: Tensor, layers: Layers, draws: torch.Generator
) -> Game:
    """Set up the joint game of these layers, on the columns up to the last of their stages."""
    joint = task.joint
    assert joint is not None
    count = task.stages[-1] + 1
    # The contexts of a batch have already been through any embedding.
    spliced = Spliced(without_embedding(flow).marginal(count), stages)
    discriminator = _discriminator(joint.discriminator, spliced.flow, draws).to(flow.device)
    return JointGame(
        spliced,
        columns=stages.new_tensor(sorted(flow.order[:count])),
        generator=Learner(layers, None, rate_factor=joint.generator_pace),
        discriminator=ModuleLearner(discriminator, joint.discriminator_pace),
        loss=_LOSSES[joint.loss],
        likelihood=1 / recipe.HYBRID_GAME if task.objective == "hybrid" else 0.0,
    )


def _discriminator(
    kind: str | nn.Module, flow: TriangularFlow, draws: torch.Generator
) -> nn.Module:
    if kind == "coupled":
        return adversarial.CoupledDiscriminator(flow)
    if kind == "pair":
        return adversarial.PairDiscriminator(flow)
    if not isinstance(kind, nn.Module):  # The only name that is left is "mlp".
        kind = adversarial.mlp(flow.context + flow.features, seed=draws)
    return adversarial.NetworkDiscriminator(flow, kind)
