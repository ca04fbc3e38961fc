"""Take a game's steps and score held-out rows, by the native kernels wherever they apply.

The kernels know the stage games among layers of the default family, on the CPU. Everything else
goes through torch's operations in ``triflow.adversarial``, which define the results. The records
that are filled in here are declared in ``native/c/records.h``.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from triflow import native
from triflow.adversarial import learners
from triflow.adversarial.critics import Batch, LayerCritics
from triflow.adversarial.games import Game, StepNoise
from triflow.adversarial.learners import Average
from triflow.adversarial.stage_game import CriticsGame, Player, StageGame
from triflow.flow import fused
from triflow.flow.coordinates import Encoded
from triflow.training.feed import Batches, HeldOut

# Fewer scores than this are not worth a second thread.
_SCORES_FOR_THREADS = 2**12


def play(
    game: Game, batches: Iterable[Batches], rates: Tensor, generator: torch.Generator
) -> Tensor:
    """Take a step on each batch, and give the first learner's mean loss ``(stages,)``.

    ``rates`` are the learning rates ``(steps, stages, 1)``, and ``generator`` draws the noise.
    """
    take_steps: Any = _play_in_kernel if _kernels_know(game) else type(game).play
    total_loss: Any = 0
    remaining_rates = rates
    for pool, places in batches:
        steps, rows = places.shape
        noise = game.draw_noise(steps, rows, generator)
        piece_rates, remaining_rates = remaining_rates.tensor_split([steps])
        total_loss += take_steps(game, pool, places, piece_rates, noise)
    return total_loss / len(rates)


def row_scores(
    layers: Average, stages: Tensor, pieces: Iterable[HeldOut], chosen: slice = slice(None)
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each piece's log-likelihoods ``(stages, n)`` in the data's units, and its row weights.

    Only the ``chosen`` layers are scored, and ``stages`` has the stage of each of them in the flow.
    A score that is not finite becomes -inf.
    """
    for batch, shares in pieces:
        scores = _log_densities(layers, chosen, batch.encoded, stages)
        scores += batch.encoded.log_sizes[stages]
        yield scores.nan_to_num(-math.inf, -math.inf, -math.inf), shares


def mean_scores(layers: Average, stages: Tensor, pieces: Iterable[HeldOut]) -> Tensor:
    """Give each stage's mean log-likelihood of the held-out rows, in float64 on the CPU."""
    sums = [(scores * shares).sum(1) for scores, shares in row_scores(layers, stages, pieces)]
    return torch.stack(sums).sum(0).double().cpu()


def _kernels_apply(layers: Average) -> bool:
    return fused.knows(layers.averaged) and native.applies()


def _kernels_know(game: Game) -> bool:
    if not isinstance(game, StageGame | CriticsGame) or game.penalty or game.embedding:
        return False
    return isinstance(game.critic, LayerCritics | None) and _kernels_apply(game.learners[0])


@torch.no_grad()
def _log_densities(layers: Average, chosen: slice, encoded: Encoded, stages: Tensor) -> Tensor:
    if not _kernels_apply(layers):
        inputs, points, anchors, _ = encoded.of_stages(stages)
        return layers.averaged.forward_some(chosen, inputs, anchors).log_density(points)
    scores = encoded.log_sizes.new_empty(len(stages), encoded.log_sizes.shape[1])
    task = native.record(
        "Scoring",
        layers=fused.describe_layers(layers.averaged, chosen),
        encoded=_describe_rows(encoded, stages),
        parameters=layers.average[chosen],
        scores=scores,
    )
    native.run(task, len(stages), scores.numel() >= _SCORES_FOR_THREADS)
    return scores


def _play_in_kernel(
    game: StageGame | CriticsGame, pool: Batch, places: Tensor, rates: Tensor, noise: StepNoise
) -> Tensor:
    """Do what ``Game.play`` does, in one call of the kernel."""
    steps, rows = places.shape
    generator = game.generator.learner if isinstance(game, StageGame) else game.generator
    losses = rates.new_zeros(rates.shape[1])
    critic_fields = {}
    if isinstance(game.critic, LayerCritics):
        # The kernel takes the number of each member's layer, or -1 for one that has stopped.
        playing = game.critic.playing
        numbers = playing.flatten().cumsum(0).view_as(playing) - 1
        critic_fields = {
            "critics": _describe_player(game.critic_player or game.critic.layers, rates),
            "committee": game.critic.size,
            "seats": numbers.where(playing, -1).T.contiguous(),
        }
    task = native.record(
        "Game",
        layers=fused.describe_layers(generator.averaged),
        encoded=_describe_rows(pool.encoded, game.stages),
        recipe=_describe_optimiser(),
        generator=_describe_player(game.generator, rates),
        guided=bool(game.learners[0].guide),
        steps=steps,
        batch_size=rows,
        places=places,
        folds=pool.folds,
        noise=noise.draws,
        jitter=noise.dropout,
        losses=losses,
        **critic_fields,
    )
    native.run(task, len(game.stages))
    for learner in game.learners:
        learner.steps += steps
    return losses


def _describe_optimiser() -> native.Record:
    first_beta, second_beta = learners.BETAS
    return native.record(
        "Recipe",
        first_beta=first_beta,
        second_beta=second_beta,
        largest_gradient=learners.LARGEST_GRADIENT,
        slowest_averaging=learners.SLOWEST_AVERAGING,
        lasso_smoothing=learners.LASSO_SMOOTHING,
        half_pace_length=learners.HALF_RATE_NORM,
    )


def _describe_player(player: Player | Average, rates: Tensor) -> native.Record:
    """Give the kernels' record of a player that learns, or of layers that are held fixed."""
    if isinstance(player, Average):
        return native.record("Player", average=player.average)
    learner = player.learner
    mean, square = learner.moments
    return native.record(
        "Player",
        stages=len(learner.values),
        steps_taken=int(learner.steps),
        rows=learner.rows,
        stride=learner.orthogonal_length,
        pace=learner.rate_factor,
        game=player.game,
        likelihood=player.likelihood,
        dropout=player.dropout,
        values=learner.values,
        average=learner.average,
        mean=mean,
        square=square,
        precisions=learner.precisions,
        lassos=learner.lassos,
        rates=rates.contiguous(),
    )


def _describe_rows(encoded: Encoded, stages: Tensor) -> native.Record:
    features, rows = encoded.inputs.shape
    return native.record(
        "Encoded",
        rows=rows,
        features=features,
        point_size=encoded.points.shape[2],
        anchor_size=encoded.anchors.shape[2],
        inputs=encoded.inputs.T,
        points=encoded.points,
        anchors=encoded.anchors,
        stages=stages.contiguous(),
    )
