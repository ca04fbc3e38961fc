"""Choose the flow for a table's parts: which are learned, their order, parents and types."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import rankdata

from triflow.columns import ColumnType
from triflow.conditioners.ordering import order_of_graph
from triflow.rows import Rows
from triflow.tables.margins.column_types import MOST_LOGITS, Sample, type_of
from triflow.tables.margins.seasons import follows_the_seasons, spans_years
from triflow.tables.rules.kinds import Lookup
from triflow.tables.rules.relating import Relating
from triflow.tables.rules.search import Search
from triflow.tables.rules.survey import Precedence, Survey
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import Schema
from triflow.tables.timelines import with_timelines
from triflow.training.structure import Dependence, is_auto

_MOST_DENSE = 60  # columns; a wider table gets parents="auto"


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
