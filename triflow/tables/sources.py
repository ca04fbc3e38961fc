"""Read a file once, and let its format's library take it apart."""

import csv
import io
import itertools
import json
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow
import pyarrow.parquet
import python_calamine
from pandas.io.common import get_handle, infer_compression

from triflow.files import FilePath
from triflow.tables import dtypes
from triflow.tables.inference import MOST_COLUMNS
from triflow.tables.layout import Layout
from triflow.tables.writing import is_parquet

CURES = "for a title above the header pass --skip-rows, or check --separator, --decimal and quotes"
# Commas come last, since numbers and text are full of them.
_SEPARATORS = "\t;|,"
_SNIFFED_LINES = 200
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_BAD_ARCHIVE = (OSError, EOFError, ValueError, ImportError, zlib.error, lzma.LZMAError)


class Grid(NamedTuple):
    """Rows of text cells, after any that were to be skipped. A sheet has no separator."""

    rows: list[list[str]]
    separator: str | None


def read_source(path: FilePath, layout: Layout) -> pd.DataFrame | Grid:
    """A frame from a file that has types, and otherwise the cells. "-" is standard input."""
    if is_parquet(path) and Path(path).is_dir():
        return _read_parquet(path, path)
    content = sys.stdin.buffer.read() if str(path) == "-" else Path(path).expanduser().read_bytes()
    if not content:
        raise ValueError(f"{path} has no rows")
    # A pipe has no name to go by.
    if is_parquet(path) or content[:4] == content[-4:] == b"PAR1":
        return _read_parquet(path, pyarrow.BufferReader(content))
    compression = "gzip" if content[:2] == b"\x1f\x8b" else None
    compression = infer_compression(str(path), "infer") or compression
    if Path(path).suffix.lower() in _WORKBOOKS or (content[:4] == b"PK\3\4" and not compression):
        return _read_workbook(path, content, layout)
    return _read_text(path, _decode(path, content, compression, layout.encoding), layout)


def _read_parquet(path: FilePath, source: object) -> pd.DataFrame:
    try:
        table = pyarrow.parquet.read_table(source)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from error
    kept = {kind for kind in table.schema.types if pyarrow.types.is_decimal(kind)}
    if notes := table.schema.pandas_metadata:
        # pandas cannot parse the names that it gives to Arrow dtypes with parameters.
        for note in notes["columns"]:
            if re.search(r"[>)]\[pyarrow\]$", note["numpy_type"]):
                kept.add(table[note["field_name"]].type)
                note["numpy_type"] = "object"
        table = table.replace_schema_metadata({"pandas": json.dumps(notes)})
    frame = table.to_pandas(types_mapper={kind: pd.ArrowDtype(kind) for kind in kept}.get)
    for name, cells in frame.select_dtypes("floating").items():
        if name in table.column_names and pyarrow.types.is_integer(table[name].type):
            frame[name] = dtypes.from_arrow(table[name]).set_axis(cells.index)
    return frame.reset_index(drop=frame.index.names == [None])


def _read_workbook(path: FilePath, content: bytes, layout: Layout) -> Grid:
    try:
        sheets = pd.read_excel(
            io.BytesIO(content),
            layout.sheet,
            header=None,
            dtype=object,
            na_filter=False,
            engine="calamine",
        )
    except python_calamine.CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from error
    if layout.sheet is None:
        longest = max(map(len, sheets.values()))
        tables = [name for name, own in sheets.items() if len(own) >= min(longest, 10)]
        if len(tables) > 1 and longest:
            raise ValueError(f"{path} has tables on the sheets {tables}; choose one with --sheet")
        sheets = sheets[tables[0]]
    rows = sheets.to_numpy(object).tolist()[layout.skip_rows :]
    return Grid([_within_limit(path, [*map(str, row)]) for row in rows], None)


def _decode(path: FilePath, content: bytes, compression: str | None, encoding: str) -> str:
    try:
        with get_handle(io.BytesIO(content), "rb", compression=compression, is_text=False) as file:
            content = file.handle.read()
    except (*_BAD_ARCHIVE, zipfile.BadZipFile, tarfile.TarError) as error:
        raise ValueError(f"{path} cannot be unpacked as {compression}: {error}") from error
    try:
        written = content.decode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding: {error}") from error
    except UnicodeError:
        written = "\0"
    if "\0" in written[:10]:
        raise ValueError(
            f"{path} is not {encoding} text; pass --encoding, such as cp1252 or utf-16"
        )
    return written.removeprefix("\ufeff")


def _read_text(path: FilePath, written: str, layout: Layout) -> Grid:
    if re.match(r'\s*(?:\[\s*)?\{\s*"|\s*\[\s*\[', written):
        raise ValueError(f"{path} is JSON, which is not read; save it as CSV or Parquet")
    lines, separator = io.StringIO(written, newline="").readlines(), layout.separator
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)):
        lines[0], separator = "", separator or stated[1]
    lines = lines[layout.skip_rows :]
    separator = separator or _sniff(lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    limit = csv.field_size_limit(2**31 - 1)
    try:
        return Grid([_within_limit(path, row) for row in reader], separator)
    except csv.Error as error:
        line = reader.line_num + layout.skip_rows
        raise ValueError(
            f"{path} cannot be read as CSV in line {line}: {error}; {CURES}"
        ) from error
    finally:
        csv.field_size_limit(limit)


def _sniff(lines: list[str]) -> str:
    """The sniffer sees only the marks outside quotes, where long text cannot slow or mislead it."""
    sample = "".join(itertools.islice(filter(str.strip, lines), _SNIFFED_LINES))
    marks = re.sub(rf'"[^"]*"|[^{_SEPARATORS}\r\n]', "", sample)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff("\n".join(marks.splitlines()), _SEPARATORS).delimiter
    except csv.Error:
        return ","


def _within_limit(path: FilePath, row: list[str]) -> list[str]:
    if len(row) > MOST_COLUMNS and (count := sum(map(bool, row))) > MOST_COLUMNS:
        raise ValueError(f"{path} has {count:,} columns, and the limit is {MOST_COLUMNS:,}")
    return row
