"""The multiscale flow: one density of whole items, from a basis and a flow for each level.

The basis is linear and invertible, so an item's density is that of its coefficients, times a
constant. The chain rule splits that into the density of the coarsest item, and those of each
level's details given the coarser item. An *item* is one signal or image, and a *level* is one of
its resolutions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triflow import checks, positions
from triflow.cdfs import CDF
from triflow.checks import Data
from triflow.chunks import map_rows
from triflow.columns.ties import TieSpreader
from triflow.columns.types import Continuous
from triflow.envelope import Envelope
from triflow.files import FilePath
from triflow.flow import TriangularFlow
from triflow.flow.construction.building import from_config
from triflow.flow.construction.config import Kinds, to_config
from triflow.flow.construction.consistency import check_flow, require
from triflow.multiscale.bases import Basis, basis_from_config, decompose
from triflow.multiscale.labels import ItemContext
from triflow.multiscale.layouts import Canvas, Layout, layouts_of
from triflow.storage import write_model

# Items go through the flows in chunks, because their contexts are many times their size.
_VALUES_SCORED_AT_ONCE = 2**16
_VALUES_DRAWN_AT_ONCE = 2**20  # Only one wave's contexts are held at a time.


class MultiscaleFlow(nn.Module):
    """A law of signals or images: the coarsest item's, times that of each level's details.

    ``fit_multiscale`` makes one. Level 0 is the item itself, and each further level is coarser. If
    it was fitted with a context, its methods need one: a single one, or one for each item.

    Attributes:
        basis: A ``Pixels``, a ``Wavelet`` or a ``Linear``.
        flows: A ``TriangularFlow`` for the details of each split, and one for the coarsest item.
    """

    def __init__(
        self,
        basis: Basis,
        layouts: Sequence[Layout],
        flows: Sequence[TriangularFlow],
        given: ItemContext,
        envelope: Envelope | None,
    ) -> None:
        super().__init__()
        self.basis = basis
        self.neighbours: Any = nn.ModuleList(layouts)  # Model files know them by this name.
        self.flows: Any = nn.ModuleList(flows)
        self.given = given
        self.envelope = envelope

    def forward(self, x: Data, context: Any = None) -> Tensor:
        """The same as ``log_prob``."""
        return self.log_prob(x, context)

    def log_prob(self, x: Data, context: Any = None) -> Tensor:
        """The log density ``(...)`` of items ``(..., *shape)``, in their own units.

        For whole numbers in the basis ``"pixels"``, it is their log probability.
        """

        def score(items: Tensor, given: Tensor) -> Tensor:
            canvases, total = self._canvases(items, given)
            for flow, canvas in zip(self.flows, canvases, strict=True):
                view = canvas.look(torch.arange(canvas.layout.positions, device=items.device))
                total = total + positions.log_probs(flow, view, canvas.details).sum(1)
            return total

        items = self._flat(x, "x", self.basis.shape)
        given = self.given.encode(context)
        return self._map(score, items, self.basis.shape, given, _VALUES_SCORED_AT_ONCE)

    def coarsen(self, x: Data, level: int = 1) -> Tensor:
        """Items ``(..., *shape)`` at a coarser level: small images, or leading coefficients."""
        split = self._split_of(level, 1)

        def reduce(items: Tensor, given: Tensor) -> Tensor:
            canvases, _ = self._canvases(items, given)
            return canvases[split - 1].coarse

        return self._map(reduce, self._flat(x, "x", self.basis.shape), self.basis.shape)

    def enlarge(self, coarse: Data, level: int = 1) -> Tensor:
        """The items ``(..., *shape)`` with this coarse version and no details: a large preview."""
        start = self._split_of(level, 1)

        def refine(items: Tensor, _: Tensor) -> Tensor:
            for split in reversed(range(start)):
                items = self.basis.merge(items, self.basis.blank_details(items, split), split)
            return self._finished(items)

        shape = self.basis.shapes[start]
        return self._map(refine, self._flat(coarse, "coarse", shape), shape)

    @torch.no_grad()
    def sample(
        self,
        n: int | Sequence[int] = (),
        level: int = 0,
        *,
        context: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Exact draws ``(*n, *shape)``, or ``(*n, B, *shape)`` for B contexts.

        A higher ``level`` stops early, at a coarse preview.
        """
        stop, top = self._split_of(level, 0), self.basis.splits

        def draw(nothing: Tensor, given: Tensor) -> Tensor:
            coarsest = self._draw_details(nothing, given, top, generator)
            return self._refine(coarsest, given, top, stop, generator)

        nothing = torch.empty(0, dtype=self.flows[-1].dtype)
        copies = checks.check_sample_shape(n)
        return self._map(draw, nothing, (0,), self.given.encode(context), copies=copies)

    @torch.no_grad()
    def upsample(
        self,
        coarse: Data,
        level: int = 1,
        n: int | Sequence[int] = (),
        *,
        context: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw full-size items ``(*n, ..., *shape)`` that coarsen to ``coarse`` at this level."""
        start = self._split_of(level, 1)

        def draw(items: Tensor, given: Tensor) -> Tensor:
            return self._refine(items, given, start, 0, generator)

        shape, copies = self.basis.shapes[start], checks.check_sample_shape(n)
        items = self._flat(coarse, "coarse", shape)
        return self._map(draw, items, shape, self.given.encode(context), copies=copies)

    def save(self, path: FilePath) -> None:
        """Write a model file that ``triflow.load`` opens."""
        config = {
            "basis": self.basis.to_config(),
            "flows": [to_config(flow) for flow in self.flows],
            "context": self.given,
            "envelope": self.envelope,
            "span": getattr(self.neighbours[0], "span", None),
            "ceilings": [getattr(layout, "ceiling", None) for layout in self.neighbours],
        }
        write_model(path, "multiscale", config, self)

    @classmethod
    def from_config(cls, config: dict[str, Any], cdf: CDF | None, kinds: Kinds) -> "MultiscaleFlow":
        """An untrained model of a saved shape. ``kinds`` reads a column of whole numbers."""
        basis = basis_from_config(config["basis"])
        flows = [from_config(flow_config, cdf, kinds) for flow_config in config["flows"]]
        given = ItemContext(*config.get("context", ()))
        envelope = Envelope(*config["envelope"]) if config.get("envelope") else None
        layouts = layouts_of(basis, config.get("span"), config.get("ceilings"))
        return cls(basis, layouts, flows, given, envelope)

    def check_consistency(self) -> None:
        """Raise a ``ValueError`` if the pieces of a loaded model do not fit together."""
        require(len(self.flows) == len(self.neighbours), "the number of levels")
        for flow in self.flows:
            check_flow(flow)
        width, classes = self.given
        context = classes[0] if classes else torch.zeros(width) if width else None
        self.log_prob(torch.zeros(self.basis.shape), context)

    def _layers_to_check(self, x: Data, context: Any, training: Any, groups: Any) -> Iterator[Any]:
        """Give random positions of each split as rows for ``diagnose``, coarsest first."""
        # The diagnostics are slow to import, and nothing else here needs them.
        from triflow.diagnostics.diagnosing import LayerRows
        from triflow.diagnostics.diagnosis import MOST_ROWS

        if training is not None or groups is not None:
            raise TypeError("diagnose takes no training items and no groups for a multiscale flow")
        flow, generator = self.flows[0], checks.as_generator(0)
        flat_items, shape = checks.as_flat_items(x, "x", self.basis.shape)
        items = checks.as_table(flat_items[:MOST_ROWS], "x")
        if self.envelope:  # As in training, values on a grid are spread over their cells.
            values = items.reshape(-1, 1)
            items = TieSpreader(values[:_VALUES_DRAWN_AT_ONCE], [Continuous()])(values, generator)
        items = items.reshape(-1, *shape).to(flow.device, flow.dtype)
        given = self.given.encode(context)
        checks.check_broadcast(torch.empty(len(flat_items), 0), "x", given)
        canvases, _ = self._canvases(items, given.expand(len(flat_items), -1).to(items))
        for split, canvas in reversed([*enumerate(canvases)]):
            size, features = canvas.layout.positions, canvas.layout.features
            chosen = torch.randperm(len(items) * size, generator=generator)[:MOST_ROWS]
            numbers, at = (chosen // size).to(flow.device), (chosen % size).to(flow.device)
            view = canvas.look(at, numbers)
            rows = view.to_rows(canvas.details[numbers, at])
            names = [f"split {split}, value {k}" for k in range(features)]
            yield LayerRows.of(self.flows[split], rows, view.context, numbers.cpu(), names)

    def _canvases(self, items: Tensor, given: Tensor) -> tuple[list[Canvas], Any]:
        """Give each split of items ``(n, *shape)``, and the log-determinant of that map."""
        log_determinant = self.basis.log_determinant
        if self.envelope:
            items, log_slopes = self.envelope.expand(items)
            log_determinant = log_determinant + log_slopes.flatten(1).sum(1)
        pairs = zip(self.neighbours, decompose(self.basis, items), strict=True)
        return [Canvas.of(layout, *pair, given) for layout, pair in pairs], log_determinant

    def _finished(self, items: Tensor) -> Tensor:
        """Give the items that have been merged to full size, in the data's units."""
        items = self.basis.leave(items)
        return self.envelope.contract(items) if self.envelope else items

    def _split_of(self, level: int, least: int) -> int:
        """Check a user's level, and give the number of splits that lead to it."""
        level = checks.check_count(level, "level", least, self.basis.levels)
        return level * self.basis.splits_a_level

    def _draw_details(
        self, coarse: Tensor, given: Tensor, split: int, generator: torch.Generator | None
    ) -> Tensor:
        """Draw the details of a split, or after the last split the coarsest items."""
        layout, is_top = self.neighbours[split], split == self.basis.splits
        shape = self.basis.shapes[split] if is_top else self.basis.detail_shape(split)
        canvas = Canvas.of(layout, coarse, coarse.new_zeros(len(coarse), *shape), given)
        waves = (torch.tensor(wave, device=coarse.device) for wave in layout.waves)
        positions.draw(self.flows[split], canvas, waves, generator)
        return canvas.details.mT.reshape(len(coarse), *shape)

    def _refine(
        self, items: Tensor, given: Tensor, start: int, stop: int, generator: torch.Generator | None
    ) -> Tensor:
        """Draw the details that take items from ``start`` splits back to ``stop`` splits."""
        for split in reversed(range(stop, start)):
            details = self._draw_details(items, given, split, generator)
            items = self.basis.merge(items, details, split)
        return items if stop else self._finished(items)

    @staticmethod
    def _flat(x: Data, name: str, shape: tuple[int, ...]) -> Tensor:
        """Check a user's items ``(..., *shape)``, and flatten each."""
        return checks.as_items(x, name, shape).flatten(-len(shape))

    def _map(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        flat_items: Tensor,
        shape: tuple[int, ...],
        given: Tensor | None = None,
        values_at_once: int = _VALUES_DRAWN_AT_ONCE,
        copies: tuple[int, ...] = (),
    ) -> Tensor:
        """Apply a function to chunks ``(n, *shape)`` of items, and to their contexts ``(n, c)``.

        The result begins with the axes ``copies``, and then with those of the batch.
        """
        flow = self.flows[0]
        given = torch.empty(0) if given is None else given
        batch = checks.check_broadcast(flat_items, "the items", given)
        dtype = torch.promote_types(flat_items.dtype, flow.dtype)
        if flow.device.type == "mps":  # Apple's GPUs have no float64.
            dtype = flow.dtype

        def apply(items: Tensor, contexts: Tensor) -> Tensor:
            items = items.to(flow.device, dtype).reshape(len(items), *shape)
            return function(items, contexts.to(flow.device, dtype))

        chunk_size = max(values_at_once // math.prod(self.basis.shape), 1)
        return map_rows(apply, (*copies, *batch), (flat_items, given), chunk_size)
