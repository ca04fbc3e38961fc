"""Columns of text cells, which the steps of reading hand to each other.

A column is an Arrow array in which null is an empty cell. Files are large, so the functions here
look at all cells in Arrow, and leave to Python only a few cells or the distinct ones. A *record* is
a row of data, as opposed to a title, the header or an empty row that is only layout.
"""

import itertools
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from triflow.files import FilePath
from triflow.tables.io.options import ColumnHint
from triflow.tables.kinds import MOST_COLUMNS

TEXT = pa.large_string()

# A failed attempt at a type is slow on a whole column, so it is first made on a few cells: the
# first ones, or a sample where the top of a sorted file could mislead.
_FIRST_CELLS = 20
_SAMPLED_CELLS = 100

# Fixed-width exports pad with NUL, and DOS programs end a file with Ctrl-Z.
_ASCII_PADDING = " \t\n\r\v\f\0\x1a"
_AS_PLAIN_SPACES = str.maketrans("\xa0\u2007\u2009\u202f", "    ")
_UNICODE_SPACES = (
    "\x85\xa0\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)


class Grid(NamedTuple):
    """A file's cells as they are written, with any title and the header.

    Attributes:
        path: The file's name, for errors.
        columns: The cells. One that was written as two quotes is empty text, and not null.
        row_numbers: What a spreadsheet would show beside each row, ``(rows,)``.
        row_lengths: How many cells each row was written with, ``(rows,)``.
        separator: The character between the cells, or None for a workbook.
    """

    path: FilePath
    columns: list[pa.Array]
    row_numbers: np.ndarray
    row_lengths: np.ndarray
    separator: str | None


class TextColumn(NamedTuple):
    """The tidy cells of one column's records, with its name and what is known of it."""

    name: Any
    cells: pa.Array
    hint: ColumnHint


class Records(NamedTuple):
    """The table that was found in a grid, without its header. Other fields are as in ``Grid``."""

    path: FilePath
    columns: list[TextColumn]
    row_numbers: np.ndarray
    separator: str | None


@contextmanager
def plain_allocation() -> Iterator[None]:
    """Let Arrow use the system's allocator. Its default one makes a first read twice as slow."""
    previous_pool = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(previous_pool)


def as_text(cells: Iterable[str | None]) -> pa.Array:
    """Python's strings as a column."""
    return pa.array(cells, TEXT)


def as_columns(path: FilePath, rows: Collection[list[str]]) -> list[pa.Array]:
    """Python's rows as columns. Short rows get empty cells, and too many columns are refused."""
    check_width(path, rows)
    return [as_text([cell or None for cell in cells]) for cells in itertools.zip_longest(*rows)]


def check_width(path: FilePath, rows: Iterable[list[str]]) -> None:
    """Refuse rows with more filled cells than a model can have columns."""
    width = max((len(row) - row.count("") for row in rows), default=0)
    if width > MOST_COLUMNS:
        raise ValueError(f"{path} has {width:,} columns, and the limit is {MOST_COLUMNS:,}")


def row_at(columns: Iterable[pa.Array], row: int) -> list[Any]:
    """The cells of one row, with None for the empty ones."""
    return [cells[row].as_py() for cells in columns]


def as_mask(flags: pa.Array) -> np.ndarray:
    """Arrow's booleans as numpy's, with False for null."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def is_filled(cells: pa.Array) -> np.ndarray:
    """Which cells are not empty."""
    return cells.is_valid().to_numpy(zero_copy_only=False)


def is_blank(cells: pa.Array) -> bool:
    """Whether all cells are empty."""
    return cells.null_count == len(cells)


def is_among(cells: pa.Array, words: Iterable[str]) -> pa.Array:
    """Which cells are one of these words."""
    return pc.is_in(cells, as_text(words))


def emptied(cells: pa.Array, where: pa.Array) -> pa.Array:
    """The cells, with null wherever ``where`` is true."""
    if not where.true_count:
        return cells
    # Unlike if_else, take leaves no text behind the nulls, where contains_any would find it.
    return cells.take(pa.array(np.arange(len(cells)), mask=as_mask(where)))


def contains_any(cells: pa.Array, characters: str) -> bool:
    """Whether some cell holds one of the characters. One search of the raw bytes tells."""
    content = _content(cells)
    # Python finds a single byte fastest, so a character's first byte is looked for on its own.
    return any(code[0] in content and code in content for code in map(str.encode, characters))


def fullmatch(cells: pa.Array, pattern: str) -> pa.Array:
    """Which cells are this pattern, in the syntax of RE2. Empty cells give null."""
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def all_match(cells: pa.Array, pattern: str) -> bool:
    """Whether each cell that is not empty is this pattern, in the syntax of RE2."""
    return not fullmatch(cells, pattern).false_count


def first_filled(cells: pa.Array) -> pa.Array:
    """A few filled cells from the top of a column, which can quickly rule a type out."""
    return cells[:_FIRST_CELLS].drop_null() or cells.drop_null()[:_FIRST_CELLS]


def first_values(cells: pa.Array) -> list[str]:
    """The cells of ``first_filled`` as Python's strings."""
    return first_filled(cells).to_pylist()


def sample_of(cells: pa.Array) -> pa.Array:
    """A few cells from all over the column, and the same ones each time."""
    if len(cells) <= _SAMPLED_CELLS:
        return cells
    return cells.take(np.random.default_rng(0).integers(len(cells), size=_SAMPLED_CELLS))


def map_distinct(cells: pa.Array, change: Callable[[str], str]) -> pa.Array:
    """``change`` applied to every cell. It is called only once for each distinct value."""
    encoded = cells.dictionary_encode()
    return as_text(map(change, encoded.dictionary.to_pylist())).take(encoded.indices)


def tidy(cell: str) -> str:
    """The cell in Unicode's composed form (NFC), with plain spaces and no padding."""
    composed = unicodedata.normalize("NFC", cell.translate(_AS_PLAIN_SPACES))
    return composed.strip().strip(_ASCII_PADDING)


def tidied(cells: pa.Array) -> pa.Array:
    """What ``tidy`` gives for each cell, and null where that is empty text."""
    content = _content(cells)
    if not content.isascii() and _has_untidy_unicode(content.decode()):
        cells = map_distinct(cells, tidy)
    elif np.frombuffer(content, np.uint8).min(initial=255) <= 0x20:  # A space, or a control code.
        cells = pc.ascii_trim(cells, _ASCII_PADDING)
    return emptied(cells, pc.equal(pc.binary_length(cells), 0))


def _has_untidy_unicode(text: str) -> bool:
    has_odd_space = any(space in text for space in _UNICODE_SPACES)
    return has_odd_space or not unicodedata.is_normalized("NFC", text)


def _content(cells: pa.Array) -> bytes:
    """The UTF-8 of all cells one after another, as Arrow stores it."""
    _, offsets, content = cells.buffers()
    if content is None or not len(cells):
        return b""
    start, stop = np.frombuffer(offsets, np.int64)[[cells.offset, cells.offset + len(cells)]]
    return content[start:stop].to_pybytes()
