"""The rules that a user has declared, checked against the rows."""

from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables.rules.formulas import as_formulas
from triflow.tables.rules.kinds import Lookup, Near, Order, Rule
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.lookups import find_lookups, keys_of
from triflow.tables.rules.nearness import grouped_by, near_to
from triflow.tables.rules.pairs import seen_pairs, side_of
from triflow.tables.rules.parsing import Statement
from triflow.tables.rules.survey import Precedence, Survey

_SHOWN_ROWS = 5
_ORDER = "its columns are in an order that does not allow it; change order or parents"


def declare(
    statement: Statement,
    survey: Survey,
    precedence: Precedence,
    frame: pd.DataFrame,
    taken: set[Any],
) -> list[Rule]:
    """``taken`` are the columns that have a formula already."""
    names = statement.names
    if not any(map(survey.is_new, names)):
        raise _refusal(statement, "has only columns that are trained already")
    for name in names:
        if not survey.hidden.isdisjoint(survey.schema.parts[name]):
            fault = (
                "identifies people"
                if survey.parts[survey.schema.parts[name][0]].private
                else "is trained already, in a form that no rule can read"
            )
            raise _refusal(statement, f"names {name!r}, which {fault}")
    if statement.kind == "pairs":
        return [seen_pairs(survey, *(side_of(survey, survey.schema.parts[n][0]) for n in names))]
    ways: list[list[Rule]]
    if statement.kind == "near":
        ways = [[_near(statement, survey)]]
    elif statement.kind == "lookup":
        ways = _lookups(statement, survey)
    else:
        _check_arithmetic(statement, survey)
        ways = _comparisons(statement, survey, precedence, taken)
    if not ways:
        raise _refusal(statement, f"cannot be kept: {_ORDER}")
    broken = [np.any([rule.broken(survey, survey.values) for rule in way], 0) for way in ways]
    best = int(np.argmin([own.sum() for own in broken]))
    if count := broken[best].sum():
        raise _refusal(
            statement,
            f"is broken by {count:,} of {len(frame):,} rows. Correct them, or leave the rule out. "
            f"The first are:\n{frame.loc[broken[best], names][:_SHOWN_ROWS].to_string()}",
        )
    for rule in ways[best]:
        target, *sources = rule.names(survey)
        rule.evidence, rule.said = np.inf, statement.text
        if not isinstance(rule, Order) and not (
            survey.is_new(target) and precedence.add(target, sources)
        ):
            raise _refusal(statement, f"cannot be kept: {_ORDER}")
    return ways[best]


def _comparisons(
    statement: Statement, survey: Survey, precedence: Precedence, taken: set[Any]
) -> list[list[Rule]]:
    linear = statement.linear
    whole = all(survey.quantities[name].step for name in statement.names)
    if statement.kind != "==":
        parts = survey.in_parts(linear)
        if statement.kind == ">":  # by less than any two values differ
            size = Fraction(np.nanmax(abs(parts.at(survey.values)), initial=0) or 1) / 10**12
            linear -= (
                1 / (parts.scale * (parts.constant * parts.scale).denominator) if whole else size
            )
        return [[Order(linear)]]
    formulas = as_formulas(survey, precedence, linear, taken)
    ways: list[list[Rule]] = [[own] for own in formulas]
    # On a grid, two orders say the same in any order of the columns, or with halves rounded freely.
    ways += [[Order(linear), Order(linear * -1)]] * whole
    for own in formulas:
        if survey.quantities[own.target].step and own.slack and not own.nudge:
            error, half = (
                Linear.of(own.target) - own.linear,
                1 / survey.quantities[own.target].linear.scale / 2,
            )
            ways.append(
                [Order(error + half), Order(error * -1 + half), Near(own.target, own.linear)]
            )
    return ways


def _lookups(statement: Statement, survey: Survey) -> list[list[Rule]]:
    target, source = statement.names
    parts = [*survey.schema.parts[target]]
    ways: list[list[Lookup]] = [
        find_lookups(survey, key, parts, True) for key in keys_of(survey, source)
    ]
    if not ways:
        raise _refusal(
            statement, f"needs {source!r} to be a category, a date or a number that repeats"
        )
    return [[*way] for way in ways if way[0].listed.any()]


def _near(statement: Statement, survey: Survey) -> Rule:
    target, source, *_ = statement.names
    part = survey.schema.parts[source][0]
    own = survey.usable.get(target)
    if own and not own.is_time and source not in survey.usable and survey.parts[part].levels:
        return grouped_by(survey, target, part)
    _check_arithmetic(statement._replace(linear=Linear.of(target) - statement.linear), survey)
    return near_to(survey, target, statement.linear)


def _check_arithmetic(statement: Statement, survey: Survey) -> None:
    for name in statement.names:
        if name not in survey.quantities:
            raise _refusal(
                statement,
                f"names {name!r}, which is no number of up to 15 digits, no flag, and no time in "
                "one zone; for categories use lookup or pairs",
            )
    own = {name: survey.quantities[name] for name in statement.names}
    times = {name: quantity.family for name, quantity in own.items() if quantity.is_time}
    if len(set(times.values())) > 1:
        raise _refusal(statement, "has times in different zones, or monthly dates with others")
    if sum(statement.linear.terms.get(name, 0) for name in times):
        raise _refusal(statement, "compares a time with a number; compare it with another time")
    timed = all(quantity.in_seconds for quantity in own.values())
    if timed and statement.linear.constant and not statement.has_unit:
        raise _refusal(statement, "needs a unit for its number, such as '+ 5 minutes' or '+ 1 day'")


def _refusal(statement: Statement, fault: str) -> ValueError:
    return ValueError(f"the rule {statement.text!r} {fault}")
