"""Split CSV or TSV text into a grid of cells, for ``sources``.

Arrow splits the rows that have the usual number of cells, which is nearly all of them. Python's
slower csv module takes what Arrow cannot: rows of other lengths, and text with irregular quotes.
"""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Generator
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.csv

from triflow.files import FilePath
from triflow.tables.io.cells import TEXT, Grid, all_match, as_columns, check_width
from triflow.tables.io.options import SEPARATORS, FileOptions

CURES = "for a title above the header pass --skip-rows, or check --separator, --decimal and quotes"

# So many lines decide the separator and the usual number of cells. A title has far fewer lines.
_SNIFFED_LINES = 200
# Arrow splits text in blocks of bytes, and a row must fit into one.
_DEFAULT_BLOCK = 2**20
_LARGEST_BLOCK = 2**30
# A search for line ends is quicker in blocks that stay in the cache.
_CACHED_BLOCK = 2**18
_LINE_FEED, _RETURN = b"\n\r"


def read_delimited(path: FilePath, content: bytes, options: FileOptions) -> Grid:
    """The cells of UTF-8 text. Blank lines are left out, unless the file has a single column."""
    content, separator = _in_standard_form(path, content, options)
    width = _usual_width(path, content, separator)
    if width == 1:  # Python's csv module can end lines with \r\r\n, which is no blank line.
        content = content.replace(b"\r\r\n", b"\n")
    try:
        columns, row_lengths = _split(path, content, separator, width, _DEFAULT_BLOCK)
    except pa.ArrowInvalid:  # Some row may be longer than a block.
        one_block = min(len(content), _LARGEST_BLOCK)
        columns, row_lengths = _split(path, content, separator, width, one_block)
    count = len(row_lengths)
    indices = np.arange(count) if width == 1 else _row_indices(content, separator, count)
    return Grid(path, columns, indices + (1 + options.skip_rows), row_lengths, separator)


def _in_standard_form(path: FilePath, content: bytes, options: FileOptions) -> tuple[bytes, str]:
    """The rows to read, written so that Arrow splits them rightly, and their separator."""
    if re.match(rb'\s*(?:\[\s*)?\{\s*"|\s*\[\s*\[', content):
        raise ValueError(f"{path} is JSON, which is not read; save it as CSV or Parquet")
    separator = options.separator
    if excel_line := re.match(rb'(?i)"?sep=([ -~\t])"? *(?=[\r\n])', content):
        content = content[excel_line.end() :]
        separator = separator or excel_line[1].decode()
    if options.skip_rows:
        content = b"".join(content.splitlines(keepends=True)[options.skip_rows :])
    separator = separator or _sniff_separator(content)
    if separator.isascii() and _has_standard_quotes(content, separator):
        return content, separator

    new_separator = separator if separator.isascii() else "\t"  # Arrow takes a single byte.
    rewritten = io.StringIO()
    try:
        csv.writer(rewritten, delimiter=new_separator).writerows(_rows(content, separator))
    except csv.Error as error:
        line, cause = error.args
        raise ValueError(
            f"{path} cannot be read as CSV in line {line + options.skip_rows}: {cause}; {CURES}"
        ) from error
    return rewritten.getvalue().encode(), new_separator


