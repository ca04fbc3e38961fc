"""Change how some columns are encoded as parts (numbers), to suit the flow and the rules.

Before the search for rules, ``design.py`` has the codes of rare categories sorted. After it, a time
may need another calendar, or a number may turn out to be a category's code. The recoded table is
then searched again. Each step gives a new survey.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy

from triflow.tables import dtypes
from triflow.tables.privacy.persons import Persons
from triflow.tables.rules.kinds.formula import Formula
from triflow.tables.rules.kinds.near import Near
from triflow.tables.rules.kinds.order import Order
from triflow.tables.rules.kinds.pairs import Pairs
from triflow.tables.rules.kinds.rule import DirectedRule
from triflow.tables.rules.search import RuleSet
from triflow.tables.rules.statistics import observed
from triflow.tables.rules.survey import Survey
from triflow.tables.schema.categories import CategoryColumn, fit_categories
from triflow.tables.schema.columns import Column
from triflow.tables.schema.parts import MOST_LOGITS, Part
from triflow.tables.schema.times import TimeColumn

_PRIOR_ROWS = 2  # A category's mean ranks are shrunk as if it had so many average rows more.

# For some columns, the new encoding and its parts. A column keeps its number of parts.
Recodings = Mapping[Any, tuple[Column, list[Part]]]


def recoded(survey: Survey, frame: pd.DataFrame, recodings: Recodings) -> Survey:
    """Give the survey of the same rows, with some columns encoded anew."""
    columns = {}
    parts, values = [*survey.parts], survey.values.copy()
    for name, (column, new_parts) in recodings.items():
        span = survey.spans[name]
        columns[name] = column
        parts[span.start : span.stop] = new_parts
        values[span] = column.encode(dtypes.plain(frame[name]))
    schema, sample = survey.schema.with_columns(columns), survey.sample._replace(values=values)
    return replace(survey, schema=schema, parts=parts, sample=sample)


def with_rare_categories_sorted(survey: Survey) -> Recodings:
    """Give neighbouring codes to rare categories whose rows are alike.

    The first ``MOST_LOGITS`` categories get a logit each. The others are modelled like a number, by
    a smooth law over their codes, so similar ones should be neighbours. They are sorted by the
    first principal component of their mean ranks in all other parts.
    """
    recodings: dict[Any, tuple[Column, list[Part]]] = {}
    for name in survey.new_columns:
        column, part = survey.schema.columns[name], survey.spans[name].start
        count = survey.category_counts[part]
        if not isinstance(column, CategoryColumn) or column.ordered or count <= MOST_LOGITS + 1:
            continue
        rows = survey.values[:, survey.sample.training & ~np.isnan(survey.values[part])]
        codes = rows[part].astype(int)
        ranks = scipy.stats.rankdata(np.nan_to_num(rows, nan=np.inf), axis=1) / len(codes) - 0.5
        ranks[part] = 0
        sums = np.array([np.bincount(codes, part_ranks, count) for part_ranks in ranks])
        means = sums / (np.bincount(codes, minlength=count) + _PRIOR_ROWS)
        component, *_ = np.linalg.svd(means[:, MOST_LOGITS:], full_matrices=False)[2]
        common = column.levels[:MOST_LOGITS]
        rare = [column.levels[code] for code in MOST_LOGITS + component.argsort(kind="stable")]
        column = replace(column, levels=[*common, *rare])
        recodings[name] = column, [survey.parts[part]._replace(pool=column.pool_code)]
    return recodings


def needed_by_rules(rule_set: RuleSet, frame: pd.DataFrame, fixed: Collection[Any]) -> Recodings:
    """Change the calendar of times whose rule needs that, and turn numeric codes into categories.

    The ``fixed`` columns stay numbers in any case.
    """
    recodings: dict[Any, tuple[Column, list[Part]]] = {}
    for rule in rule_set.rules:
        if isinstance(rule, DirectedRule) and (calendar := rule.calendar):
            time = rule_set.survey.schema.columns[rule.target]
            assert isinstance(time, TimeColumn)
            # A count of moments serves every rule. Never leaving it also ends the repeated search.
            if time.calendar not in (calendar, "moment"):
                time = replace(time, calendar=calendar)
                times = time.wall_clock(dtypes.plain(frame[rule.target]).dropna())
                recodings[rule.target] = time, time.parts(times)
    for name in _numeric_codes(rule_set).difference(fixed):
        recodings[name] = fit_categories(name, dtypes.plain(frame[name]), None, False, Persons())
    return recodings


def _numeric_codes(rule_set: RuleSet) -> set[Any]:
    """Find the number columns that a ``pairs`` rule needs as categories.

    Such a rule can restrict a number only to one range, but a category to any set. So a column
    qualifies if a rule leaves it, say, 1 and 3 but not 2, and if no arithmetic rule uses it.
    """
    survey, rules = rule_set.survey, rule_set.rules
    arithmetic = (rule.columns for rule in rules if isinstance(rule, (Order, Formula, Near)))
    codes = {
        survey.owner[side.part]
        for rule in rules
        if isinstance(rule, Pairs)
        for side in rule.sides_with_gaps()
        # Each of its values must be a state to itself, and get a logit.
        if len(np.unique(observed(survey.values[side.part]))) == side.states.missing <= MOST_LOGITS
    }
    numbers = {name for name in codes if survey.schema.columns[name].kind == "number"}
    return numbers.intersection(survey.new_columns).difference(*arithmetic)
