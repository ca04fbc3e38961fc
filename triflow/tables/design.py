"""Decide what a table's flow will be: which parts it learns, in what order, and with what types.

A *part* is one of the numbers that encode a column: a time, for one, has a week, a day and a clock.
It is either *learned*, as a column of the flow, or *carried*: computed from one other part.
``building.py`` calls ``design_table`` once it knows the schema and the training rows. The rules
come first (``rules/``), since they decide which parts are carried and which must follow others.
Each learned part then gets a margin (``margins/``), and is wrapped with the rules that restrict it.
"""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch

from triflow.columns import ColumnType
from triflow.columns.mixed import Mixed
from triflow.conditioners.dependence import Dependence, is_auto
from triflow.conditioners.ordering import order_of_graph
from triflow.tables.margins.column_types import Sample, type_of
from triflow.tables.margins.seasons import follows_the_seasons, spans_years
from triflow.tables.rules.applying.ruled import Ruled
from triflow.tables.rules.carried import Carried
from triflow.tables.rules.kinds.lookup import Lookup
from triflow.tables.rules.kinds.pairs import Pairs
from triflow.tables.rules.parsing import parse_all
from triflow.tables.rules.precedence import Precedence
from triflow.tables.rules.recoding import needed_by_rules, recoded, with_rare_categories_sorted
from triflow.tables.rules.relating import Restrictions
from triflow.tables.rules.search import Request, RuleSet, find_rules
from triflow.tables.rules.survey import Survey
from triflow.tables.schema.parts import MOST_LOGITS, Part
from triflow.tables.schema.schema import Schema
from triflow.tables.timelines import calendar_columns, with_timelines

# A wider table gets parents="auto", since layers that see all earlier columns would be slow.
_MOST_DENSE_COLUMNS = 60
# If this share of a column's values is hidden in other rows, all may be so in the rows of a rule.
_OFTEN_HIDDEN = 0.05
_STACK_LEVEL = 10  # It makes a warning point to the line that called for the fit.


class Wishes(NamedTuple):
    """The options of ``fit_table`` that bear on the design, as the user passed them.

    Attributes:
        declared_kinds: The columns whose kind the user has declared, and which therefore keep it.
    """

    rules: Sequence[str] = ()
    drop_rules: Sequence[str] | str = ()
    order: Sequence[Any] | str | None = None
    parents: Any = None
    declared_kinds: Collection[Any] = ()


class TableDesign(NamedTuple):
    """All that is decided about a table's model before its flow is built.

    Attributes:
        schema: The columns in their final form, which a rule may have changed.
        parts: What is known of each part of that schema.
        sample: The rows, encoded by that schema.
        learned: The parts that are columns of the flow, in its order. Trained ones come first.
        types: The column type of each new learned part.
        parents: The parents of each new column of the flow, or None for all earlier columns.
        carried: The new parts that follow from one other, and so are no columns of the flow.
        rules: For each new rule, the name of the column that it restricts, and its text.
    """

    schema: Schema
    parts: list[Part]
    sample: Sample
    learned: list[int]
    types: list[ColumnType]
    parents: dict[int, list[int]] | None
    carried: list[Carried]
    rules: list[tuple[Any, str]]


def design_table(
    schema: Schema,
    parts: list[Part],
    sample: Sample,
    frame: pd.DataFrame,
    wishes: Wishes,
    first_new: int,
    trained: Mapping[int, ColumnType],
) -> TableDesign:
    """Find the rules of a table, and choose its flow's columns. No argument is changed.

    Args:
        schema: The columns, as they were inferred.
        parts: What is known of each part of that schema.
        sample: The rows, encoded by that schema.
        frame: The same rows as the user gave them.
        wishes: The user's options.
        first_new: The parts before this one belong to a model that is being grown.
        trained: The types of the parts that this model has learned, in its flow's order.
    """
    rule_set = _settled_rules(Survey(schema, parts, sample, first_new, trained), frame, wishes)
    survey = rule_set.survey
    parents = wishes.parents
    if parents is None and len(schema.columns) > _MOST_DENSE_COLUMNS:
        parents = "auto"
    finds_order, finds_parents = is_auto(wishes.order), is_auto(parents)
    dependence = _dependence(survey.sample) if finds_order or finds_parents else None

    names = _column_order(rule_set, dependence.order() if dependence and finds_order else [])
    new = _learned_parts(survey, names)
    learned = [*trained, *new]
    restrictions = Restrictions.of(survey, rule_set.in_flow, learned)
    types = {**trained, **{part: _margin_type(part, restrictions) for part in new}}
    restrictions.add_bounds(types)
    relations = restrictions.relations
    types |= {part: Ruled(cast(Mixed, types[part]), relations[part]) for part in relations}
    types = with_timelines(survey, types)

    graph = None
    if parents is not None:
        chosen = dependence.parents(learned) if dependence and finds_parents else {}
        graph = _parents(rule_set, restrictions, chosen)
    return TableDesign(
        survey.schema,
        [*survey.parts],
        survey.sample,
        learned,
        [types[part] for part in new],
        graph,
        rule_set.carried,
        _rule_texts(rule_set, restrictions.column),
    )


