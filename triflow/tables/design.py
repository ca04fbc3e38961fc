"""Choose the flow for a table's parts: which are learned, their order, parents and types."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import rankdata

from triflow.columns import ColumnType, Mixed
from triflow.columns.outcomes import MISSING
from triflow.conditioners.ordering import order_of_graph
from triflow.rows import Rows
from triflow.tables.categories import CategoryColumn
from triflow.tables.column_types import MOST_LOGITS, Sample, type_of
from triflow.tables.derived import Rule
from triflow.tables.parts import Part
from triflow.tables.schema import Schema
from triflow.tables.times import TimeColumn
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


def design(
    schema: Schema,
    parts: list[Part],
    rules: list[Rule],
    sample: Sample,
    old: list[int],
    order: Sequence[Any] | str | None,
    parents: Mapping[Any, Sequence[Any]] | str | None,
    first: int,
) -> Design:
    """For the parts from ``first`` on. ``old`` are the learned ones before them."""
    carried = {rule.part for rule in rules if rule.pool is None}
    lookups = {rule.part: rule for rule in rules if rule.pool is not None}
    own = {
        name: kept
        for name, span in schema.parts.items()
        if (
            kept := [
                part for part in span if part in old or (part >= first and part not in carried)
            ]
        )
    }
    if parents is None and len(schema.columns) > _MOST_DENSE:
        parents = "auto"
    sources = {part: rule.source for part, rule in lookups.items()}
    learned, graph = _arrange(schema, own, old, sample, order, parents, sources)
    column = {part: index for index, part in enumerate(learned)}

    types = {}
    for part in learned[len(old) :]:
        several = any(part in span and len(span) > 1 for span in schema.parts.values())
        types[part] = type_of(column[part], parts[part], sample, part, several or part in lookups)
        # An order that the user gave may put the source too late.
        if (rule := lookups.get(part)) and column[rule.source] < column[part]:
            types[part] = _with(types[part], lookup=(column[rule.source], rule.pool, rule.table))
    for name, kept in own.items():
        if kept[0] in types and len(schema.parts[name]) > 1:
            _join(schema, name, kept, types, column, sample)
    return Design(learned, [types[part] for part in learned[len(old) :]], graph)


def _with(own: ColumnType, **changes: Any) -> Mixed:
    assert isinstance(own, Mixed)
    return dataclasses.replace(own, **changes)


def _join(
    schema: Schema,
    name: Any,
    kept: list[int],
    types: dict[int, Any],
    column: dict[int, int],
    sample: Sample,
) -> None:
    """Tie one column's parts together: they are missing as one, and a time is seen as one."""

    def gate(part: int, value: float | None) -> None:
        shares = [0.0, *types[part].shares[MISSING + 1 :]]
        types[part] = _with(types[part], gate=column[kept[0]], gate_value=value, shares=shares)

    for part in kept[1:] if types[kept[0]].shares[MISSING] else ():
        gate(part, None)
    if not isinstance(time := schema.columns[name], TimeColumn):
        return
    span = schema.parts[name][bool(time.sentinels) :][:3]
    lengths = [7 if time.calendar == "week" else 365.25 / 12, 1, 1 / 86_400e6]
    clock = [part for part in span if part in kept]
    for part in clock if time.sentinels else ():  # a sentinel has no week, day or time of day
        gate(part, 0.0)
    if clock:
        periods, rows = sample.values[span[0]], int(sample.training.sum())
        days = (np.nanmax(periods) - np.nanmin(periods) + 1) * lengths[0]
        # Beside the year and the day come waves from twice the whole span down to some 64 rows.
        shortest, count = days / min(max(rows / 64, 2), 512), min(math.isqrt(rows) // 4, 64)
        types[clock[-1]] = _with(
            types[clock[-1]],
            timeline=[(column[part], lengths[part - span[0]]) for part in clock],
            periods=[365.25, 1.0, 0.5, *np.geomspace(2 * days, shortest, count).tolist()],
        )


def _arrange(
    schema: Schema,
    own: dict[Any, list[int]],
    old: list[int],
    sample: Sample,
    order: Sequence[Any] | str | None,
    parents: Mapping[Any, Sequence[Any]] | str | None,
    sources: dict[int, int],
) -> tuple[list[int], dict[int, list[int]] | None]:
    """All learned parts in order, and the parents of the new ones by their places in it.

    ``own`` has each column's learned parts, and ``sources`` what some are partly looked up from.
    """
    added = [name for name in own if own[name][0] not in old]
    # A long list of categories is easier to condition on than to predict.
    names = sorted(
        added, key=lambda name: len(getattr(schema.columns[name], "levels", ())) <= MOST_LOGITS
    )
    if is_auto(order) or is_auto(parents):
        ranked = torch.tensor(np.nan_to_num(sample.values[:, sample.training], nan=np.inf).T)
        weights = torch.from_numpy(sample.weights[sample.training])
        dependence = Dependence(Rows(ranked, ranked[:, :0], weights))
    if is_auto(order):
        place = {part: index for index, part in enumerate(dependence.order())}
        names.sort(key=lambda name: place[own[name][0]])
    names.sort(key=lambda name: own[name][0] not in sources.values())
    if order is not None and not is_auto(order):
        leading = [name for name in schema.check_names(order, "order") if name in added]
        names = list(dict.fromkeys(leading + names))
    graph = None
    if parents is not None and not is_auto(parents):
        listed = getattr(parents, "pred", parents)
        if not isinstance(listed, Mapping):
            raise TypeError(f"parents must be 'auto', or map names to lists of names: {parents!r}")
        graph = {
            name: schema.check_names(listed[name], f"parents[{name!r}]")
            for name in schema.check_names(listed, "parents")
        }
        edges = [[names.index(p) for p in graph.get(name, ()) if p in names] for name in names]
        names = [names[index] for index in order_of_graph(edges, None, names)]

    learned = old + [part for name in names for part in own[name]]
    if parents is None:
        return learned, None
    place, chosen = {part: index for index, part in enumerate(learned)}, {}
    found = dependence.parents(learned) if graph is None else {}
    for name in names:
        for part in own[name]:
            seen = (
                found[part]
                if graph is None
                else [p for c in graph.get(name, ()) for p in own.get(c, ())]
            )
            places = {place[p] for p in (*seen, *own[name], sources.get(part, part))}
            chosen[place[part]] = sorted(other for other in places if other < place[part])
    return learned, chosen
