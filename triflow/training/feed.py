"""Rows as the layers see them: endless training batches, and the validation score."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.flow.chunks import scoring_chunk
from triflow.flow.coordinates import Encoded
from triflow.flow.layers import Layers
from triflow.flow.rows import Rows
from triflow.flow.ties import TieSpreader

_ROWS_ENCODED_AT_ONCE = 8192


class Batch(NamedTuple):
    """Real rows, in the data's units and as the layers see them."""

    x: Tensor
    context: Tensor
    inputs: Tensor
    residuals: Tensor

    def of_stages(self, stages: Tensor) -> "Batch":
        return self._replace(residuals=self.residuals[stages])


class Feed:
    """Encodes in float64 on the CPU, whatever the flow runs on, and a piece at a time."""

    def __init__(
        self, flow: TriangularFlow, training: Rows, validation: Rows, generator: torch.Generator
    ) -> None:
        self.training, self.validation, self.generator = training, validation, generator
        self.coordinates = copy.deepcopy(flow.coordinates).cpu().double()
        self.device, self.dtype, self.data_dtype = flow.device, flow.layers.dtype, flow.dtype
        self.spread_ties = TieSpreader(training.x, flow.supports)

        chunk = scoring_chunk(flow.layers)
        shares = (validation.weights / validation.weights.sum()).to(self.dtype).to(self.device)
        self.encoded_validation = [
            (
                self._encode(self._spread(validation[start : start + chunk])),
                shares[start : start + chunk],
            )
            for start in range(0, len(validation), chunk)
        ]

    def batches(self, size: int) -> Iterator[Batch]:
        """Batches without end. A row comes up in proportion to its weight."""
        at_once = size * max(_ROWS_ENCODED_AT_ONCE // size, 1)
        cumulative = self.training.weights.cumsum(0)
        count = at_once * -(-len(cumulative) // at_once)
        while True:
            # Evenly spaced draws give each row its due, with less noise than independent ones.
            offset = torch.rand((), dtype=cumulative.dtype, generator=self.generator)
            draws = (torch.randperm(count, generator=self.generator) + offset) / count
            drawn = torch.searchsorted(cumulative[:-1], draws * cumulative[-1])
            for rows in drawn.split(at_once):
                spread = self._spread(self.training[rows])
                inputs, residuals, _ = self._encode(spread)
                x, context = (
                    part.to(self.data_dtype).to(self.device).split(size)
                    for part in (spread.x, spread.context)
                )
                yield from map(Batch, x, context, inputs.split(size, 1), residuals.split(size, 1))

    @torch.no_grad()
    def score(self, layers: Layers, stages: Tensor) -> Tensor:
        """Each stage's mean log-likelihood of the validation rows, in the data's units."""
        parts = [
            (layers(inputs).log_density(residuals[stages]) + log_slopes[stages]) @ shares
            for (inputs, residuals, log_slopes), shares in self.encoded_validation
        ]
        return torch.stack(parts).sum(0)

    def _spread(self, rows: Rows) -> Rows:
        return Rows(self.spread_ties(rows.x, self.generator), rows.context.double(), rows.weights)

    def _encode(self, rows: Rows) -> Encoded:
        encoded = self.coordinates(rows.x, rows.context)
        return Encoded(*(part.to(self.dtype).to(self.device) for part in encoded))
