"""Rows as the layers see them: endless training batches, and the validation score."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.flow.calibration import starting_quantiles
from triflow.flow.chunks import scoring_chunk
from triflow.flow.coordinates import Encoded
from triflow.flow.layers import Layers
from triflow.flow.rows import Rows, RowSource
from triflow.flow.ties import TieSpreader
from triflow.training.stages import Trainable

_ROWS_AT_ONCE = 8192
_FEATURES_AT_ONCE = 2**20
_FEATURES_KEPT = 2**25
_GOLDEN = (5**0.5 - 1) / 2


def derive_seed(*keys: int) -> int:
    """An independent seed for each list of keys, so that no part of a run depends on another."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


class Batch(NamedTuple):
    """Real rows, in the data's units and as the layers see them."""

    x: Tensor
    context: Tensor
    inputs: Tensor
    residuals: Tensor

    def of_stages(self, stages: Tensor) -> "Batch":
        return self._replace(residuals=self.residuals[stages])


class Feed(ABC):
    """Encodes a piece at a time. A row has ``width`` features; ``chunk`` are scored at once."""

    def __init__(
        self, model: Trainable, training: RowSource, validation: RowSource, width: int, chunk: int
    ) -> None:
        self.training, self.validation, self.width, self.chunk = training, validation, width, chunk
        self.device, self.dtype = model.device, model.layers.dtype
        small = len(validation) * width <= _FEATURES_KEPT
        self.kept_validation = list(self._encoded_validation()) if small else None

    def batches(self, size: int, seed: int, start: int) -> Iterator[Batch]:
        """The batches of this seed from number ``start`` on. Rows come up as their weights say."""
        count = max(min(_ROWS_AT_ONCE, _FEATURES_AT_ONCE // self.width) // size, 1)
        weights = self.training.own_weights
        cumulative = None if weights is None else weights.cumsum(0) / weights.sum()
        # A piece takes one row from each stratum. Golden steps within a stratum give each row its
        # due sooner than independent draws would, and need no memory of earlier pieces.
        generator = torch.Generator().manual_seed(seed)
        offsets = torch.rand(count * size, dtype=torch.float64, generator=generator)
        for piece in itertools.count(start // count):
            generator.manual_seed(derive_seed(seed, piece))
            strata = torch.randperm(len(offsets), generator=generator)
            draws = (strata + (offsets[strata] + piece * _GOLDEN) % 1) / len(offsets)
            if cumulative is None:
                places = (draws * len(self.training)).long()
            else:
                places = torch.searchsorted(cumulative, draws)
            chosen = self.training[places.clamp(max=len(self.training) - 1)]
            rows, (inputs, residuals, _) = self._encode(chosen, generator)
            x, context = (part.split(size) for part in rows[:2])
            batches = map(Batch, x, context, inputs.split(size, 1), residuals.split(size, 1))
            yield from itertools.islice(batches, max(start - piece * count, 0), None)

    @torch.no_grad()
    def score(self, layers: Layers, stages: Tensor) -> Tensor:
        """Each stage's mean log-likelihood of the validation rows, in the data's units."""
        parts = [
            (layers(inputs).log_densities(residuals[None, stages])[0] + log_slopes[stages]) @ shares
            for (inputs, residuals, log_slopes), shares in self.kept_validation
            or self._encoded_validation()
        ]
        return torch.stack(parts).sum(0)

    @abstractmethod
    def starting_quantiles(self, stages: Tensor) -> Tensor:
        """The quantiles ``(m, stages)`` of the training rows' residuals."""

    @abstractmethod
    def _encode(self, rows: Rows, generator: torch.Generator) -> tuple[Rows, Encoded]:
        """The rows as the model would draw them, and as its layers see them."""

    def _encoded_validation(self) -> Iterator[tuple[Encoded, Tensor]]:
        generator, weights = torch.Generator().manual_seed(0), self.validation.own_weights
        total = len(self.validation) if weights is None else weights.sum()
        for start in range(0, len(self.validation), self.chunk):
            rows = self.validation[start : start + self.chunk]
            shares = (rows.weights / total).to(self.dtype).to(self.device)
            yield self._encode(rows, generator)[1], shares


class FlowFeed(Feed):
    """Spreads ties, and encodes in float64 on the CPU, whatever the flow runs on."""

    def __init__(self, flow: TriangularFlow, training: RowSource, validation: RowSource) -> None:
        self.coordinates, self.data_dtype = (
            copy.deepcopy(flow.coordinates).cpu().double(),
            flow.dtype,
        )
        self.spread_ties = TieSpreader(training.sample().x, flow.supports)
        width = sum(training.widths) * flow.layers.networks.features
        super().__init__(flow, training, validation, width, scoring_chunk(flow.layers))

    def starting_quantiles(self, stages: Tensor) -> Tensor:
        rows, generator = self.training.sample(), torch.Generator().manual_seed(0)
        pieces = map(Rows, *(part.split(self.chunk) for part in rows))
        residuals = torch.cat([self._encode(p, generator)[1].residuals.cpu() for p in pieces], 1)
        angles = self.coordinates.wiring.angles
        return starting_quantiles(residuals, rows.weights, angles)[stages.cpu()].T

    def _encode(self, rows: Rows, generator: torch.Generator) -> tuple[Rows, Encoded]:
        x, context = self.spread_ties(rows.x, generator), rows.context.double()
        encoded = [part.to(self.dtype).to(self.device) for part in self.coordinates(x, context)]
        x, context = (part.to(self.data_dtype).to(self.device) for part in (x, context))
        return Rows(x, context, rows.weights), Encoded(*encoded)
