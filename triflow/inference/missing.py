"""Decide which missing values are to stay missing, and find the best single value for the others.

``queries.impute`` calls both steps, with one *condition* (a row's evidence and context) for each of
B rows. A *hole* is a cell without a value. It is *structural* if a rule says that the value does
not exist, as a single applicant has no joint income. Any other hole hides a value, however seldom
like rows show theirs.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from triflow.columns import ColumnType
from triflow.inference.evidence import Evidence, indices
from triflow.inference.posterior import Draws, Posterior
from triflow.inference.sampler import LENIENT, Effort

# A probability of 0 is a common answer here, so the sampler must not keep searching after one.
_ONE_ATTEMPT = Effort(0.5, attempts=1, strict=False)
# Draws that are only averaged may repeat, so they need far fewer particles.
_FOR_A_MEAN = LENIENT._replace(per_draw=0.5)
_CONDITIONS_AT_ONCE = 1024  # This bounds the memory that their draws take.
_DRAWS_FOR_A_MEAN = 128  # Their mean is off by under a tenth of the cell's deviation.


def missing_probability(posterior: Posterior, column: int) -> Tensor:
    """Give the probability ``(B,)`` that a column is missing; NaN for an impossible condition."""
    log_missing = posterior.observing(column, torch.tensor(math.nan)).log_marginals(_ONE_ATTEMPT)
    log_present = posterior.with_present(column).log_marginals(_ONE_ATTEMPT)
    return (log_missing - log_present).sigmoid()


def structurally_missing(columns: Sequence[ColumnType], evidence: Evidence) -> Tensor:
    """Mark the holes ``(B, d)`` whose value does not exist, by the rules and the known cells.

    Another hole may hide any value, so it proves nothing until it is found to be structural too.
    Columns that are merely missing together therefore have no structural holes.
    """
    shares = torch.tensor([column.missing_share for column in columns])
    holes = evidence.may_be_missing & ~evidence.fixed & (shares > 0)
    x = evidence.values.double().where(evidence.fixed, math.inf).T.contiguous()
    structural = torch.zeros_like(holes)
    found = holes & (shares == 1)
    while holes.any():
        for column in columns:
            for index, rows in column.absences(x):
                found[:, index] |= rows & holes[:, index]
        if torch.equal(found, structural):
            break
        structural = found.clone()
        x.masked_fill_(structural.T, math.nan)
    return structural


def best_rows(posterior: Posterior, groups: Sequence[Sequence[int]]) -> Draws:
    """Give rows ``(1, B, d)`` of best single values: the mean of a number, the likeliest category.

    Each of the ``groups`` lists columns that make up one value, as a week and a day do a date.
    """
    grouped = [column for group in groups if len(group) > 1 for column in group]
    batches = torch.arange(len(posterior)).split(_CONDITIONS_AT_ONCE)
    rows, met = zip(*(_best_rows(posterior.take(batch), grouped) for batch in batches), strict=True)
    return Draws(torch.cat(rows)[None], torch.cat(met)[None])


def _best_rows(posterior: Posterior, grouped: list[int]) -> Draws:
    evidence, columns = posterior.evidence, posterior.sweep.columns
    draws, met = posterior.draw_each(_DRAWS_FOR_A_MEAN, _FOR_A_MEAN)
    centres = [column.centre(x) for column, x in zip(columns, draws.unbind(-1), strict=True)]
    best = evidence.values.where(evidence.fixed, torch.stack(centres, dim=1))

    # Separate means can break a rule, and a mean week with a mean day need not be a likely date.
    # In such rows, the coupled columns take their values from the draw nearest to their means.
    if coupled := sorted({*indices(posterior.in_a_rule).tolist(), *grouped}):
        as_observed = posterior.given(Evidence.complete(best))
        needs_a_draw = as_observed.log_marginals().isneginf() | ~evidence.fixed[:, grouped].all(1)
        gaps = [columns[index].squared_gaps(draws[..., index], best[:, index]) for index in coupled]
        distances = torch.stack(gaps).sum(0).masked_fill(~met, math.inf)
        nearest = draws[distances.argmin(0), torch.arange(len(best))]
        best[:, coupled] = nearest.where(needs_a_draw[:, None], best)[:, coupled]
    completed = met.any(0)
    return Draws(best.masked_fill(~completed[:, None], math.nan), completed)
