"""Fit a table: the one pass of a frame through the rooms of ``tables``.

``build`` is the whole pipeline behind ``fit_table`` and ``TableModel.grow``. Each step reads the
results of the earlier ones and changes none of them: privacy gives the ``People``, the schema its
columns, the rules a ``TableDesign``, and training the flow's weights.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triflow.cdfs import CDF
from triflow.columns.tails import as_tails
from triflow.flow import TriangularFlow
from triflow.flow.building import from_arguments, widened
from triflow.flow.config import DeclaredTails, entry_of
from triflow.modes import training_mode
from triflow.tables.codec import Codec
from triflow.tables.design import TableDesign, Wishes, design_table
from triflow.tables.fitting import Encoded, Table, train_flow
from triflow.tables.io.options import Spelling, attached_spellings
from triflow.tables.kinds import IGNORE, Kind
from triflow.tables.privacy.people import People
from triflow.tables.queries.conditions import check_possible
from triflow.tables.schema.contexts import ContextCodec
from triflow.tables.schema.guessing import infer_schema
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import NO_COLUMNS, Schema
from triflow.tables.summary import describe
from triflow.training import Options

# The networks of a table that has mixed columns. They see flags and indicators besides levels, and
# give logits besides a mixture, so their first layer is wider than a plain flow's.
_HIDDEN_FEATURES = (48, 32, 32)
_FREQUENCIES = 6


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
    """What a ``TableModel`` is made of. Only a model of no columns has no flow."""

    codec: Codec
    flow: Any
    context_codec: ContextCodec | None
    spellings: dict[str, Spelling]


_NOTHING = Built(Codec(NO_COLUMNS, [], [], []), None, None, {})


@training_mode()
def build(table: Table, choices: Choices, options: Options, base: Built = _NOTHING) -> Built:
    """Fit the table's columns. Those of ``base``, a model that is being grown, stay as they are."""
    old = base.codec
    spellings = base.spellings | attached_spellings([table.context, table.frame])

    # Privacy: which columns identify people, and whose is each row?
    declared = [name for name, kind in choices.kinds.items() if kind != IGNORE]
    people = table.people({*old.schema.columns, *declared})
    people.check_enough()
    people.warn_of_guesses()

    # Schema: what is each column, and what are its cells as numbers?
    kinds, context_kinds = _share_out(choices.kinds, table)
    context_codec = base.context_codec
    if base.flow is None and table.context is not None:
        context_schema = infer_schema(table.context, context_kinds, people)
        context_codec = ContextCodec.fitted(*context_schema, table.context)
    schema, new_parts = infer_schema(table.frame, kinds, people, old.schema)
    encoded = table.encoded(schema, context_codec, people, options)

    # Rules and margins: which parts does the flow learn, in which order, and with which types?
    parts = _all_parts(schema, new_parts, people, choices.tails)
    design = _design(schema, parts, encoded, table, choices, base)
    codec = Codec(
        design.schema, design.learned, old.carried + design.carried, old.rules + design.rules
    )
    if not design.types:  # All further columns are carried along, so a copy of the flow will do.
        return Built(codec, base.flow.marginal(base.flow.features), context_codec, spellings)

    # Training.
    flow = _new_flow(design, encoded, choices, base.flow).to(choices.device)
    if options.progress:
        print(describe(codec, flow), file=sys.stderr)
    tails = {column: design.parts[part].tails for column, part in enumerate(design.learned)}
    train_flow(flow, codec, encoded._replace(sample=design.sample), options, tails, base.flow)
    return Built(codec, flow, context_codec, spellings)


def _share_out(kinds: Mapping[Any, Any], table: Table) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Divide the declared kinds between the frame and the context. A name may be in both."""
    given = () if table.context is None else table.context.columns
    of_context = {name: kind for name, kind in kinds.items() if name in given}
    of_frame = {
        name: kind for name, kind in kinds.items() if name in table.frame or name not in given
    }
    return of_frame, of_context


def _all_parts(
    schema: Schema, new_parts: list[Part], people: People, tails: DeclaredTails
) -> list[Part]:
    """Describe the parts of trained columns too, and note what is private and the given tails."""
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
    schema: Schema, parts: list[Part], encoded: Encoded, table: Table, choices: Choices, base: Built
) -> TableDesign:
    """Find the rules and the types of the new parts, in rows that the base must be able to give."""
    trained_parts, trained_types = base.codec.schema.size, {}
    if base.flow is not None:
        check_possible(base.codec, base.flow, encoded.sample.values[:trained_parts], table.frame)
        trained_types = dict(zip(base.codec.learned, base.flow.types, strict=True))
    wishes = Wishes(
        choices.rules, choices.drop_rules, choices.order, choices.parents, choices.kinds
    )
    return design_table(
        schema, parts, encoded.sample, table.frame, wishes, trained_parts, trained_types
    )


def _new_flow(
    design: TableDesign, encoded: Encoded, choices: Choices, frozen: TriangularFlow | None
) -> TriangularFlow:
    """Build the untrained flow, with the columns of ``frozen`` first."""
    supports = [*map(entry_of, design.types)]
    count = len(supports)
    labels = tuple(design.parts[part].label for part in design.learned[-count:])
    if frozen is not None:
        labels = (*(frozen.names or ()), *labels)
        return widened(frozen, count, labels, supports, design.parents, encoded.generator)

    # A table of plain numbers gets the networks that ``fit`` would give it.
    hidden_features, frequencies = choices.hidden_features, None
    if not all(column_type.has_density for column_type in design.types):
        hidden_features = hidden_features or _HIDDEN_FEATURES
        frequencies = _FREQUENCIES
    _, context_width = encoded.split.training.widths
    arguments = {
        "features": count,
        "context": context_width,
        "supports": supports,
        "parents": design.parents,
        "cdf": choices.cdf,
        "hidden_features": hidden_features,
        "frequencies": frequencies,
        "names": labels,
    }
    return from_arguments(arguments, encoded.generator)
