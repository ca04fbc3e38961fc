"""Try a ``near`` rule on held-out rows before ``near.py`` takes it.

The rule models a column's distance from a *base*, such as another column. That distance can have
far less entropy than the column, and still be the worse thing to model: it hides the column's round
values, and a layer could have learned much of the dependence anyway. So a cheap stand-in for a
layer is fitted both ways to half of the persons, and scored on the others. It is a *margin*, which
maps values to standard normal *levels*, and a regression of those levels on the base's.
"""

import numpy as np
import scipy
import torch
from scipy.special import ndtr, ndtri

from triflow.tables.margins.column_types import find_preference
from triflow.tables.margins.cutting import fit_segments
from triflow.tables.margins.grids import find_range
from triflow.tables.rules.statistics import TINY
from triflow.tables.schema.parts import Part

_MOST_ROWS = 4000  # So many rows suffice to detect a loss of a quarter of a nat.
_HARMLESS = 0.25  # A smaller loss, in nats a row, is one that a trained network makes up for.
_LEAST_SPREAD = 0.01  # A layer's regression leaves at least this much of a mixed column's levels.
_FARTHEST_LEVEL = 6  # Levels are clipped here, so that none is infinite.
_WORST_LOSS = 5  # A layer's mixture would lose no more nats than this on an outlier.
_POINT = 1e-6  # A value whose interval of levels is narrower is scored by the normal density.


def hurts_held_out_rows(
    values: np.ndarray, bases: np.ndarray, is_rounded: bool, persons: np.ndarray
) -> bool:
    """Say whether values ``(n,)`` score clearly worse as distances from their bases ``(n,)``.

    Rounded values and their bases are whole numbers. ``persons`` has a number for each row.
    """
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(values))[:_MOST_ROWS]
    values, bases = values[rows], bases[rows]
    held_out = rng.random(persons.max() + 1)[persons[rows]] < 0.5
    training = ~held_out
    if not (training.any() and held_out.any()):
        return False
    part = Part(None, low=-np.inf, high=np.inf, step=None if is_rounded else 0)
    base_levels = ndtri(scipy.stats.rankdata(bases) / (len(bases) + 1))
    regressors = np.vander(base_levels, 2)

    def held_out_log_probs(modelled: np.ndarray) -> np.ndarray:
        levels, log_probs = _through_a_margin(modelled, training, part, rng)
        return (log_probs + _regression_gains(levels, regressors, training))[held_out]

    losses = held_out_log_probs(values) - held_out_log_probs(values - bases)
    return bool(losses.mean() > _HARMLESS + 2 * scipy.stats.sem(losses, ddof=0))


def _through_a_margin(
    values: np.ndarray, training: np.ndarray, part: Part, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a margin to the training rows, and give all rows' levels and log probabilities."""
    seen, span = values[training], find_range(values, part)
    margin = fit_segments(seen, np.ones_like(seen), span, find_preference(seen, span, part))
    cells = margin.encode(torch.from_numpy(values))
    below, up_to = ndtr([cells.lower.numpy(), cells.upper.numpy()])
    widths = cells.width.numpy()
    # Each value gets a level drawn from its interval of levels (Dunn and Smyth 1996).
    masses = up_to - below
    levels = ndtri(below + rng.random(len(values)) * masses).clip(-_FARTHEST_LEVEL, _FARTHEST_LEVEL)
    mean_densities = (masses / widths).clip(TINY)
    log_densities = np.where(
        widths > _POINT, np.log(mean_densities), scipy.stats.norm.logpdf(levels)
    )
    return levels, log_densities + cells.log_size.numpy()


def _regression_gains(
    levels: np.ndarray, regressors: np.ndarray, training: np.ndarray
) -> np.ndarray:
    """Give each row's gain in log density ``(n,)`` of a regression over the standard normal.

    The regression is a normal law whose mean and log spread are linear in the regressors.
    """
    pseudoinverse = np.linalg.pinv(regressors[training])

    def fitted(targets: np.ndarray) -> np.ndarray:
        return regressors @ (pseudoinverse @ targets[training])

    residuals = levels - fitted(levels)
    spreads = np.exp(fitted(np.log(abs(residuals) + _LEAST_SPREAD)))
    spreads *= np.square(residuals / spreads)[training].mean() ** 0.5
    log_density = scipy.stats.norm.logpdf
    gains = log_density(residuals, scale=spreads.clip(_LEAST_SPREAD)) - log_density(levels)
    return gains.clip(-_WORST_LOSS)
