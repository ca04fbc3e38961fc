"""Draw the copies of a multiple imputation, each from another plausible flow.

Rubin's rules need copies that differ also by what is unknown about the model (Rubin 1987, "proper"
imputation). So each copy gets a *tilt*: a small random change of the flow, as large as its training
rows leave possible. For each row, the copy draws a few candidates from the flow itself, and picks
one by the tilt's density ratio. All copies thus share one run of the sampler.
"""

import math

import torch
from torch import Tensor

from triflow.inference.evidence import indices
from triflow.inference.posterior import Draws, Posterior
from triflow.inference.sampler import LENIENT

_CANDIDATES = 8  # The best of so many lies 1.4 deviations out, which is farther than most tilts go.
# A pick among k candidates moves only (k - 1) / k as far as the tilt, to first order. This power of
# the ratios makes up for that.
_POWER = _CANDIDATES / (_CANDIDATES - 1)
_FOR_CANDIDATES = LENIENT._replace(per_draw=LENIENT.per_draw / _CANDIDATES)
_CELLS_AT_ONCE = 2**22  # This bounds the memory that the candidates take.


def draw_copies(posterior: Posterior, count: int) -> Draws:
    """Draw rows ``(count, B, d)`` on the CPU. A flow that has no tilts gives plain draws."""
    tilts = posterior.sweep.draw_tilts(count, posterior.generator)
    if tilts is None or not count:
        return posterior.draw_each(count, LENIENT)

    evidence = posterior.evidence
    rows = evidence.values.to(posterior.contexts).repeat(count, 1, 1)
    met = torch.ones(rows.shape[:2], dtype=torch.bool)
    size = max(_CELLS_AT_ONCE // (_CANDIDATES * count * rows.shape[2]), 1)
    if len(incomplete := indices(~evidence.fixed.all(1))):
        for conditions in incomplete.split(size):
            rows[:, conditions], met[:, conditions] = _pick(posterior.take(conditions), tilts)
    return Draws(rows, met)


def _pick(posterior: Posterior, tilts: Tensor) -> Draws:
    """Give a row ``(tilts, B, d)`` under each tilt and condition."""
    shape = _CANDIDATES, len(tilts)
    drawn = posterior.draw_each(math.prod(shape), _FOR_CANDIDATES)
    rows, met = (tensor.unflatten(0, shape) for tensor in drawn)
    scorable = rows.masked_fill(~met[..., None], 0)
    log_ratios = posterior.sweep.log_ratios(
        tilts, scorable, posterior.contexts, posterior.generator
    )
    # Adding Gumbel noise and taking the greatest picks in proportion to the weights.
    gumbel = -torch.empty(met.shape).exponential_(generator=posterior.generator).log()
    keys = (_POWER * log_ratios + gumbel).nan_to_num().masked_fill(~met, -math.inf)
    picked = keys.argmax(0, keepdim=True)
    return Draws(rows.take_along_dim(picked[..., None], 0)[0], met.any(0))
