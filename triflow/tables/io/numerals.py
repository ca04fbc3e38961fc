"""Numbers written as text, with a decimal point or comma and marks between thousands."""

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow.tables.io.cells import all_match, as_mask, contains_any, first_values
from triflow.tables.io.layout import Layout
from triflow.tables.io.spellings import Spelling

_OTHER_MARK = {".": ",", ",": "."}
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
_LIKE_A_NUMBER = re.compile(r"(?i)[+\u2212-]?(?:[^a-z:/-]*(?:e.?\d+)?|inf(?:inity)?)")
_MOST_DIGITS = 15  # A number that has more may be a key, whose last digits matter.


class Numerals(NamedTuple):
    """A column's cells in Python's spelling, their values, and the marks that they had."""

    plain: pa.Array
    values: pd.Series
    decimal: str | None = None
    thousands: str | None = None

    def are_codes(self) -> bool:
        """Whether some cell would lose leading zeros, or perhaps last digits, as a number."""
        digits = self.plain
        if contains_any(digits, ".+-eEnN"):
            digits = digits.filter(pc.ascii_is_decimal(digits))
        lengths = pc.binary_length(digits)
        padded = pc.and_(pc.starts_with(digits, "0"), pc.greater(lengths, 1))
        return bool(padded.true_count or pc.greater(lengths, _MOST_DIGITS).true_count)


def read_numbers(
    columns: Mapping[Any, pa.Array],
    usual: Mapping[Any, Spelling],
    separator: str | None,
    layout: Layout,
) -> dict[Any, Numerals]:
    """Those of the columns that are numbers. A file has one decimal mark.

    The ``usual`` spelling of a column decides only if no cell of the file does.
    """
    stated = layout.decimal or _OTHER_MARK.get(layout.thousands or "")
    readings = {
        name: _readings(cells, stated or ".,", layout.thousands, usual[name].thousands)
        for name, cells in columns.items()
    }
    evident = {mark for by_mark in readings.values() if len(by_mark) == 1 for mark in by_mark}
    # Semicolons come from countries where 1.234 may be a whole number.
    doubtful = ",." if separator == ";" and not layout.separator else ","
    numbers = {}
    for name, by_mark in readings.items():
        mark = stated or ("," if evident == {","} else ".")
        if by_mark and not evident:
            mark = _settle(name, columns[name], doubtful, usual[name])
        if mark in by_mark:
            numbers[name] = by_mark[mark]
            if stated or (evident and (mark in doubtful or numbers[name].thousands)):
                numbers[name] = numbers[name]._replace(decimal=mark)
    return numbers


def _settle(name: Any, cells: pa.Array, doubtful: str, usual: Spelling) -> str:
    """The decimal mark of cells such as 1,234, which are numbers with either."""
    for mark in ",.":
        if not contains_any(cells, mark):
            continue
        if mark == usual.thousands or (mark == "." and mark in doubtful and usual.decimal == ","):
            return _OTHER_MARK[mark]
        if mark == usual.decimal or mark not in doubtful:
            return mark
        cell = cells[int(as_mask(pc.match_substring(cells, mark)).argmax())].as_py()
        raise ValueError(
            f"column {name!r} holds {cell!r}, which could have three decimals or be in "
            f"thousands; pass --decimal {mark!r} or --thousands {mark!r}"
        )
    return "."


def _readings(
    cells: pa.Array, marks: str, stated_thousands: str | None, usual_thousands: str | None
) -> dict[str, Numerals]:
    """The column with each of the decimal marks that make all its cells numbers."""
    if not all(map(_LIKE_A_NUMBER.fullmatch, first_values(cells))):
        return {}
    if contains_any(cells, "\u2212"):
        cells = pc.replace_substring(cells, "\u2212", "-")
    parse = functools.partial(_parse, stated_thousands=stated_thousands, usual=usual_thousands)
    # Arrow is slow to refuse a column in which most cells fail, so a few are tried first.
    likely = [mark for mark in marks if parse(cells[:100], mark)]
    if likely and not contains_any(cells, ".,"):
        numerals = parse(cells, ".")
        return dict.fromkeys(marks, numerals) if numerals else {}
    return {mark: numerals for mark in likely if (numerals := parse(cells, mark))}


def _parse(
    cells: pa.Array, decimal: str, stated_thousands: str | None, usual: str | None
) -> Numerals | None:
    """None unless all cells are numbers with this decimal mark."""
    candidates = f"{_OTHER_MARK[decimal]} '\u2019{stated_thousands or usual or ''}"
    groupers = [mark for mark in candidates if mark != decimal and contains_any(cells, mark)]
    plain = cells
    if groupers:
        marks = "".join(rf"\x{{{ord(mark):x}}}" for mark in groupers)
        first_group = r"\d+" if stated_thousands else r"[1-9]\d{0,2}"
        grouped = rf"[+-]?{first_group}(?:[{marks}]\d{{3}})+(?:[{decimal}]\d+)?"
        if not all_match(cells, f"[^{marks}]*|{grouped}"):
            return None
        for mark in groupers:
            plain = pc.replace_substring(plain, mark, "")
    if decimal == ",":
        plain = pc.replace_substring(plain, ",", ".")
    values = _values(plain)
    return None if values is None else Numerals(plain, values, None, next(iter(groupers), None))


def _values(plain: pa.Array) -> pd.Series | None:
    """Integers stay exact, in a nullable dtype if some are missing."""
    # Arrow would read 0x10 as an integer.
    if not contains_any(plain, ".eEnNxX"):
        signless = plain
        if contains_any(plain, "+"):
            signless = pc.replace_substring_regex(plain, r"^\+(\d)", r"\1")
        for storage in _NULLABLE:
            with contextlib.suppress(pa.ArrowInvalid):
                nullable = _NULLABLE.get if plain.null_count else None
                return signless.cast(storage).to_pandas(types_mapper=nullable)
        if all_match(signless, r"-?\d{1,38}"):
            whole = [np.nan if cell is None else int(cell) for cell in signless.to_pylist()]
            return pd.Series(whole, dtype=object)
    try:
        return plain.cast(pa.float64()).to_pandas()
    except pa.ArrowInvalid:
        return None
