"""Take a game's steps and score held-out rows, by the kernels wherever they apply.

The kernels know the stage games among layers of the default family, on the CPU. Everything else
goes through torch's operations in ``triflow.adversarial``, which define the results.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from triflow.adversarial.critics import Batch, LayerCritics
from triflow.adversarial.games import Game, StepNoise
from triflow.adversarial.learners import Average
from triflow.adversarial.stage_game import CriticsGame, StageGame
from triflow.flow import fused
from triflow.flow.coordinates import Encoded
from triflow.training.feed import Batches, HeldOut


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


def _kernels_know(game: Game) -> bool:
    if not isinstance(game, StageGame | CriticsGame) or game.penalty or game.embedding:
        return False
    return isinstance(game.critic, LayerCritics | None) and fused.knows(game.learners[0].averaged)


@torch.no_grad()
def _log_densities(layers: Average, chosen: slice, encoded: Encoded, stages: Tensor) -> Tensor:
    if not fused.knows(layers.averaged):
        inputs, points, anchors, _ = encoded.of_stages(stages)
        return layers.averaged.forward_some(chosen, inputs, anchors).log_density(points)
    from triflow.adversarial.kernels import calls  # It imports Numba, which is slow.

    return calls.log_densities(layers, chosen, encoded, stages)


def _play_in_kernel(
    game: Any, pool: Batch, places: Tensor, rates: Tensor, noise: StepNoise
) -> Tensor:
    from triflow.adversarial.kernels import calls

    return calls.play(game, pool, places, rates, noise)
