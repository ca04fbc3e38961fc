"""The rows on which the generator plays in the last phase.

Only a row's *prefix* matters: its context, and the columns before a stage's own. On real prefixes
alone, the generator would learn the critics' laws only at those rows, and never beyond the data.
"""

import copy
from collections.abc import Collection
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.flow.inputs import without_embedding
from triflow.training import recipe
from triflow.training.feed import Feed
from triflow.training.last_phase.cases import Located, locate

# A context's neighbours are sought among this many real ones, which bounds the cost.
_CANDIDATE_NEIGHBOURS = 1024


class Prefixes:
    """Draws pools of rows. Each is real or, where rows are few, new; and some are then widened.

    Args:
        flow: It draws the new rows, as it is now.
        feed: The real rows.
        numbers: The places, among the context and the stages, whose levels may be widened.
        seed: With a pool's number, it decides all of that pool.
    """

    state_attributes = ("flow",)

    def __init__(
        self, flow: TriangularFlow, feed: Feed, numbers: Collection[int], seed: int
    ) -> None:
        self.flow = copy.deepcopy(without_embedding(flow))
        self.feed = feed
        self.numbers = [*numbers]
        self.seed = seed

    def draw(self, size: int, number: int) -> Located:
        """Give the pool of this number."""
        (seed,) = np.random.SeedSequence([self.seed, number]).generate_state(1).tolist()
        draws, real = torch.Generator().manual_seed(seed), self.feed.sample
        chosen = torch.multinomial(real.weights, size, True, generator=draws)
        x = self.feed.spread_ties(real.x[chosen], draws)
        context = real.context[chosen].double()

        if self.feed.training.generate_contexts:
            is_new = torch.rand(size, generator=draws) < recipe.NEW_PREFIXES
            picks = torch.randint(len(self._generated), (int(is_new.sum()),), generator=draws)
            context[is_new] = self._generated[picks].double()
        elif self.feed.folds.critics > 1:
            is_new = torch.rand(size, generator=draws) < recipe.NEW_PREFIXES
            contexts = None
            if self.flow.context:
                context[is_new] = contexts = self._blended(chosen[is_new], draws)
            if self.flow.features > 1:  # A lone column has no prefix but its context.
                shape = () if self.flow.context else int(is_new.sum())
                x[is_new] = self.flow.sample(shape, contexts, generator=draws).to(x)

        is_wide = torch.rand(size, generator=draws) < recipe.WIDE_PREFIXES
        widths = torch.empty(size).uniform_(*recipe.WIDENING_RANGE, generator=draws)
        factors = torch.ones(self.flow.context + self.flow.features, size)
        factors[self.numbers] = widths.where(is_wide, 1)
        return locate(self.feed, x, context, factors=factors)

    def _blended(self, rows: Tensor, draws: torch.Generator) -> Tensor:
        """Move each column of these rows' contexts towards that of a near neighbour, or away.

        The flow cannot draw contexts, so new ones are made as in MUNGE (Bucilua, Caruana and
        Niculescu-Mizil 2006).
        """
        real, levels = self.feed.sample.context, self._context_levels
        candidates = torch.randperm(len(real), generator=draws)[:_CANDIDATE_NEIGHBOURS]
        distinct, repeats = rows.unique(return_inverse=True)
        distances = torch.cdist(levels[distinct], levels[candidates])

        count = min(recipe.NEIGHBOURS, len(candidates))
        nearest = distances.topk(count, largest=False).indices[repeats]
        picks = torch.randint(count, (len(rows), 1), generator=draws)
        neighbours = real[candidates[nearest.gather(1, picks)[:, 0]]].double()
        moves = torch.empty_like(neighbours).uniform_(*recipe.BLEND_RANGE, generator=draws)
        return real[rows].double().lerp(neighbours, moves)

    @cached_property
    def _generated(self) -> Tensor:
        """The contexts that the flow's own draws lead to."""
        assert self.feed.training.generate_contexts
        return self.feed.training.generate_contexts(
            self.flow, torch.Generator().manual_seed(self.seed)
        )

    @cached_property
    def _context_levels(self) -> Tensor:
        """The real contexts ``(n, c)`` on the flow's scale, on which all columns count alike."""
        contexts = self.feed.sample.context.double().to(self.flow.device)
        return self.feed.coordinates.context_levels(contexts).T.float().contiguous().cpu()
