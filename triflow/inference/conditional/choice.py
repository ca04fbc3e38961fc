"""Choose for each row the most exact of the ``methods`` that its evidence allows.

A column with few values has each of them scored. Any other column has its layer's law if all its
parents are known, reweighted by quadrature if later columns are known too. The remaining rows get
their law from draws. ``queries.conditional`` calls this.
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

_MOST_ESTIMATED = 32  # With more values, draws cost less than a run of the sampler for each.


def choose_methods(posterior: Posterior, column: int) -> list[Served]:
    """Assign rows to methods. A row in which the column can have no value gets no method."""
    present = posterior.with_present(column)
    free = ~present.evidence.fixed[:, column] & ~present.evidence.contradictory
    # With some value in the column, would one sweep score all the evidence?
    one_sweep = ~present.with_value(column, torch.zeros(())).affects_weight.any(1)

    values = posterior.sweep.columns[column].listed_values()
    if values is None:
        served = [*_by_layer(present, column, free & one_sweep)]
    else:
        # Where one sweep is not enough, the sampler can estimate each value's weight, unless
        # the values are many, or it would search in vain for those that a rule bars.
        estimable = len(values) <= _MOST_ESTIMATED and not posterior.in_a_rule[column]
        served = [*_by_list(present, column, values, free & (one_sweep | estimable))]

    unserved = torch.ones_like(free)
    for rows, _ in served:
        unserved[rows] = False
    if len(rows := rows_with_a_value(posterior, column, indices(unserved))):
        served.append(Served(rows, Sampled(present.take(rows), column)))
    return served


def rows_with_a_value(posterior: Posterior, column: int, rows: Tensor) -> Tensor:
    """Keep those of these rows in which the rules leave the column a value.

    A row in which the column must be missing is dropped silently. A row that fits the rules neither
    with a value nor without one is dropped with a warning. If that is so in every row of the
    posterior, all are kept, so that the sampler later raises an error that says what is wrong.
    """
    asked = posterior.take(rows)
    if not posterior.in_a_rule.any():
        known_missing = asked.evidence.fixed[:, column] & asked.evidence.values[:, column].isnan()
        return rows[~known_missing]
    present = asked.with_present(column)
    has_value = present.log_marginals(QUICK) > -math.inf
    # A quick search can miss a value. It is repeated harder where missing is impossible too.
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
    """Score all values in the rows of a mask ``(B,)``. Skip rows in which none is possible."""
    rows = indices(usable)
    log_weights = log_joints(posterior.take(rows), column, values[:, None].expand(-1, len(rows)))
    possible = log_weights.amax(0) > -math.inf
    if possible.any():
        yield Served(rows[possible], Listed(values, log_weights[:, possible]))


def _by_layer(posterior: Posterior, column: int, usable: Tensor) -> Iterator[Served]:
    """Use the layer's law in the rows of a mask ``(B,)``. Skip rows that constrain the column."""
    usable = usable & ~posterior.constrained[:, column]
    # Quadrature would miss the single value that solves an equation, such as a given total.
    for solution in posterior.solutions:
        usable &= ~solution.applies
    weighted = posterior.needs_particles
    for method, mask in ((OfLayer, usable & ~weighted), (Integrated, usable & weighted)):
        for rows in indices(mask).split(method.rows_at_once):
            yield from _serve(method, posterior, column, rows)


def _serve(
    method_type: type[OfLayer], posterior: Posterior, column: int, rows: Tensor
) -> Iterator[Served]:
    """Build one method for as many of these rows as it suits, if there are any.

    It does not suit a row in which a rule fixes the column, or whose evidence has probability 0.
    The method is built again without such rows.
    """
    while len(rows):
        asked, device = posterior.take(rows), posterior.sweep.device
        law = asked.sweep.law(column, asked.evidence.values.to(device), asked.contexts.to(device))
        method = method_type(asked, column, law)
        suited = law.free.cpu()
        if suited.all():
            suited = method.log_total > -math.inf
        if suited.all():
            yield Served(rows, method)
            return
        rows = rows[suited]