def _lines(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _rows(content: bytes, separator: str) -> Generator[list[str], None, None]:
    """The rows as Python's csv module splits them. A ``csv.Error`` has ``(line, cause)``."""
    lines = _lines(content.replace(b"\0", b" "))  # Python 3.10 refuses NUL, which is only padding.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    previous_limit = csv.field_size_limit(_LARGEST_BLOCK)
    try:
        yield from reader
    except csv.Error as error:
        raise csv.Error(reader.line_num, error) from error
    finally:
        csv.field_size_limit(previous_limit)


def _sniff_separator(content: bytes) -> str:
    """The one of ``SEPARATORS`` that the first lines hold most regularly, or else a comma."""
    first_lines = itertools.islice(filter(str.strip, _lines(content)), _SNIFFED_LINES)
    # The sniffer sees only the marks outside quotes, so that long text cannot slow or mislead it.
    marks = re.sub(rf'"[^"]*"|[^"{SEPARATORS}\r\n]+|"', "", "".join(first_lines))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        return sniffer.sniff(re.sub("\r\n?", "\n", marks), SEPARATORS).delimiter
    except csv.Error:
        return ","


def _has_standard_quotes(content: bytes, separator: str) -> bool:
    """Whether each quoted cell begins and ends with its quotes. Arrow would misread any other."""
    if b'"' not in content:
        return True
    ends = rf"\x{ord(separator):02x}\r\n"
    cell = rf'(?:"(?:[^"]|"")*"| *(?:[^ "{ends}][^{ends}]*)?)'
    return all_match(pa.array([content], pa.large_binary()), f"(?:{cell}[{ends}])*{cell}")


def _usual_width(path: FilePath, content: bytes, separator: str) -> int:
    """The commonest number of cells in the first rows."""
    with closing(_rows(content, separator)) as rows:
        first_rows = list(itertools.islice(filter(None, rows), _SNIFFED_LINES))
    if not first_rows:
        raise ValueError(f"{path} has no rows")
    check_width(path, first_rows)
    return statistics.mode(map(len, first_rows))


def _split(
    path: FilePath, content: bytes, separator: str, width: int, block_size: int
) -> tuple[list[pa.Array], np.ndarray]:
    """The columns, and how many cells each row was written with. Most rows have ``width``."""
    odd_indices: list[int] = []
    odd_lines: list[str] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd_indices.append(row.number - 1)
        odd_lines.append(row.text)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        # Arrow numbers the rows only if it reads on one thread.
        pyarrow.csv.ReadOptions(
            column_names=_placeholder_names(width), use_threads=False, block_size=block_size
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=b'"' in content,
            ignore_empty_lines=width > 1,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(_placeholder_names(width), TEXT),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
            check_utf8=False,
        ),
    )
    row_lengths = np.full(table.num_rows + len(odd_indices), width)
    if odd_indices:
        odd_rows = list(_rows("\n".join(odd_lines).encode(), separator))
        row_lengths[odd_indices] = [len(row) for row in odd_rows]
        table = _with_rows(table, as_columns(path, odd_rows), odd_indices)

    # The blocks are joined for one column at a time, so that their memory is reused.
    columns = table.columns
    del table
    for index, blocks in enumerate(columns):
        columns[index] = blocks.combine_chunks()
    return columns, row_lengths


def _placeholder_names(width: int) -> list[str]:
    """Arrow needs a name for each column, before the header has been found."""
    return [f"{index}" for index in range(width)]


def _with_rows(table: pa.Table, new_columns: list[pa.Array], indices: list[int]) -> pa.Table:
    """The table with rows inserted so that they get these indices. Short rows get empty cells."""
    new_rows = pa.table(new_columns, _placeholder_names(len(new_columns)))
    joined = pa.concat_tables([table, new_rows], promote_options="default")
    other_indices = np.delete(np.arange(joined.num_rows), indices)
    return joined.take(np.argsort(np.r_[other_indices, indices], kind="stable"))


def _row_indices(content: bytes, separator: str, count: int) -> np.ndarray:
    """The index of each of the ``count`` rows if blank lines are counted too, for errors."""
    characters = np.frombuffer(content, np.uint8)
    before_last = characters[:-1]
    starts_by_block = [
        np.flatnonzero(before_last[block : block + _CACHED_BLOCK] == _LINE_FEED) + (block + 1)
        for block in range(0, before_last.size, _CACHED_BLOCK)
    ]
    first_characters = characters[np.concatenate([[0], *starts_by_block])]
    indices = np.flatnonzero((first_characters != _LINE_FEED) & (first_characters != _RETURN))
    if len(indices) == count:
        return indices
    # Lines and rows differ, as they do if a cell holds a line break.
    return np.flatnonzero([bool(row) for row in _rows(content, separator)])
