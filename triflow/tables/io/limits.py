"""Read cells such as "<0.5" or "≥90", which give a *limit* in place of a value.

Such a cell is a censored value if its column is a measurement, and a label if the column is a list
of classes, as 0, 1, 2, ">2" is. ``conversion`` leaves a file's censored values in their column as
text in Python's spelling. ``schema/inexact.py`` turns that text into ranges, in any frame.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow.tables.io.cells import TEXT, contains_any

# Each way to write a comparison, and its plain spelling. A pattern tries the longer ones first.
_SIGNS = {
    **dict.fromkeys(["<=", "=<", "≤", "⩽", "≦"], "<="),
    **dict.fromkeys([">=", "=>", "≥", "⩾", "≧"], ">="),
    **dict.fromkeys(["<", "\uff1c"], "<"),
    **dict.fromkeys([">", "\uff1e"], ">"),
}
SIGN = "|".join(_SIGNS)
_SIGN_CHARACTERS = "".join(_SIGNS).replace("=", "")
_SIGNED = rf"(?s)^(?P<sign>{SIGN}|) *(?P<number>.*)$"
_LIMIT = re.compile(rf"\s*({SIGN})\s*([+\u2212-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?)\s*")
_MAY_BE_THOUSANDS = re.compile(r"[+\u2212-]?[1-9]\d{0,2},\d{3}")

# A list of classes has at most so many numbers, and as many limits.
_MOST_CLASSES = 10
# The share of the cells whose value is seen once estimates how often the next value will be new
# (Good, 1953). Above this share, no list of classes would cover new rows.
_MOST_UNSEEN = 0.3


def as_range(cell: Any) -> tuple[float, float] | None:
    """Give the least and the greatest float that a limit allows, or None for any other cell.

    A decimal comma is understood where it cannot be a mark between thousands.

    Examples:
        >>> as_range("≥ 1,5"), as_range("<1"), as_range("<=50K")
        ((1.5, inf), (-inf, 0.9999999999999999), None)
    """
    match = _LIMIT.fullmatch(cell) if isinstance(cell, str) else None
    if not match or _MAY_BE_THOUSANDS.fullmatch(match[2]):
        return None
    sign = _SIGNS[match[1]]
    limit = float(match[2].replace(",", ".").replace("\u2212", "-"))
    open_end = -math.inf if "<" in sign else math.inf
    if "=" not in sign:
        limit = math.nextafter(limit, open_end)
    return (open_end, limit) if "<" in sign else (limit, open_end)


def is_measurement(counts: Mapping[Any, int]) -> bool:
    """Say whether distinct numbers and limits, with their counts of rows, measure something.

    The alternative is that they name classes. Those are few and recur, whereas a measurement keeps
    giving new values.

    Examples:
        >>> is_measurement({"<0.5": 40, 0.7: 1, 1.9: 2, 4.4: 1})
        True
        >>> is_measurement({0: 9, 1: 20, 2: 11, ">2": 4})
        False
    """
    of_numbers = [count for cell, count in counts.items() if not as_range(cell)]
    are_many = max(len(of_numbers), len(counts) - len(of_numbers)) > _MOST_CLASSES
    return are_many or of_numbers.count(1) > _MOST_UNSEEN * sum(of_numbers)


def split_signs(cells: pa.Array, is_workbook: bool) -> tuple[pa.Array | None, pa.Array]:
    """Split a file's cells into their signs, which are None if no cell has one, and the rest."""
    if not contains_any(cells, _SIGN_CHARACTERS):
        return None, cells
    signs, numbers = (field.cast(TEXT) for field in pc.extract_regex(cells, _SIGNED).flatten())
    if is_workbook:
        # A workbook's numbers always come with a point, but its limits are text as it was typed.
        has_comma = pc.and_not(
            pc.not_equal(signs, ""), pc.match_substring_regex(numbers, r"^.?[1-9]\d{0,2},\d{3}\b")
        )
        numbers = pc.if_else(has_comma, pc.replace_substring(numbers, ",", "."), numbers)
    return signs, numbers


def with_signs(signs: pa.Array, plain: pa.Array, values: pd.Series) -> pd.Series:
    """Give the values as objects, with text such as "<=0.5" for those that had a sign.

    ``plain`` has the values in Python's spelling.
    """
    plain_signs = signs.to_pandas().map(_SIGNS).dropna()
    digits = plain.take(plain_signs.index.to_numpy()).to_pylist()
    cells = values.astype(object).where(values.notna(), math.nan)
    cells[plain_signs.index] = [*map(str.__add__, plain_signs, digits)]
    return cells
