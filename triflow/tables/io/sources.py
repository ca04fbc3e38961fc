"""The first step of reading: take a file's bytes once, and hand them to its format's reader.

Parquet has types, so it gives a data frame at once. Workbooks and CSV give a grid of text cells.
A pipe has no name to go by, so a format is also recognised by its first bytes.
"""

import io
import json
import lzma
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from pandas.io.common import get_handle, infer_compression

from triflow.files import FilePath
from triflow.tables import dtypes
from triflow.tables.io.cells import Grid
from triflow.tables.io.delimited import read_delimited
from triflow.tables.io.options import FileOptions
from triflow.tables.io.shape import index_names
from triflow.tables.io.workbooks import read_workbook
from triflow.tables.io.writing import PARQUET_SUFFIXES

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\3\4"
_ARCHIVE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    ImportError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)


def read_source(path: FilePath, options: FileOptions) -> pd.DataFrame | Grid:
    """A frame from a file that has types, and otherwise the cells. "-" is standard input."""
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    if suffix in PARQUET_SUFFIXES and file.is_dir():
        return _read_parquet(path, file)
    content = sys.stdin.buffer.read() if str(path) == "-" else file.read_bytes()
    if not content:
        raise ValueError(f"{path} has no rows")
    if suffix in PARQUET_SUFFIXES or content[:4] == content[-4:] == _PARQUET_MAGIC:
        return _read_parquet(path, pa.BufferReader(content))

    compression = infer_compression(file, "infer")
    if not compression and content.startswith(_GZIP_MAGIC):
        compression = "gzip"
    if suffix in _WORKBOOK_SUFFIXES or (not compression and content.startswith(_ZIP_MAGIC)):
        return read_workbook(path, content, options)
    content = _in_utf8(path, _unpacked(path, content, compression), options.encoding)
    return read_delimited(path, content, options)


def _unpacked(path: FilePath, content: bytes, compression: str | None) -> bytes:
    try:
        with get_handle(io.BytesIO(content), "rb", compression=compression, is_text=False) as file:
            return file.handle.read()
    except _ARCHIVE_ERRORS as error:
        raise ValueError(f"{path} cannot be unpacked as {compression}: {error}") from error


def _in_utf8(path: FilePath, content: bytes, encoding: str) -> bytes:
    """The text in UTF-8, without a byte order mark."""
    refusal = f"{path} is not {encoding} text; pass --encoding, such as cp1252 or utf-16"
    try:
        text = content.decode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding: {error}") from error
    except UnicodeError as error:
        raise ValueError(refusal) from error
    if "\0" in text[:2]:  # UTF-16 without its byte order mark is valid UTF-8.
        raise ValueError(refusal)
    return text.removeprefix("\ufeff").encode()


def _read_parquet(path: FilePath, source: Any) -> pd.DataFrame:
    """The file's columns in exact dtypes. An index that is not row numbers becomes columns."""
    try:
        table = pyarrow.parquet.read_table(source)
    except pa.ArrowException as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from error
    frame = _to_pandas(table)
    # pyarrow turns integers with missing values into floats, which would lose last digits.
    for name in frame.select_dtypes("floating").columns.intersection(table.column_names):
        if pa.types.is_integer(table[name].type):
            frame[name] = dtypes.from_arrow(table[name]).array
    if any(name is not None for name in frame.index.names):
        return frame.reset_index()
    are_row_numbers = frame.index.dtype.kind in "iu"
    names = index_names(frame.index.nlevels, frame.columns)
    return frame.reset_index(drop=are_row_numbers, names=names)


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    """The table as a frame. Decimals, and Arrow dtypes with parameters, keep an Arrow dtype."""
    arrow_types = set(filter(pa.types.is_decimal, table.schema.types))
    if metadata := table.schema.pandas_metadata:
        # pandas cannot parse its own names for such dtypes, as in "list<item: int>[pyarrow]".
        for column in metadata["columns"]:
            if column["numpy_type"].endswith((">[pyarrow]", ")[pyarrow]")):
                arrow_types.add(table[column["field_name"]].type)
                column["numpy_type"] = "object"
        table = table.replace_schema_metadata({"pandas": json.dumps(metadata)})
    return table.to_pandas(types_mapper={kind: pd.ArrowDtype(kind) for kind in arrow_types}.get)
