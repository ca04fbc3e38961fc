"""Decide which missing values are to stay missing, and find the best single value for the others.

``queries.impute`` calls both steps, with one *condition* (a row's evidence and context) for each of
B rows. A missing value is *structural* if the rest of its row says that it has none, as a single
applicant has no joint income. Whether a rule or the networks say so, the test is the same: the
probability that the cell is present, given the row's other cells.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from triflow.inference.evidence import Evidence, indices
from triflow.inference.posterior import Draws, Posterior
from triflow.inference.sampler import LENIENT, ROUGH, Effort

# A probability of 0 is a common answer here, so the sampler must not keep searching after one.
_ONE_ATTEMPT = Effort(0.5, attempts=1, strict=False)
# Draws that are only averaged or counted may repeat, so they need far fewer particles.
_FOR_A_MEAN = LENIENT._replace(per_draw=0.5)
_FOR_PRESENCE = ROUGH._replace(per_draw=0.2)
_CONDITIONS_AT_ONCE = 1024  # This bounds the memory that their draws take.
_DRAWS_FOR_A_MEAN = 128  # Their mean is off by under a tenth of the cell's deviation.
_DRAWS_FOR_PRESENCE = 256  # At _NEGLIGIBLE_PRESENCE, about five of them have a value.
# A cell stays missing if it is present with at most this probability, and with at most this
# fraction of its column's overall probability. So a column that is seldom present is still filled.
_NEGLIGIBLE_PRESENCE = 0.02
_FRACTION_OF_OVERALL = 1 / 20
# In a column with a smaller missing share than this, a cell stays missing only if a rule says so.
_OFTEN_MISSING = 0.05


def missing_probability(posterior: Posterior, column: int) -> Tensor:
    """Give the probability ``(B,)`` that a column is missing; NaN for an impossible condition."""
    log_missing = posterior.observing(column, torch.tensor(math.nan)).log_marginals(_ONE_ATTEMPT)
    log_present = posterior.with_present(column).log_marginals(_ONE_ATTEMPT)
    return (log_missing - log_present).sigmoid()


def structurally_missing(posterior: Posterior, cells: Tensor, by_rule_only: bool) -> Tensor:
    """Tell which of these unknown cells ``(B, d)`` are almost surely missing, given their rows.

    With ``by_rule_only``, a cell counts only if its probability of being present is exactly 0.
    """
    shares = posterior.missing_shares
    needs_a_rule = (shares < _OFTEN_MISSING) | by_rule_only
    may_be_structural = ~needs_a_rule | (posterior.in_a_rule & (shares > 0))
    stays = cells & may_be_structural
    threshold = (_FRACTION_OF_OVERALL * (1 - shares)).clamp(max=_NEGLIGIBLE_PRESENCE)

    # Of equal rows, only the first is tested. The cells under test are drawn as present or missing.
    first_equal = posterior.given(posterior.evidence.requesting(cells)).first_equal
    undecided = posterior.given(posterior.evidence.requesting(cells & ~may_be_structural))
    tested = first_equal[stays.any(1)].unique()
    for conditions in tested.split(_CONDITIONS_AT_ONCE):
        rows, met = undecided.take(conditions).draw_each(_DRAWS_FOR_PRESENCE, _FOR_PRESENCE)
        presence = (~rows.isnan()).sum(0) / met.sum(0)[:, None]
        stays[conditions] &= presence <= threshold
    # Draws cannot tell a rare value from an impossible one, but a weight of zero can.
    for column in indices(stays[tested].any(0) & needs_a_rule).tolist():
        conditions = tested[stays[tested, column]]
        stays[conditions, column] = missing_probability(undecided.take(conditions), column) == 1
    return stays[first_equal] | (cells & (shares == 1))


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
