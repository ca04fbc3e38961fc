"""Refuse a row that sums up others, since it would pass for one record with huge values.

``conversion`` calls this on the typed frame. A row is a total if its number in some column is the
sum of others', and if something else shows that this is no accident: a word such as "Total", its
size, or a last row whose label is unlike the rest.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from triflow.files import FilePath
from triflow.tables.io.cells import TextColumn, as_mask, fullmatch, is_among

_WORD_FOR_TOTAL = (
    r"(?i)(?:\S+ )?(?:sub-?)?(?:totals?|totale|totaal|sum|summe|somme|gesamt|итого|合计|合計)"
    r"(?: \S+)?:?|mean|average|all"
)
# A total without a word such as "Total" needs this many terms. Fewer match too often by chance.
_FEWEST_TERMS = 10
# Labels repeat if the median one comes more often than this.
_REPEATED_LABEL = 2
# The relative error that adding floats can leave.
_FLOAT_ERROR = 1e-9
# A column's rounding is found from its first values, by trying up to this many decimals.
_MOST_DECIMALS = 12
_INSPECTED_VALUES = 1000


def check_no_total(path: FilePath, frame: pd.DataFrame, labels: Sequence[TextColumn]) -> None:
    """Refuse a total among the frame's numbers. ``labels`` are its columns of text."""
    numeric = [name for name, dtype in frame.dtypes.items() if dtype.kind in "iuf"]
    if not numeric:
        return
    is_labelled = np.zeros(len(frame), dtype=bool)
    for _, cells, hint in labels:
        # Finding the distinct values first saves time only if the values repeat.
        values = cells.unique() if len(cells[:200].unique()) < 100 else cells
        words = values.filter(fullmatch(values, _WORD_FOR_TOTAL)).to_pylist()
        if unknown_words := set(words) - hint.categories:
            is_labelled |= as_mask(is_among(cells, unknown_words))

    for name in numeric:
        values = frame[name].to_numpy(float, na_value=0.0)
        if not np.isfinite(values).all():
            continue
        unit = _rounding_unit(values)
        totals = [
            *_labelled_totals(values, unit, is_labelled),
            *_bare_totals(values, unit, is_labelled, labels),
        ]
        if totals:
            raise ValueError(
                f"row {frame.index[totals[0]]} of {path} has the total of column {name!r}; remove "
                "that row"
            )


def _labelled_totals(values: np.ndarray, unit: float, is_labelled: np.ndarray) -> Iterator[int]:
    """Yield the labelled rows that are a total, the first of subtotals, or a final mean."""
    labelled_rows = np.flatnonzero(is_labelled)
    if not labelled_rows.size:
        return
    first, last = labelled_rows[[0, -1]]
    records = values[~is_labelled]
    for row in (first, last):
        if _is_sum(values[row], records, unit):
            yield row
    # A mean is the sum of records / count. The unit is scaled so that the tolerance is one unit.
    count = records.size or 1
    if first == values.size - 1 and _is_sum(values[first], records / count, unit / count**0.5):
        yield first
    # Every labelled row must be the sum of the block above it, since a category named "all" matches
    # now and then. Only the last labelled row is not tested, as it may be the grand total.
    blocks = itertools.pairwise([-1, *labelled_rows[:-1]])
    are_subtotals = (
        _is_sum(values[stop], values[start + 1 : stop], unit) for start, stop in blocks
    )
    if first != last and all(are_subtotals):
        yield first


def _bare_totals(
    values: np.ndarray, unit: float, is_labelled: np.ndarray, labels: Sequence[TextColumn]
) -> Iterator[int]:
    """Yield -1 if the last row sums up all others, and 0 if the first does, even unlabelled."""
    for row, others in ((-1, values[:-1]), (0, values[1:])):
        # Whole numbers come close to a sum too often by chance, unless a word confirms it.
        allowed_rounding = unit if unit < 1 or is_labelled[row] else 0
        if _is_sum(values[row], others, allowed_rounding, _FEWEST_TERMS):
            is_huge = abs(values[row]) > 2 * abs(others).max()
            if is_huge or (row == -1 and any(map(_has_unusual_last_label, labels))):
                yield row


def _is_sum(total: float, terms: np.ndarray, unit: float, fewest_terms: int = 2) -> bool:
    """Whether the terms add up to the total, if all were rounded to this unit afterwards."""
    # The rounding errors of n terms are independent, so their sum grows as the root of n.
    tolerance = unit * np.sqrt(terms.size) + _FLOAT_ERROR * abs(total)
    is_close = abs(total - terms.sum()) <= tolerance
    return bool(total and is_close and np.count_nonzero(terms) >= fewest_terms)


def _rounding_unit(values: np.ndarray) -> float:
    """The power of ten, at most 1, that the values are rounded to. It is 0 if they are not."""
    first = values[:_INSPECTED_VALUES]
    for decimals in range(_MOST_DECIMALS + 1):
        if (first.round(decimals) == first).all():
            return 10.0**-decimals
    return 0.0


def _has_unusual_last_label(column: TextColumn) -> bool:
    """Tell whether the last cell is empty or unique, in a column whose other labels repeat.

    When a fitted model reads the file, its categories are known. None of those is unusual then, and
    nor is an empty cell.
    """
    _, cells, hint = column
    last = cells[-1].as_py()
    counts = cells.to_pandas().value_counts()
    if not counts.median() > _REPEATED_LABEL:
        return False
    if last is None:
        return not hint.categories
    return counts[last] == 1 and last not in hint.categories
