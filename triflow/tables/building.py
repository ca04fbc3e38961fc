"""Build and train the flow of a table, or of its further columns."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triflow import checks
from triflow.cdfs import CDF
from triflow.columns.tails import as_tails
from triflow.flow import TriangularFlow
from triflow.flow.config import DeclaredTails, entry_of
from triflow.flow.growth import widened
from triflow.modes import training_mode
from triflow.tables.codec import Codec
from triflow.tables.design import TableDesign, Wishes, design_table
from triflow.tables.fitting import Table, infer_schema, rows_to_train_on, with_labels
from triflow.tables.kinds import IGNORE, Kind
from triflow.tables.margins.column_types import Sample
from triflow.tables.privacy.people import People
from triflow.tables.privacy.pools import hide_in_frame
from triflow.tables.queries.conditions import check_possible
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.contexts import ContextCodec
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import Schema
from triflow.tables.summary import describe
from triflow.training.api import for_new_columns, train_on
from triflow.training.run import Settings

_NO_COLUMNS = Schema([], {}, {}, [])


class Shape(NamedTuple):
    """The options of ``fit_table`` that shape the model."""

    kinds: Mapping[Any, Kind | str]
    tails: DeclaredTails
    order: Sequence[Any] | str | None
    parents: Mapping[Any, Sequence[Any]] | str | None
    rules: Sequence[str]
    drop_rules: Sequence[str] | str
    device: torch.device | str
    cdf: CDF | None = None
    hidden_features: Sequence[int] | None = None


class Built(NamedTuple):
    """What a table model is made of."""

    codec: Codec
    flow: TriangularFlow
    context_codec: ContextCodec | None


@training_mode()
def build(table: Table, shape: Shape, settings: Settings, kept: Built | None = None) -> Built:
    """``kept`` has columns that are to stay as they are."""
    device, old = (
        checks.check_device(shape.device),
        kept.codec if kept else Codec(_NO_COLUMNS, [], [], []),
    )
    people = table.people(
        {*old.schema.columns, *(n for n, kind in shape.kinds.items() if kind != IGNORE)}
    )
    people.check_enough()
    people.warn_of_guesses()
    context_codec = kept.context_codec if kept else _context_codec(table, shape.kinds, people)
    contexts = training_contexts(context_codec, table, people)
    elsewhere = (
        () if table.context is None else table.context.columns.difference(table.frame.columns)
    )
    kinds = {name: kind for name, kind in shape.kinds.items() if name not in elsewhere}
    schema, new_parts = infer_schema(table.frame, kinds, people, old.schema)
    generator, first = checks.as_generator(settings.seed), old.schema.size
    sample, split = table.split(schema.encode(table.frame), contexts, people, settings, generator)
    if kept:
        check_possible(old, kept.flow, sample.values[:first], table.frame)

    parts = _all_parts(schema, [Part(None)] * first + new_parts, people, shape.tails)
    types = dict(zip(old.learned, kept.flow.types, strict=True)) if kept else {}
    wishes = Wishes(shape.rules, shape.drop_rules, shape.order, shape.parents, shape.kinds)
    chosen = design_table(schema, parts, sample, table.frame, wishes, first, types)
    schema, parts, sample = chosen.schema, chosen.parts, chosen.sample
    codec = Codec(schema, chosen.learned, old.carried + chosen.carried, old.rules + chosen.rules)
    if kept and not chosen.types:
        return Built(codec, kept.flow.marginal(kept.flow.features), context_codec)
    labels = (
        *((kept and kept.flow.names) or ()),
        *(parts[p].label for p in chosen.learned[len(old.learned) :]),
    )
    width = 0 if contexts is None else contexts.shape[1]
    flow = _new_flow(chosen, labels, width, shape, sample, generator, kept).to(device)
    if settings.progress:
        print(describe(codec, flow), file=sys.stderr)

    settings = with_labels(settings, codec, labels)
    if kept:
        settings = for_new_columns(settings, labels, kept.flow.features, len(table.frame))
    tails = {column: parts[part].tails for column, part in enumerate(chosen.learned)}
    rows = rows_to_train_on(split, sample, codec, flow, contexts, labels)
    train_on(flow, rows, settings, generator, tails, kept.flow if kept else None, labels)
    return Built(codec, flow, context_codec)


def encode_context(codec: ContextCodec | None, context: Any) -> Any:
    """The flow's context: an array, or None for a model without one."""
    if (codec is None) != (context is None):
        fault = f"missing: this model needs {[*codec.schema.columns]}" if codec else "not expected"
        raise ValueError(f"context is {fault}")
    return codec and codec.encode(context)


def training_contexts(codec: ContextCodec | None, table: Table, people: People) -> Any:
    """Those of the table's rows, with small pools hidden."""
    if codec is None or table.context is None:
        return encode_context(codec, table.context)
    return codec.encode(hide_in_frame(table.context, codec.schema, people.persons))


def _context_codec(
    table: Table, kinds: Mapping[Any, Kind | str], people: People
) -> ContextCodec | None:
    if table.context is None:
        return None
    own = {name: kind for name, kind in kinds.items() if name in table.context}
    return ContextCodec.fitted(
        *infer_schema(table.context, own, people, _NO_COLUMNS), table.context
    )


def _all_parts(
    schema: Schema, parts: list[Part], people: People, tails: DeclaredTails
) -> list[Part]:
    """With the categories' final codes, what is private, and the declared tails."""
    for name, column in schema.columns.items():
        own = schema.parts[name][0]
        if isinstance(column, CategoryColumn):
            parts[own] = parts[own]._replace(
                levels=len(column.levels), pool=column.pool_code, private=name in people.reasons
            )
    for name in schema.check_names(tails or {}, "tails"):
        own = schema.parts[name][0]
        parts[own] = parts[own]._replace(tails=as_tails((tails or {})[name]))
    return parts


def _new_flow(
    chosen: TableDesign,
    labels: tuple[Any, ...],
    context: int,
    shape: Shape,
    sample: Sample,
    generator: torch.Generator,
    kept: Built | None,
) -> TriangularFlow:
    supports = [entry_of(own) for own in chosen.types]
    if kept:
        return widened(kept.flow, len(supports), labels, supports, chosen.parents, generator)
    # A table of plain numbers gets the networks that fit gives it.
    hidden_features, frequencies = shape.hidden_features, None
    if any(own.stepped for own in chosen.types):
        large = len(sample.training) >= 10_000 and len(supports) <= 30
        hidden_features = hidden_features or ((64, 32, 32) if large else (48, 32, 32))
        frequencies = 6
    arguments = {
        "features": len(supports),
        "context": context,
        "supports": supports,
        "parents": chosen.parents,
        "cdf": shape.cdf,
        "hidden_features": hidden_features,
        "frequencies": frequencies,
        "names": labels,
    }
    return TriangularFlow.from_arguments(arguments, generator)
