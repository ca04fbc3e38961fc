"""Refuse a row that sums up others. It would pass for one record with huge values."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow.files import FilePath
from triflow.tables.io.cells import as_mask, as_text

_TOTAL = (
    r"(?i)^(?:(?:\S+ )?(?:sub-?)?(?:totals?|totale|totaal|sum|summe|somme|gesamt|итого|合计|合計)"
    r"(?: \S+)?:?|mean|average|all)$"
)
_FEWEST_SUMMED = 10


def check_no_total(
    path: FilePath,
    frame: pd.DataFrame,
    labels: Mapping[str, pa.Array],
    categories: Mapping[str, frozenset[str]],
) -> None:
    """``labels`` are the frame's columns of text. Known ``categories`` never mark a total."""
    numeric = [name for name, dtype in frame.dtypes.items() if dtype.kind in "iuf"]
    if not numeric:
        return
    labelled = np.zeros(len(frame), dtype=bool)
    for name, cells in labels.items():
        if totals := _words_for_total(cells) - categories[name]:
            labelled |= as_mask(pc.is_in(cells, as_text(totals)))

    def last_label_is_odd() -> bool:
        return any(_ends_oddly(cells, categories[name]) for name, cells in labels.items())

    for name in numeric:
        values = frame[name].to_numpy(float, na_value=0.0)
        for place in _totals_among(values, labelled, last_label_is_odd)[:1]:
            raise ValueError(
                f"row {frame.index[place]} of {path} has the total of column {name!r}; remove "
                "that row"
            )


def _words_for_total(cells: pa.Array) -> set[str]:
    # It is quicker to match each value once only if the values repeat.
    values = cells.unique() if len(cells[:200].unique()) < 100 else cells
    return set(values.filter(pc.match_substring_regex(values, _TOTAL)).to_pylist())


def _ends_oddly(cells: pa.Array, categories: frozenset[str]) -> bool:
    """Whether the last cell is empty or unique, in a column whose cells repeat."""
    last = cells[-1].as_py()
    counts = cells.to_pandas().value_counts()
    is_lone = not categories if last is None else counts[last] == 1
    return bool(is_lone and last not in categories and counts.median() > 2)


def _totals_among(
    values: np.ndarray, labelled: np.ndarray, last_label_is_odd: Callable[[], bool]
) -> list[int]:
    """The places of totals. ``labelled`` rows have a word such as "Total"."""
    if not np.isfinite(values).all():
        return []

    def is_sum(place: int, summed: np.ndarray, fewest: int, divisor: int = 1) -> bool:
        error = abs(values[place] - summed.sum() / divisor) * np.sqrt(divisor)
        error -= 1e-9 * abs(values[place])
        # A total of unrounded values misses that of the rounded ones by about this many units.
        slack = np.sqrt(len(summed))
        if error > slack or not values[place] or np.count_nonzero(summed) < fewest:
            return False
        unit = _rounding_unit(values)
        return bool(error <= (unit * slack if unit < 1 or labelled[place] else 0))

    found = []
    last = len(values) - 1
    if len(marks := np.flatnonzero(labelled)):
        records = values[~labelled]
        found += [place for place in marks[[0, -1]] if is_sum(place, records, 2)]
        if marks[0] == last and is_sum(last, records, 2, divisor=len(records) or 1):
            found.append(last)
        # Subtotals count only if all are, since a category named "all" matches now and then.
        blocks = (values[start + 1 : stop] for start, stop in itertools.pairwise([-1, *marks]))
        if len(marks) > 1 and all(map(is_sum, marks[:-1], blocks, itertools.repeat(2))):
            found.append(marks[0])
    for place, others in ((last, values[:-1]), (0, values[1:])):
        if is_sum(place, others, _FEWEST_SUMMED):
            is_huge = abs(values[place]) > 2 * abs(others).max()
            if is_huge or (place == last and last_label_is_odd()):
                found.append(place)
    return found


def _rounding_unit(values: np.ndarray) -> float:
    """0 for values that are not rounded."""
    first = values[:1000]
    return next((10.0**-k for k in range(13) if (first.round(k) == first).all()), 0)
