"""Columns of text cells as Arrow arrays, in which null is an empty cell."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()
# Fixed-width exports pad with NUL, and DOS programs end a file with Ctrl-Z.
_ASCII_PADDING = " \t\n\r\v\f\0\x1a"
_AS_SPACES = str.maketrans("\xa0\u2007\u2009\u202f", " " * 4)


class Grid(NamedTuple):
    """A file's cells as they are written, with any title and the header.

    Attributes:
        columns: The cells. One that was written as two quotes is empty text, and not null.
        row_numbers: What a spreadsheet would show beside each row.
        row_lengths: How many cells each row was written with.
        separator: None for a workbook.
    """

    columns: list[pa.Array]
    row_numbers: np.ndarray
    row_lengths: np.ndarray
    separator: str | None


@contextmanager
def plain_allocation() -> Iterator[None]:
    """Let Arrow use the system's allocator. Its usual one makes a first read twice as slow."""
    usual = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(usual)


def as_text(cells: Iterable[str | None]) -> pa.Array:
    return pa.array(list(cells), TEXT)


def as_mask(flags: pa.Array) -> np.ndarray:
    """Arrow's booleans as numpy's, with False for null."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def is_filled(cells: pa.Array) -> np.ndarray:
    return as_mask(cells.is_valid()) if cells.null_count else np.ones(len(cells), dtype=bool)


def emptied(cells: pa.Array, where: pa.Array) -> pa.Array:
    """The cells, with null wherever ``where`` is true."""
    if not where.true_count:
        return cells
    # Unlike if_else, take leaves no text behind the nulls, where contains_any would find it.
    return cells.take(pa.array(np.arange(len(cells)), mask=as_mask(where)))


def contains_any(cells: pa.Array, characters: str) -> bool:
    """Whether some cell holds one of the characters. It is far quicker than a pass over them."""
    content = _content(cells)
    # The search for a single byte is the quick one.
    return any(code[0] in content and code in content for code in map(str.encode, characters))


def all_match(cells: pa.Array, pattern: str) -> bool:
    """Whether each cell that is not empty is this pattern, in the syntax of RE2."""
    return not pc.match_substring_regex(cells, f"^(?:{pattern})$").false_count


def first_values(cells: pa.Array, count: int = 20) -> list[str]:
    """A few cells that are not empty, which can rule a type out before a whole column is parsed."""
    filled = cells.drop_null() if cells[:count].null_count == len(cells[:count]) else cells
    return filled[:count].drop_null().to_pylist()


def some_of(cells: pa.Array, count: int) -> pa.Array:
    """At most ``count`` cells from all over the column, and the same ones each time."""
    if len(cells) <= count:
        return cells
    return cells.take(np.random.default_rng(0).integers(len(cells), size=count))


def map_distinct(cells: pa.Array, change: Callable[[str], str]) -> pa.Array:
    """The changed cells, at the cost of one call for each distinct one."""
    encoded = cells.dictionary_encode()
    return as_text(map(change, encoded.dictionary.to_pylist())).take(encoded.indices)


def tidy(cell: str) -> str:
    """The cell with composed letters, plain spaces and no padding."""
    composed = unicodedata.normalize("NFC", cell.translate(_AS_SPACES))
    return composed.strip().strip(_ASCII_PADDING)


def tidied(cells: pa.Array) -> pa.Array:
    """What ``tidy`` gives for each cell, and null where that is nothing."""
    content = _content(cells)
    if not content.isascii() and _has_odd_unicode(content.decode()):
        cells = map_distinct(cells, tidy)
    elif np.frombuffer(content, np.uint8).min(initial=255) <= ord(" "):
        cells = pc.ascii_trim(cells, _ASCII_PADDING)
    return emptied(cells, pc.equal(pc.binary_length(cells), 0))


def _has_odd_unicode(text: str) -> bool:
    spaces = "\x85\xa0\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
    return any(space in text for space in spaces) or not unicodedata.is_normalized("NFC", text)


def _content(cells: pa.Array) -> bytes:
    """The UTF-8 of all cells in a row, as Arrow stores it."""
    _, offsets, content = cells.buffers()
    if content is None or not len(cells):
        return b""
    start, stop = np.frombuffer(offsets, np.int64)[[cells.offset, cells.offset + len(cells)]]
    return content[start:stop].to_pybytes()
