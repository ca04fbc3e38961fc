"""New prefixes for a generator that plays against a committee.

On the real rows alone it would learn the committee's laws only where the critics have trained.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.rows import Rows
from triflow.training import recipe
from triflow.training.feed import Batch, Feed


class Prefixes:
    """A pool of rows that the flow has drawn, mixed with some real ones, and renewed in time."""

    def __init__(self, flow: TriangularFlow, feed: Feed, size: int) -> None:
        self.flow, self.feed, self.size = flow, feed, size
        self.rows: list[Tensor] = []
        self.drawn_at = -recipe.POOL_STEPS
        self.pool: list[Batch] = []

    def batches(self, step: int, generator: torch.Generator) -> Iterator[Batch]:
        """Those from this step on."""
        if step >= self.drawn_at + recipe.POOL_STEPS:
            self.load_state_dict({"rows": self._draw(generator), "drawn_at": step})
        return (self.pool[at % len(self.pool)] for at in itertools.count(step))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "drawn_at": self.drawn_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self.drawn_at = state["rows"], state["drawn_at"]
        unused = torch.zeros(len(self.rows[0]))
        self.pool = [*self.feed.as_batches(Rows(*self.rows, unused), unused, self.size)]

    @torch.no_grad()
    def _draw(self, generator: torch.Generator) -> list[Tensor]:
        flow, feed, real = self.flow, self.feed, self.feed.sample
        chosen = torch.multinomial(real.weights, recipe.POOL_BATCHES * self.size, True, generator=generator)
        x, context = feed.spread_ties(real.x[chosen], generator), real.context[chosen].double()
        new = torch.rand(len(x), generator=generator) >= recipe.REAL
        if flow.context:
            context[new] = _blended(context[new], real.context.double(), feed, generator)
        if flow.features > 1 and new.any():
            z = recipe.TEMP * torch.randn(int(new.sum()), flow.features, generator=generator)
            x[new] = flow.from_normal(z, context[new] if flow.context else None).to(x)
        return [x, context]


def _blended(contexts: Tensor, real: Tensor, feed: Feed, generator: torch.Generator) -> Tensor:
    others = real[torch.randperm(len(real), generator=generator)[:1024]]
    own, theirs = (feed.coordinates.context_margins(part.T)[0].T.float() for part in (contexts, others))
    near = torch.cdist(own, theirs).topk(min(recipe.NEAR, len(others)), largest=False).indices
    partners = others[near.gather(1, torch.randint(near.shape[1], (len(own), 1), generator=generator))[:, 0]]
    u = torch.rand(contexts.shape, dtype=contexts.dtype, generator=generator)
    if recipe.MIX == 0: return contexts
    if recipe.MIX == 2: u = u.round()
    if recipe.MIX == 3: u = (3*u-1).clamp(0,1)
    if recipe.MIX == 4: u = 2*u-.5
    return contexts.lerp(partners, u)
