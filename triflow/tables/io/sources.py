"""Read a file once, and let its format's library take it apart."""

import io
import json
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.parquet
from pandas.io.common import get_handle, infer_compression

from triflow.files import FilePath
from triflow.tables.io.cells import Grid
from triflow.tables.io.delimited import read_delimited
from triflow.tables.io.layout import Layout
from triflow.tables.io.shape import index_names
from triflow.tables.io.workbooks import read_workbook
from triflow.tables.io.writing import is_parquet
from triflow.tables.schema import dtypes

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_BAD_ARCHIVE = (OSError, EOFError, ValueError, ImportError, zlib.error, lzma.LZMAError)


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
        return read_workbook(path, content, layout)
    content = _decode(path, content, compression, layout.encoding).encode()
    return read_delimited(path, content, layout)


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
    if any(name is not None for name in frame.index.names):
        return frame.reset_index()
    if frame.index.dtype.kind in "iu":  # These are row numbers.
        return frame.reset_index(drop=True)
    return frame.reset_index(names=index_names(frame.index.nlevels, frame.columns))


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
    if "\0" in written[:2]:  # UTF-16 without its byte order mark is valid UTF-8.
        raise ValueError(
            f"{path} is not {encoding} text; pass --encoding, such as cp1252 or utf-16"
        )
    return written.removeprefix("\ufeff")
