"""The multiscale flow."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triflow import checks, memory
from triflow.cdfs import CDF
from triflow.checks import Data
from triflow.files import FilePath
from triflow.flow import TriangularFlow
from triflow.flow.chunks import map_rows
from triflow.multiscale.bases import Basis, basis_from_config
from triflow.multiscale.neighbours import Neighbours, neighbours_of
from triflow.storage import write_model

_VALUES_AT_ONCE = 2**19


class MultiscaleFlow(nn.Module):
    """A density of signals or images: the coarsest item's, times that of each level's details.

    ``fit_multiscale`` makes one. Level 0 is the item itself, and each further level is coarser.

    Attributes:
        basis: A ``Wavelet`` or a ``Linear``.
        flows: A ``TriangularFlow`` for the details of each level, and one for the coarsest item.
    """

    def __init__(
        self, basis: Basis, neighbours: Sequence[Neighbours], flows: Sequence[TriangularFlow]
    ) -> None:
        super().__init__()
        self.basis = basis
        self.neighbours: Any = nn.ModuleList(neighbours)
        self.flows: Any = nn.ModuleList(flows)

    def forward(self, x: Data) -> Tensor:
        """The same as ``log_prob``."""
        return self.log_prob(x)

    def log_prob(self, x: Data) -> Tensor:
        """The log density ``(...)`` of items ``(..., *shape)``, in their own units."""

        def score(items: Tensor) -> Tensor:
            total = items.new_zeros(len(items)) + self.basis.log_determinant
            levels = zip(self.flows, self.neighbours, decompose(self.basis, items), strict=True)
            for flow, neighbours, (coarse, details) in levels:
                rows, context, size = as_rows(neighbours, coarse, details)
                densities = flow.log_prob(rows, context if flow.context else None)
                total = total + (densities - flow.features * size[..., 0].log()).sum(1)
            return total

        return self._map(score, x, "x", self.basis.shape)

    def coarsen(self, x: Data, level: int = 1) -> Tensor:
        """Items at a coarser level: small images, or a matrix's leading coefficients."""
        checks.check_count(level, "level", 1, self.basis.levels)

        def reduce(items: Tensor) -> Tensor:
            return list(decompose(self.basis, items))[level - 1][0]

        return self._map(reduce, x, "x", self.basis.shape)

    def enlarge(self, coarse: Data, level: int = 1) -> Tensor:
        """The items that have this coarse version and no details: a preview at full size."""
        checks.check_count(level, "level", 1, self.basis.levels)

        def pad(items: Tensor) -> Tensor:
            for finer in reversed(range(level)):
                details = items.new_zeros(len(items), *self.basis.detail_shape(finer))
                items = self.basis.merge(items, details, finer)
            return self.basis.leave(items)

        return self._map(pad, coarse, "coarse", self.basis.shapes[level])

    @torch.no_grad()
    def sample(
        self,
        n: int | Sequence[int] = (),
        level: int = 0,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Exact draws ``(*n, *shape)``. A higher ``level`` stops early, at a coarse preview."""
        checks.check_count(level, "level", 0, self.basis.levels)
        top = self.basis.levels
        coarsest = self.flows[top].sample(n, generator=generator)
        coarsest = coarsest.unflatten(-1, self.basis.shapes[top])
        return self._refine(coarsest, top, level, (), generator)

    @torch.no_grad()
    def upsample(
        self,
        coarse: Data,
        level: int = 1,
        n: int | Sequence[int] = (),
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Super-resolution: exact draws ``(*n, ..., *shape)`` given ``coarsen(x, level)``."""
        checks.check_count(level, "level", 1, self.basis.levels)
        return self._refine(coarse, level, 0, checks.check_sample_shape(n), generator)

    def save(self, path: FilePath) -> None:
        """Write a model file that ``triflow.load`` opens."""
        config = {"basis": self.basis.to_config(), "flows": [f.to_config() for f in self.flows]}
        write_model(path, "multiscale", config, self)

    @classmethod
    def from_config(cls, config: dict[str, Any], cdf: CDF | None) -> "MultiscaleFlow":
        """An untrained model of a saved shape."""
        values = math.prod(config["basis"]["shape"])
        if config["basis"]["kind"] == "Linear":
            memory.check_memory(8.0 * values**2, "a basis", torch.device("cpu"))
        basis = basis_from_config(config["basis"])
        flows = [TriangularFlow.from_config(flow, cdf) for flow in config["flows"]]
        return cls(basis, neighbours_of(basis), flows)

    def _refine(
        self,
        coarse: Data,
        start: int,
        stop: int,
        draws: tuple[int, ...],
        generator: torch.Generator | None,
    ) -> Tensor:
        def refine(items: Tensor) -> Tensor:
            for level in reversed(range(stop, start)):
                flow, neighbours = self.flows[level], self.neighbours[level]
                rows = items.new_zeros(len(items), neighbours.positions, flow.features)
                for wave in neighbours.waves:
                    at = torch.tensor(wave, device=items.device)
                    context, size = neighbours.describe(items, rows, at)
                    rows[:, at] = flow.sample((), context, generator=generator).to(size) * size
                shape = self.basis.detail_shape(level)
                details = neighbours.restore(rows).reshape(len(items), *shape)
                items = self.basis.merge(items, details, level)
            return items if stop else self.basis.leave(items)

        return self._map(refine, coarse, "coarse", self.basis.shapes[start], draws)

    def _map(
        self, function: Any, x: Data, name: str, shape: tuple[int, ...], draws: tuple[int, ...] = ()
    ) -> Tensor:
        items = checks.as_items(x, name, shape).flatten(-len(shape))
        dtype = torch.promote_types(items.dtype, self.flows[0].dtype)

        def apply(rows: Tensor) -> Tensor:
            return function(rows.to(self.flows[0].device, dtype).unflatten(1, shape))

        chunk = max(_VALUES_AT_ONCE // math.prod(self.basis.shape), 1)
        return map_rows(apply, draws + items.shape[:-1], (items,), chunk)


def decompose(basis: Basis, items: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each level the coarser item and the details; at last nothing, and the coarsest item."""
    items = basis.enter(items)
    for level in range(basis.levels):
        items, details = basis.split(items, level)
        yield items, details
    yield items[:, :0], items


def as_rows(
    neighbours: Neighbours, coarse: Tensor, details: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What a level's flow models ``(n, positions, d)``, its contexts, and the sizes taken out."""
    rows = neighbours.arrange(details)
    everywhere = torch.arange(neighbours.positions, device=rows.device)
    context, size = neighbours.describe(coarse, rows, everywhere)
    return rows / size, context, size
