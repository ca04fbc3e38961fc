"""Choose the flow for a table's parts: which are learned, their order, parents and types."""

import copy
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata

from triflow.columns import ColumnType
from triflow.conditioners.ordering import order_of_graph
from triflow.rows import Rows
from triflow.tables.margins.column_types import MOST_LOGITS, Sample, type_of
from triflow.tables.margins.seasons import follows_the_seasons, spans_years
from triflow.tables.rules import search as searching
from triflow.tables.rules.carried import Carried
from triflow.tables.rules.kinds import Lookup
from triflow.tables.rules.parsing import parse_all
from triflow.tables.rules.recoding import recoded
from triflow.tables.rules.relating import Relating
from triflow.tables.rules.search import Search
from triflow.tables.rules.survey import Precedence, Survey
from triflow.tables.schema import dtypes
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import Schema
from triflow.tables.timelines import calendar_columns, with_timelines
from triflow.training.structure import Dependence, is_auto

_MOST_DENSE = 60  # columns; a wider table gets parents="auto"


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
        rules: The text of each new rule, after the name of the column that keeps it.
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

    The parts before ``first_new`` belong to a model that is being grown, and ``trained`` has the
    types of those that it learned, in its flow's order.
    """
    schema, parts, old = copy.deepcopy(schema), [*parts], dict(trained)
    sample = sample._replace(values=sample.values.copy())
    order_rare_categories(schema, sample, first_new)
    for name, column in schema.columns.items():
        if isinstance(column, CategoryColumn):
            part = schema.parts[name][0]
            parts[part] = parts[part]._replace(pool=column.pool_code)
    search = _search(Survey(schema, parts, sample, first_new, old), old, frame, wishes)
    chosen = design(search, old, wishes.order, wishes.parents)
    carried, rules = [*search.carried.values()], search.texts(chosen.learned)
    return TableDesign(schema, search.survey.parts, sample, *chosen, carried, rules)


def _search(
    survey: Survey, old: dict[int, ColumnType], frame: pd.DataFrame, wishes: Wishes
) -> Search:
    """It starts again after a change to a column's form, which it writes into the survey."""
    schema, parts = survey.schema, [*survey.parts]
    dropped = (
        None if wishes.drop_rules == "all" else parse_all(wishes.drop_rules, schema, "drop_rules")
    )
    parsed = searching.Wishes(parse_all(wishes.rules, schema, "rules"), dropped)
    trained = [name for name in schema.columns if not survey.is_new(name)]
    precedence = precedence_of(schema, trained, wishes.order, wishes.parents)
    search = Search(survey, precedence, parsed, frame)
    if changes := recoded(search, frame, {*wishes.declared_kinds, *calendar_columns(schema)}):
        for name, (column, own) in changes.items():
            span = schema.parts[name]
            schema.columns[name], parts[span.start : span.stop] = column, own
            survey.values[span] = column.encode(dtypes.plain(frame[name]))
        return _search(Survey(schema, parts, survey.sample, survey.first, old), old, frame, wishes)
    for text in {own.text for own in dropped or ()} - search.matched:
        warnings.warn(f"drop_rules has {text!r}, but no such rule was found", stacklevel=2)
    return search


# TRANSITIONAL: building.py still calls what follows; design_table replaces it.
class Design(NamedTuple):
    """The parts that a flow is to learn, in its order, with their types and their parents."""

    learned: list[int]
    types: list[ColumnType]
    parents: dict[int, list[int]] | None


def order_rare_categories(schema: Schema, sample: Sample, first: int) -> None:
    """Give like codes to rare categories whose rows are alike, since they share a line."""
    for name, column in schema.columns.items():
        own = schema.parts[name][0]
        if own < first or not isinstance(column, CategoryColumn) or column.ordered:
            continue
        if len(column.levels) <= MOST_LOGITS + 1:
            continue
        present = ~np.isnan(sample.values[own])
        rows = sample.values[:, present & sample.training]
        codes, count = rows[own].astype(int), len(column.levels)
        ranks = (
            rankdata(np.nan_to_num(np.delete(rows, own, 0), nan=np.inf), axis=1) / len(codes) - 0.5
        )
        counts = np.bincount(codes, minlength=count)
        means = np.array(
            [0 * counts, *(np.bincount(codes, r, count) / (counts + 2) for r in ranks)]
        )
        likeness = np.linalg.svd(means[:, MOST_LOGITS:], full_matrices=False)[2][0]
        order = np.r_[np.arange(MOST_LOGITS), MOST_LOGITS + likeness.argsort(kind="stable")]
        column.levels = [column.levels[code] for code in order]
        sample.values[own, present] = order.argsort()[sample.values[own, present].astype(int)]


