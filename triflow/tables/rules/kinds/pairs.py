"""The rule that some pairs of values never occur together, as in ``pairs(school, track)``.

A *part* is one of the numbers that encode a column. Each of two parts is sorted into a few
*states*: its categories, its values if it has few, or else a point mass at either end and the rest;
and missing. Empty cells of their cross table are *barred* (ruled out), if independent columns would
have filled them and new rows are unlikely to.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.special import expit

from triflow.columns.outcomes import BODY, FIRST_CATEGORY, MISSING
from triflow.tables.margins.grids import FEW_VALUES
from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.rules.applying.relations import ABSENT, Case
from triflow.tables.rules.kinds.empty_cells import weight_of_empty_cells
from triflow.tables.rules.kinds.formula import Formula
from triflow.tables.rules.kinds.lookup import Lookup, lookup_families
from triflow.tables.rules.kinds.order import Order
from triflow.tables.rules.kinds.rule import LEAST_EVIDENCE, Findings, Rule
from triflow.tables.rules.kinds.states import States
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.parsing import Statement
from triflow.tables.rules.survey import Survey
from triflow.tables.schema.parts import MOST_LOGITS

if TYPE_CHECKING:
    from triflow.tables.rules.relating import Restrictions

_POINT_MASS = 0.05  # A least or greatest value with this share of the rows is a state of its own.
_MOST_RULES = 8  # A part gets at most so many rules with earlier parts, as each slows its layer.
# Only so many of the most promising earlier parts are tried. In a wide table, chance leaves empty
# cells with most of them, while true rules rank among the first few.
_MOST_TRIES = 20
# An empty cell is barred if independent columns would put at least so many rows in it. These
# thresholds are tried in turn, and the first whose rule has a small enough risk is taken.
_EXPECTED_ROWS = (0, 0.5, 1, 2, 4, 8, 16, 32)
_RISKED_SHARE, _RISKED_ROWS = 0.0005, 0.5  # The larger of these bounds the risk of one rule.
_EVIDENCE_PER_RISK = 50  # A rule must prevent so many wrong samples per real row that it excludes.
_ODDS = 0.01  # These are the prior odds that a cell is impossible, and not merely rare.
_FURTHER_BELOW = 5  # An empty cell is taken to be this much rarer than the rarest cells beside it.


class Side(NamedTuple):
    """One part of a pair.

    Attributes:
        part: The part.
        states: Its states.
        of_rows: The state of each surveyed row ``(n,)``.
        can_be_barred: For each state, whether a rule may name it.
    """

    part: int
    states: States
    of_rows: np.ndarray
    can_be_barred: np.ndarray

    @property
    def is_missing(self) -> np.ndarray:
        """The mask ``(n,)`` of the rows in which the part is missing."""
        return self.of_rows == self.states.missing

    @classmethod
    def of(cls, survey: Survey, part: int, missing_only: bool = False) -> "Side":
        """Sort a part into states. With ``missing_only``, these are just present and missing."""
        missing_only |= part in survey.sample.inexact  # A guessed value must prove nothing.
        states = States(Linear.of(part), np.zeros(0) if missing_only else _edges(survey, part))
        of_rows = states.at(survey.values)
        can_be_barred = survey.persons.count(of_rows, states.size) >= FEWEST_PERSONS
        # Only a column's first part says whether it is missing. Its other parts follow that one.
        can_be_barred[states.missing] &= part == survey.spans[survey.owner[part]].start
        pool = survey.parts[part].pool
        if pool is not None and not missing_only:
            can_be_barred[pool] = False  # The pool also stands for categories not yet seen.
        return cls(part, states, of_rows, can_be_barred)


@dataclass(frozen=True, eq=False)
class Pairs(Rule):
    """Some pairs of two parts' states do not occur.

    Attributes:
        sides: The two parts.
        barred: Which pairs ``(first states, second states)`` those are.
        expected: How many persons chance would give those pairs.
        risk: How many rows of a new table of the same size are expected to break it.
    """

    keyword = "pairs"
    sides: tuple[Side, Side]
    barred: np.ndarray
    expected: float = math.inf
    risk: float = 0.0

    @property
    def columns(self) -> list[Any]:
        return [self.survey.owner[part] for part in self.parts]

    @property
    def parts(self) -> list[int]:
        return [side.part for side in self.sides]

    @property
    def evidence(self) -> float:
        return self.expected

    def broken(self, values: np.ndarray) -> np.ndarray:
        first, second = self.sides
        return self.barred[first.states.at(values), second.states.at(values)]

    def apply(self, restrictions: "Restrictions") -> None:
        target, source, barred = max(
            self._directions(), key=lambda direction: restrictions.column[direction[0].part]
        )
        is_category = target.states.missing == self.survey.category_counts[target.part]
        cases = [_allowed_values(row, target.states.edges, is_category) for row in barred]
        restrictions.add_cases(target.part, source.states, cases)

    def sides_with_gaps(self) -> Iterator[Side]:
        """Yield each side whose values have a gap that is no accident, such as 0 and 2 without 1.

        A gap has many rows on either side. An empty state in a sparse tail is none.
        """
        for target, source, barred in self._directions():
            counts, _ = _cross_table(self.survey, source, target)
            seen = counts[:, :-1].cumsum(1)
            is_gap = barred[:, :-1] & (np.minimum(seen, seen[:, -1:] - seen) >= LEAST_EVIDENCE)
            expected = np.outer(counts.sum(1), counts.sum(0)[:-1]) / counts.sum()
            if expected[is_gap].sum() >= LEAST_EVIDENCE:
                yield target

    def absences(self) -> Iterator[tuple[Side, Side, np.ndarray]]:
        """Yield each side that has no value in some states of the other, the other, and those rows.

        The other's being missing is not among the states, as that proves nothing.
        """
        for target, key, barred in self._directions():
            is_absent = np.asarray(barred[:, :-1].all(1))
            is_absent[key.states.missing] = False
            if is_absent.any():
                yield target, key, is_absent[key.of_rows]

    def _directions(self) -> list[tuple[Side, Side, np.ndarray]]:
        """List each side with the other, and what is barred ``(other's states, its states)``."""
        first, second = self.sides
        return [(first, second, self.barred.T), (second, first, self.barred)]

    @classmethod
    def find(cls, findings: Findings, orders: list[Order]) -> list["Pairs"]:
        """List the pairs of parts with empty cells that are no accident, and are not yet known.

        Where another rule or one of the ``orders`` ties two columns' values, only the pairs of
        "present" and "missing" are tried.
        """
        survey = findings.survey
        known = {*map(frozenset, findings.columns_of(Lookup) + findings.columns_of(cls))}
        ties = (*findings.of_kind(Formula), *findings.of_kind(Order), *orders)
        tied_to: dict[Any, set[Any]] = defaultdict(set)
        for group in [{*rule.columns} for rule in ties] + lookup_families(findings):
            for name in group:
                tied_to[name] |= group

        @functools.cache
        def presence_of(part: int) -> Side:
            return Side.of(survey, part, missing_only=True)

        def sides_to_try(later: Side, candidates: list[Side]) -> Iterator[tuple[Side, Side]]:
            name, tries = survey.owner[later.part], 0
            for earlier in candidates:
                other = survey.owner[earlier.part]
                if other == name or {name, other} in known:
                    continue
                if other in tied_to[name]:
                    yield presence_of(earlier.part), presence_of(later.part)
                elif tries < _MOST_TRIES:
                    tries += 1
                    yield earlier, later

        rules: list[Pairs] = []
        for later, candidates in _promising_sides(survey):
            tried = (cls._safely_barred(survey, *pair) for pair in sides_to_try(later, candidates))
            rules += itertools.islice(filter(None, tried), _MOST_RULES)
        return [*filter(findings.wants, rules)]

    @classmethod
    def declared(cls, findings: Findings, statement: Statement) -> list[list["Pairs"]]:
        """Give the one way to keep declared pairs, which allows only those that were seen."""
        survey = findings.survey
        first, second = (Side.of(survey, survey.spans[name].start) for name in statement.columns)
        counts, can_be_barred = _cross_table(survey, first, second)
        absent = _without_values(counts, second) | _without_values(counts.T, first).T
        return [[cls(survey, (first, second), (can_be_barred & (counts == 0)) | absent)]]

    @classmethod
    def _safely_barred(cls, survey: Survey, first: Side, second: Side) -> "Pairs | None":
        """Give the rule that bars as many empty cells as is safe, if there is one."""
        counts, can_be_barred = _cross_table(survey, first, second)
        persons = counts.sum()
        most_risk = max(_RISKED_SHARE * persons, _RISKED_ROWS)
        expected = np.outer(counts.sum(1), counts.sum(0)) / persons
        # That a value does not exist is judged for all of a side's values at once, rare ones too.
        of_first, of_second = _without_values(counts, second), _without_values(counts.T, first)
        can_be_barred &= ~(of_first | of_second.T)
        of_first &= _would_show_values(counts)
        of_second &= _would_show_values(counts.T)
        absent = of_first | of_second.T
        # A cell with one person among barred ones would reveal that person.
        revealing = expected[can_be_barred & (counts == 1)].max(initial=-math.inf)
        for least_expected in (rows for rows in _EXPECTED_ROWS if rows > revealing):
            cells = can_be_barred & (expected >= least_expected)
            barred = (cells & (counts == 0)) | absent
            evidence = expected[barred].sum()
            if evidence < LEAST_EVIDENCE:
                break
            risk = _risk(counts, expected, cells & ~barred, barred)
            if risk <= min(evidence / _EVIDENCE_PER_RISK, most_risk):
                return cls(survey, (first, second), barred, evidence, risk)
        evidence = expected[absent].sum()
        if evidence < LEAST_EVIDENCE:
            return None
        return cls(survey, (first, second), absent, evidence, 1 / evidence)


def _edges(survey: Survey, part: int) -> np.ndarray:
    """Choose where a part's states begin. No edge is a value that only a few persons hold."""
    if survey.schema.columns[survey.owner[part]].kind != "number":
        return np.arange(1.0, survey.category_counts[part])
    values = survey.values[part]
    is_present = np.isfinite(values)
    distinct, holders = survey.persons.take(is_present).count_values(values[is_present])
    is_public = holders >= FEWEST_PERSONS
    if len(distinct) <= FEW_VALUES:
        return distinct[is_public][1:]
    least, greatest = ends = distinct[[0, -1]]
    is_point_mass = (values == ends[:, None]).mean(1) >= _POINT_MASS
    edges = np.array([np.nextafter(least, np.inf), greatest])
    return edges[is_point_mass & is_public[[0, -1]]]


def _promising_sides(survey: Survey) -> Iterator[tuple[Side, list[Side]]]:
    """Yield each new side, and the earlier sides with which it has suspiciously empty cells.

    The earlier sides are sorted by how many rows independence would put in those cells, most first.
    """
    sides = [Side.of(survey, p) for p in range(survey.schema.size) if p not in survey.unreadable]
    sides = [side for side in sides if side.can_be_barred.sum() > 1]
    if not sides:
        return
    rows = [np.bincount(side.of_rows, minlength=side.states.size) for side in sides]
    barrable_rows = [counts * side.can_be_barred for counts, side in zip(rows, sides, strict=True)]
    weights = weight_of_empty_cells([side.of_rows for side in sides], barrable_rows)
    for index, later in enumerate(sides):
        if later.part in survey.new_parts:
            evidence = weights[index, :index] / survey.row_count
            (promising,) = np.nonzero(evidence >= LEAST_EVIDENCE)
            ranked = promising[np.argsort(-evidence[promising], kind="stable")]
            yield later, [sides[other] for other in ranked]


def _cross_table(survey: Survey, first: Side, second: Side) -> tuple[np.ndarray, np.ndarray]:
    """Count the persons with each pair of states, and say which pairs can be barred."""
    can_be_barred = np.outer(first.can_be_barred, second.can_be_barred)
    cells = np.ravel_multi_index((first.of_rows, second.of_rows), can_be_barred.shape)
    counts = survey.persons.count(cells, can_be_barred.size)
    return counts.reshape(can_be_barred.shape), can_be_barred


def _without_values(counts: np.ndarray, key: Side) -> np.ndarray:
    """Mark all values of a part in the states of a present key in which it has none.

    ``counts`` and the result are ``(the part's states, the key's states)``.
    """
    cells = np.zeros(counts.shape, dtype=bool)
    cells[:-1, :-1] = (~counts[:-1].any(0) & key.can_be_barred)[:-1]
    return cells


def _would_show_values(counts: np.ndarray) -> np.ndarray:
    """Say in which states of a key some values would have been seen, if they were only hidden.

    ``counts`` is ``(the part's states, the key's states)``, with the holes in its last row. If the
    odds of seeing a value differ among the states that show some, the key bears on what is hidden.
    They may then fall as far again in a further state, which thus needs more rows to prove more.
    """
    seen, holes = counts[:-1].sum(0), counts[-1]
    shows_some = seen > 0
    shows_some[-1] = False  # A missing key may be any of the others.
    overall = (seen.sum() + 1) / (holes[shows_some].sum() + 1)
    # Each state's odds are shrunk to the overall ones, as if it had one hole more.
    odds = ((seen + overall) / (holes + 1))[shows_some & (seen + holes >= LEAST_EVIDENCE)]
    further = odds.min() ** 2 / odds.max() if len(odds) else overall
    return holes * further / (1 + further) >= -math.log(_ODDS)


def _risk(
    counts: np.ndarray, expected: np.ndarray, filled: np.ndarray, barred: np.ndarray
) -> float:
    """Estimate how many new rows would fall in the barred cells, from the filled ones.

    The estimate has two terms. Cells with small counts predict unseen cells (Good 1953). And if an
    empty cell's row and column both have cells that are far rarer than independence predicts, the
    empty one may be only rarer still.
    """
    if not filled.any():
        return 1.0
    seen = counts[filled]
    from_small_counts = (0.5**seen).sum() + 1 / seen.min()
    below_chance = np.divide(counts, expected, np.ones_like(expected), where=filled).clip(max=1)
    rates = np.maximum.outer(below_chance.min(1), below_chance.min(0)) / _FURTHER_BELOW
    if_only_rare = (expected * rates)[barred].sum()
    # Merely rare cells would all be empty with the probability exp(-if_only_rare).
    probability_only_rare = expit(-if_only_rare - math.log(_ODDS))
    return float(from_small_counts + if_only_rare * probability_only_rare)


def _allowed_values(barred: np.ndarray, edges: np.ndarray, is_category: bool) -> Case:
    """Give the case that restricts a part, from the mask of its barred states.

    A number gets the one range from its first allowed state to its last, with any gaps in it.
    """
    barred_values, bars_missing = barred[:-1], barred[-1]
    if barred_values.all():
        return ABSENT
    outcomes = [MISSING] if bars_missing else []
    if is_category:
        if barred_values[MOST_LOGITS:].all():  # The rarer categories share one outcome.
            outcomes.append(BODY)
        outcomes += (np.flatnonzero(barred_values[:MOST_LOGITS]) + FIRST_CATEGORY).tolist()
        return Case(barred=(*outcomes,))
    first, last = np.flatnonzero(~barred_values)[[0, -1]]
    low = float(edges[first - 1]) if first else None
    high = math.nextafter(edges[last], -math.inf) if last < len(edges) else None
    return Case(low, high, (*outcomes,))
