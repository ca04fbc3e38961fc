"""Build rows one column after another, running each layer's network once.

Rows are cut into tiles, and tensors are ``(tiles, features, rows)``. With the tiles first, every
operation splits among threads in the same way, so data stay in the cache of their core.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow.conditioners import bound, describe
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Conditionals, Layers

# (stage, its laws) -> the residual that each row takes, in the laws' shape (tiles, rows)
Choice = Callable[[int, Conditionals], Tensor]

_TILES = 16


def generate(coordinates: Coordinates, layers: Layers, context: Tensor, choose: Choice) -> Tensor:
    """Rows ``(n, d)`` in the dtype of the contexts ``(n, c)``, where c may be zero."""
    networks = layers.networks
    tiles = math.gcd(len(context), _TILES) if len(context) >= 128 * _TILES else 1
    known_levels, known_inputs, _ = coordinates.whiten(coordinates.context_scaling(context.T)[0])
    bounded = _Stack(known_levels, tiles, networks.columns)
    inputs = _Stack(known_inputs.to(layers.dtype), tiles, networks.columns * networks.features)
    levels = []
    stages = len(coordinates.order)
    for stage in range(stages):
        residual = choose(stage, layers.forward_one(stage, inputs.filled))
        levels.append(coordinates.next_level(bounded.filled, residual))
        if stage + 1 < stages:
            level = bound(levels[-1])
            bounded.push(level[:, None])
            inputs.push(describe(level, residual.to(level.dtype), coordinates.frequencies))
    return coordinates.scaling.inverse(coordinates.in_data_order(torch.stack(levels).flatten(1))).T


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
