"""Rules as the relations of a flow's columns."""

import dataclasses
import math
from collections import defaultdict
from fractions import Fraction
from typing import Any, cast

import numpy as np
import torch

from triflow.columns import ColumnType, Mixed
from triflow.columns.outcomes import BODY, FIRST_CATEGORY, MISSING
from triflow.columns.relations import ABSENT, PRESENT, Case, Cases, Form, Relations
from triflow.tables.margins.column_types import MOST_LOGITS
from triflow.tables.margins.grids import find_range
from triflow.tables.rules.elimination import between, eliminate, matters
from triflow.tables.rules.kinds import Bins, Formula, Lookup, Near, Order, Pairs, Rule
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.survey import Survey
from triflow.tables.schema.times import TimeColumn

_DOWN = Fraction(1, 10**7) - Fraction(1, 2)  # added before rounding, to round down


class Relating:
    """Collects the ``fields`` of each part's relations. ``learned`` are the flow's parts.

    Bounds need the columns' supports, which in turn need the bases, so ``finish`` adds them.
    """

    def __init__(self, survey: Survey, rules: list[Rule], learned: list[int]) -> None:
        self.survey, self.learned = survey, learned
        self.column = {part: index for index, part in enumerate(learned)}
        self.fields: dict[int, dict[str, Any]] = defaultdict(lambda: {"cases": []})
        self.stated = [survey.in_parts(rule.linear) for rule in rules if isinstance(rule, Order)]
        self.equations: dict[int, Linear] = {}  # a part less its formula or its base
        self.involved = {part for rule in rules for part in rule.parts(survey)}
        for rule in rules:
            match rule:
                case Formula():
                    self._add_formula(rule)
                case Near():
                    self._add_base(rule)
                case Lookup():
                    self._add_lookup(rule)
                case Pairs():
                    self._add_pairs(rule)
        for name in filter(survey.is_new, survey.schema.columns):
            self._tie_parts(name)

    def distances(self, part: int) -> np.ndarray | None:
        """The part's values less their bases, if it has any."""
        own = Relations(**self.fields.get(part, {}))
        if not (own.base or own.shifted):
            return None
        rows = torch.from_numpy(self.survey.values[self.learned])
        return self.survey.values[part] - own.base_at(rows).numpy()

    def finish(self, types: dict[int, ColumnType]) -> dict[int, ColumnType]:
        """The types of all learned parts, the new ones with their relations."""
        values, ends, given = self.survey.values, {}, {}
        for part in self.involved:
            ends[part] = inner = cast(Mixed, types[part]).ends
            equation = self.equations.get(part)
            if part >= self.survey.first and self.distances(part) is not None:
                # The margin bounds only the distance, so the column's own range needs stating.
                span = find_range(values[part][~np.isnan(values[part])], self.survey.parts[part])
                self.stated += [
                    own for own in between(Linear.of(part), span[1:3]) if matters(own, values)
                ]
                ends[part] = -math.inf, math.inf
            elif equation:
                rounding = 0.5 * (not self.fields[part]["exact"])
                inner = -rounding, rounding
            if equation:
                given[part] = between(equation, inner)
        for part, bounds in eliminate(
            self.stated, self.learned, given, ends.__getitem__, values
        ).items():
            if part >= self.survey.first:
                for side, sign in (("lows", 1), ("highs", -1)):
                    own = [b.solved_for(part) for b in bounds if sign * b.terms[part] > 0]
                    self.fields[part][side] = [*map(self._form, own)]
        return types | {
            part: dataclasses.replace(cast(Mixed, types[part]), relations=Relations(**own))
            for part, own in self.fields.items()
        }

    def _form(self, linear: Linear, step: float = 0.0, skip_missing: bool = False) -> Form:
        scale = linear.scale if linear.terms else Fraction(linear.constant.denominator)
        scale *= scale.denominator  # so that the divisor is whole too
        factors = [float(own * scale) for own in linear.terms.values()]
        columns = [self.column[part] for part in linear.terms]
        return Form(
            columns, factors, float(linear.constant * scale), float(scale), step, skip_missing
        )

    def _cases(self, bins: Bins, cases: list[Case]) -> Cases:
        """Like neighbours are joined."""
        starts = [i for i in range(1, len(cases) - 1) if cases[i] != cases[i - 1]]
        edges = [float(bins.edges[i - 1]) for i in starts]
        return Cases(self._form(bins.key), edges, [cases[i] for i in (0, *starts, -1)])

    def _add_formula(self, rule: Formula) -> None:
        own = self.survey.quantities[rule.target]
        (part,) = own.linear.terms
        linear = self.survey.in_parts(Linear.of(rule.target) - rule.linear - rule.nudge).solved_for(
            part
        )
        self.equations[part] = Linear.of(part) - linear
        self.fields[part] |= {
            "formula": self._form(linear, float(bool(own.step)), rule.skip_missing),
            "exact": not (own.step and rule.slack),
            "slack": 0.0 if own.step else 3 * rule.slack,
        }

    def _add_base(self, rule: Near) -> None:
        own = self.survey.quantities[rule.target]
        part, unit = next(iter(own.linear.terms.items()))
        if rule.group:
            bins, shifts = rule.group
            self.fields[part]["cases"].append(
                self._cases(bins, [Case(shift=s) for s in shifts.tolist()])
            )
            return
        base = (self.survey.in_parts(rule.linear) - own.linear.constant) * (1 / unit)
        if len(own.linear.terms) > 1 or (
            own.is_time and unit > 1
        ):  # the week or day that the base is in
            coarse = {source: factor for source, factor in base.terms.items() if factor >= 1}
            base = Linear(coarse, Fraction(math.floor(base.constant))) if coarse else base + _DOWN
        values = self.survey.values[part]
        values = values[~np.isnan(values)]
        step = float(np.gcd.reduce((values - values[0]).astype(np.int64))) if own.step else 0.0
        starts = base.at(self.survey.values, skip_missing=True)
        exact = not step or not np.ptp(starts % step)
        base -= Fraction(float(starts[0] % step)) if step and exact else 0
        self.fields[part] |= {"base": self._form(base, step, True), "exact": exact}
        if exact:
            self.equations[part] = Linear.of(part) - base

    def _add_lookup(self, rule: Lookup) -> None:
        pairs = zip(rule.entries.tolist(), rule.listed, strict=True)
        cases = [Case.of(entry) if listed else Case() for entry, listed in pairs]
        self.fields[rule.part]["cases"].append(self._cases(rule.bins, cases))

    def _add_pairs(self, rule: Pairs) -> None:
        first, second = rule.parts(self.survey)
        flipped = self.column[first] > self.column[second]
        (source, target), part = rule.sides[:: -1 if flipped else 1], first if flipped else second
        by_code = len(target.edges) + 1 == self.survey.parts[part].levels
        cases = [
            _case(row, target.edges, by_code) for row in (rule.barred.T if flipped else rule.barred)
        ]
        self.fields[part]["cases"].append(self._cases(source, cases))

    def _tie_parts(self, name: Any) -> None:
        """One column's parts are missing as one, and a sentinel has no week, day or time of day."""
        own, column = self.survey.schema.parts[name], self.survey.schema.columns[name]
        kept = [part for part in own if part in self.column]
        clock = own[1:4] if isinstance(column, TimeColumn) and column.sentinels else ()
        for part in kept[1:]:
            edges, cases = (
                ([1.0], [PRESENT, ABSENT, ABSENT]) if part in clock else ([], [PRESENT, ABSENT])
            )
            if np.isnan(self.survey.values[part]).any():
                self.fields[part]["cases"].append(
                    Cases(self._form(Linear.of(kept[0])), edges, cases)
                )


def _case(barred: np.ndarray, edges: np.ndarray, by_code: bool) -> Case:
    """What is left of a part when some of its states are barred. A number is left a range."""
    outcomes, allowed = (MISSING,) * bool(barred[-1]), np.flatnonzero(~barred[:-1])
    if not len(allowed):
        return ABSENT
    if by_code:
        listed = (np.flatnonzero(barred[:-1][:MOST_LOGITS]) + FIRST_CATEGORY).tolist()
        return Case(barred=(*outcomes, *[BODY] * bool(allowed[-1] < MOST_LOGITS), *listed))
    low = float(edges[allowed[0] - 1]) if allowed[0] else None
    high = math.nextafter(edges[allowed[-1]], -math.inf) if allowed[-1] < len(edges) else None
    return Case(low, high, outcomes)
