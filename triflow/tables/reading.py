"""Read a table from a file, and give its columns their types."""

import datetime
import math
import re
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pandas as pd

from triflow import checks
from triflow.files import FilePath
from triflow.tables import dates, text
from triflow.tables.identifiers import identifies
from triflow.tables.kinds import Category, Kind, Number, Time, as_kind, how_to_declare
from triflow.tables.layout import Layout
from triflow.tables.shape import cells_under_header, check_no_total
from triflow.tables.sources import read_source
from triflow.tables.writing import unescape

# Beside numbers or dates these mean missing. In a column of words they are words.
_NO_VALUE = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>")
_OTHER_MARK = {".": ",", ",": "."}


@checks.takes_options_of(Layout)
def read_table(
    path: FilePath, kinds: Mapping[Any, Kind | str] | None = None, **layout: Any
) -> pd.DataFrame:
    """A CSV file, a workbook or a Parquet file, with numbers, dates and booleans typed.

    Args:
        path: The file or pipe; "-" is standard input. A CSV file may be compressed.
        kinds: As for ``fit_table``. A column declared a category stays text.
        **layout: For a file that is ambiguous: ``separator``, ``decimal``, ``thousands``,
            ``encoding``, ``sheet``, ``skip_rows``, ``skip_after_header``, ``missing`` (words for a
            missing cell), ``date_format`` and ``last_year``.
    """
    return read_columns(path, kinds or {}, Layout(**layout))


def read_columns(
    path: FilePath, kinds: Mapping[Any, Kind | str], options: Layout, only: Set[str] | None = None
) -> pd.DataFrame:
    """The same, with types for ``only`` these columns. The others keep their text."""
    declared = {name: as_kind(kind, name) for name, kind in kinds.items()}
    source = read_source(path, options)
    if isinstance(source, pd.DataFrame):
        return source
    cells = cells_under_header(path, source, options)
    typed = [name for name in cells if declared.get(name, True) and (only is None or name in only)]
    values = {name: _values_of(cells[name]) for name in typed}
    undecided = [n for n in typed if not isinstance(declared.get(n), Category | Time)]
    numbers = _read_numbers({name: values[name] for name in undecided}, source.separator, options)
    frame = pd.DataFrame(
        {
            name: _convert(name, own, values[name], numbers.get(name), declared.get(name), options)
            if name in typed
            else own
            for name, own in cells.items()
        }
    )
    check_no_total(path, frame)
    return frame


def _values_of(cells: pd.Series) -> pd.Series:
    """The distinct cells that are no word for missing, indexed by themselves."""
    words = cells.dropna().unique()
    distinct = pd.Series(words, words, dtype=object)
    return distinct[~distinct.str.lower().isin(_NO_VALUE)]


def _read_numbers(
    columns: dict[Any, pd.Series], separator: str | None, layout: Layout
) -> dict[Any, pd.Series]:
    """The columns that are numbers, in Python's spelling. A file has one decimal mark."""
    stated = layout.decimal or _OTHER_MARK.get(layout.thousands or "")
    readings = {
        name: {
            mark: plain
            for mark in ([stated] if stated else ".,")
            if (plain := _as_plain(values, mark, layout.thousands)) is not None
        }
        for name, values in columns.items()
    }
    evident = {mark for own in readings.values() if len(own) == 1 for mark in own}
    mark = stated or ("," if evident == {","} else ".")
    for name, own in readings.items():
        # Semicolons come from countries where 1.234 may be a whole number.
        doubtful = "[.,]" if separator == ";" and not layout.separator else ","
        if len(own) == 2 and not evident:
            for cell in columns[name][columns[name].str.contains(doubtful)][:1]:
                used = "," if "," in cell else "."
                raise ValueError(
                    f"column {name!r} holds {cell!r}, which could have three decimals or be in "
                    f"thousands; pass --decimal {used!r} or --thousands {used!r}"
                )
    return {name: own[mark] for name, own in readings.items() if mark in own}


