"""Fit a table: the pipeline behind ``fit_table`` and ``TableModel.grow``.

``build`` takes four steps, and none changes the result of an earlier one. It finds the people in
the rows, turns the columns into numbers, designs the flow, and trains it. A table with holes gets
two flows from that one design: of its rows as they are recorded, and of their complete values.

A *part* is one of the numbers that encode a column: a price has one, and a time has three. A
*learned* part is a column of the flow. A *carried* part is computed from another one instead, as a
copy is. To *grow* a fitted model, the *base*, is to add columns while its layers stay frozen.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triflow.cdfs import CDF
from triflow.columns.tails import as_tails
from triflow.flow import TriangularFlow
from triflow.flow.construction.building import from_arguments, widened
from triflow.flow.construction.config import DeclaredTails, entry_of
from triflow.modes import training_mode
from triflow.tables.codec import Codec
from triflow.tables.design import TableDesign, Wishes, design_table
from triflow.tables.fitting import Encoded, Table, for_second_flow, train_flow
from triflow.tables.holes import complete_types, find_holes
from triflow.tables.io.options import Spelling, attached_spellings
from triflow.tables.kinds import IGNORE, Kind
from triflow.tables.margins.column_types import LONG_TABLE
from triflow.tables.privacy.people import People
from triflow.tables.queries.conditions import Translator, check_possible
from triflow.tables.schema.contexts import ContextCodec
from triflow.tables.schema.guessing import infer_schema
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import NO_COLUMNS, Schema
from triflow.tables.summary import describe
from triflow.training import Options

# These defaults are for a table with categories, rounded numbers or missing values. Its networks
# also read indicators and give logits, so their first layer is wider than a plain flow's.
_HIDDEN_FEATURES = (48, 32, 32)
_FREQUENCIES = 6
# A long table gets wider networks, unless it has so many columns that they would cost too much.
_HIDDEN_FEATURES_IF_LONG = (64, 32, 32)
_MOST_COLUMNS_TO_WIDEN = 30
# If a smaller share of the rows has holes, the recorded rows' flow has learned from whole ones.
_ROWS_WITH_HOLES = 0.05


class Choices(NamedTuple):
    """The arguments of ``fit_table`` that shape the model. Its docstring describes them."""

    kinds: Mapping[Any, Kind | str]
    tails: DeclaredTails
    rules: Sequence[str]
    drop_rules: Sequence[str] | str
    order: Sequence[Any] | str | None
    parents: Mapping[Any, Sequence[Any]] | str | None
    device: torch.device
    cdf: CDF | None = None
    hidden_features: Sequence[int] | None = None


class Built(NamedTuple):
    """The arguments of ``TableModel``. If only the complete flow was fitted, it is both."""

    codec: Codec
    flow: TriangularFlow
    context_codec: ContextCodec | None
    spellings: dict[str, Spelling]
    complete_flow: TriangularFlow | None = None


_NO_BASE: tuple[Codec, None, None, dict[str, Spelling], None]
_NO_BASE = Codec(NO_COLUMNS, [], [], []), None, None, {}, None


@training_mode()
def build(table: Table, choices: Choices, options: Options, base: Built | None = None) -> Built:
    """Fit a model to the table. With a ``base``, fit only the columns which that model lacks."""
    # A first fit is treated as growing a model that has no columns and no flow.
    if base and base.complete_flow and table.holes_are_unknown:
        base = base._replace(flow=base.complete_flow)
    _, base_flow, _, spellings, complete_base = base or _NO_BASE
    spellings = spellings | attached_spellings([table.context, table.frame])

    # Steps 1 to 3 design the model. Step 4 builds its flows, and trains their new layers.
    fit, context_codec = prepare(table, choices, options, base)
    codec, design = fit.codec, fit.design
    if table.holes_are_unknown:
        flow = fit.of_complete_values(base_flow)
        return Built(codec, flow, context_codec, spellings, flow)
    flow = fit.trained(base_flow)
    built = Built(codec, flow, context_codec, spellings)
    has_holes = find_holes(codec, flow.types, design.sample.values).any(1)
    if complete_base is None and has_holes.mean() < _ROWS_WITH_HOLES:
        return built
    if flow.history and flow.history.interrupted:
        return built
    second = fit._replace(options=for_second_flow(options), is_second=True)
    complete_flow = second.of_complete_values(complete_base or base_flow)
    if flow.history and complete_flow.history:
        flow.history.interrupted = complete_flow.history.interrupted
    return built._replace(complete_flow=complete_flow)


def prepare(
    table: Table, choices: Choices, options: Options, base: Built | None = None
) -> tuple["Fit", ContextCodec | None]:
    """Take all steps of ``build`` before the training."""
    base_codec, _, context_codec, _, _ = base or _NO_BASE
    # Step 1: find the columns that identify people, and the person behind each row.
    declared = [name for name, kind in choices.kinds.items() if kind != IGNORE]
    people = table.people({*base_codec.schema.columns, *declared})
    people.check_enough()
    people.warn_of_guesses()

    # Step 2: infer each column's kind, and encode its cells as parts.
    frame_kinds, context_kinds = _split_kinds(choices.kinds, table)
    if base is None and table.context is not None:
        context_schema, context_parts = infer_schema(table.context, context_kinds, people)
        context_codec = ContextCodec.fitted(context_schema, context_parts, table.context)
    schema, new_parts = infer_schema(table.seen, frame_kinds, people, base_codec.schema)
    parts = _all_parts(schema, new_parts, people, choices.tails)
    fitted = base and Translator(base.codec, base.flow)
    encoded = table.encoded(schema, context_codec, people, options, parts, fitted)

    # Step 3: find the rules, and choose the flow's columns, their order and their margins.
    design = _design(schema, parts, encoded, table, choices, base)
    codec = Codec(
        design.schema,
        design.learned,
        base_codec.carried + design.carried,
        base_codec.rules + design.rules,
    )
    encoded = encoded._replace(sample=design.sample)  # A rule may have changed a column's encoding.
    return Fit(design, codec, encoded, choices, options), context_codec


class Fit(NamedTuple):
    """All that one of a table's flows is made from, but for the flow that it grows.

    ``with_waves`` lists the context columns whose waves the networks read. By default those are all
    with more than two values.
    """

    design: TableDesign
    codec: Codec
    encoded: Encoded
    choices: Choices
    options: Options
    is_second: bool = False
    with_waves: Sequence[int] | None = None

    def trained(self, base_flow: TriangularFlow | None) -> TriangularFlow:
        design, codec, encoded, choices, options, is_second, with_waves = self
        if base_flow is not None and not design.types:
            # All new parts are carried, so there is nothing to train. The new model still needs a
            # flow that it does not share with the base, and the marginal of all columns is a copy.
            return base_flow.marginal(base_flow.features)
        flow = _new_flow(design, encoded, choices, base_flow, with_waves).to(choices.device)
        if options.progress:
            heading = "Learning the complete values" if is_second else describe(codec, flow)
            print(heading, file=sys.stderr)
        tails = {column: design.parts[part].tails for column, part in enumerate(design.learned)}
        train_flow(flow, codec, encoded, options, tails, base_flow)
        return flow

    def of_complete_values(self, base_flow: TriangularFlow | None) -> TriangularFlow:
        base_types = base_flow.types if base_flow else []
        encoded = self.encoded.completed(self.codec, [*base_types, *self.design.types])
        assert encoded.holes is not None
        design = self.design._replace(
            types=complete_types(self.design, encoded.sample, encoded.holes)
        )
        return self._replace(design=design, encoded=encoded).trained(base_flow)


def _split_kinds(kinds: Mapping[Any, Any], table: Table) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Split the declared kinds into those of the frame and those of the context.

    A name may be in both. An unknown name goes to the frame, where ``infer_schema`` refuses it.
    """
    context_names = () if table.context is None else table.context.columns
    context_kinds = {name: kind for name, kind in kinds.items() if name in context_names}
    frame_kinds = {
        name: kind
        for name, kind in kinds.items()
        if name in table.frame or name not in context_names
    }
    return frame_kinds, context_kinds