def _settled_rules(survey: Survey, frame: pd.DataFrame, wishes: Wishes) -> RuleSet:
    """Search for rules, and search again as long as they need a column encoded differently."""
    request = _request(survey, wishes)
    fixed = {*wishes.declared_kinds, *calendar_columns(survey.schema)}
    recodings = with_rare_categories_sorted(survey)
    while True:
        survey = recoded(survey, frame, recodings)
        rule_set = find_rules(survey, frame, request)
        recodings = needed_by_rules(rule_set, frame, fixed)
        if not recodings:
            break
    for text in rule_set.unmatched:
        warnings.warn(f"drop_rules has {text!r}, but no such rule was found", stacklevel=2)
    _warn_of_doubtful_absences(rule_set)
    return rule_set


def _warn_of_doubtful_absences(rule_set: RuleSet) -> None:
    """Warn of a found rule that leaves holes unfilled, in a column that often has others too."""
    absences = [
        (rule, *absence)
        for rule in rule_set.rules
        if isinstance(rule, Pairs)
        for absence in rule.absences()
    ]
    doubtful = {}
    for rule, target, _, _ in absences:
        excused = [rows | key.is_missing for _, to, key, rows in absences if to.part == target.part]
        others = target.is_missing[~np.any(excused, axis=0)]
        if not rule.declared_as and others.sum() > _OFTEN_HIDDEN * len(others):
            doubtful[rule.text] = str(rule_set.survey.owner[target.part])
    if doubtful:
        warnings.warn(
            f"by the found rules {[*doubtful]}, some values of {sorted({*doubtful.values()})} do "
            "not exist, so impute will leave those cells missing. Other cells there are often just "
            "unknown. If these are too, pass the rules in drop_rules; if not, pass them in rules",
            stacklevel=_STACK_LEVEL,
        )


def _request(survey: Survey, wishes: Wishes) -> Request:
    """Check the user's options, and give them in the form that the search takes."""
    schema, order, parents = survey.schema, wishes.order, wishes.parents
    dropped = None
    if wishes.drop_rules != "all":
        dropped = parse_all(wishes.drop_rules, schema, "drop_rules")
    declared = parse_all(wishes.rules, schema, "rules")

    leading = [*survey.owner[: survey.first_new]]
    if order is not None and not is_auto(order):
        leading += schema.check_names(order, "order")
    earlier = {}
    if parents is not None and not is_auto(parents):
        graph = getattr(parents, "pred", parents)  # A networkx graph has its parents there.
        if not isinstance(graph, Mapping):
            raise TypeError(f"parents must be 'auto', or map names to lists of names: {parents!r}")
        for name in schema.check_names(graph, "parents"):
            earlier[name] = schema.check_names(graph[name], f"parents[{name!r}]")
    return Request(declared, dropped, Precedence.of(leading, earlier))


def _learned_parts(survey: Survey, names: Collection[Any]) -> list[int]:
    """List those parts of these columns that are columns of the flow."""
    return [part for name in names for part in survey.spans[name] if part not in survey.carried]


def _dependence(sample: Sample) -> Dependence:
    """Measure how the parts depend on each other, with missing values ranked last."""
    rows = torch.tensor(np.nan_to_num(sample.values.T[sample.training], nan=np.inf))
    return Dependence((rows, rows[:, :0], torch.from_numpy(sample.weights[sample.training])))