def _as_plain(values: pd.Series, decimal: str, thousands: str | None) -> pd.Series | None:
    """None unless all values are numbers with this decimal mark."""
    if len(values) > 50 and _as_plain(values[:50], decimal, thousands) is None:
        return None
    plain = values.str.replace("\u2212", "-")
    if thousands:
        plain = plain.str.replace(
            rf"(?<=\d){re.escape(thousands)}(?=\d{{3}}(?!\d))", "", regex=True
        )
    group = f"[{_OTHER_MARK[decimal]} '\u2019]"
    grouped = text.matches(plain, rf"[+-]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:[{decimal}]\d+)?")
    plain = plain.mask(grouped, plain[grouped].str.replace(group, "", regex=True))
    if decimal == ",":  # a point is then no part of a number
        plain = plain.str.translate(str.maketrans(",.", ".,"))
    return plain if text.is_number(plain).all() else None


def _convert(
    name: Any,
    cells: pd.Series,
    values: pd.Series,
    numbers: pd.Series | None,
    kind: Kind | None,
    layout: Layout,
) -> pd.Series:
    """The column as numbers, dates or booleans if all its values are, and otherwise as text."""
    if not isinstance(kind, Category):
        if values.empty:
            return pd.Series(math.nan, cells.index)
        present = cells[cells.isin(values)]
        if numbers is not None and (kind or not text.is_code(numbers).any()):
            return _spread(_typed_numbers(numbers), cells)
        if isinstance(kind, Number):
            raise ValueError(
                text.explain(name, present, values[~text.is_number(values)], "numbers")
            )
        form = getattr(kind, "format", None)
        if not form and layout.date_format and dates.reads(values, layout.date_format):
            form = layout.date_format
        if kind or form or (dates.is_date(values[:50]).all() and dates.is_date(values).all()):
            last_year = getattr(kind, "last_year", None) or layout.last_year
            return _spread(_typed_times(name, values, form, last_year), cells)
        truth = values.str.lower().map({"true": True, "false": False})
        if truth.notna().all():
            return _spread(truth.astype("boolean"), cells)
        if numbers is None and text.is_number(values).all():
            raise ValueError(
                f"column {name!r} holds {values[values.str.contains('[.]')].iloc[0]!r}, with a "
                f"point; leave out --decimal, or pass {how_to_declare(name, 'category')}"
            )
        if not identifies(name, present):
            text.check_not_numbers(name, present)
    words = cells.dropna().unique()
    return _spread(pd.Series(words, words, dtype=object).map(unescape), cells)


def _spread(typed: pd.Series, cells: pd.Series) -> pd.Series:
    """Each cell's typed value, in a numpy dtype if no hole needs a nullable one."""
    column = typed.reindex(cells).set_axis(cells.index)
    nullable = column.dtype.kind in "iub" and column.notna().all()
    return column.astype(column.dtype.numpy_dtype) if nullable else column


def _typed_numbers(plain: pd.Series) -> pd.Series:
    if not text.matches(plain, r"[+-]?\d{1,38}").all():
        return plain.astype(float)
    whole = [int(value) for value in plain]
    fitting = [own for own in ("Int64", "UInt64") if _fits(whole, np.iinfo(own.lower()))]
    return pd.Series(whole, plain.index, dtype=[*fitting, object][0])


def _fits(whole: list[int], storage: np.iinfo) -> bool:
    return storage.min <= min(whole) and max(whole) <= storage.max


def _typed_times(
    name: Any, values: pd.Series, form: str | None, last_year: int | None
) -> pd.Series:
    wall, offsets, form, _ = dates.parse(name, values, form, last_year)
    times = pd.Series(wall, values.index)
    if dates.is_clock(form):
        return times.dt.time
    if np.isnan(offsets).all():
        return times
    if np.isnan(offsets).any():
        raise ValueError(
            f"column {name!r} has times with a zone and times without, such as "
            f"{values[np.isnan(offsets)].iloc[0]!r}; give all one"
        )
    parts = [
        own.dt.tz_localize(datetime.timezone(datetime.timedelta(seconds=offset)))
        for offset, own in times.groupby(offsets)
    ]
    return pd.concat(parts)
