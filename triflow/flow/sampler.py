"""Build rows one column after another, running each layer's network once."""

from collections.abc import Callable

import torch
from torch import Tensor

from triflow.conditioners import bound, describe
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Conditionals, Layers

# (stage, its laws) -> the residual that each row takes
Choice = Callable[[int, Conditionals], Tensor]


def generate(coordinates: Coordinates, layers: Layers, context: Tensor, choose: Choice) -> Tensor:
    """Rows ``(n, d)`` in the dtype of the contexts ``(n, c)``, where c may be zero."""
    networks = layers.networks
    known_levels, known_inputs, _ = coordinates.whiten(coordinates.context_scaling(context.T)[0])
    bounded = _Stack(known_levels, networks.columns)
    inputs = _Stack(known_inputs.to(layers.dtype), networks.columns * networks.features)
    levels = []
    stages = len(coordinates.order)
    for stage in range(stages):
        residual = choose(stage, layers.forward_one(stage, inputs.filled))
        levels.append(coordinates.next_level(bounded.filled, residual))
        if stage + 1 < stages:
            level = bound(levels[-1])
            bounded.push(level[None])
            inputs.push(describe(level, residual.to(level.dtype), coordinates.frequencies))
    return coordinates.scaling.inverse(coordinates.in_data_order(torch.stack(levels))).T


class _Stack:
    """A matrix that grows downwards: in place, unless autograd needs the earlier versions."""

    def __init__(self, start: Tensor, capacity: int) -> None:
        self.room = None if torch.is_grad_enabled() else start.new_empty(capacity, start.shape[1])
        self.filled = start[:0]
        self.push(start)

    def push(self, rows: Tensor) -> None:
        if self.room is None:
            self.filled = torch.cat([self.filled, rows.to(self.filled.dtype)])
        else:
            used = len(self.filled)
            self.room[used : used + len(rows)] = rows
            self.filled = self.room[: used + len(rows)]
