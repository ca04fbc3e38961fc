"""Parts that follow from another, and are carried along instead of learned."""

import math
from dataclasses import dataclass

import numpy as np

from triflow.tables.parts import Part

# A rule needs this many rows that could have broken it.
_EVIDENCE = 20
# With fewer rows behind each entry, a table of a category's values would be a copy of the rows.
_ROWS_A_LEVEL = 10
_FIRST_ROWS = 500


@dataclass
class Rule:
    """``part = factor * source + shift``, or ``table[source]`` with missing as its last entry.

    A table has no entry for the source's ``pool`` of rare categories. In those rows the part is
    learned, so such a part is a stage too.
    """

    part: int
    source: int
    factor: float = 0.0
    shift: float = 0.0
    whole: bool = False
    table: list[float | None] | None = None
    pool: int | None = None

    def apply(self, source: np.ndarray) -> np.ndarray:
        if self.table is not None:
            return np.array(self.table, dtype=float)[_codes(source, len(self.table) - 1)]
        values = (
            self.factor * source + self.shift if self.factor else np.full_like(source, self.shift)
        )
        return values.round() if self.whole else values

    def holds(self, values: np.ndarray, source: np.ndarray) -> np.ndarray:
        """Which rows keep the rule."""
        slack = 1e-6 if self.factor and not self.whole else 0
        kept = np.isclose(values, self.apply(source), slack, slack * abs(self.shift), True)
        return kept if self.pool is None else kept | (source == self.pool)


def find_rules(values: np.ndarray, parts: list[Part], fixed: int, stages: list[int]) -> list[Rule]:
    """Rules for parts ``(parts, n)`` after the first ``fixed``, of which ``stages`` are learned."""
    rules: dict[int, Rule] = {}
    new = range(fixed, len(parts))
    for part in new:
        if (values[part] == values[part, 0]).all() and (stages or len(rules) + 1 < len(new)):
            rules[part] = Rule(part, part, shift=values[part, 0])
    # A finer category can decide a coarser one, so it comes first.
    sources = [*stages, *sorted(new, key=lambda part: -(parts[part].levels or 0))]
    likeness = abs(_correlations(values[:, :_FIRST_ROWS]))
    for place, source in enumerate(sources):
        if source in rules or parts[source].private:
            continue
        later = [p for p in sources[place + 1 :] if p >= fixed and p not in rules]
        later = [p for p in later if not parts[p].learned]
        if parts[source].levels:
            found = _lookups(values, source, parts[source], later)
        else:
            alike = [p for p in later if likeness[source, p] > 0.999 and not parts[p].levels]
            found = [_line(values, part, source, parts[part].step != 0) for part in alike]
        rules |= {r.part: r for r in found if r.holds(values[r.part], values[source]).all()}
    return list(rules.values())


def _correlations(values: np.ndarray) -> np.ndarray:
    filled = np.nan_to_num(values)
    lowest = np.where(np.isnan(values), np.inf, values).min(1, keepdims=True)
    filled = np.where(np.isnan(values), 0, filled - np.where(np.isinf(lowest), 0, lowest))
    present = ~np.isnan(values)
    centred = (
        filled - filled.sum(1, keepdims=True) / present.sum(1, keepdims=True).clip(1)
    ) * present
    centred /= abs(centred).max(1, keepdims=True).clip(1e-300)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-300)
    return unit @ unit.T


def _line(values: np.ndarray, part: int, source: int, whole: bool) -> Rule:
    x, y = values[source], values[part]
    low, high = np.nanargmin(x), np.nanargmax(x)
    factor = (y[high] - y[low]) / (x[high] - x[low])
    return Rule(part, source, factor, y[low] - factor * x[low], whole)


def _lookups(values: np.ndarray, source: int, known: Part, targets: list[int]) -> list[Rule]:
    levels, pool = known.levels or 0, known.pool
    identity: list[float | None] = [*map(float, range(levels)), None]
    copies = [part for part in targets if np.array_equal(values[part], values[source], True)]
    rules = [Rule(part, source, table=identity) for part in copies]
    targets = [part for part in targets if part not in copies]
    if pool is not None:
        values = values[:, values[source] != pool]
    if not values.size:
        return rules
    codes = _codes(values[source], levels)
    example = np.zeros(levels + 1, dtype=int)
    example[codes] = np.arange(len(codes))
    early, expected = (
        values[:, :_FIRST_ROWS][targets],
        values[:, example][targets][:, codes[:_FIRST_ROWS]],
    )
    for part in np.array(targets, dtype=int)[np.isclose(early, expected, 0, 0, True).all(1)]:
        table = values[part, example]  # a code with no row takes the entry of row 0
        _, outcomes = np.unique(table, return_inverse=True)
        repeats = np.bincount(outcomes, (np.bincount(codes, minlength=levels + 1) - 1).clip(0))
        evident = (
            repeats.sum() - repeats.max() >= _EVIDENCE and len(codes) >= _ROWS_A_LEVEL * levels
        )
        if evident:
            entries = [None if math.isnan(entry) else entry for entry in table.tolist()]
            rules.append(Rule(int(part), source, table=entries, pool=pool))
    return rules


def _codes(source: np.ndarray, levels: int) -> np.ndarray:
    return np.nan_to_num(source, nan=levels).clip(0, levels).astype(int)
