"""Turn a rule that the user has declared into rules of the table, or say why it cannot be kept.

A statement can often be kept in several *ways*: an equation can be solved for any of its columns,
and be rounded or not. Each way is a list of rules. ``declare`` takes the first way that no row
breaks. If there is none, its error quotes the rows that break the closest way.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from triflow.tables.rules.kinds.formula import Formula, mixes_clocks, ranked_targets
from triflow.tables.rules.kinds.lookup import Lookup
from triflow.tables.rules.kinds.near import NearCentre, NearExpression
from triflow.tables.rules.kinds.order import Order
from triflow.tables.rules.kinds.pairs import Pairs
from triflow.tables.rules.kinds.rule import Findings, Rule
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.parsing import Statement
from triflow.tables.rules.survey import Survey

_SHOWN_ROWS = 5
_WRONG_ORDER = (
    "cannot be kept: its columns are in an order that does not allow it; change order or parents"
)

Ways = Sequence[Sequence[Rule]]


def declare(findings: Findings, statement: Statement, frame: pd.DataFrame) -> None:
    """Add the rules that a statement stands for. An error quotes rows of ``frame``."""
    survey = findings.survey
    _check_columns(survey, statement)
    ways = _ways_to_keep(findings, statement)
    if not ways:
        raise statement.refusal(_WRONG_ORDER)
    broken = np.array([np.any([rule.broken(survey.values) for rule in way], 0) for way in ways])
    best = broken.sum(1).argmin()
    offending = frame.loc[broken[best], statement.columns]
    if not offending.empty:
        raise statement.refusal(
            f"is broken by {len(offending):,} of {len(frame):,} rows. Correct them, or leave the "
            f"rule out. The first are:\n{offending.head(_SHOWN_ROWS).to_string()}"
        )
    for rule in ways[best]:
        if not findings.add(replace(rule, declared_as=statement.text)):
            raise statement.refusal(_WRONG_ORDER)


def _ways_to_keep(findings: Findings, statement: Statement) -> Ways:
    survey = findings.survey
    match statement.kind:
        case Pairs.keyword:
            return Pairs.declared(findings, statement)
        case Lookup.keyword:
            return Lookup.declared(findings, statement)
        case NearExpression.keyword:
            return [[_near(survey, statement)]]
    _check_arithmetic(survey, statement, statement.expression)
    if statement.kind == Order.keyword:
        return Order.declared(findings, statement)
    return _ways_to_equate(findings, statement.expression)


def _ways_to_equate(findings: Findings, equation: Linear) -> Ways:
    """List the ways to keep ``equation == 0``: as a formula, or else as two inequalities."""
    survey = findings.survey
    targets = ranked_targets(survey, equation, findings.targets_of(Formula))
    formulas = Formula.variants(findings, equation, targets)
    ways: list[list[Rule]] = [[formula] for formula in formulas]
    # Between rounded columns, ">= 0" and "<= 0" do the same, whichever column comes last.
    if all(survey.quantities[name].step for name in equation.terms):
        ways.append([Order(survey, equation), Order(survey, -equation)])
    # A table may round some halves up and others down. Bounds half a step away allow both.
    for formula in formulas:
        if formula.is_rounded and not formula.nudge:
            half = formula.result.unit / 2
            orders = Order(survey, formula.error + half), Order(survey, -formula.error + half)
            ways.append([*orders, NearExpression(survey, formula.target, formula.expression)])
    return ways


def _near(survey: Survey, statement: Statement) -> Rule:
    """Read ``near(target, base)``. If the base is a category, that means the category's centre."""
    target, source, *_ = statement.columns
    is_number = target in survey.usable and not survey.usable[target].is_time
    if is_number and source not in survey.usable and survey.schema.columns[source].is_categorical:
        return NearCentre(survey, target, survey.spans[source].start)
    near = NearExpression(survey, target, statement.expression)
    _check_arithmetic(survey, statement, near.distance)
    if target not in survey.usable:
        raise statement.refusal(f"gives a base to {target!r}, which has only one value")
    return near


def _check_columns(survey: Survey, statement: Statement) -> None:
    """Refuse a rule that could restrict nothing, or that names a column which it cannot read."""
    if survey.new_columns.isdisjoint(statement.columns):
        raise statement.refusal("has only columns that are trained already")
    for name in statement.columns:
        span = survey.spans[name]
        if survey.parts[span.start].private:
            raise statement.refusal(f"names {name!r}, which identifies people")
        if span.start in survey.sample.inexact:
            raise statement.refusal(f"names {name!r}, which has censored or noisy cells")
        if not survey.hidden.isdisjoint(span):
            fault = f"names {name!r}, which is trained already, in a form that no rule can read"
            raise statement.refusal(fault)


def _check_arithmetic(survey: Survey, statement: Statement, difference: Linear) -> None:
    """Refuse a statement whose sides cannot be compared. ``difference`` is one less the other."""
    for name in statement.columns:
        if name not in survey.quantities:
            raise statement.refusal(
                f"names {name!r}, which is no number of up to 15 digits, no flag, and no time in "
                "one zone; for categories use lookup or pairs"
            )
    quantities = {name: survey.quantities[name] for name in statement.columns}
    if mixes_clocks(survey, quantities):
        raise statement.refusal("has times in different zones, or monthly dates with others")
    # Times may enter only as differences, as in end - start, so their factors must add up to 0.
    if sum(factor for name, factor in difference.terms.items() if quantities[name].is_time):
        raise statement.refusal("compares a time with a number; compare it with another time")
    in_seconds = all(quantity.in_seconds for quantity in quantities.values())
    if in_seconds and difference.constant and not statement.has_unit:
        raise statement.refusal("needs a unit for its number, such as '+ 5 minutes' or '+ 1 day'")
