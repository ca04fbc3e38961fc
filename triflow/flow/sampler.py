"""Build rows one column after another, running each layer's network once."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow.cdfs.functions import logistic_noise, uniform_noise
from triflow.cdfs.mixture import FAR_TAIL
from triflow.conditioners import bound
from triflow.flow import fused
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Conditionals, Layers

# (a stage or several, their laws, their levels' predictions) -> the residual that each row takes
Choice = Callable[[int | Tensor, Conditionals, Tensor], Tensor]

_TILES = 16
_STAGES_AT_ONCE = 32


def generate(coordinates: Coordinates, layers: Layers, context: Tensor, choose: Choice) -> Tensor:
    """Rows ``(n, d)`` in the dtype of the contexts ``(n, c)``, where c may be zero."""
    bounded, inputs = coordinates.of_context(context)
    build = _in_tiles if coordinates.wiring.dense else _in_waves
    levels = build(coordinates, layers, bounded, inputs.to(layers.dtype), choose)
    return coordinates.restore(levels)


def invert(coordinates: Coordinates, layers: Layers, context: Tensor, log_odds: Tensor) -> Tensor:
    """The rows whose conditional CDFs have these log-odds ``(stages, n)``."""
    if fused.applies(coordinates, layers, log_odds) and log_odds.abs().max() <= -FAR_TAIL:
        return coordinates.restore(fused.run(coordinates, layers, context, "invert", log_odds))

    def choose(stages: int | Tensor, laws: Conditionals, _: Tensor) -> Tensor:
        return laws.quantile(log_odds[stages].view_as(laws.location))

    return generate(coordinates, layers, context, choose)


def draw(
    coordinates: Coordinates, layers: Layers, context: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Random rows, with gradients if those are on."""
    noise = (coordinates.wiring.stages, len(context)), layers.networks.biases[0], generator
    if torch.is_grad_enabled():
        return invert(coordinates, layers, context, logistic_noise(*noise))
    if fused.applies(coordinates, layers, context.T):
        both = logistic_noise(*noise), uniform_noise(*noise)
        return coordinates.restore(fused.run(coordinates, layers, context, "draw", *both))
    return generate(coordinates, layers, context, lambda _, laws, __: laws.sample(generator))


def _in_tiles(
    coordinates: Coordinates, layers: Layers, known: Tensor, known_inputs: Tensor, choose: Choice
) -> Tensor:
    """The levels of a dense flow. Rows are cut into tiles, and tensors are (tiles, features, rows).

    With the tiles first, every operation splits among threads in the same way, so data stay in the
    cache of their core.
    """
    rows, stages, columns = known.shape[1], coordinates.wiring.stages, coordinates.wiring.slots
    tiles = math.gcd(rows, _TILES) if rows >= 128 * _TILES else 1
    bounded = _Stack(known, tiles, columns)
    inputs = _Stack(known_inputs, tiles, columns * layers.networks.features)
    levels = []
    for stage, spread in enumerate(coordinates.spread[len(known) :]):
        prediction = coordinates.predict_next(bounded.filled)
        laws = layers.forward_one(stage, inputs.filled)
        residual = choose(stage, laws, prediction).to(known.dtype)
        levels.append(prediction + spread * residual)
        if stage + 1 < stages:
            level = bound(levels[-1])
            bounded.push(level[:, None])
            inputs.push(coordinates.describe(len(known) + stage, level, residual))
    return torch.stack(levels).flatten(1)


def _in_waves(
    coordinates: Coordinates, layers: Layers, known: Tensor, known_inputs: Tensor, choose: Choice
) -> Tensor:
    """The levels of a sparse flow. Layers that do not depend on each other run together."""
    wiring, features = coordinates.wiring, layers.networks.features
    context, rows = known.shape
    levels = known.new_zeros(wiring.stages, rows)
    bounded = torch.cat([known, levels])
    inputs = known_inputs.new_zeros(len(bounded), features, rows)
    inputs[:context] = known_inputs.view(context, features, rows)
    for wave in wiring.waves:
        for stages in torch.tensor(wave, device=known.device).split(_STAGES_AT_ONCE):
            places = context + stages
            prediction = coordinates.predict_some(places, bounded, wiring.slots)
            laws = layers.forward_some(stages, inputs.flatten(0, 1))
            residual = choose(stages, laws, prediction).to(known.dtype)
            levels[stages] = level = prediction + coordinates.spread[places, None] * residual
            bounded[places] = level = bound(level)
            inputs[places] = coordinates.describe(places, level, residual).to(inputs.dtype)
    return levels


class _Stack:
    """Tiles that gain features: in place, unless autograd needs the earlier versions."""

    def __init__(self, start: Tensor, tiles: int, capacity: int) -> None:
        rows = start.shape[1] // tiles
        self.room = None if torch.is_grad_enabled() else start.new_empty(tiles, capacity, rows)
        self.filled = start.new_empty(tiles, 0, rows)
        self.push(start.reshape(len(start), tiles, rows).transpose(0, 1))

    def push(self, features: Tensor) -> None:
        if self.room is None:
            self.filled = torch.cat([self.filled, features.to(self.filled.dtype)], dim=1)
        else:
            used = self.filled.shape[1]
            self.filled = self.room[:, : used + features.shape[1]]
            self.filled[:, used:] = features
