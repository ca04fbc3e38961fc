"""Read numbers that are written with a decimal point or comma, and marks between thousands.

``conversion`` calls this once for all columns, because a file has one decimal mark: a column that
can only be read with the comma settles what 1,234 means in another.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow.tables.io.cells import TextColumn, all_match, contains_any, first_filled
from triflow.tables.io.options import FileOptions

_OTHER_MARK = {".": ",", ",": "."}
_NULLABLE_DTYPES = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
# A float holds no more digits for certain. A longer number may be a key, whose last ones matter.
_MOST_DIGITS = 15


class Numerals(NamedTuple):
    """A column that was read as numbers.

    Attributes:
        plain: Its cells in Python's spelling.
        values: The numbers.
        decimal: Its decimal mark, if that is worth remembering for a later file.
        thousands: The mark between its thousands, if it has one.
    """

    plain: pa.Array
    values: pd.Series
    decimal: str | None = None
    thousands: str | None = None

    def are_codes(self) -> bool:
        """Whether these are codes: as a number, 007 loses its zeros and a long key its end."""
        digits = self.plain
        if contains_any(digits, ".+-eEnN"):
            digits = digits.filter(pc.ascii_is_decimal(digits))
        lengths = pc.binary_length(digits)
        is_padded = pc.and_(pc.starts_with(digits, "0"), pc.greater(lengths, 1))
        return pc.or_(is_padded, pc.greater(lengths, _MOST_DIGITS)).true_count > 0


def read_numbers(
    columns: Sequence[TextColumn], separator: str | None, options: FileOptions
) -> dict[Any, Numerals]:
    """Those of the columns that are numbers, by name.

    The decimal mark is the one in the options. Without that, a column that can be read with only
    one mark, as 1,5 can, settles it for the file. If there is no such column, each column's hint
    decides.
    """
    stated_mark = options.decimal or _OTHER_MARK.get(options.thousands or "")
    readings = [_readings(column, stated_mark or ".,", options.thousands) for column in columns]
    evident_marks = {mark for by_mark in readings if len(by_mark) == 1 for mark in by_mark}
    # 1,234 is always ambiguous. So is 1.234 in a file with semicolons, since those come from
    # countries that group thousands with a point.
    doubtful_marks = ",." if separator == ";" and not options.separator else ","
    mark = stated_mark or ("," if evident_marks == {","} else ".")

    numbers = {}
    for column, by_mark in zip(columns, readings, strict=True):
        if by_mark and not evident_marks:
            numbers[column.name] = by_mark[_settle_mark(column, doubtful_marks)]
        elif numerals := by_mark.get(mark):
            is_worth_remembering = stated_mark or mark in doubtful_marks or numerals.thousands
            numbers[column.name] = numerals._replace(decimal=mark if is_worth_remembering else None)
    return numbers


def _settle_mark(column: TextColumn, doubtful_marks: str) -> str:
    """The decimal mark of cells such as 1,234, which are numbers with either mark.

    The hint decides, from an earlier file. If it does not, one of ``doubtful_marks`` in the cells
    is an error.
    """
    name, cells, hint = column
    mark = "," if contains_any(cells, ",") else "."
    is_doubtful = mark in doubtful_marks and contains_any(cells, mark)
    if mark == hint.thousands or (is_doubtful and (mark, hint.decimal) == (".", ",")):
        return _OTHER_MARK[mark]
    if not is_doubtful or mark == hint.decimal:
        return mark
    example = cells.filter(pc.match_substring(cells, mark))[0].as_py()
    raise ValueError(
        f"column {name!r} holds {example!r}, which could have three decimals or be in "
        f"thousands; pass --decimal {mark!r} or --thousands {mark!r}"
    )


def _readings(column: TextColumn, marks: str, stated_thousands: str | None) -> dict[str, Numerals]:
    """The column as read with each of the decimal marks that make all its cells numbers."""

    def parse(cells: pa.Array, decimal: str) -> Numerals | None:
        return _parse(cells, decimal, stated_thousands, column.hint.thousands)

    cells = column.cells
    trial = first_filled(cells)
    likely_marks = [mark for mark in marks if parse(trial, mark)]
    if likely_marks and not contains_any(cells, ".,"):  # Then one reading serves for all marks.
        numerals = parse(cells, ".")
        return dict.fromkeys(marks, numerals) if numerals else {}
    return {mark: numerals for mark in likely_marks if (numerals := parse(cells, mark))}


def _parse(
    cells: pa.Array, decimal: str, stated_thousands: str | None, hinted_thousands: str | None
) -> Numerals | None:
    """The cells as numbers with this decimal mark, or None if some cell is no such number."""
    if contains_any(cells, "\u2212"):
        cells = pc.replace_substring(cells, "\u2212", "-")
    candidates = f"{_OTHER_MARK[decimal]} '\u2019{stated_thousands or hinted_thousands or ''}"
    group_marks = [mark for mark in candidates if mark != decimal and contains_any(cells, mark)]
    if group_marks:
        any_mark = "".join(rf"\x{{{ord(mark):x}}}" for mark in group_marks)
        first_group = r"\d+" if stated_thousands else r"[1-9]\d{0,2}"
        grouped = rf"[+-]?{first_group}(?:[{any_mark}]\d{{3}})+(?:[{decimal}]\d+)?"
        if not all_match(cells, f"[^{any_mark}]*|{grouped}"):
            return None
        for mark in group_marks:
            cells = pc.replace_substring(cells, mark, "")
    if decimal == ",":
        cells = pc.replace_substring(cells, ",", ".")
    try:
        return Numerals(cells, _values(cells), thousands=next(iter(group_marks), None))
    except pa.ArrowInvalid:
        return None


def _values(plain: pa.Array) -> pd.Series:
    """The numbers of cells in Python's spelling. Integers stay exact, even beside missing values.

    Raises:
        pyarrow.ArrowInvalid: If some cell is no number.
    """
    # The x is here because Arrow would read 0x10 as an integer.
    if not contains_any(plain, ".eEnNxX"):
        if contains_any(plain, "+"):
            plain = pc.replace_substring_regex(plain, r"^\+(\d)", r"\1")
        types_mapper = _NULLABLE_DTYPES.get if plain.null_count else None
        for integer_type in _NULLABLE_DTYPES:
            with contextlib.suppress(pa.ArrowInvalid):
                return plain.cast(integer_type).to_pandas(types_mapper=types_mapper)
        if all_match(plain, r"-?\d{1,38}"):  # These integers are too long for 64 bits.
            integers = [np.nan if cell is None else int(cell) for cell in plain.to_pylist()]
            return pd.Series(integers, dtype=object)
    return plain.cast("float64").to_pandas()
