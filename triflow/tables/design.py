"""Build an untrained flow for a table: its stages, their order and parents, and its start."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata

from triflow import checks
from triflow.conditioners import Wiring
from triflow.flow.calibration import starting_quantiles
from triflow.flow.parts import copy_leading
from triflow.flow.regression import fit_regression
from triflow.flow.rows import Rows
from triflow.tables.categories import CategoryColumn
from triflow.tables.derived import Rule, find_rules
from triflow.tables.flow import TableFlow
from triflow.tables.layers import count_weights
from triflow.tables.parts import Part
from triflow.tables.people import People
from triflow.tables.schema import Schema
from triflow.tables.stages import BODY, MISSING, MOST_LOGITS, Stage
from triflow.tables.times import TimeColumn
from triflow.training.structure import Dependence, is_auto

_MOST_DENSE = 60  # columns; a wider table gets parents="auto"
_MOST_ROWS = 50_000


def order_rare_categories(schema: Schema, values: np.ndarray, first: int) -> None:
    """Give like codes to rare categories whose rows are alike, since they share a line."""
    for name, column in schema.columns.items():
        own = schema.parts[name][0]
        if own < first or not isinstance(column, CategoryColumn) or column.ordered:
            continue
        if len(column.levels) <= MOST_LOGITS + 1:
            continue
        present = ~np.isnan(values[own])
        codes, others = values[own, present].astype(int), np.delete(values[:, present], own, axis=0)
        ranks = rankdata(np.nan_to_num(others, nan=np.inf), axis=1) / len(codes) - 0.5
        counts = np.bincount(codes)
        means = np.array([0 * counts, *(np.bincount(codes, row) / (counts + 2) for row in ranks)])
        likeness = np.linalg.svd(means[:, MOST_LOGITS:], full_matrices=False)[2][0]
        order = np.r_[np.arange(MOST_LOGITS), MOST_LOGITS + likeness.argsort(kind="stable")]
        column.levels = [column.levels[code] for code in order]
        values[own, present] = order.argsort()[codes]


def design(
    schema: Schema,
    parts: list[Part],
    values: np.ndarray,
    people: People,
    order: Sequence[Any] | str | None,
    parents: Mapping[Any, Sequence[Any]] | str | None,
    hidden_features: Sequence[int] | None,
    generator: torch.Generator,
    kept: TableFlow | None,
) -> TableFlow:
    """``parts`` are the last ones of the schema. The earlier ones stay as ``kept`` has them."""
    old, rules = ([*kept.stages], [*kept.rules]) if kept else ([], [])
    first, rows = schema.size - len(parts), values.shape[1]
    known = [Part(None)] * first + parts
    for name, column in schema.columns.items():
        if isinstance(column, CategoryColumn):  # the codes may have been put in a new order
            own = schema.parts[name][0]
            known[own] = known[own]._replace(levels=len(column.levels), pool=column.pool_code)
            known[own] = known[own]._replace(private=name in people.reasons)
    rules += find_rules(values, known, first, [stage.part for stage in old])
    carried = {rule.part for rule in rules if rule.pool is None}
    frequencies = 8 if rows >= 10_000 else 6
    new = {
        part: Stage.fitted(part, known[part], values[part], frequencies, people.owners)
        for part in range(first, schema.size)
        if part not in carried
    }
    for name, column in schema.columns.items():
        _share_holes([new[part] for part in schema.parts[name] if part in new])
        if isinstance(column, TimeColumn) and schema.parts[name][0] >= first:
            _join_time(column, schema.parts[name], new, values)
    sample = values[:, torch.randperm(rows, generator=generator)[:_MOST_ROWS].numpy()]
    if parents is None and len(schema.columns) > _MOST_DENSE:
        parents = "auto"
    sources = {rule.part: rule.source for rule in rules if rule.pool is not None}
    stages = _arrange(schema, old, new, sample, order, parents, sources)
    rules = [rule for rule in rules if rule.pool is None or _can_overrule(rule, stages)]

    if hidden_features is None:
        large = rows >= 10_000 and len(stages) <= 30
        hidden_features = kept.hidden_features if kept else (96, 64, 64) if large else (48, 32, 32)
    hidden = checks.check_widths(hidden_features)
    checks.check_memory(72.0 * count_weights(stages, hidden), "this table", TableFlow.device)
    flow = TableFlow(stages, rules, hidden, generator)
    _calibrate(flow, sample)
    if kept:
        copy_leading(kept, flow)
    return flow


def start_of(flow: TableFlow, values: np.ndarray) -> torch.Tensor:
    """The quantiles ``(m, stages)`` of what the regressions leave of each body."""
    predictions, quantiles = flow.regression.double() @ _levels(flow, values), []
    fractions = (np.arange(1, values.shape[1] + 1) * (5**0.5 - 1) / 2) % 1
    for stage, prediction, spread in zip(flow.stages, predictions, flow.layers.spread, strict=True):
        outcomes, cells = stage.encode(values[stage.part])
        # A value is spread over its cell as a normal law would be, or the start would be spikes.
        low, high = ndtr(cells.lower), ndtr(cells.upper)
        own = (
            torch.from_numpy(ndtri(low + fractions * (high - low))).clamp(-6, 6) - prediction
        ) / spread
        own = own[outcomes == BODY] if (outcomes == BODY).sum() >= 20 else torch.linspace(-2, 2, 99)
        quantiles.append(
            starting_quantiles(own[None], torch.ones(len(own)).double(), ())[0].float()
        )
    return torch.stack(quantiles, dim=1)


def _calibrate(flow: TableFlow, values: np.ndarray) -> None:
    wiring = Wiring(0, [len(flow.stages)], flow.parents)
    coefficients, spread = fit_regression(
        _levels(flow, values), torch.ones(values.shape[1]).double(), wiring
    )
    for index, parents in enumerate(flow.parents):
        flow.regression[index, list(parents)] = coefficients[index, : len(parents)].float()
    flow.layers.spread[:, 0] = spread.clamp(min=0.01)
    flow.layers.start_from(start_of(flow, values))


def _levels(flow: TableFlow, values: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.array([s.encode(values[s.part])[1].level for s in flow.stages]))


def _can_overrule(rule: Rule, stages: list[Stage]) -> bool:
    """A lookup needs its source first, which an order that the user gave may prevent."""
    order = [stage.part for stage in stages]
    return order.index(rule.source) < order.index(rule.part)


def _share_holes(own: list[Stage]) -> None:
    """The later parts of a column are missing with its first, and only then."""
    for stage in own[1:]:
        if own[0].shares[MISSING]:
            stage.gate, stage.shares[MISSING] = own[0].part, 0.0


def _join_time(
    column: TimeColumn, parts: range, stages: dict[int, Stage], values: np.ndarray
) -> None:
    """A sentinel has no week, day or clock, and later parts see waves of the whole time."""
    lengths = [7 if column.calendar == "week" else 365.25 / 12, 1, 1 / 86_400e6]
    which, parts = parts[0], parts[bool(column.sentinels) :][:3]
    own = [stages[part] for part in parts if part in stages]
    for stage in own if column.sentinels else ():
        stage.gate, stage.gate_value, stage.shares[MISSING] = which, 0.0, 0.0
    if own:
        last = own[-1]
        last.timeline = [(stage.part, lengths[stage.part - parts[0]]) for stage in own]
        span = (np.nanmax(values[parts[0]]) - np.nanmin(values[parts[0]]) + 1) * lengths[0]
        count = min(math.isqrt(values.shape[1]) // 4, 64)
        shortest = span / min(max(values.shape[1] / 64, 2), 512)
        last.periods = [365.25, 1.0, 0.5, *np.geomspace(2 * span, shortest, count).tolist()]


def _arrange(
    schema: Schema,
    old: list[Stage],
    new: dict[int, Stage],
    values: np.ndarray,
    order: Sequence[Any] | str | None,
    parents: Mapping[Any, Sequence[Any]] | str | None,
    sources: dict[int, int],
) -> list[Stage]:
    """All stages in order, with the parents of the new ones set.

    ``sources`` has the part that each partly learned part is looked up from.
    """
    stages = {stage.part: stage for stage in old} | new
    learned = [name for name, own in schema.parts.items() if any(part in stages for part in own)]
    own = {name: [part for part in schema.parts[name] if part in stages] for name in learned}
    added = [name for name in learned if own[name][0] in new]
    # A long list of categories is easier to condition on than to predict.
    names = sorted(
        added, key=lambda name: len(getattr(schema.columns[name], "levels", ())) <= MOST_LOGITS
    )
    if is_auto(order) or is_auto(parents):
        ranked = torch.tensor(np.nan_to_num(values, nan=np.inf).T)
        dependence = Dependence(Rows(ranked, ranked[:, :0], torch.ones(len(ranked))))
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
        names = [names[index] for index in checks.order_of_graph(edges, None, names)]

    parts = [stage.part for stage in old] + [part for name in names for part in own[name]]
    place = {part: index for index, part in enumerate(parts)}
    found = dependence.parents(parts) if is_auto(parents) else {}
    for name in names if parents is not None else ():
        for part in own[name]:
            chosen = (
                found[part]
                if graph is None
                else [p for c in graph.get(name, ()) for p in own.get(c, ())]
            )
            earlier = (
                [sources[part]] if place.get(sources.get(part, -1), math.inf) < place[part] else []
            )
            stages[part].parents = sorted(
                {place[p] for p in (*chosen, *earlier, *own[name][: own[name].index(part)])}
            )
    return [stages[part] for part in parts]
