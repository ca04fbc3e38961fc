"""Parts that follow from one other, and are carried along instead of learned."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from triflow.tables.rules.survey import Survey, correlations

_FIRST_ROWS = 500


@dataclass
class Carried:
    """``part = factor * source + shift``, or ``table[source]`` with missing as its last entry.

    A constant is its own source.
    """

    part: int
    source: int
    factor: float = 0.0
    shift: float = 0.0
    whole: bool = False
    table: list[float | None] | None = None

    def apply(self, source: np.ndarray) -> np.ndarray:
        if self.table is not None:
            last = len(self.table) - 1
            codes = np.nan_to_num(source, nan=last).clip(0, last).astype(int)
            return np.array(self.table, dtype=float)[codes]
        if self.source == self.part:
            return np.full_like(source, self.shift)
        values = self.factor * source + self.shift
        return values.round() if self.whole else values

    def holds(self, values: np.ndarray, source: np.ndarray) -> np.ndarray:
        """In which rows the values are those that follow."""
        slack = 1e-6 if self.factor and not self.whole else 0
        return np.isclose(values, self.apply(source), slack, slack * abs(self.shift), True)


def find_copies(
    survey: Survey, needed: Collection[int], wanted: Callable[[Carried], bool]
) -> dict[int, Carried]:
    """Constants, and copies up to a factor and a shift. ``needed`` parts stay in the flow."""
    values, parts = survey.values, survey.parts
    found: dict[int, Carried] = {}
    new = [p for p in range(survey.first, len(parts)) if p not in needed]
    for part in new:
        if (values[part] == values[part, 0]).all() and len(found) + 1 < len(parts):
            found[part] = Carried(part, part, shift=values[part, 0])
        elif len(present := np.unique(values[part][~np.isnan(values[part])])) == 1:
            # Such as the time of day of dates with holes, which only shares those.
            for source in range(survey.schema.parts[survey.owner[part]][0], part):
                if (
                    source not in found
                    and (np.isnan(values[source]) == np.isnan(values[part])).all()
                ):
                    found[part] = Carried(part, source, shift=present[0])
    likeness = abs(correlations(values[:, :_FIRST_ROWS]))
    free = np.isin(range(len(parts)), [p for p in new if not parts[p].learned])
    for source, known in enumerate(parts):
        if source in found or source in survey.carried or known.private:
            continue
        for part in np.flatnonzero((likeness[source] > 0.999) & free).tolist():
            if part <= source or part in found or (parts[part].levels and not known.levels):
                continue
            if known.levels:
                copy = Carried(part, source, table=[*map(float, range(known.levels)), None])
            else:
                copy = _line(values, part, source, parts[part].step != 0)
                if copy.whole and abs(copy.factor) * _step(values[source], known.step) < 1 - 1e-9:
                    continue  # it would merge the source's values, as only a formula can
            if copy.holds(values[part], values[source]).all() and wanted(copy):
                found[part] = copy
    # A time with a part of its own is left whole, for the rules that it may have with the other.
    return {
        part: own
        for part, own in found.items()
        if survey.owner[own.source] == survey.owner[part]
        or all(p in found for p in survey.schema.parts[survey.owner[part]])
    }


def _step(values: np.ndarray, declared: float | None) -> float:
    if declared is not None:
        return declared
    return int(np.gcd.reduce(np.diff(values[~np.isnan(values)]).astype(np.int64)))


def _line(values: np.ndarray, part: int, source: int, whole: bool) -> Carried:
    x, y = values[source], values[part]
    low, high = np.nanargmin(x), np.nanargmax(x)
    factor = (y[high] - y[low]) / (x[high] - x[low])
    return Carried(part, source, factor, y[low] - factor * x[low], whole)
