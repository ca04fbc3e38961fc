"""Find pairs of categories, of codes or of holes that never occur together."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from triflow.tables.margins.grids import FEW_VALUES
from triflow.tables.rules.kinds import Bins, Pairs
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.survey import EVIDENCE, Survey
from triflow.tables.schema.numbers import NumberColumn
from triflow.tables.schema.text import FEWEST_PERSONS

_HEAP = 0.05  # of the rows; a least or greatest value with so many is a state of its own
# An empty cell is barred if chance would put at least one of these counts of rows in it.
_THRESHOLDS = (0, 0.5, 1, 2, 4, 8, 16, 32)
_MOST_RISK = 0.0005  # of the rows, or half a row
_ODDS = 0.01  # before looking, that a cell is empty by law
_MOST_RULES = 8  # that one part gets with earlier ones


class Side(NamedTuple):
    """A part's states, each row's, and those that can be barred."""

    part: int
    bins: Bins
    states: np.ndarray
    named: np.ndarray


def side_of(survey: Survey, part: int, holes_only: bool = False) -> Side:
    values, known, name = survey.values[part], survey.parts[part], survey.owner[part]
    edges = np.zeros(0)
    if known.levels and not holes_only:
        edges = np.arange(1.0, known.levels)
    elif isinstance(survey.schema.columns[name], NumberColumn) and not holes_only:
        present = ~np.isnan(values)
        distinct, counts = survey.persons.take(present).count_values(values[present])
        if len(distinct) <= FEW_VALUES:
            edges = distinct[counts >= FEWEST_PERSONS][1:]
        else:
            shares = (values[:, None] == distinct[[0, -1]]).mean(0)
            heaped = (shares >= _HEAP) & (counts[[0, -1]] >= FEWEST_PERSONS)
            edges = np.array([np.nextafter(distinct[0], np.inf), distinct[-1]])[heaped]
    bins = Bins(Linear.of(part), edges)
    states = bins.at(survey.values)
    named = survey.persons.count(states, bins.size) >= FEWEST_PERSONS
    named[-1] &= part == survey.schema.parts[name][0]  # a column's first part says if it is missing
    if known.pool is not None and not holes_only:
        named[known.pool] = False  # it stands for unseen categories too
    return Side(part, bins, states, named)


def find_pairs(survey: Survey, related: Collection[set[Any]], skipped: set[int]) -> list[Pairs]:
    """Between ``related`` columns, whose values have a rule already, only holes count."""
    hidden = survey.hidden | skipped
    sides = [side_of(survey, part) for part in survey.owner if part not in hidden]
    sides = [side for side in sides if side.named.sum() > 1]
    starts = np.cumsum([0, *(side.bins.size for side in sides)])
    states = np.array([side.states + start for side, start in zip(sides, starts, strict=False)])
    shares = [np.bincount(s.states, minlength=s.bins.size) * s.named / len(s.states) for s in sides]
    rules = []
    for index, later in enumerate(sides):
        if not index or later.part < survey.first:
            continue
        # All earlier parts at once, to see which have enough empty cells to be worth a look.
        seen = np.zeros((later.bins.size, starts[index]), dtype=bool)
        seen[later.states, states[:index]] = True
        empty = len(later.states) * (shares[index] @ ~seen) * np.concatenate(shares[:index])
        evidence = np.add.reduceat(empty, starts[:index])
        found: list[Pairs] = []
        for other in np.argsort(-evidence, kind="stable")[: (evidence >= EVIDENCE).sum()]:
            both, names = (
                (sides[other], later),
                {survey.owner[s.part] for s in (sides[other], later)},
            )
            if any(names <= group for group in related):
                both = side_of(survey, both[0].part, True), side_of(survey, later.part, True)
            if len(names) == 2 and (rule := _barred(survey, *both)):
                found.append(rule)
            if len(found) == _MOST_RULES:
                break
        rules += found
    return rules


def seen_pairs(survey: Survey, first: Side, second: Side) -> Pairs:
    """The rule that allows only the pairs that were seen."""
    named = np.outer(first.named, second.named)
    return Pairs((first.bins, second.bins), named & (_count(survey, first, second) == 0))


def has_gaps(rule: Pairs, side: int) -> bool:
    """Whether some state of the other side allows values of this one with barred ones between."""
    allowed = ~(rule.barred.T if side == 0 else rule.barred)[:, :-1]
    between = (allowed.cumsum(1) > 0) & (allowed[:, ::-1].cumsum(1) > 0)[:, ::-1]
    return bool((between & ~allowed).any())


def _count(survey: Survey, first: Side, second: Side) -> np.ndarray:
    shape = first.bins.size, second.bins.size
    cells = first.states * shape[1] + second.states
    return survey.persons.count(cells, shape[0] * shape[1]).reshape(shape)


def _barred(survey: Survey, first: Side, second: Side) -> Pairs | None:
    counts = _count(survey, first, second)
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    named = np.outer(first.named, second.named)
    for threshold in _THRESHOLDS:
        alike = named & (expected >= threshold)
        barred, filled = alike & (counts == 0), alike & (counts > 0)
        # A cell with one row among barred ones would give that row away.
        if (evidence := expected[barred].sum()) < EVIDENCE or counts[filled].min(initial=2) < 2:
            continue
        risk = _risk(counts, expected, filled, barred) if filled.any() else 1.0
        if evidence >= 50 * risk and risk <= max(_MOST_RISK * counts.sum(), 0.5):
            return Pairs((first.bins, second.bins), barred, evidence=evidence, risk=risk)
    return None


def _risk(
    counts: np.ndarray, expected: np.ndarray, filled: np.ndarray, barred: np.ndarray
) -> float:
    """The rows that the empty cells are only waiting for, judged by the filled ones.

    Small counts foretell new cells (Good 1953). And where an empty cell's row and column both have
    cells far below chance, it may be just somewhat further below.
    """
    ratios = np.where(filled, counts / expected.clip(1e-9), 1).clip(max=1)
    gradual = (expected * np.maximum.outer(ratios.min(1), ratios.min(0)))[barred].sum() / 5
    accident = expit(-gradual - math.log(_ODDS))
    return float((0.5 ** counts[filled]).sum() + 1 / counts[filled].min() + gradual * accident)
