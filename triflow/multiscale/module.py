"""The multiscale flow: one density of whole items, from a basis and a flow for each level.

The basis is linear and invertible, so an item's density is that of its coefficients, times a
constant. The chain rule splits that into the density of the coarsest item, and those of each
level's details given the coarser item. An *item* is one signal or image, and a *level* is one of
its resolutions.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from triflow import checks
from triflow.cdfs import CDF
from triflow.checks import Data
from triflow.chunks import map_rows
from triflow.files import FilePath
from triflow.flow import TriangularFlow
from triflow.flow.construction.building import from_config
from triflow.flow.construction.config import to_config
from triflow.flow.construction.consistency import check_flow, require
from triflow.multiscale.bases import Basis, basis_from_config, decompose
from triflow.multiscale.neighbours import Neighbours, neighbours_of
from triflow.storage import write_model

# Items go through the flows in chunks, because their contexts are many times their size.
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
            total: Any = self.basis.log_determinant
            levels = zip(self.flows, self.neighbours, decompose(self.basis, items), strict=True)
            for flow, neighbours, (coarse, details) in levels:
                rows, contexts, scales = neighbours.as_rows(coarse, details)
                log_probs = flow.log_prob(rows, contexts if flow.context else None)
                # Each of a row's features was divided by its scale.
                total = total + (log_probs - flow.features * scales[..., 0].log()).sum(1)
            return total

        return self._map_items(score, x, "x", self.basis.shape)

    def coarsen(self, x: Data, level: int = 1) -> Tensor:
        """Items ``(..., *shape)`` at a coarser level: small images, or leading coefficients."""
        checks.check_count(level, "level", 1, self.basis.levels)

        def reduce(items: Tensor) -> Tensor:
            coarse, _ = decompose(self.basis, items)[level - 1]
            return coarse

        return self._map_items(reduce, x, "x", self.basis.shape)

    def enlarge(self, coarse: Data, level: int = 1) -> Tensor:
        """The items ``(..., *shape)`` with this coarse version and no details: a large preview."""
        checks.check_count(level, "level", 1, self.basis.levels)
        return self._refine(coarse, level, 0, (), self._zero_details)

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
        return self._refine(coarsest, top, level, (), partial(self._draw_details, generator))

    @torch.no_grad()
    def upsample(
        self,
        coarse: Data,
        level: int = 1,
        n: int | Sequence[int] = (),
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw full-size items ``(*n, ..., *shape)`` that coarsen to ``coarse`` at this level."""
        checks.check_count(level, "level", 1, self.basis.levels)
        copies = checks.check_sample_shape(n)
        return self._refine(coarse, level, 0, copies, partial(self._draw_details, generator))

    def save(self, path: FilePath) -> None:
        """Write a model file that ``triflow.load`` opens."""
        config = {
            "basis": self.basis.to_config(),
            "flows": [to_config(flow) for flow in self.flows],
        }
        write_model(path, "multiscale", config, self)

    @classmethod
    def from_config(cls, config: dict[str, Any], cdf: CDF | None) -> "MultiscaleFlow":
        """An untrained model of a saved shape."""
        basis = basis_from_config(config["basis"])
        flows = [from_config(flow_config, cdf) for flow_config in config["flows"]]
        return cls(basis, neighbours_of(basis), flows)

    def check_consistency(self) -> None:
        """Raise a ``ValueError`` if the pieces of a loaded model do not fit together."""
        require(len(self.flows) == len(self.neighbours), "the number of levels")
        for flow in self.flows:
            check_flow(flow)
        self.log_prob(torch.zeros(self.basis.shape))

    def _zero_details(self, coarse: Tensor, level: int) -> Tensor:
        """Rows ``(n, positions, features)`` of zeros for a level's details."""
        neighbours = self.neighbours[level]
        return coarse.new_zeros(len(coarse), neighbours.positions, neighbours.features)

    def _draw_details(
        self, generator: torch.Generator | None, coarse: Tensor, level: int
    ) -> Tensor:
        """Rows ``(n, positions, features)`` of a level's details, drawn in waves.

        A wave is a group of positions that do not depend on each other.
        """
        flow, neighbours = self.flows[level], self.neighbours[level]
        rows = self._zero_details(coarse, level)
        for wave in neighbours.waves:
            at = torch.tensor(wave, device=coarse.device)
            contexts, scales = neighbours.describe(coarse, rows, at)
            rows[:, at] = flow.sample((), contexts, generator=generator).to(scales) * scales
        return rows

    def _refine(
        self,
        coarse: Data,
        start: int,
        stop: int,
        copies: tuple[int, ...],
        details_for: Callable[[Tensor, int], Tensor],
    ) -> Tensor:
        """Take items from the level ``start`` to the finer level ``stop``, by adding details.

        ``details_for(coarser_items, level)`` gives the details ``(n, positions, features)``.
        ``copies`` is the shape of the draws for each item.
        """

        def refine(items: Tensor) -> Tensor:
            for level in reversed(range(stop, start)):
                rows = details_for(items, level)
                details = rows.mT.reshape(len(items), *self.basis.detail_shape(level))
                items = self.basis.merge(items, details, level)
            return items if stop else self.basis.leave(items)

        return self._map_items(refine, coarse, "coarse", self.basis.shapes[start], copies)

    def _map_items(
        self,
        function: Callable[[Tensor], Tensor],
        x: Data,
        name: str,
        shape: tuple[int, ...],
        copies: tuple[int, ...] = (),
    ) -> Tensor:
        """Check a user's items ``(..., *shape)``, and apply a function to chunks ``(n, *shape)``.

        The result begins with the axes ``(*copies, ...)``. ``name`` is the argument's, for errors.
        """
        flat_items = checks.as_items(x, name, shape).flatten(-len(shape))
        flow = self.flows[0]
        dtype = torch.promote_types(flat_items.dtype, flow.dtype)
        if flow.device.type == "mps":  # Apple's GPUs have no float64.
            dtype = flow.dtype

        def apply(chunk: Tensor) -> Tensor:
            return function(chunk.to(flow.device, dtype).unflatten(1, shape))

        chunk_size = max(_VALUES_AT_ONCE // math.prod(self.basis.shape), 1)
        return map_rows(apply, (*copies, *flat_items.shape[:-1]), (flat_items,), chunk_size)