def precedence_of(
    schema: Schema, old: Sequence[Any], order: Sequence[Any] | str | None, parents: Any
) -> Precedence:
    """What the user's options, and the ``old`` columns of a trained model, fix of the order."""
    leading = [] if order is None or is_auto(order) else schema.check_names(order, "order")
    graph = {}
    if parents is not None and not is_auto(parents):
        listed = getattr(parents, "pred", parents)
        if not isinstance(listed, Mapping):
            raise TypeError(f"parents must be 'auto', or map names to lists of names: {parents!r}")
        graph = {
            name: schema.check_names(listed[name], f"parents[{name!r}]")
            for name in schema.check_names(listed, "parents")
        }
    return Precedence([*dict.fromkeys([*old, *leading])], graph)


def design(
    search: Search, old: dict[int, ColumnType], order: Sequence[Any] | str | None, parents: Any
) -> Design:
    """For the survey's new parts. ``old`` has the learned ones before them, in order."""
    survey = search.survey
    if parents is None and len(survey.schema.columns) > _MOST_DENSE:
        parents = "auto"
    own = {
        name: [p for p in span if p in old or (p >= survey.first and p not in search.carried)]
        for name, span in survey.schema.parts.items()
    }
    dependence = _dependence(survey.sample) if is_auto(order) or is_auto(parents) else None
    names = _arranged(search, own, dependence if is_auto(order) else None)
    new = [part for name in names for part in own[name]]
    learned = [*old, *new]
    relating = Relating(survey, search.rules, learned)

    types = dict(old)
    for part in new:
        known, values = survey.parts[part], survey.values[part]
        if (distances := relating.distances(part)) is not None:
            step = 0 if known.step == 0 else None
            known, values = Part(known.label, None, -math.inf, math.inf, step), distances
        stepped = part in relating.involved or len(survey.schema.parts[survey.owner[part]]) > 1
        types[part] = type_of(relating.column[part], known, values, survey.sample, stepped)
    types = relating.finish(types)
    types = with_timelines(survey, types)

    graph = None
    if parents is not None:
        found = dependence.parents(learned) if dependence and is_auto(parents) else {}
        graph = {}
        for part in new:
            name, relations = survey.owner[part], getattr(types[part], "relations", None)
            named = (p for other in search.precedence.before.get(name, ()) for p in own[other])
            seen = {relating.column[p] for p in (*found.get(part, ()), *own[name], *named)}
            seen |= relations.sources if relations else set()
            graph[relating.column[part]] = sorted(c for c in seen if c < relating.column[part])
    return Design(learned, [types[part] for part in new], graph)


def _dependence(sample: Sample) -> Dependence:
    ranked = torch.tensor(np.nan_to_num(sample.values[:, sample.training], nan=np.inf).T)
    return Dependence(
        Rows(ranked, ranked[:, :0], torch.from_numpy(sample.weights[sample.training]))
    )


def _has_seasons_of_earlier_columns(survey: Survey, name: Any) -> bool:
    """Whether it is a date over several years, whose season goes with a column before it."""
    rows = survey.sample.training
    for part in survey.schema.parts[name]:
        year, counts = survey.parts[part].year, survey.values[part]
        dated = rows & ~np.isnan(counts)
        earlier = range(survey.first, survey.schema.parts[name][0])
        if year and earlier and spans_years(counts[dated], year):
            others = survey.values[earlier][:, dated]
            return follows_the_seasons(others, counts[dated] / year)
    return False


def _arranged(search: Search, own: dict[Any, list[int]], by: Dependence | None) -> list[Any]:
    """The new columns that have learned parts, in order."""
    survey, precedence = search.survey, search.precedence
    names = [name for name in own if own[name] and survey.is_new(name)]
    # A long list of categories is easier to condition on than to predict.
    names.sort(
        key=lambda name: len(getattr(survey.schema.columns[name], "levels", ())) <= MOST_LOGITS
    )
    # A date with seasons goes first: later layers see its season, but no layer can predict one.
    timed = [name for name in names if _has_seasons_of_earlier_columns(survey, name)]
    names.sort(key=lambda name: name not in timed)
    if by:
        place = {part: index for index, part in enumerate(by.order())}
        names.sort(key=lambda name: place[own[name][0]])
    # A looked-up value cannot give way, so it comes before others that have rules with it.
    looked_up = {name for rule in search.of_kind(Lookup) for name in rule.names(survey)}
    names.sort(key=lambda name: (precedence.ranks.get(name, math.inf), name not in looked_up))
    index = {name: place for place, name in enumerate(names)}
    edges = [
        sorted(index[p] for p in precedence.before.get(name, ()) if p in index) for name in names
    ]
    return [names[place] for place in order_of_graph(edges, None, names)]
