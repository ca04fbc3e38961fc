"""Choose for each row the most exact of the ``methods`` that its evidence allows.

A column with few values has each of them scored. Any other has its layer's law if all its parents
are known, with quadrature over the later columns that are. What is left goes to draws.
``queries.conditional`` calls this.
"""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from triflow.inference.conditional.methods import (
    Integrated,
    Listed,
    OfLayer,
    Sampled,
    Served,
    log_joints,
)
from triflow.inference.evidence import indices
from triflow.inference.posterior import Posterior
from triflow.inference.sampler import LENIENT, QUICK

_ROWS_AT_ONCE = 512  # Each has up to 520 nodes of quadrature, and each node is a whole row.
_MOST_ESTIMATED = 32  # With more values, draws cost less than a run of the sampler for each.


def choose_methods(posterior: Posterior, column: int) -> list[Served]:
    """Give the methods for a column's law. No method serves a row in which it can have no value."""
    present = posterior.with_present(column)
    free = ~present.evidence.fixed[:, column] & ~present.evidence.contradictory
    # With some value in the column, would one sweep score all the evidence?
    alone = ~present.with_value(column, torch.zeros(())).bearing.any(1)

    values = posterior.sweep.columns[column].listed_values()
    if values is None:
        served = [*_by_layer(present, column, free & alone)]
    else:
        # The sampler would search in vain for each value that a rule bars.
        estimable = len(values) <= _MOST_ESTIMATED and not posterior.tied[column]
        served = [*_by_list(present, column, values, free & (alone | estimable))]

    left = torch.ones_like(free)
    for rows, _ in served:
        left[rows] = False
    if len(rows := rows_with_a_value(posterior, column, indices(left))):
        served.append(Served(rows, Sampled(present.take(rows), column)))
    return served


def rows_with_a_value(posterior: Posterior, column: int, rows: Tensor) -> Tensor:
    """Keep those of these rows in which the rules leave the column a value.

    A row in which it must be missing goes silently, and one that nothing completes with a warning.
    If all rows are of the second kind they stay, so that the sampler says what is wrong.
    """
    asked = posterior.take(rows)
    if not posterior.tied.any():
        known_missing = asked.evidence.fixed[:, column] & asked.evidence.values[:, column].isnan()
        return rows[~known_missing]
    present = asked.with_present(column)
    has_value = present.log_marginals(QUICK) > -math.inf
    doubtful = indices(~has_value)
    missing = asked.take(doubtful).observing(column, torch.tensor(math.nan))
    doubtful = doubtful[missing.log_marginals().isneginf()]
    has_value[doubtful] = present.take(doubtful).log_marginals(LENIENT) > -math.inf
    lost = rows[doubtful[~has_value[doubtful]]]
    if len(lost) == len(posterior):
        return rows
    if len(lost):
        warnings.warn(
            f"no value was found that fits the rules in {len(lost):,} of {len(posterior):,} rows, "
            f"such as the one at position {int(lost[0])}; their results are NaN",
            stacklevel=2,
        )
    return rows[has_value]


def _by_list(posterior: Posterior, column: int, values: Tensor, usable: Tensor) -> Iterator[Served]:
    """Serve those of the usable rows ``(B,)`` in which some value has a weight."""
    rows = indices(usable)
    log_weights = log_joints(posterior.take(rows), column, values[:, None].expand(-1, len(rows)))
    possible = log_weights.amax(0) > -math.inf
    if possible.any():
        yield Served(rows[possible], Listed(values, log_weights[:, possible]))


def _by_layer(posterior: Posterior, column: int, usable: Tensor) -> Iterator[Served]:
    """Serve those of the usable rows ``(B,)`` in which the column is free to take any value."""
    usable = usable & ~posterior.limited[:, column]
    for solution in posterior.solutions:  # No node would hit a value that has to be solved for.
        usable &= ~solution.conditions
    weighted = posterior.needs_particles
    for method, mask in ((OfLayer, usable & ~weighted), (Integrated, usable & weighted)):
        for rows in indices(mask).split(_ROWS_AT_ONCE):
            yield from _serve(method, posterior, column, rows)


def _serve(
    method_type: type[OfLayer], posterior: Posterior, column: int, rows: Tensor
) -> Iterator[Served]:
    """Build a method for these rows, less those that a rule fixes or whose evidence weighs 0."""
    while len(rows):
        asked, device = posterior.take(rows), posterior.sweep.device
        law = asked.sweep.law(column, asked.evidence.values.to(device), asked.contexts.to(device))
        method = method_type(asked, column, law)
        fit = law.free.cpu()
        if fit.all():
            fit = method.log_total > -math.inf
        if fit.all():
            yield Served(rows, method)
            return
        rows = rows[fit]
