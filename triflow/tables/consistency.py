"""Check that the pieces of a table model from a file fit together.

A checksum shows only that a file is as it was written. So ``triflow.load`` calls ``check_table``,
which compares counts and indices, and tries the codec on a few of the flow's draws. A *part* is one
of the numbers that encode a column (see ``codec.py``).
"""

from triflow.flow import TriangularFlow
from triflow.flow.construction.consistency import check_flow, require
from triflow.tables.codec import Codec
from triflow.tables.rules.applying.wrapper import mixed_of
from triflow.tables.schema.columns import Column
from triflow.tables.schema.contexts import ContextCodec
from triflow.tables.schema.parts import MOST_LOGITS
from triflow.tables.summary import describe


def check_table(codec: Codec, flow: TriangularFlow, context_codec: ContextCodec | None) -> None:
    """Raise if the pieces disagree, or if decoding, encoding or describing fails with them."""
    schema = codec.schema
    listed = [*codec.learned, *(carried.part for carried in codec.carried)]
    require(sorted(listed) == [*range(schema.size)], "the parts of the columns")
    require(len(codec.learned) == flow.features, "the number of columns")
    width = 0 if context_codec is None else _checked_width(context_codec)
    require(width == flow.context, "the width of the context")

    # A list of categories that is too short would fail only when its last code is drawn, which may
    # be rare. So the first trial row is given the last code of each categorical part.
    parts = codec.parts_of(check_flow(flow).numpy())
    first_row = parts[:, 0]
    for part, mixed in zip(codec.learned, map(mixed_of, flow.types), strict=True):
        if mixed is None or mixed.missing_share == 1:  # Such a part has no codes.
            continue
        column = schema.columns[schema.owners[part]]
        if mixed.categories or column.is_categorical:
            _, first_row[part] = mixed.ends
        if mixed.categories:
            _check_logits(column, mixed.categories)
    for carried in codec.carried:
        entries = filter(None, carried.table or ())  # A lookup table has None for missing.
        first_row[carried.part] = max(entries, default=first_row[carried.part])
    schema.encode(schema.decode(parts))
    describe(codec, flow)


def _checked_width(codec: ContextCodec) -> int:
    """Check the context's codec against its schema, and give the number of its features."""
    schema = codec.schema
    require(len(codec.plans) == len(codec.fillers) == schema.size, "the context's parts")
    for name, plan in zip(schema.owners, codec.plans, strict=True):
        _check_logits(schema.columns[name], plan.indicators)
    return codec.width


def _check_logits(column: Column, logits: int) -> None:
    """Require of a categorical column as many logits, or indicators, as a fit would give it."""
    if column.is_categorical:
        expected = min(len(column.levels), MOST_LOGITS)
        require(logits == expected, f"the categories of {column.name!r}")
