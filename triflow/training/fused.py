"""Send stage games, and the scoring of held-out rows, through the native kernels."""

import torch
from torch import Tensor

from triflow import native
from triflow.flow import fused
from triflow.flow.coordinates import Encoded
from triflow.flow.layers import Layers
from triflow.training import recipe
from triflow.training.feed import Batches
from triflow.training.games import Game, Player, StageGame, StepNoise
from triflow.training.optimizer import Average

_ROWS_FOR_THREADS = 2**12  # in all stages together; fewer are not worth a second thread


def applies(layers: Layers) -> bool:
    return fused.knows(layers) and native.applies()


def play(game: Game, batches: Batches, rates: Tensor, generator: torch.Generator) -> Tensor:
    """``game.play`` with fresh noise, by a kernel if it is a game that they know."""
    steps, size = batches.places.shape
    noise = game.draw_noise(steps, size, generator)
    if isinstance(game, StageGame) and not game.penalty and applies(game.generator.layers.averaged):
        return _play(game, batches, rates, noise)
    return game.play(batches, rates, noise)


@torch.no_grad()
def log_densities(average: Average, own: slice, encoded: Encoded, stages: Tensor) -> Tensor:
    """Those ``(stages, n)`` of the points, under these of the averaged layers."""
    layers = average.averaged
    if not applies(layers):
        inputs, points, anchors, _ = encoded.of_stages(stages)
        return layers.forward_some(own, inputs, anchors).log_density(points)
    scores = encoded.log_sizes.new_empty(len(stages), encoded.log_sizes.shape[1])
    task = native.record(
        "Scoring",
        layers=fused.describe_layers(layers, own),
        encoded=_describe_rows(encoded, stages),
        parameters=average.average[own],
        scores=scores,
    )
    native.run(task, len(stages), scores.numel() >= _ROWS_FOR_THREADS)
    return scores


def _play(game: StageGame, batches: Batches, rates: Tensor, noise: StepNoise) -> Tensor:
    (steps, size), learner = batches.places.shape, game.generator.learner
    losses = rates.new_zeros(rates.shape[1])
    task = native.record(
        "Game",
        layers=fused.describe_layers(game.generator.layers.averaged),
        encoded=_describe_rows(batches.pool.encoded, game.stages),
        recipe=native.record(
            "Recipe",
            first_beta=recipe.BETAS[0],
            second_beta=recipe.BETAS[1],
            largest_gradient=recipe.LARGEST_GRADIENT,
            slowest_averaging=recipe.SLOWEST_AVERAGING,
            lasso_smoothing=recipe.LASSO_SMOOTHING,
            half_pace_length=recipe.HALF_PACE_LENGTH,
        ),
        generator=_describe_player(game.generator, rates),
        critics=game.critics and _describe_player(game.critics, rates),
        steps=steps,
        batch_size=size,
        committee=len(game.seats),
        guided=bool(learner and learner.guide),
        seats=game.seats.T.contiguous(),
        places=batches.places,
        folds=batches.pool.folds,
        noise=noise.draws,
        jitter=noise.jitter,
        losses=losses,
    )
    native.run(task, len(game.stages))
    for own in game.learners:
        own.steps += steps
    return losses


def _describe_player(player: Player, rates: Tensor) -> native.Record:
    if not (learner := player.learner):
        return native.record("Player", average=player.layers.average)
    return native.record(
        "Player",
        stages=len(learner.values),
        steps_taken=int(learner.steps),
        rows=learner.rows,
        stride=learner.stride,
        pace=learner.pace,
        game=player.game,
        likelihood=player.likelihood,
        dropout=player.dropout,
        values=learner.values,
        average=learner.average,
        mean=learner.moments[0],
        square=learner.moments[1],
        precisions=learner.precisions,
        lassos=learner.lassos,
        rates=rates.contiguous(),
    )


def _describe_rows(encoded: Encoded, stages: Tensor) -> native.Record:
    return native.record(
        "Encoded",
        rows=encoded.inputs.shape[1],
        features=len(encoded.inputs),
        point_size=encoded.points.shape[2],
        anchor_size=encoded.anchors.shape[2],
        inputs=encoded.inputs.T,
        points=encoded.points,
        anchors=encoded.anchors,
        stages=stages.contiguous(),
    )
