"""Split CSV or TSV text into cells."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.csv

from triflow.files import FilePath
from triflow.tables.io.cells import TEXT, Grid, all_match, as_text
from triflow.tables.io.layout import SEPARATORS, Layout
from triflow.tables.schema.guessing import MOST_COLUMNS

CURES = "for a title above the header pass --skip-rows, or check --separator, --decimal and quotes"
_SNIFFED_LINES = 200
_CACHED_BYTES = 2**18


def read_delimited(path: FilePath, content: bytes, layout: Layout) -> Grid:
    """``content`` is UTF-8. Blank lines are left out, unless the file has a single column."""
    if re.match(rb'\s*(?:\[\s*)?\{\s*"|\s*\[\s*\[', content):
        raise ValueError(f"{path} is JSON, which is not read; save it as CSV or Parquet")
    separator = layout.separator
    if stated := re.match(rb'(?i)"?sep=([ -~\t])"? *(?=[\r\n])', content):
        content = content[stated.end() :]
        separator = separator or stated[1].decode()
    if layout.skip_rows:
        content = b"".join(content.splitlines(keepends=True)[layout.skip_rows :])
    separator = separator or _sniff(content)
    if not separator.isascii():  # Arrow takes a separator of one byte.
        content = _rewritten(path, content, separator, "\t", layout.skip_rows)
        separator = "\t"
    elif not _has_standard_quotes(content, separator):
        content = _rewritten(path, content, separator, separator, layout.skip_rows)

    width = _usual_width(path, content, separator)
    if width == 1:  # Python's csv module can end lines so on Windows, and they are not blank.
        content = content.replace(b"\r\r\n", b"\n")
    try:
        columns, other_rows = _split(content, separator, width)
    except pa.ArrowInvalid:  # A row is longer than a block.
        columns, other_rows = _split(content, separator, width, min(len(content), 2**30))
    row_lengths = np.full(len(columns[0]) + len(other_rows), width)
    row_lengths[list(other_rows)] = [len(row) for row in other_rows.values()]
    if other_rows:
        columns = _with_rows(path, columns, other_rows)
    count = len(row_lengths)
    places = np.arange(count) if width == 1 else _places_of_rows(content, separator, count)
    return Grid(columns, places + 1 + layout.skip_rows, row_lengths, separator)


def check_width(path: FilePath, row: list[str]) -> None:
    if len(row) > MOST_COLUMNS and (count := sum(map(bool, row))) > MOST_COLUMNS:
        raise ValueError(f"{path} has {count:,} columns, and the limit is {MOST_COLUMNS:,}")


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _rows(content: bytes, separator: str) -> Iterator[list[str]]:
    """The rows one by one, which is too slow for all of a large file."""
    # Python 3.10 refuses NUL, which is only padding.
    lines = _lines(content.replace(b"\0", b" "))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield from reader
    except csv.Error as error:
        raise csv.Error(reader.line_num, error) from error
    finally:
        csv.field_size_limit(limit)


def _sniff(content: bytes) -> str:
    """The sniffer sees only the marks outside quotes, where long text cannot slow or mislead it."""
    sample = "".join(itertools.islice(filter(str.strip, _lines(content)), _SNIFFED_LINES))
    marks = re.sub(rf'"[^"]*"|[^"{SEPARATORS}\r\n]+|"', "", sample)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        return sniffer.sniff("\n".join(marks.splitlines()), SEPARATORS).delimiter
    except csv.Error:
        return ","


def _has_standard_quotes(content: bytes, separator: str) -> bool:
    """Whether each quoted cell begins and ends with its quotes. Arrow would misread any other."""
    if b'"' not in content:
        return True
    ends = rf"\x{ord(separator):02x}\r\n"
    cell = rf'(?:"(?:[^"]|"")*"| *(?:[^ "{ends}][^{ends}]*)?)'
    return all_match(pa.array([content], pa.large_binary()), f"(?:{cell}[{ends}])*{cell}")


def _rewritten(path: FilePath, content: bytes, old: str, new: str, skipped_rows: int) -> bytes:
    """The same rows with the ``new`` separator, and with no spaces before their quotes."""
    text = io.StringIO()
    try:
        csv.writer(text, delimiter=new).writerows(_rows(content, old))
    except csv.Error as error:
        line, cause = error.args
        raise ValueError(
            f"{path} cannot be read as CSV in line {line + skipped_rows}: {cause}; {CURES}"
        ) from error
    return text.getvalue().encode()


def _usual_width(path: FilePath, content: bytes, separator: str) -> int:
    with closing(_rows(content, separator)) as rows:  # type: ignore[type-var]
        first_rows = list(itertools.islice(filter(None, rows), _SNIFFED_LINES))
    if not first_rows:
        raise ValueError(f"{path} has no rows")
    for row in first_rows:
        check_width(path, row)
    return statistics.mode(map(len, first_rows))


def _split(
    content: bytes, separator: str, width: int, block_size: int = 2**20
) -> tuple[list[pa.Array], dict[int, list[str]]]:
    """The columns of the rows that have ``width`` cells, and the other rows by their places."""
    other_lines: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        other_lines[row.number - 1] = row.text
        return "skip"

    names = [str(place) for place in range(width)]
    columns = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        # Rows have numbers only on one thread.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=block_size),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=b'"' in content,
            ignore_empty_lines=width > 1,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, TEXT),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
            check_utf8=False,
        ),
    ).columns
    for place, blocks in enumerate(columns):  # One at a time, so that memory is reused.
        columns[place] = blocks.combine_chunks()
    other_rows = _rows("\n".join(other_lines.values()).encode(), separator)
    return columns, dict(zip(other_lines, other_rows, strict=True))


def _with_rows(
    path: FilePath, columns: list[pa.Array], other_rows: dict[int, list[str]]
) -> list[pa.Array]:
    """The columns with these rows back in their places. Short rows get empty cells."""
    for row in other_rows.values():
        check_width(path, row)
    count = len(columns[0])
    usual_places = np.delete(np.arange(count + len(other_rows)), list(other_rows))
    order = np.argsort(np.r_[usual_places, list(other_rows)], kind="stable")
    added = [
        as_text(cell or None for cell in cells)
        for cells in itertools.zip_longest(*other_rows.values())
    ]
    return [
        pa.concat_arrays(
            [
                pa.nulls(count, TEXT) if usual is None else usual,
                pa.nulls(len(other_rows), TEXT) if other is None else other,
            ]
        ).take(order)
        for usual, other in itertools.zip_longest(columns, added)
    ]


def _places_of_rows(content: bytes, separator: str, count: int) -> np.ndarray:
    """Where the ``count`` rows are among the rows and the blank lines, for messages."""
    characters = np.frombuffer(content, np.uint8)
    ends = [
        block + np.flatnonzero(characters[block : block + _CACHED_BYTES] == ord("\n"))
        for block in range(0, len(characters), _CACHED_BYTES)
    ]
    starts = np.concatenate([[-1], *ends]) + 1
    first_characters = characters[starts[starts < len(characters)]]
    places = np.flatnonzero((first_characters != ord("\n")) & (first_characters != ord("\r")))
    if len(places) == count:
        return places
    # Some rows have several lines.
    return np.flatnonzero([bool(row) for row in _rows(content, separator)])
