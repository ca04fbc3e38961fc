"""Draw the copies of a multiple imputation, each from another plausible flow.

Rubin's rules need copies that differ also by what is unknown about the model (Rubin 1987, "proper"
imputation). So each copy gets a *tilt*: a small random change of the flow, as large as its training
rows leave possible. Each row gets a pool of candidates from the flow itself, and each copy picks
one by its tilt's density ratio. The copies thus share one run of the sampler.
"""

import math
from functools import partial

import torch
from torch import Tensor

from triflow.chunks import map_rows
from triflow.inference.evidence import indices
from triflow.inference.posterior import Draws, Posterior
from triflow.inference.sampler import LENIENT

_POOL = 160  # The best of so many candidates lies 2.7 deviations out, as far as a tilt need go.
_COPIES_A_POOL = 20  # With more, they would often pick the same candidate.
_FOR_A_POOL = LENIENT._replace(per_draw=0.3)
_CELLS_AT_ONCE = 2**22  # This bounds the memory that the pools take.
_CANDIDATES_AT_ONCE = 4096  # Each has a number for every stage and tilt while it is weighed.


def draw_copies(posterior: Posterior, count: int) -> Draws:
    """Draw rows ``(count, B, d)`` on the CPU. A flow that has no tilts gives plain draws."""
    tilts = posterior.sweep.draw_tilts(count, posterior.generator)
    if tilts is None or not count:
        return posterior.draw_each(count, LENIENT)

    evidence = posterior.evidence
    rows = evidence.values.to(posterior.contexts).repeat(count, 1, 1)
    met = torch.ones(rows.shape[:2], dtype=torch.bool)
    if len(incomplete := indices(~evidence.fixed.all(1))):
        by_pool = tilts.split(_COPIES_A_POOL)
        size = max(_CELLS_AT_ONCE // (len(by_pool) * _POOL * rows.shape[2]), 1)
        for conditions in incomplete.split(size):
            some = posterior.take(conditions)
            candidates = some.draw_each(len(by_pool) * _POOL, _FOR_A_POOL)
            pools = map(Draws, candidates.rows.split(_POOL), candidates.met.split(_POOL))
            picks = map(partial(_pick, some), pools, by_pool)
            rows[:, conditions], met[:, conditions] = map(torch.cat, zip(*picks, strict=True))
    return Draws(rows, met)


def _pick(posterior: Posterior, pool: Draws, tilts: Tensor) -> Draws:
    """Pick a row ``(tilts, B, d)`` for each tilt from a pool ``(candidates, B, d)``."""
    sweep, generator = posterior.sweep, posterior.generator
    rows, met = pool

    def log_ratios(rows: Tensor, contexts: Tensor) -> Tensor:
        rows, contexts = rows.to(sweep.device), contexts.to(sweep.device)
        return sweep.log_ratios(tilts, rows, contexts, generator).cpu()

    inputs = rows.masked_fill(~met[..., None], 0), posterior.contexts
    log_weights = map_rows(log_ratios, met.shape, inputs, _CANDIDATES_AT_ONCE)
    # Adding Gumbel noise and taking the greatest picks in proportion to the weights.
    gumbel = -torch.empty_like(log_weights).exponential_(generator=generator).log()
    picked = (log_weights + gumbel).nan_to_num().masked_fill(~met[..., None], -math.inf).argmax(0)
    return Draws(rows.take_along_dim(picked.T[..., None], 0), met.any(0).expand(len(tilts), -1))
