"""Decide which rows train and which validate."""

import numbers

import torch

from triflow import checks
from triflow.checks import Data
from triflow.flow import TriangularFlow
from triflow.flow.rows import Rows

_MOST_VALIDATION_ROWS = 20_000
# A row seen more often than this is taken for a common value, not for copies of one record.
_MOST_COPIES = 10


def split(
    flow: TriangularFlow, rows: Rows, validation: Data | None, generator: torch.Generator
) -> tuple[Rows, Rows]:
    """The training rows and the validation rows."""
    if validation is None:
        share = min(0.15 if len(rows) < 5000 else 0.1, _MOST_VALIDATION_ROWS / len(rows))
    elif isinstance(validation, numbers.Number):
        share = checks.check_between(validation, "validation, as a fraction,", 0, 1)
    else:
        paired = flow.context and isinstance(validation, tuple) and len(validation) == 2
        x, context = validation if paired else (validation, None)
        names = ("validation", "the context in validation=(rows, context)")
        return rows, Rows.checked(x, context, None, flow.supports, flow.context, names)

    # Copies of a record stay on one side, or the validation score would reward memorising.
    records = _record_numbers(rows)
    shuffled = torch.randperm(int(records.max()) + 1, generator=generator)[records]
    ranked = shuffled.sort().values
    cut = ranked[min(round(share * len(rows)), len(rows) - 1)].clamp(min=ranked[0] + 1)
    training = rows[shuffled >= cut]
    if len(training) < 2:
        raise ValueError(f"validation leaves {len(training)} of {len(rows)} rows; hold out fewer")
    return training, rows[shuffled < cut]


def _record_numbers(rows: Rows) -> torch.Tensor:
    """A number for each row that only its copies share."""
    fingerprint = torch.zeros(len(rows), dtype=torch.int64)
    for column in (*rows.x.T, *rows.context.T):
        bits = column.double().contiguous().view(torch.int64)
        fingerprint = (fingerprint ^ bits) * 6364136223846793005
        fingerprint ^= fingerprint >> 29
    _, records, copies = fingerprint.unique(return_inverse=True, return_counts=True)
    # Numbered by first appearance, so that the split does not depend on the units.
    places = torch.arange(len(rows))
    first = torch.zeros_like(copies).scatter_reduce(0, records, places, "amin", include_self=False)
    return first[records].where(copies[records] <= _MOST_COPIES, places)
