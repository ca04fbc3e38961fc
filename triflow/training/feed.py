"""Rows as the layers see them: endless training batches, and the validation score."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.flow.chunks import scoring_chunk
from triflow.flow.coordinates import Encoded
from triflow.flow.layers import Layers
from triflow.flow.rows import Rows
from triflow.flow.ties import TieSpreader

_ROWS_ENCODED_AT_ONCE = 8192


class Feed:
    """Encodes in float64 on the CPU, whatever the flow runs on, and a piece at a time."""

    def __init__(
        self, flow: TriangularFlow, training: Rows, validation: Rows, generator: torch.Generator
    ) -> None:
        self.training, self.validation, self.generator = training, validation, generator
        self.coordinates = copy.deepcopy(flow.coordinates).cpu().double()
        self.device, self.dtype = flow.device, flow.layers.dtype
        self.spread_ties = TieSpreader(training.x, flow.supports)

        chunk = scoring_chunk(flow.layers)
        shares = (validation.weights / validation.weights.sum()).to(self.dtype).to(self.device)
        self.encoded_validation = [
            (self._encode(validation[start : start + chunk]), shares[start : start + chunk])
            for start in range(0, len(validation), chunk)
        ]

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Network inputs and real residuals. A row comes up in proportion to its weight."""
        at_once = size * max(_ROWS_ENCODED_AT_ONCE // size, 1)
        cumulative = self.training.weights.cumsum(0)
        count = at_once * -(-len(cumulative) // at_once)
        while True:
            # Evenly spaced draws give each row its due, with less noise than independent ones.
            offset = torch.rand((), dtype=cumulative.dtype, generator=self.generator)
            draws = (torch.randperm(count, generator=self.generator) + offset) / count
            drawn = torch.searchsorted(cumulative[:-1], draws * cumulative[-1])
            for rows in drawn.split(at_once):
                inputs, residuals, _ = self._encode(self.training[rows])
                yield from zip(inputs.split(size, 1), residuals.split(size, 1), strict=True)

    @torch.no_grad()
    def score(self, layers: Layers, stages: Tensor) -> Tensor:
        """Each stage's mean log-likelihood of the validation rows, in the data's units."""
        parts = [
            (layers(inputs).log_density(residuals[stages]) + log_slopes[stages]) @ shares
            for (inputs, residuals, log_slopes), shares in self.encoded_validation
        ]
        return torch.stack(parts).sum(0)

    def _encode(self, rows: Rows) -> Encoded:
        encoded = self.coordinates(self.spread_ties(rows.x, self.generator), rows.context.double())
        return Encoded(*(part.to(self.dtype).to(self.device) for part in encoded))
