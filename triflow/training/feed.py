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
    """Rows in the data's units, the parts of their ``Encoded``, and their folds."""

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
        self.spread_ties = TieSpreader(self.training.sample().x, flow.types)
        self.width, self.chunk = flow.coordinates.wiring.starts[-1], scoring_chunk(flow.layers)
        self.encoded: dict[int | None, list[tuple[Encoded, Tensor]]] = {}

    @property
    def checked_rows(self) -> float:
        """The effective count of the rows that validate a run."""
        folded = self.folds.share * self.folds.critics
        return (
            self.validation.effective_count
            if self.validation
            else folded * self.training.effective_count
        )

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

    def score(self, layers: Layers, stages: Tensor) -> Tensor:
        """Each stage's mean log-likelihood of the validation rows, in the data's units."""
        return torch.stack([own @ shares for own, shares in self.row_scores(layers, stages)]).sum(0)

    @torch.no_grad()
    def row_scores(
        self,
        layers: Layers,
        stages: Tensor,
        fold: int | None = None,
        section: Section | None = None,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """In pieces, those ``(stages, n)`` of the validation rows or a fold, and the rows' shares.

        ``stages`` are those of the layers, or of their section.
        """
        for encoded, shares in self._held_out(fold):
            inputs, points, anchors, log_sizes = encoded.of_stages(stages)
            scores = layers(inputs, anchors, section).log_densities(points[None])[0] + log_sizes
            yield scores.nan_to_num(-math.inf, -math.inf, -math.inf), shares

    def starting_quantiles(self, stages: Tensor) -> Tensor:
        """The quantiles ``(m, stages)`` of the training rows' residuals."""
        x, context, weights = self.training.sample()
        x = self.spread_ties(x, torch.Generator().manual_seed(0))
        return starting_quantiles(self.coordinates, Rows(x, context.double(), weights))[
            stages.cpu()
        ].T

    def _held_out(self, fold: int | None) -> Iterable[tuple[Encoded, Tensor]]:
        """Pieces of the validation rows or of a fold, with each row's share of the weight."""
        if fold in self.encoded:
            return self.encoded[fold]
        rows = (
            self.validation
            if fold is None
            else self.training.subset((self.folds.of_rows == fold).numpy())
        )
        assert rows is not None
        generator, weights = torch.Generator().manual_seed(0), rows.own_weights
        total = len(rows) if weights is None else weights.sum()
        pieces = (
            (
                self._encode(self._spread(own, generator)),
                (own.weights / total).to(self.dtype).to(self.device),
            )
            for own in (rows[at : at + self.chunk] for at in range(0, len(rows), self.chunk))
        )
        if len(rows) * self.width * (1 if fold is None else self.folds.critics) > _FEATURES_KEPT:
            return pieces
        return self.encoded.setdefault(fold, list(pieces))

    def _spread(self, rows: Rows, generator: torch.Generator) -> Rows:
        return Rows(self.spread_ties(rows.x, generator), rows.context.double(), rows.weights)

    def _encode(self, rows: Rows) -> Encoded:
        encoded = self.coordinates(rows.x, rows.context)
        return Encoded(*(part.to(self.dtype).to(self.device) for part in encoded))
