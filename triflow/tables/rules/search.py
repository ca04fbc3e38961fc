"""Gather the rules of a table: those that the user declares, and those that the rows show.

``design.py`` calls ``find_rules`` before a flow is built, and the report calls it to audit samples.
The kinds are sought from the strongest to the weakest, so that no rule repeats another: copies,
lookups and formulas fix a value, a ``near`` rule narrows it, and orders (inequalities) and pairs
only exclude some values. A *part* is one of the numbers that encode a column. It is *carried* if
it is computed from one other part, and so needs no column in the flow.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from triflow.tables.rules.carried import Carried
from triflow.tables.rules.declared import declare
from triflow.tables.rules.kinds.copies import find_carried
from triflow.tables.rules.kinds.formula import Formula
from triflow.tables.rules.kinds.lookup import Lookup, looked_up_quantities
from triflow.tables.rules.kinds.near import Near
from triflow.tables.rules.kinds.order import Order, without_implied
from triflow.tables.rules.kinds.pairs import Pairs
from triflow.tables.rules.kinds.rule import Findings, Rule
from triflow.tables.rules.parsing import Statement
from triflow.tables.rules.precedence import Precedence
from triflow.tables.rules.survey import Survey

# Of a new table of the same size, the found orders and pairs together may be expected to exclude
# this share of the rows, or this many rows if that is more.
_RISKED_SHARE, _RISKED_ROWS = 0.001, 0.3


class Request(NamedTuple):
    """What the user asks of a search.

    Attributes:
        declared: The rules to add.
        dropped: The rules not to take, or None to take only the declared ones.
        precedence: What is fixed of the order of the columns.
    """

    declared: Sequence[Statement] = ()
    dropped: Sequence[Statement] | None = ()
    precedence: Precedence = Precedence()


class RuleSet(NamedTuple):
    """The result of a search.

    Attributes:
        survey: The table, with its carried parts marked.
        rules: All rules. They include the lookups whose parts are carried.
        carried: How each new carried part follows from its source. A copy comes after its source.
        precedence: What the user and the rules require of the order of the columns.
        unmatched: The texts of the dropped rules that were not found anyway.
    """

    survey: Survey
    rules: list[Rule]
    carried: list[Carried]
    precedence: Precedence
    unmatched: set[str]

    @property
    def in_flow(self) -> list[Rule]:
        """The rules that the flow must enforce, which are those without a carried part."""
        return [rule for rule in self.rules if self.survey.carried.isdisjoint(rule.parts)]


def find_rules(survey: Survey, frame: pd.DataFrame, request: Request) -> RuleSet:
    """Find the rules of a surveyed table. ``frame`` has its rows, for errors to quote."""
    findings = Findings(survey, request.precedence, request.dropped or ())
    for statement in request.declared:
        declare(findings, statement, frame)
    seeks_rules = request.dropped is not None

    def wants_copy(columns: set[Any]) -> bool:
        """Say whether to carry a copy. The user declines by dropping its formula or its lookup."""
        kinds = Formula.keyword, Lookup.keyword
        return seeks_rules and not findings.drops(
            lambda statement: statement.kind in kinds and {*statement.columns} == columns
        )

    declared_parts = {part for rule in findings.rules for part in rule.parts}
    carried = find_carried(survey, declared_parts, wants_copy)
    if seeks_rules:
        findings.survey = replace(survey, new_carried=frozenset(carried))
        _find_dependencies(findings)
        _find_exclusions(findings)
        _put_free_columns_last(findings)
        _put_keys_with_holes_first(findings)
        carried |= _carried_lookups(findings, {copy.source for copy in carried.values()})
    return RuleSet(
        replace(survey, new_carried=frozenset(carried)),
        findings.rules,
        [carried[part] for part in sorted(carried)],
        findings.precedence,
        {statement.text for statement in findings.dropped} - findings.matched,
    )


def _find_dependencies(findings: Findings) -> None:
    """Find the lookups, the formulas and the ``near`` rules.

    Lookups from numbers are sought only after the formulas. Where both fit, the formula is better,
    since it also holds for values that were not seen.
    """
    survey = findings.survey
    numbers = [name for name in survey.magnitudes if not survey.usable[name].is_time]
    Lookup.find(findings, [name for name in survey.spans if name not in numbers])
    near_misses = Formula.find(findings, looked_up_quantities(findings))
    exclusive_flags = [{*order.columns} for order in Order.among_flags(survey)]
    Lookup.find(findings, numbers, exclusive_flags)
    Near.find(findings, near_misses)


def _find_exclusions(findings: Findings) -> None:
    """Find the orders and the pairs. They may hold by accident, so the safest are taken first."""
    orders = Order.find(findings)
    candidates: list[Order | Pairs] = [
        *without_implied(orders, findings.survey),
        *Pairs.find(findings, orders),
    ]
    budget = max(_RISKED_SHARE * findings.survey.row_count, _RISKED_ROWS)
    for rule in sorted(candidates, key=lambda rule: rule.risk / rule.evidence):
        if rule.risk <= budget:
            findings.add(rule)
            budget -= rule.risk


def _put_free_columns_last(findings: Findings) -> None:
    """Put a free column of each order or pair after the rule's looked-up columns, if possible.

    A rule restricts its last column, and a looked-up column has no choice left to restrict.
    """
    looked_up = findings.targets_of(Lookup)
    for rule in (*findings.of_kind(Order), *findings.of_kind(Pairs)):
        fixed = looked_up.intersection(rule.columns)
        for name in reversed(rule.columns):
            if name not in fixed and findings.require(name, fixed):
                break


def _put_keys_with_holes_first(findings: Findings) -> None:
    """Put a column after one that says whether it has a value, if that one has holes.

    Where both are missing, the key is then drawn first, and decides whether the hole is filled.
    """
    owner = findings.survey.owner
    for rule in findings.of_kind(Pairs):
        for target, key, _ in rule.absences():
            if key.is_missing.any():
                findings.require(owner[target.part], [owner[key.part]])


def _carried_lookups(findings: Findings, copy_sources: set[int]) -> dict[int, Carried]:
    """Give the parts that a category always decides, and that no other rule reads or restricts.

    ``copy_sources`` are not among them, since the source of a carried part must be learned.
    """
    uses = Counter(part for rule in findings.rules for part in rule.parts)
    uses.update(copy_sources)
    return {
        lookup.part: lookup.as_carried()
        for lookup in findings.of_kind(Lookup)
        if lookup.is_complete and uses[lookup.part] == 1
    }
