"""Rows as the layers see them: endless training batches, and the validation score."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow.columns.ties import TieSpreader
from triflow.conditioners import Section
from triflow.flow import TriangularFlow
from triflow.flow.calibration import starting_quantiles
from triflow.flow.chunks import scoring_chunk
from triflow.flow.coordinates import Encoded
from triflow.flow.layers import Layers
from triflow.training import recipe
from triflow.rows import Rows
from triflow.training.split import Split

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
    folds: Tensor

    def of_stages(self, stages: Tensor) -> "Batch":
        return self._replace(points=self.points[stages], anchors=self.anchors[stages])


class Feed:
    """Spreads ties, and encodes pieces in float64 on the CPU, whatever the flow runs on."""

    def __init__(self, flow: TriangularFlow, rows: Split, stretched: bool = False) -> None:
        self.training, self.validation, self.folds = rows
        self.device, self.dtype, self.data_dtype = flow.device, flow.layers.dtype, flow.dtype
        self.coordinates = copy.deepcopy(flow.coordinates).cpu().double()
        if not stretched:  # the layers train as they are, and their tails are matched afterwards
            self.coordinates.margins.stretch.release()
        self.sample = self.training.sample()
        self.spread_ties = TieSpreader(self.sample.x, flow.types)
        self.width, self.chunk = flow.coordinates.wiring.starts[-1], scoring_chunk(flow.layers)
        self.encoded: dict[int | None, list[tuple[Encoded, Tensor]]] = {}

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
            places = places.clamp(max=len(self.training) - 1)
            rows = self._spread(self.training[places], generator)
            batches = self.as_batches(rows, self.folds.of_rows[places], size)
            yield from itertools.islice(batches, max(start - piece * count, 0), None)

    def as_batches(self, rows: Rows, folds: Tensor, size: int) -> Iterator[Batch]:
        x, context = (part.to(self.data_dtype).to(self.device).split(size) for part in rows[:2])
        encoded = (part.split(size, 1) for part in self._encode(rows)[:3])
        return map(Batch, x, context, *encoded, folds.to(self.device).split(size))

    @torch.no_grad()
    def score(
        self, layers: Layers, stages: Tensor, fold: int | None = None, section: Section | None = None
    ) -> Tensor:
        """Each stage's mean log-likelihood of the validation rows or a fold, in the data's units.

        ``stages`` are those of the layers, or of their section.
        """
        parts = []
        for encoded, shares in self._held_out(fold):
            inputs, points, anchors, log_sizes = encoded.of_stages(stages)
            log_densities = layers(inputs, anchors, section).log_densities(points[None])[0]
            if fold is not None and recipe.EPS:
                st = self.__dict__.setdefault("st", {}).setdefault((fold, len(parts)), log_densities.clone())
                log_densities = torch.logaddexp(log_densities + math.log(1 - recipe.EPS), st[stages] + math.log(recipe.EPS))
            parts.append((log_densities + log_sizes) @ shares)
        return torch.stack(parts).sum(0).nan_to_num(-math.inf, -math.inf, -math.inf)

    def score_folds(self, layers: Layers, stages: Tensor, ends: list[int]) -> list[float]:
        """The same for the layers between each two ends, on a fold each."""
        whole, scores = self.coordinates.wiring.sections[-1], []
        for fold, (start, stop) in enumerate(itertools.pairwise(ends)):
            if start < stop:
                section = whole._replace(start=start, stop=stop)
                scores += self.score(layers, stages[start:stop], fold, section).tolist()
        return scores

    def starting_quantiles(self, stages: Tensor) -> Tensor:
        """The quantiles ``(m, stages)`` of the training rows' residuals."""
        x, context, weights = self.sample
        x = self.spread_ties(x, torch.Generator().manual_seed(0))
        return starting_quantiles(self.coordinates, Rows(x, context.double(), weights))[
            stages.cpu()
        ].T

    def _held_out(self, fold: int | None) -> Iterable[tuple[Encoded, Tensor]]:
        """Pieces of the validation rows or of a fold, with each row's share of the weight."""
        if fold in self.encoded:
            return self.encoded[fold]
        rows = self.validation if fold is None else self.training.subset((self.folds.of_rows == fold).numpy())
        assert rows is not None
        generator, weights = torch.Generator().manual_seed(0), rows.own_weights
        total = len(rows) if weights is None else weights.sum()
        pieces = (
            (self._encode(self._spread(own, generator)), (own.weights / total).to(self.dtype).to(self.device))
            for own in (rows[at : at + self.chunk] for at in range(0, len(rows), self.chunk))
        )
        if len(rows) * self.width * (1 if fold is None else self.folds.count) > _FEATURES_KEPT:
            return pieces
        return self.encoded.setdefault(fold, list(pieces))

    def _spread(self, rows: Rows, generator: torch.Generator) -> Rows:
        return Rows(self.spread_ties(rows.x, generator), rows.context.double(), rows.weights)

    def _encode(self, rows: Rows) -> Encoded:
        encoded = self.coordinates(rows.x, rows.context)
        return Encoded(*(part.to(self.dtype).to(self.device) for part in encoded))
