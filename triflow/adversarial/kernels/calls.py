"""Fill the records of ``games.py`` from a game, and run that kernel."""

import torch
from torch import Tensor

from triflow.adversarial.critics import Batch, LayerCritics
from triflow.adversarial.games import StepNoise
from triflow.adversarial.kernels import games, optimiser
from triflow.adversarial.learners import Average
from triflow.adversarial.stage_game import CriticsGame, Player, StageGame
from triflow.flow.coordinates import Encoded
from triflow.flow.describing import describe_layers

_SCORES_FOR_THREADS = 2**13  # Fewer scores than this are not worth a second thread.


def log_densities(layers: Average, chosen: slice, encoded: Encoded, stages: Tensor) -> Tensor:
    """Give the ``chosen`` layers' log densities ``(stages, n)`` of the encoded points."""
    rows = encoded.log_sizes.shape[1]
    scores = encoded.log_sizes.new_empty(len(stages), rows)
    task = games.Game(
        layers=describe_layers(layers.averaged, chosen),
        encoded=_describe_rows(encoded, stages),
        generator=optimiser.Player(average=layers.average[chosen]),
        batch_size=rows,
        places=torch.arange(rows, device="cpu"),
        scores=scores,
    )
    games.play(task, len(stages), scores.numel() >= _SCORES_FOR_THREADS)
    return scores


def play(
    game: StageGame | CriticsGame, pool: Batch, places: Tensor, rates: Tensor, noise: StepNoise
) -> Tensor:
    """Do what ``Game.play`` does."""
    steps, rows = places.shape
    generator = game.generator.learner if isinstance(game, StageGame) else game.generator
    losses = rates.new_zeros(rates.shape[1])
    task = games.Game(
        layers=describe_layers(generator.averaged),
        encoded=_describe_rows(pool.encoded, game.stages),
        generator=_describe_player(game.generator, rates),
        is_guided=bool(game.learners[0].guide),
        steps=steps,
        batch_size=rows,
        places=places,
        folds=pool.folds,
        noise=noise.draws.flatten(0, -2),
        dropout=noise.dropout,
        losses=losses,
    )
    if isinstance(game.critic, LayerCritics):
        task.update(
            critics=_describe_player(game.critic_player or game.critic.layers, rates),
            committee=game.critic.size,
            networks=game.critic.networks,
            seats=game.critic.seats.T.contiguous(),
            first_guest=len(game.critic.layers.average),
        )
    if pool.tabulation:
        task.update(tabulated=pool.tabulation.outputs, weights=pool.tabulation.weights)
    games.play(task, len(game.stages))
    for learner in game.learners:
        learner.steps += steps
    return losses


def _describe_player(player: Player | Average, rates: Tensor) -> optimiser.Player:
    """Describe a player that learns, or layers that are held fixed."""
    if isinstance(player, Average):
        return optimiser.Player(average=player.average)
    learner = player.learner
    mean, square = learner.moments
    step_numbers = learner.steps + torch.arange(1, len(rates) + 1, device="cpu")
    step_sizes, averaging = learner.schedule(rates, step_numbers[:, None, None])
    return optimiser.Player(
        stages=len(learner.values),
        rows=learner.rows,
        orthogonal_length=learner.orthogonal_length,
        game=player.game,
        likelihood=player.likelihood,
        dropout=player.dropout,
        values=learner.values,
        average=learner.average,
        mean=mean,
        square=square,
        precisions=learner.precisions,
        lassos=learner.lassos,
        step_sizes=step_sizes.contiguous(),
        averaging=averaging,
    )


def _describe_rows(encoded: Encoded, stages: Tensor) -> games.Encoded:
    features, rows = encoded.inputs.shape
    return games.Encoded(
        rows=rows,
        features=features,
        point_size=encoded.points.shape[2],
        anchor_size=encoded.anchors.shape[2],
        inputs=encoded.inputs.T,
        points=encoded.points,
        anchors=encoded.anchors,
        stages=stages.contiguous(),
    )
