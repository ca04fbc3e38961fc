"""Write rows to CSV or Parquet as they come."""

import gzip
import re
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from triflow.files import FilePath, replacing

# What a spreadsheet would run: a sign or an at sign first, unless it is a number or stands alone.
_FORMULA = re.compile(r"(?![+-][\d.]+(?:[eE][+-]?\d+)?$)\s*[=+\-@].", re.DOTALL)


def is_parquet(path: FilePath) -> bool:
    return Path(path).suffix.lower() in (".parquet", ".pq")


def escape(cell: Any) -> Any:
    """Text that a spreadsheet would run gets an apostrophe in front."""
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def write_table(
    path: FilePath | None, chunks: Iterable[pd.DataFrame], verbatim: bool = False
) -> None:
    """Write the file whole or not at all. None is standard output, as CSV."""
    with ExitStack() as stack:
        file: Any = sys.stdout.buffer if path is None else stack.enter_context(replacing(path))
        if path is not None and is_parquet(path):
            return _write_parquet(file, chunks)
        if path is not None and Path(path).suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        for place, chunk in enumerate(chunks):
            rows = chunk if verbatim else _escaped(chunk)
            file.write(rows.to_csv(index=False, header=not place, lineterminator="\n").encode())
        file.flush()


def _escaped(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.copy()
    for name, cells in frame.items():
        if cells.dtype.kind in "OU" and any(escape(cell) is not cell for cell in cells.unique()):
            frame[name] = cells.astype(object).map(escape)
    return frame.rename(columns=escape)


def _write_parquet(file: IO[bytes], chunks: Iterable[pd.DataFrame]) -> None:
    with ExitStack() as stack:
        writer = None
        for chunk in chunks:
            table = pyarrow.Table.from_pandas(chunk, writer and writer.schema, preserve_index=False)
            if writer is None:  # a column of text may be all missing in the first chunk
                fields = [
                    f.with_type(pyarrow.string()) if f.type == pyarrow.null() else f
                    for f in table.schema
                ]
                schema = pyarrow.schema(fields, table.schema.metadata)
                writer = stack.enter_context(pyarrow.parquet.ParquetWriter(file, schema))
            writer.write_table(table.cast(writer.schema))
