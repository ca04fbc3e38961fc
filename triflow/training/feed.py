"""Rows as the layers see them: endless training batches, and the validation score."""

import copy
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow.columns.ties import TieSpreader
from triflow.flow import TriangularFlow
from triflow.flow.calibration import starting_quantiles
from triflow.flow.chunks import scoring_chunk
from triflow.flow.coordinates import Encoded
from triflow.flow.layers import Layers
from triflow.rows import Rows, RowSource

_ROWS_AT_ONCE = 8192
_FEATURES_AT_ONCE = 2**20
_FEATURES_KEPT = 2**25
_GOLDEN = (5**0.5 - 1) / 2


def derive_seed(*keys: int) -> int:
    """An independent seed for each list of keys, so that no part of a run depends on another."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


class Batch(NamedTuple):
    """Real rows in the data's units, and the parts of their ``Encoded``."""

    x: Tensor
    context: Tensor
    inputs: Tensor
    points: Tensor
    anchors: Tensor

    def of_stages(self, stages: Tensor) -> "Batch":
        return self._replace(points=self.points[stages], anchors=self.anchors[stages])


class Feed:
    """Spreads ties, and encodes pieces in float64 on the CPU, whatever the flow runs on."""

    def __init__(
        self,
        flow: TriangularFlow,
        training: RowSource,
        validation: RowSource,
        stretched: bool = False,
    ) -> None:
        self.training, self.validation = training, validation
        self.device, self.dtype, self.data_dtype = flow.device, flow.layers.dtype, flow.dtype
        self.coordinates = copy.deepcopy(flow.coordinates).cpu().double()
        if not stretched:  # the layers train as they are, and their tails are matched afterwards
            self.coordinates.margins.stretch.release()
        self.spread_ties = TieSpreader(training.sample().x, flow.types)
        self.width, self.chunk = flow.coordinates.wiring.starts[-1], scoring_chunk(flow.layers)
        small = len(validation) * self.width <= _FEATURES_KEPT
        self.kept_validation = list(self._encoded_validation()) if small else None

    def batches(self, size: int, seed: int, start: int) -> Iterator[Batch]:
        """The batches of this seed from number ``start`` on. Rows come up as their weights say."""
        count = max(min(_ROWS_AT_ONCE, _FEATURES_AT_ONCE // self.width) // size, 1)
        weights = self.training.own_weights
        cumulative = None if weights is None else weights.cumsum(0) / weights.sum()
        # The rows are cut into as many equal stretches as a piece has rows, and each gives one.
        # From piece to piece, the pick moves along its stretch by the golden ratio. That visits
        # all rows more evenly than random draws do, and a resumed run can start at any piece.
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
            rows, encoded = self._encode(chosen, generator)
            x, context = (part.split(size) for part in rows[:2])
            batches = map(Batch, x, context, *(part.split(size, 1) for part in encoded[:3]))
            yield from itertools.islice(batches, max(start - piece * count, 0), None)

    @torch.no_grad()
    def score(self, layers: Layers, stages: Tensor) -> Tensor:
        """Each stage's mean log-likelihood of the validation rows, in the data's units."""
        parts = []
        for encoded, shares in self.kept_validation or self._encoded_validation():
            inputs, points, anchors, log_sizes = encoded.of_stages(stages)
            parts.append(
                (layers(inputs, anchors).log_densities(points[None])[0] + log_sizes) @ shares
            )
        return torch.stack(parts).sum(0)

    def starting_quantiles(self, stages: Tensor) -> Tensor:
        """The quantiles ``(m, stages)`` of the training rows' residuals."""
        x, context, weights = self.training.sample()
        x = self.spread_ties(x, torch.Generator().manual_seed(0))
        return starting_quantiles(self.coordinates, Rows(x, context.double(), weights))[
            stages.cpu()
        ].T

    def _encoded_validation(self) -> Iterator[tuple[Encoded, Tensor]]:
        generator, weights = torch.Generator().manual_seed(0), self.validation.own_weights
        total = len(self.validation) if weights is None else weights.sum()
        for start in range(0, len(self.validation), self.chunk):
            rows = self.validation[start : start + self.chunk]
            shares = (rows.weights / total).to(self.dtype).to(self.device)
            yield self._encode(rows, generator)[1], shares

    def _encode(self, rows: Rows, generator: torch.Generator) -> tuple[Rows, Encoded]:
        x, context = self.spread_ties(rows.x, generator), rows.context.double()
        encoded = [part.to(self.dtype).to(self.device) for part in self.coordinates(x, context)]
        x, context = (part.to(self.data_dtype).to(self.device) for part in (x, context))
        return Rows(x, context, rows.weights), Encoded(*encoded)
