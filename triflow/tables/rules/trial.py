"""Try a near relation on held-out rows before the model takes it on.

A column's distance from its base can have far less entropy than the column, and still be the worse
thing to model: it hides the column's round values, and a layer's regression on its parents gains
much of the same. So both ways are fitted to half of the persons, and scored on the others.
"""

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from scipy.stats import norm, rankdata

from triflow.tables.margins.column_types import find_preference
from triflow.tables.margins.cutting import fit_segments
from triflow.tables.margins.grids import find_range
from triflow.tables.schema.parts import Part

_MOST_ROWS = 4000
_LEAST_SPREAD = 0.01  # that a layer's regression leaves of a mixed column's normal scores
_HARMLESS = 0.25  # nats a row; a network wins so much back


def hurts_held_out_rows(
    values: np.ndarray, bases: np.ndarray, is_rounded: bool, persons: np.ndarray
) -> bool:
    """Whether the values score clearly worse as distances from their bases than as they are.

    Rounded values and their bases are whole numbers. ``persons`` has a number for each row.
    """
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(values))[:_MOST_ROWS]
    values, bases, persons = values[rows], bases[rows], persons[rows]
    held_out = rng.random(persons.max() + 1)[persons] < 0.5
    if held_out.all() or not held_out.any():
        return False
    part = Part(None, low=-np.inf, high=np.inf, step=None if is_rounded else 0)
    base_scores = ndtri(rankdata(bases) / (len(bases) + 1))
    plain, near = (
        _log_probs(modelled, base_scores, held_out, part, rng)
        for modelled in (values, values - bases)
    )
    losses = plain - near
    return bool(losses.mean() > _HARMLESS + 2 * losses.std() / len(losses) ** 0.5)


def _log_probs(
    values: np.ndarray,
    base_scores: np.ndarray,
    held_out: np.ndarray,
    part: Part,
    rng: np.random.Generator,
) -> np.ndarray:
    """Those of the held-out rows, under a margin and a regression such as a layer starts from."""
    training, span = values[~held_out], find_range(values, part)
    preference = find_preference(training, span, part)
    margin = fit_segments(training, np.ones(len(training)), span, preference)
    lower, upper, width, log_size, _ = (a.numpy() for a in margin.encode(torch.from_numpy(values)))
    # Each value becomes a normal score within its cell (Dunn and Smyth 1996).
    chances = ndtr(lower) + rng.random(len(values)) * (ndtr(upper) - ndtr(lower))
    scores = ndtri(chances).clip(-6, 6)
    mean_densities = (ndtr(upper) - ndtr(lower)) / width
    log_margins = log_size + np.where(
        width > 1e-6, np.log(mean_densities.clip(1e-300)), norm.logpdf(scores)
    )

    def regressed(targets: np.ndarray) -> np.ndarray:
        design = np.stack([np.ones(len(targets)), base_scores], 1)
        return design @ np.linalg.lstsq(design[~held_out], targets[~held_out], rcond=None)[0]

    residuals = scores - regressed(scores)
    spreads = np.exp(regressed(np.log(abs(residuals) + _LEAST_SPREAD)))
    spreads *= np.square(residuals / spreads)[~held_out].mean() ** 0.5
    spreads = spreads.clip(_LEAST_SPREAD)
    gains = norm.logpdf(residuals, scale=spreads) - norm.logpdf(scores)
    # A layer's mixture would not lose more than this on an outlier.
    return (log_margins + gains.clip(-5))[held_out]