def _all_parts(
    schema: Schema, new_parts: list[Part], people: People, tails: DeclaredTails
) -> list[Part]:
    """Give a ``Part`` for every part of the schema: first the base's, and then ``new_parts``.

    A model stores no ``Part``, so the base's start blank. Each categorical column's part then gets
    its category count, its pool and whether it identifies people. Declared tails are added too.
    """
    parts = [Part(None)] * (schema.size - len(new_parts)) + new_parts
    tails = tails or {}
    schema.check_names(tails, "tails")
    for name, column in schema.columns.items():
        first = schema.parts[name].start
        part = parts[first]
        if column.is_categorical:
            is_private = name in people.reasons
            part = part._replace(
                levels=len(column.levels), pool=column.pool_code, private=is_private
            )
        if name in tails:
            part = part._replace(tails=as_tails(tails[name]))
        parts[first] = part
    return parts


def _design(
    schema: Schema,
    parts: list[Part],
    encoded: Encoded,
    table: Table,
    choices: Choices,
    base: Built | None,
) -> TableDesign:
    """Design the flow's new columns. Rows that are impossible under the base are refused."""
    base_size, base_types = 0, {}
    if base is not None:
        base_size = base.codec.schema.size
        values, shown = encoded.sample.values[:base_size], table.seen.shown
        check_possible(base.codec, base.flow, values, shown, table.holes_are_unknown)
        # Both flows get the same rules, and no rule can read a column with a density.
        complete = (base.complete_flow or base.flow).types
        for part, *types in zip(base.codec.learned, base.flow.types, complete, strict=True):
            base_types[part] = max(types, key=lambda column: column.has_density)
    wishes = Wishes(
        choices.rules, choices.drop_rules, choices.order, choices.parents, choices.kinds
    )
    return design_table(schema, parts, encoded.sample, table.frame, wishes, base_size, base_types)


