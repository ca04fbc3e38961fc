"""What is known of a file before it is read, as plain values that every step of reading takes.

``FileOptions`` is what the user says about a whole file. A ``ColumnHint`` is what a declared kind
or a fitted model says about one column. A short file is often ambiguous (is 1/2/2024 in January?)
where the training file was not. So a model also remembers how that file spelled each column, and
hands the spelling back as hints.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from triflow import checks

# The separators that need no option. Commas rank last, since numbers and text are full of them.
SEPARATORS = "\t;|,"

Content = Literal["numbers", "durations", "numbers or durations", "dates", "text"]

# How one column was written: any of ColumnHint's fields decimal, thousands, date_format, last_year
# and missing. It is plain JSON, and a model file holds it as it is.
Spelling = dict[str, Any]

_SPELLINGS_ATTRIBUTE = "triflow_spellings"


@dataclass(frozen=True)
class FileOptions:
    """The commands' options of the same names. One that is None is inferred from the file."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    skip_rows: int = 0
    skip_after_header: int = 0
    missing: Sequence[str] = ()
    date_format: str | None = None
    last_year: int | None = None

    def __post_init__(self) -> None:
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"--separator must be one character, or tab, not {self.separator!r}")
        if self.decimal is not None:
            checks.check_choice(self.decimal, "--decimal", (".", ","))
        if self.thousands and self.thousands == self.decimal:
            raise ValueError("--thousands and --decimal must differ")
        if isinstance(self.missing, str):
            raise TypeError(f"missing must list words, such as [{self.missing!r}]")
        checks.check_count(self.skip_rows, "--skip-rows")
        checks.check_count(self.skip_after_header, "--skip-after-header")


@dataclass(frozen=True)
class ColumnHint:
    """What one column's cells are to be read as.

    Attributes:
        content: The type that the cells must have. None leaves it to the cells.
        required_format: The format that all its dates must have, if the user declared one.
        categories: Text that is known to be a value, even if it is empty or has spaces around it.
        may_be_missing: Whether the column is known to have missing values.
        is_float32: Whether its numbers are known to have single precision.
        decimal: The decimal mark that it had in an earlier file. Like the next two fields, it only
            settles what the cells leave in doubt.
        thousands: The mark between thousands that it had.
        date_format: The format that its dates or durations had.
        last_year: The latest year that a two-digit year stands for.
        missing: Words that stand for a missing value.
    """

    content: Content | None = None
    required_format: str | None = None
    categories: frozenset[str] = frozenset()
    may_be_missing: bool = False
    is_float32: bool = False
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    last_year: int | None = None
    missing: Sequence[str] = ()

    def allows(self, content: Content) -> bool:
        """Whether the cells may be read as this type."""
        return self.content is None or content in self.content


def attach_spellings(frame: pd.DataFrame, spellings: dict[Any, Spelling]) -> None:
    """Let a frame carry its columns' spellings from ``read_table`` to ``fit_table``."""
    if spellings:
        # pandas deep-copies the attributes in each operation, which is free for one JSON string.
        frame.attrs[_SPELLINGS_ATTRIBUTE] = json.dumps(spellings)


def attached_spellings(frames: Iterable[Any]) -> dict[str, Spelling]:
    """The spellings that these frames carry for the columns that they still have.

    Anything that is no data frame, such as None for an absent context, is passed over.
    """
    spellings: dict[str, Spelling] = {}
    for frame in frames:
        if isinstance(frame, pd.DataFrame):
            attached = json.loads(frame.attrs.get(_SPELLINGS_ATTRIBUTE, "{}"))
            spellings |= {name: spelling for name, spelling in attached.items() if name in frame}
    return spellings
