"""What is known of a column before a file is read: from the user, or from a fitted model."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from pandas.api import types

from triflow.tables.io import dates
from triflow.tables.io.spellings import Spelling
from triflow.tables.kinds import Kind, Number, Time, as_kind
from triflow.tables.model import TableModel
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.columns import Column
from triflow.tables.schema.times import TimeColumn

Content = Literal["numbers", "durations", "numbers or durations", "dates", "text"]


@dataclass(frozen=True)
class Expected:
    """What a column's cells are to be read as.

    Attributes:
        content: None leaves it to the cells.
        date_format: The format that all dates must have.
        spelling: How the cells are likely to be written. It settles what they leave in doubt.
        categories: Text that is known to be a value, even if it is empty or has spaces around it.
        may_be_missing: Whether the column is known to have missing cells.
        is_float32: Whether its numbers are known to have single precision.
    """

    content: Content | None = None
    date_format: str | None = None
    spelling: Spelling = Spelling()
    categories: frozenset[str] = frozenset()
    may_be_missing: bool = False
    is_float32: bool = False

    def allows(self, content: Content) -> bool:
        return self.content is None or content in self.content.split(" or ")


def as_declared(name: Any, declared: Kind | str) -> Expected:
    kind = as_kind(declared, name)
    if isinstance(kind, Time):
        return Expected("dates", kind.format, Spelling(last_year=kind.last_year))
    return Expected("numbers or durations" if isinstance(kind, Number) else "text")


def as_fitted(model: TableModel) -> dict[Any, Expected]:
    """For each column of the model and of its context."""
    context = model.context_codec.schema.columns if model.context_codec else {}
    summary = model.summary
    # The summary gives no share of missing cells for a column that follows from another.
    incomplete = summary.index[(summary["missing"] != "") | (summary["kind"] == "carried along")]
    expected = {}
    for name, column in (context | model.schema.columns).items():
        spelling = Spelling(**model.spellings.get(name, {}))
        if isinstance(column, TimeColumn) and "%" in column.cells:  # It was fitted to text.
            spelling = dataclasses.replace(
                spelling, date_format=column.cells, last_year=column.last_year
            )
        levels = column.levels if isinstance(column, CategoryColumn) else ()
        expected[name] = Expected(
            content=_content_of(column),
            spelling=spelling,
            categories=frozenset(level for level in levels if isinstance(level, str)),
            may_be_missing=name in incomplete,
            is_float32=column.dtype.lower() == "float32",
        )
    return expected


def _content_of(column: Column) -> Content | None:
    if column.dtype.startswith("timedelta"):
        return "durations"
    if isinstance(column, TimeColumn):
        # The column itself reads dates such as 20240131, which may have zeros for none.
        return None if dates.is_compact(column.cells) else "dates"
    if not isinstance(column, CategoryColumn):
        return "numbers"
    if column.is_boolean:
        return None
    if column.dtype.startswith("datetime"):
        return "dates"
    return "numbers" if column.levels and types.is_numeric_dtype(column.dtype) else "text"
