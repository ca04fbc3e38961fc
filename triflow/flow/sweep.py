# ruff: noqa: ANN001, ANN202
"""One sweep over a flow's columns, which draws, inverts and scores."""

import math
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace

import torch
from torch import Tensor

from triflow.cdfs.functions import Noise, uniform_noise
from triflow.cdfs.mixture import FAR_TAIL
from triflow.cdfs.normal import log_odds_to_normal, normal_to_log_odds
from triflow.flow import sampler
from triflow.flow.chunks import sampling_chunk
from triflow.flow.column_law import ColumnLaw
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers


class Swept:  # TRANSITIONAL body
    def __init__(self, coordinates, drawn, x, fixed) -> None:
        self.coordinates, self.drawn, self.x, self.fixed = coordinates, drawn, x, fixed
        self.lines = drawn.lines

    def _whole(self, part):
        rest = part.new_zeros(len(self.coordinates.order) - len(part), part.shape[1])
        return torch.cat([part, rest])

    @cached_property
    def values(self) -> Tensor:
        values = self.coordinates.restore(self._whole(self.drawn.values)).T
        return values if self.x is None else self.x.where(self.fixed, values)

    @cached_property
    def log_probs(self) -> Tensor:
        coordinates, x = self.coordinates, self.x.T
        slopes = coordinates.margins(x.where(coordinates.margins.stepped, x.nan_to_num(0)))[1]
        slopes = slopes.masked_fill(
            torch.logical_or(*coordinates.outside(x, closed=True)), -math.inf
        )
        slopes = slopes.where(self.fixed.T, 0)[coordinates.order[: len(self.drawn.scores)]]
        return coordinates.in_data_order(self._whole(self.drawn.scores + slopes)).T


class Sweep:
    def __init__(self, coordinates: Coordinates, layers: Layers) -> None:
        self.coordinates, self.layers = coordinates, layers
        self.columns = coordinates.margins.types
        self.order = tuple(coordinates.order.tolist())
        self.device, self.dtype = coordinates.spread.device, coordinates.spread.dtype
        self.chunk = sampling_chunk(coordinates)

    def parents(self, stage: int) -> Sequence[int]:
        return self.coordinates.wiring.of(stage)

    def noise(self, scores: Tensor, inverted: Sequence[bool], generator: torch.Generator) -> Noise:
        fresh = Noise.fresh((len(inverted), len(scores)), self.layers.networks.biases[0], generator)
        if chosen := [stage for stage, wanted in enumerate(inverted) if wanted]:
            wide = normal_to_log_odds(scores.T[chosen])
            stepped = self.coordinates.margins.stepped[self.coordinates.order[chosen]]
            wide = wide.clamp(FAR_TAIL, -FAR_TAIL).where(stepped, wide)
            fresh = fresh._replace(log_odds=fresh.log_odds.to(wide.dtype))
            fresh.log_odds[chosen] = wide
        return fresh

    def run(
        self,
        context: Tensor,
        noise: Noise,
        inverted: Sequence[bool],
        x: Tensor | None = None,
        fixed: Tensor | None = None,
        present: Tensor | None = None,
    ) -> Swept:
        known = None if x is None else SimpleNamespace(values=x, fixed=fixed, present=present)
        drawn = sampler.complete(self.coordinates, self.layers, context, noise, inverted, known)
        return Swept(self.coordinates, drawn, x, fixed)

    def invert(self, context: Tensor, log_odds: Tensor) -> Swept:
        return self.run(context, Noise(log_odds, log_odds, None), [True] * len(log_odds))

    def law(self, column: int, x: Tensor, context: Tensor) -> ColumnLaw:
        return ColumnLaw(self.coordinates, self.layers, column, x, context)

    def normal_scores(self, x: Tensor, context: Tensor, generator: torch.Generator) -> Tensor:
        encoded = self.coordinates(x, context)
        within = uniform_noise(encoded.log_sizes.shape, x, generator)
        log_odds = self.layers(encoded.inputs, encoded.anchors).log_odds(encoded.points, within)
        return log_odds_to_normal(log_odds.to(x.dtype)).T
