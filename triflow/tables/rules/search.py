"""All rules of a table: those declared, and those found, within a budget for false ones."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from triflow.tables.rules import formulas
from triflow.tables.rules.carried import Carried, find_copies
from triflow.tables.rules.declared import declare
from triflow.tables.rules.kinds import Formula, Lookup, Near, Order, Pairs, Rule
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.lookups import find_lookups, keys_of
from triflow.tables.rules.nearness import find_near
from triflow.tables.rules.orders import exclusive_flags, find_orders, without_implied
from triflow.tables.rules.pairs import find_pairs
from triflow.tables.rules.parsing import Statement
from triflow.tables.rules.survey import DURATION, FLAG, NUMBER, Precedence, Survey

# The share of new real rows that all found rules together may be expected to rule out.
RISK_SHARE, LEAST_RISK = 0.001, 0.3
_KINDS = {
    Order: (">=", ">"),
    Formula: ("==",),
    Lookup: ("lookup",),
    Pairs: ("pairs",),
    Near: ("near",),
}
_Kind = TypeVar("_Kind", bound=Rule)


class Wishes(NamedTuple):
    """The rules to add, and those to drop. None drops all that would be found."""

    declared: Sequence[Statement] = ()
    dropped: Sequence[Statement] | None = ()


class Search:
    """Rules that fix a value go first, so that weaker ones do not say the same again.

    Attributes:
        rules: Those that the flow is to keep.
        carried: The parts that need no stage, because they follow from one other.
        reasons: The rules that those stand for.
    """

    def __init__(
        self, survey: Survey, precedence: Precedence, wishes: Wishes, frame: pd.DataFrame
    ) -> None:
        self.survey, self.precedence, self.wishes = survey, precedence, wishes
        self.rules: list[Rule] = []
        self.reasons: dict[int, Rule] = {}
        self.twins: set[int] = set()
        self.matched: set[str] = set()
        for statement in wishes.declared:
            self.rules += declare(statement, survey, precedence, frame, self._targets(Formula))
        needed = {part for rule in self.rules for part in rule.parts(survey)}
        self.carried = find_copies(survey, needed, self._keeps_copy)
        survey.hidden |= set(self.carried)
        if wishes.dropped is not None:
            self._find()

    def of_kind(self, kind: type[_Kind]) -> list[_Kind]:
        return [rule for rule in self.rules if isinstance(rule, kind)]

    def texts(self, learned: list[int]) -> list[tuple[Any, str]]:
        """Each rule's text, with the last of its columns in the flow's order."""
        place, survey = {part: index for index, part in enumerate(learned)}, self.survey
        found = {
            rule.said or rule.text(survey): max(
                rule.parts(survey), key=lambda part: place.get(part, math.inf)
            )
            for rule in [*self.rules, *self.reasons.values()]
        }
        return [
            (survey.owner[part], text)
            for text, part in sorted(found.items(), key=lambda own: own[1])
        ]

    def _find(self) -> None:
        survey = self.survey
        # A number that repeats may well be a term of a sum, which also holds for its other values.
        numbers = [n for n, own in survey.usable.items() if own.family in (NUMBER, DURATION)]
        self._add_lookups([name for name in survey.schema.columns if name not in numbers])
        offered = self._add_formulas()
        runs = [{*own.linear.terms} for own in exclusive_flags(survey, set())]
        self._add_lookups(numbers, runs)
        taken = self._settled() | self._targets(Near)
        self.rules += filter(self._keeps, find_near(survey, self.precedence, offered, taken))
        room = max(RISK_SHARE * survey.values.shape[1], LEAST_RISK)
        for rule in sorted(self._restrictions(), key=lambda own: own.risk / own.evidence):
            if rule.risk <= room:
                self.rules.append(rule)
                room -= rule.risk
        self._leave_choices_last()
        self._carry_lookups()

    def _leave_choices_last(self) -> None:
        """A looked-up value cannot give way, so another of its rule's columns should follow it."""
        looked_up = self._targets(Lookup)
        for rule in (*self.of_kind(Order), *self.of_kind(Pairs)):
            names = rule.names(self.survey)
            pinned = [name for name in names if name in looked_up]
            free = [name for name in names if name not in pinned and self.survey.is_new(name)]
            for name in reversed(free):
                if self.precedence.add(name, pinned):
                    break

    def _add_formulas(self) -> list[tuple[Any, Linear]]:
        """Gives the columns that have none, but are close to an expression."""
        offered = []
        for name, rest in formulas.candidates(self.survey):
            own = [self.survey.quantities[other] for other in (name, *rest.terms)]
            clocks = {quantity.family for quantity in own if quantity.is_time}
            if len(clocks) > 1 or any(
                {name, *rest.terms} <= group for group in self._groups(Formula)
            ):
                continue
            formula = formulas.formula_for(
                self.survey, self.precedence, name, rest, self._settled()
            )
            if not formula:
                equation = Linear.of(name) - rest
                best = formulas.ranked_targets(self.survey, equation, self._settled())[:1]
                targets = dict.fromkeys([name, *best])
                offered += [(target, equation.solved_for(target)) for target in targets]
            elif self._keeps(formula) and self.precedence.add(formula.target, formula.linear.terms):
                self.rules.append(formula)
        return offered

    def _restrictions(self) -> list[Rule]:
        """The orders and the pairs, which may hold by accident."""
        survey, lookups = self.survey, self._groups(Lookup)
        distances = [Linear.of(own.target) - own.linear for own in self.of_kind(Near)]
        # A total less one term is the others, whose own bounds say all.
        terms = [
            {own.target, n}
            for own in self.of_kind(Formula)
            for n, f in own.linear.terms.items()
            if f == 1
        ]
        sources = {own.source for own in self.of_kind(Lookup)}
        families = [set().union(*(own for own in lookups if source in own)) for source in sources]
        flags = {name for name, own in survey.quantities.items() if own.family == FLAG}
        one_hot = [own for own in self._groups(Formula) if own <= flags]
        one_hot += [own for own in families if len(own & flags) > 1]
        found = find_orders(survey, distances, terms + lookups, set().union(*one_hot))
        said = [own.linear.terms for own in self.of_kind(Order)]
        orders = [own for own in found if own.linear.terms not in said and self._keeps(own)]
        related = (
            self._groups(Formula) + self._groups(Order) + [{*own.linear.terms} for own in orders]
        )
        related += families
        known = lookups + self._groups(Pairs)
        pairs = [
            own
            for own in find_pairs(survey, related, self.twins)
            if {*own.names(survey)} not in known
        ]
        return [*without_implied(orders, survey), *filter(self._keeps, pairs)]

    def _settled(self) -> set[Any]:
        """The columns that have a formula, or are looked up."""
        parts, usable = {own.part for own in self.of_kind(Lookup)}, self.survey.usable
        looked_up = {name for name, own in usable.items() if next(iter(own.linear.terms)) in parts}
        return looked_up | self._targets(Formula)

    def _add_lookups(self, sources: list[Any], runs: Sequence[set[Any]] = ()) -> None:
        """A finer column can decide a coarser one, so it is tried first.

        One flag alone of a run that is exclusive is not looked up, or it could not give way.
        """
        survey = self.survey
        whole = {own.part for own in self.of_kind(Lookup) if self._is_whole(own)}

        def fineness(name: Any) -> tuple[bool, int]:
            own = survey.schema.parts[name]
            distinct = len(np.unique(np.nan_to_num(survey.values[own]).sum(0)))
            return survey.is_new(name), -distinct

        fixed = {p for rule in self.of_kind(Formula) for p in survey.schema.parts[rule.target]}
        for source in sorted(sources, key=fineness):
            if whole.issuperset(survey.schema.parts[source]):
                continue
            done = {own.part for own in self.of_kind(Lookup) if own.source == source}
            done |= survey.hidden | fixed | {*survey.schema.parts[source]}
            for key in keys_of(survey, source):
                targets = [
                    p
                    for p in range(survey.first, len(survey.parts))
                    if p not in done and p not in whole
                ]
                found = _without_partial_times(survey, find_lookups(survey, key, targets))
                names = {survey.owner[lookup.part] for lookup in found}
                lone = set().union(*(run for run in runs if len(run & names) == 1))
                for lookup in (own for own in found if survey.owner[own.part] not in lone):
                    done.add(lookup.part)
                    if self._add_lookup(lookup) and self._is_whole(lookup):
                        whole.add(lookup.part)

    def _add_lookup(self, lookup: Lookup) -> bool:
        target = self.survey.owner[lookup.part]
        if not (self._keeps(lookup) and self.precedence.add(target, [lookup.source])):
            return False
        self.rules.append(lookup)
        # Two names for one thing have the same pairs, so one is enough.
        named = lookup.entries[:-1]
        if self._is_whole(lookup) and len(np.unique(named)) == len(named):
            self.twins.add(lookup.part)
        return True

    def _carry_lookups(self) -> None:
        """A part that its category always decides needs no stage, unless another rule reads it."""
        for lookup in filter(self._is_whole, self.of_kind(Lookup)):
            same = [own for own in self.of_kind(Lookup) if own.part == lookup.part]
            others = [rule for rule in self.rules if rule not in same]
            if lookup in same and not any(
                lookup.part in rule.parts(self.survey) for rule in others
            ):
                table = [None if math.isnan(own) else own for own in lookup.entries.tolist()]
                (source,) = lookup.bins.key.terms
                self.carried[lookup.part] = Carried(lookup.part, source, table=table)
                self.rules, self.reasons[lookup.part] = others, lookup

    def _is_whole(self, lookup: Lookup) -> bool:
        source, *more = lookup.bins.key.terms
        by_code = not more and self.survey.parts[source].levels == lookup.bins.size - 1
        gated = (
            self.survey.parts[lookup.part].learned
            or len(self.survey.schema.parts[lookup.source]) > 1
        )
        return bool(by_code and lookup.listed.all() and not gated and source not in self.carried)

    def _keeps_copy(self, copy: Carried) -> bool:
        names = {self.survey.owner[part] for part in (copy.part, copy.source)}
        return self._is_wanted(("==", "lookup"), names)

    def _keeps(self, rule: Rule) -> bool:
        return self._is_wanted(_KINDS[type(rule)], {*rule.names(self.survey)}, rule)

    def _is_wanted(self, kinds: tuple[str, ...], names: set[Any], rule: Rule | None = None) -> bool:
        """A rule is dropped by its kind, its columns and its direction, whatever its numbers."""
        if self.wishes.dropped is None:
            return False
        matches = {
            own.text
            for own in self.wishes.dropped
            if own.kind in kinds
            and {*own.names} == names
            and not (
                isinstance(rule, Order)
                and any(f * rule.linear.terms[n] < 0 for n, f in own.linear.terms.items())
            )
        }
        self.matched |= matches
        return not matches

    def _targets(self, kind: type[Rule]) -> set[Any]:
        return {rule.names(self.survey)[0] for rule in self.of_kind(kind)}

    def _groups(self, kind: type[Rule]) -> list[set[Any]]:
        return [{*rule.names(self.survey)} for rule in self.of_kind(kind)]


def _without_partial_times(survey: Survey, lookups: list[Lookup]) -> list[Lookup]:
    """Two times that only share their day are left to the rules for near times."""
    found = {lookup.part for lookup in lookups}

    def is_partial(lookup: Lookup) -> bool:
        target, source = (survey.quantities.get(name) for name in lookup.names(survey))
        timed = target and source and target.is_time and source.is_time
        return bool(target and timed and not found.issuperset(target.linear.terms))

    return [lookup for lookup in lookups if not is_partial(lookup)]
