"""New prefixes for a generator that plays against a committee.

On the real rows alone it would learn the committee's laws only where the critics have trained.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.rows import Rows
from triflow.training import recipe
from triflow.training.feed import Batch, Feed


@torch.no_grad()
def generated_batches(
    flow: TriangularFlow, feed: Feed, count: int, size: int, generator: torch.Generator
) -> Iterator[Batch]:
    """Rows that the flow draws, mixed with some real ones."""
    real = feed.sample
    chosen = torch.multinomial(real.weights, count * size, True, generator=generator)
    x, context = feed.spread_ties(real.x[chosen], generator), real.context[chosen].double()
    new = torch.rand(len(x), generator=generator) >= recipe.REAL
    if flow.context:
        context[new] = _blended(context[new], real.context.double(), feed, generator)
    if flow.features > 1 and new.any():
        arguments = ((), context[new]) if flow.context else (int(new.sum()),)
        x[new] = flow.sample(*arguments, generator=generator).to(x)
    return feed.as_batches(Rows(x, context, real.weights[chosen]), 0 * chosen, size)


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
