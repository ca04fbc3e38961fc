"""One conditional flow that serves many positions: the pixels of a picture, or a series' times.

An *item* is one picture, signal or series. The values at each of its positions are a row of the
flow, and their context is a *view* of the earlier positions nearby. So the chain rule gives an
item's exact density, and a new item is drawn position by position. ``multiscale/`` and ``series/``
say what a position sees, and this module scores and draws for both.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from triflow.envelope import Envelope
from triflow.flow import TriangularFlow

_ENVELOPE = Envelope(-1, 1, 0.2, 0.2)  # It is in units of a reach.
_LARGEST_DRAW = 1e12  # A heavy tail can overflow, and no envelope would bring that back.


class View(NamedTuple):
    """What some positions see of the earlier ones.

    The flow models ``(values - location) / scale``, so that positions at another level or with
    another spread look alike to it.

    Attributes:
        context: ``(..., c)``: the flow's context.
        location: ``(..., d)``, or a shape that broadcasts to it.
        scale: Likewise. It is positive.
        reach: Likewise, or None. Beyond this distance from the location, the tails fade out.
    """

    context: Tensor
    location: Tensor
    scale: Tensor
    reach: Tensor | None = None

    @classmethod
    def unscaled(cls, context: Tensor) -> "View":
        """Give a view in which the flow models the values as they are."""
        return cls(context, context.new_zeros(1), context.new_ones(1))

    def take(self, index: Any) -> "View":
        """Give the view from some of the positions. No field may be one that broadcasts."""
        return View._make(field if field is None else field[index] for field in self)

    def to_rows(self, values: Tensor) -> Tensor:
        rows, _ = self.to_rows_with_slopes(values)
        return rows

    def to_rows_with_slopes(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Give the flow's rows, and the log slope of that map at each value."""
        offsets, log_slopes = values - self.location, torch.zeros_like(values)
        if self.reach is not None:
            in_reaches, log_slopes = _ENVELOPE.expand(offsets / self.reach)
            offsets = in_reaches * self.reach
        return offsets / self.scale, log_slopes - self.scale.log()

    def to_values(self, rows: Tensor) -> Tensor:
        if self.reach is None:
            return self.location + self.scale * rows.to(self.scale)
        offsets = self.scale * rows.to(self.scale).clamp(-_LARGEST_DRAW, _LARGEST_DRAW)
        return self.location + self.reach * _ENVELOPE.contract(offsets / self.reach)

    def context_for(self, flow: TriangularFlow) -> Tensor | None:
        return self.context if flow.context else None


class Neighbourhood(Protocol):
    """Items of which only the earlier positions need to be known. It says what ``at`` means."""

    def look(self, at: Any) -> View:
        """Give the view from these positions."""

    def reveal(self, at: Any, values: Tensor) -> None:
        """Take the values that were drawn at these positions, for later ones to see."""


def log_probs(flow: TriangularFlow, view: View, values: Tensor) -> Tensor:
    """Give the log densities ``(...)`` of values ``(..., d)`` at the positions of a view."""
    rows, log_slopes = view.to_rows_with_slopes(values)
    return flow.log_prob(rows, view.context_for(flow)) + log_slopes.sum(-1).to(flow.device)


def draw(
    flow: TriangularFlow,
    neighbourhood: Neighbourhood,
    waves: Iterable[Any],
    generator: torch.Generator | None,
) -> None:
    """Fill in positions, wave by wave. The positions of a *wave* do not see each other."""
    for at in waves:
        view = neighbourhood.look(at)
        shape = () if flow.context else view.context.shape[:-1]
        rows = flow.sample(shape, view.context_for(flow), generator=generator)
        neighbourhood.reveal(at, view.to_values(rows))


class Computed:
    """Stands in for an array ``(count, width)`` that training reads by row numbers.

    The views of all positions would be dozens of times as large as the items themselves.
    """

    def __init__(self, compute: Callable[[Tensor], Tensor], count: int) -> None:
        self.compute = compute
        self.shape = count, compute(torch.zeros(1, dtype=torch.int64)).shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        return self.compute(torch.from_numpy(numbers).long()).numpy()