def _new_flow(
    design: TableDesign,
    encoded: Encoded,
    choices: Choices,
    base_flow: TriangularFlow | None,
    with_waves: Sequence[int] | None,
) -> TriangularFlow:
    """Build the untrained flow: the columns of ``base_flow``, if any, and then the new ones."""
    supports = [*map(entry_of, design.types)]
    count = len(supports)
    labels = tuple(design.parts[part].label for part in design.learned[-count:])
    if base_flow is not None:
        labels = (*(base_flow.names or ()), *labels)
        return widened(base_flow, count, labels, supports, design.parents, encoded.generator)

    # If all columns are continuous, the defaults are those of ``fit``.
    hidden_features, frequencies = choices.hidden_features, None
    if not all(column_type.has_density for column_type in design.types):
        is_long = len(design.sample.training) >= LONG_TABLE and count <= _MOST_COLUMNS_TO_WIDEN
        default = _HIDDEN_FEATURES_IF_LONG if is_long else _HIDDEN_FEATURES
        hidden_features = hidden_features or default
        frequencies = _FREQUENCIES
    contexts = encoded.split.training.sample().context
    context_width = contexts.shape[1]
    plain = (
        _two_valued(contexts)
        if with_waves is None
        else sorted({*range(context_width)} - {*with_waves})
    )
    arguments = {
        "features": count,
        "context": context_width,
        "supports": supports,
        "parents": design.parents,
        "cdf": choices.cdf,
        "hidden_features": hidden_features,
        "frequencies": frequencies,
        "indicators": plain,
        "names": labels,
    }
    flow = from_arguments(arguments, encoded.generator)
    flow.layers.networks.has_free_widths = choices.hidden_features is None
    return flow


def _two_valued(contexts: Tensor) -> list[int]:
    """List the columns of contexts ``(n, c)`` that have at most two values."""
    least, greatest = contexts.aminmax(dim=0)
    is_two_valued = ((contexts == least) | (contexts == greatest)).all(0)
    return is_two_valued.nonzero()[:, 0].tolist()
