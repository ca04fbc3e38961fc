"""Check that the pieces of a table model from a file fit together.

A checksum shows only that a file is as it was written. So ``triflow.load`` has the counts and
indices compared here, and the codec tried on a few of the flow's draws.
"""

from triflow.flow import TriangularFlow
from triflow.flow.consistency import check_flow, require
from triflow.tables.codec import Codec
from triflow.tables.rules.applying.wrapper import mixed_of
from triflow.tables.schema.columns import Column
from triflow.tables.schema.contexts import ContextCodec
from triflow.tables.schema.parts import MOST_LOGITS
from triflow.tables.summary import describe


def check_table(codec: Codec, flow: TriangularFlow, context_codec: ContextCodec | None) -> None:
    """Raise for pieces that disagree, or with the error that a use of the model would meet."""
    schema = codec.schema
    listed = [*codec.learned, *(carried.part for carried in codec.carried)]
    require(sorted(listed) == [*range(schema.size)], "the parts of the columns")
    require(len(codec.learned) == flow.features, "the number of columns")
    width = 0 if context_codec is None else _checked_width(context_codec)
    require(width == flow.context, "the width of the context")

    # A list of names that is too short would fail only at a rare draw of its last code. So the
    # first trial row gets the last code of each part that has codes.
    parts = codec.parts_of(check_flow(flow).numpy())
    first_row = parts[:, 0]
    for part, mixed in zip(codec.learned, map(mixed_of, flow.types), strict=True):
        if mixed is None or mixed.missing_share == 1:
            continue
        column = schema.columns[schema.owners[part]]
        if mixed.categories or column.is_categorical:
            _, first_row[part] = mixed.ends
        if mixed.categories:
            _check_logits(column, mixed.categories)
    for carried in codec.carried:
        entries = filter(None, carried.table or ())
        first_row[carried.part] = max(entries, default=first_row[carried.part])
    schema.encode(schema.decode(parts))
    describe(codec, flow)


def _checked_width(codec: ContextCodec) -> int:
    schema = codec.schema
    require(len(codec.plans) == len(codec.fillers) == schema.size, "the context's parts")
    for name, plan in zip(schema.owners, codec.plans, strict=True):
        _check_logits(schema.columns[name], plan.indicators)
    return codec.width


def _check_logits(column: Column, logits: int) -> None:
    if column.is_categorical:
        expected = min(len(column.levels), MOST_LOGITS)
        require(logits == expected, f"the categories of {column.name!r}")