def _column_order(rule_set: RuleSet, suggested: list[int]) -> list[Any]:
    """Order the new columns that have learned parts. ``suggested`` is an order of all parts."""
    survey, precedence = rule_set.survey, rule_set.precedence
    first_parts = {
        name: parts[0]
        for name in survey.spans
        if name in survey.new_columns and (parts := _learned_parts(survey, [name]))
    }
    in_lookups = {
        name for rule in rule_set.in_flow if isinstance(rule, Lookup) for name in rule.columns
    }
    suggested_rank = {part: rank for rank, part in enumerate(suggested)}

    def priority(name: Any) -> tuple[float, ...]:
        """Give a sort key. Each criterion breaks the ties of those above it, and False is first."""
        return (
            precedence.rank(name),
            # A rule restricts its last column, and a looked-up one has no choice left to restrict.
            name not in in_lookups,
            suggested_rank.get(first_parts[name], 0),
            # A range is scored exactly, without draws, if no later column depends on it.
            survey.schema.columns[name].censored,
            # A layer can use the season of an earlier date, but cannot predict a date's season.
            not _has_seasons_of_earlier_columns(survey, name),
            # A long list of categories is easier to condition on than to predict.
            len(survey.schema.columns[name].levels) <= MOST_LOGITS,
        )

    names = sorted(first_parts, key=priority)
    index = {name: rank for rank, name in enumerate(names)}
    parents = [
        sorted(index[other] for other in precedence.before(name) & index.keys()) for name in names
    ]
    return [names[rank] for rank in order_of_graph(parents, None, names)]


def _has_seasons_of_earlier_columns(survey: Survey, name: Any) -> bool:
    """Say whether a column is a date over several years, and an earlier column is seasonal."""
    span = survey.spans[name]
    earlier = survey.values[survey.first_new : span.start]
    for part in span:
        if (year := survey.parts[part].year) and len(earlier):
            dates = survey.values[part]
            rows = survey.sample.training & ~np.isnan(dates)
            dates = dates[rows]
            return spans_years(dates, year) and follows_the_seasons(earlier[:, rows], dates / year)
    return False


def _margin_type(part: int, restrictions: Restrictions) -> ColumnType:
    """Fit a part's type without its rules. With a ``near`` rule, fit that of its distance."""
    survey = restrictions.survey
    known, values = survey.parts[part], restrictions.distances(part)
    if values is None:
        values = survey.values[part]
    else:
        known = as_distance(known)
    # Only a ``Mixed`` type can be read or restricted by a rule. The parts of one column need that
    # too, since they must be missing together.
    must_be_mixed = part in restrictions.ruled or len(survey.spans[survey.owner[part]]) > 1
    return type_of(restrictions.column[part], known, values, survey.sample, must_be_mixed)


def as_distance(part: Part) -> Part:
    """Give what is known beforehand of a part's distance from its base."""
    return Part(part.label, low=-math.inf, high=math.inf, step=0 if part.step == 0 else None)


def _parents(
    rule_set: RuleSet, restrictions: Restrictions, chosen: Mapping[int, list[int]]
) -> dict[int, list[int]]:
    """Give the parents of each new column of the flow, as indices of its columns.

    A part sees the parts that were ``chosen`` for it, the columns that must precede it, the earlier
    parts of its own column, and whatever its relations read.
    """
    survey, columns = rule_set.survey, restrictions.column
    graph = {}
    for part, column in columns.items():
        if part in survey.new_parts:
            name = survey.owner[part]
            named = _learned_parts(survey, [name, *rule_set.precedence.before(name)])
            seen = {columns[other] for other in (*chosen.get(part, ()), *named)}
            seen |= restrictions.relations_of(part).sources
            graph[column] = sorted(other for other in seen if other < column)
    return graph


def _rule_texts(rule_set: RuleSet, columns: Mapping[int, int]) -> list[tuple[Any, str]]:
    """List for each rule the column that it restricts, and its text, in the schema's order.

    That column has the rule's carried part, or else its last part in the flow.
    """
    survey = rule_set.survey
    restricted = {}
    for rule in rule_set.rules:
        parts = rule.parts or survey.spans[rule.columns[0]]  # A rule on constants reads no part.
        last = max(parts, key=lambda part: columns.get(part, math.inf))
        restricted[rule.declared_as or rule.text] = last
    ordered = sorted(restricted.items(), key=lambda item: item[1])
    return [(survey.owner[part], text) for text, part in ordered]
