"""New prefixes for a generator that plays against a committee.

On the real rows alone it would learn the committee's laws only where the critics have trained.
"""

from typing import Any

import torch
from torch import Tensor

from triflow.training import recipe
from triflow.training.feed import Batches
from triflow.training.objectives import Setting

_CANDIDATES = 1024  # the real contexts among which neighbours are sought


class Prefixes:
    """A pool of rows that the flow has drawn, mixed with some real ones, and renewed in time."""

    def __init__(self, setting: Setting) -> None:
        self.flow, self.feed, self.draws = setting.flow, setting.feed, setting.draws
        task = setting.task
        # The generator's gradient has little noise, so half batches do.
        self.size = (
            task.batch_size if self.flow.features <= recipe.FEW_STAGES else -(-task.batch_size // 2)
        )
        self.count = self.size * min(recipe.POOL_BATCHES, task.steps)
        self.drawn_at = -recipe.POOL_STEPS

    def batches(self, steps: range) -> Batches:
        if steps.start >= self.drawn_at + recipe.POOL_STEPS:
            self.load_state_dict({"rows": self._draw(), "drawn_at": steps.start})
        places = torch.arange(steps.start * self.size, steps.stop * self.size) % self.count
        return Batches(self.pool, places.view(-1, self.size).to(self.feed.device))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "drawn_at": self.drawn_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self.drawn_at = state["rows"], state["drawn_at"]
        x, context = self.rows
        self.pool = self.feed.pool_of(x, context, torch.full((self.count,), -1))

    def _draw(self) -> list[Tensor]:
        flow, real, draws = self.flow, self.feed.sample, self.draws
        chosen = torch.multinomial(real.weights, self.count, True, generator=draws)
        x, context = self.feed.spread_ties(real.x[chosen], draws), real.context[chosen].double()
        new = torch.rand(self.count, generator=draws) >= recipe.REAL_PREFIXES
        if flow.context:
            context[new] = self._blended(context[new])
        if flow.features > 1:
            shape, given = ((), context[new]) if flow.context else (int(new.sum()), None)
            x[new] = flow.sample(shape, given, generator=draws).to(x)
        return [x, context]

    def _blended(self, contexts: Tensor) -> Tensor:
        """No flow draws contexts, so each column moves towards a neighbour's, or a little away.

        This is like MUNGE (Bucilua, Caruana and Niculescu-Mizil 2006).
        """
        real, margins = self.feed.sample.context, self.feed.coordinates.context_margins
        others = real[torch.randperm(len(real), generator=self.draws)[:_CANDIDATES]].double()
        own, theirs = (
            margins(part.T.to(self.feed.device))[0].T.float().cpu() for part in (contexts, others)
        )
        count = min(recipe.NEIGHBOURS, len(others))
        nearest = torch.cdist(own, theirs).topk(count, largest=False).indices
        picks = torch.randint(count, (len(own), 1), generator=self.draws)
        moves = 2 * torch.rand(contexts.shape, dtype=contexts.dtype, generator=self.draws) - 0.5
        return contexts.lerp(others[nearest.gather(1, picks)[:, 0]], moves)
