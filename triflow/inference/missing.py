"""Decide which missing values are to stay missing, and find the best single value for the others.

``queries.impute`` calls both. A missing value is *structural* if the rest of its row says that it
has none, as a single applicant has no joint income. There is one test for that, whether a rule or
the networks say so: the probability that the cell is present, given the row's other cells.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from triflow.inference.evidence import Evidence, indices
from triflow.inference.posterior import Draws, Posterior
from triflow.inference.sampler import LENIENT, ROUGH, Effort

# Where a weight of 0 is an ordinary answer, the sampler must not search long for another.
_ONE_ATTEMPT = Effort(0.5, attempts=1, strict=False)
_CONDITIONS_AT_ONCE = 1024  # This bounds the memory that their draws take.
_DRAWS_FOR_A_MEAN = 128  # Their mean is off by under a tenth of the cell's deviation.
_DRAWS_FOR_PRESENCE = 256  # At a probability of _NEXT_TO_NEVER, five of them have a value.
# A cell stays missing if it is present with at most this probability, and with at most this
# fraction of its column's usual probability. So a column that is seldom present is still filled.
_NEXT_TO_NEVER = 0.02
_FRACTION_OF_USUAL = 1 / 20
# In a column that is missing less often, only a rule is taken to leave a cell missing.
_OFTEN_MISSING = 0.05


def missing_probability(posterior: Posterior, column: int) -> Tensor:
    """Give the probability ``(B,)`` that a column is missing; NaN for an impossible condition."""
    log_missing = posterior.observing(column, torch.tensor(math.nan)).log_marginals(_ONE_ATTEMPT)
    log_present = posterior.with_present(column).log_marginals(_ONE_ATTEMPT)
    return (log_missing - log_present).sigmoid()


def structurally_missing(posterior: Posterior, cells: Tensor, by_rule_only: bool) -> Tensor:
    """Tell which of these unknown cells ``(B, d)`` next to never have a value in rows like theirs.

    With ``by_rule_only``, they are those that cannot have one at all.
    """
    shares = posterior.missing_shares
    needs_a_rule = (shares < _OFTEN_MISSING) | by_rule_only
    suspect = ~needs_a_rule | (posterior.tied & (shares > 0))
    stays = cells & suspect
    threshold = (_FRACTION_OF_USUAL * (1 - shares)).clamp(max=_NEXT_TO_NEVER)

    first_alike = posterior.given(posterior.evidence.requesting(cells)).first_alike
    undecided = posterior.given(posterior.evidence.requesting(cells & ~suspect))
    tested = first_alike[stays.any(1)].unique()
    for conditions in tested.split(_CONDITIONS_AT_ONCE):
        rows, met = undecided.take(conditions).draw_each(_DRAWS_FOR_PRESENCE, ROUGH)
        presence = (~rows.isnan()).sum(0) / met.sum(0)[:, None]
        stays[conditions] &= presence <= threshold
    # Draws cannot tell a rare value from an impossible one, but a weight of zero can.
    for column in indices(stays[tested].any(0) & needs_a_rule).tolist():
        conditions = tested[stays[tested, column]]
        stays[conditions, column] = missing_probability(undecided.take(conditions), column) == 1
    return stays[first_alike] | (cells & (shares == 1))


def best_rows(posterior: Posterior, groups: Sequence[Sequence[int]]) -> Draws:
    """Give rows ``(1, B, d)`` of best single values: the mean of a number, the likeliest category.

    Each of the ``groups`` lists columns that are parts of one value.
    """
    parts = [column for group in groups if len(group) > 1 for column in group]
    batches = torch.arange(len(posterior)).split(_CONDITIONS_AT_ONCE)
    rows, met = zip(*(_best_rows(posterior.take(batch), parts) for batch in batches), strict=True)
    return Draws(torch.cat(rows)[None], torch.cat(met)[None])


def _best_rows(posterior: Posterior, parts: list[int]) -> Draws:
    evidence, columns = posterior.evidence, posterior.sweep.columns
    draws, met = posterior.draw_each(_DRAWS_FOR_A_MEAN, LENIENT)
    centres = [column.centre(x) for column, x in zip(columns, draws.unbind(-1), strict=True)]
    best = evidence.values.where(evidence.fixed, torch.stack(centres, dim=1))

    # Means need not keep a rule, and the means of a value's parts need not make up a likely value.
    # Such columns take their values together, from the draw that is nearest to their means.
    if bound := sorted({*indices(posterior.tied).tolist(), *parts}):
        as_observed = posterior.given(Evidence.observed(best, torch.tensor(True)))
        unfit = as_observed.log_marginals().isneginf() | ~evidence.fixed[:, parts].all(1)
        gaps = [columns[index].squared_gaps(draws[..., index], best[:, index]) for index in bound]
        distances = torch.stack(gaps).sum(0).masked_fill(~met, math.inf)
        nearest = draws[distances.argmin(0), torch.arange(len(best))]
        best[:, bound] = nearest.where(unfit[:, None], best)[:, bound]
    completed = met.any(0)
    return Draws(best.masked_fill(~completed[:, None], math.nan), completed)
