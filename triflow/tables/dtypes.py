"""Convert between the dtypes that a user's frame may have and the plain ones that are modelled.

Polars and Arrow frames come in as pandas frames with Arrow dtypes (``takes_frames``). The rest of
``tables`` works on ``plain`` columns, and samples get their Arrow types back through ``as_arrow``.
"""

import base64
import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from triflow.observed import Observed
from triflow.tables.kinds import how_to_declare

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def takes_frames(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let a function take Polars and Arrow frames. It gets them as pandas frames."""

    @functools.wraps(function)
    def converting(*arguments: Any, **options: Any) -> _Result:
        options = {name: _in_pandas(value) for name, value in options.items()}
        return function(*map(_in_pandas, arguments), **options)

    return converting


def _in_pandas(value: Any) -> Any:
    value_type = type(value)
    if value_type is tuple:  # Validation rows come in a pair with their context.
        return tuple(map(_in_pandas, value))
    if value_type is Observed:
        return Observed(*map(_in_pandas, (value.x, value.low, value.high, value.noise)))
    is_frame = hasattr(value_type, "__arrow_c_stream__") and hasattr(value_type, "columns")
    if not is_frame or isinstance(value, pd.DataFrame):
        return value
    table = pa.table(value)
    schema = pa.schema([field.with_type(_without_views(field.type)) for field in table.schema])
    return table.cast(schema).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)


def _without_views(arrow_type: pa.DataType) -> pa.DataType:
    """Replace string views, in which Polars gives its text, since pandas cannot work on them."""
    if pa.types.is_dictionary(arrow_type):
        return pa.dictionary(pa.int32(), _without_views(arrow_type.value_type), arrow_type.ordered)
    return pa.large_string() if pa.types.is_string_view(arrow_type) else arrow_type


def plain(cells: pd.Series) -> pd.Series:
    """Give the same values in the nearest numpy, nullable, categorical or object dtype.

    Examples:
        >>> plain(pd.Series([1, None], dtype="int8[pyarrow]")).dtype
        Int8Dtype()
    """
    if not isinstance(cells.dtype, pd.ArrowDtype):
        return cells
    array = pa.array(cells.array)
    # Only an ordered dictionary, such as a Polars Enum, becomes a categorical.
    if pa.types.is_dictionary(array.type) and not array.type.ordered:
        array = array.cast(array.type.value_type)
    return from_arrow(array).set_axis(cells.index)


def from_arrow(array: Any) -> pd.Series:
    """Convert an array as pyarrow does, but let integers with missing values stay integers."""
    if pa.types.is_integer(array.type) and array.null_count:
        nullable = types.pandas_dtype(str(array.type).title().replace("Uint", "UInt"))
        return array.to_pandas(types_mapper=lambda _: nullable)
    return array.to_pandas()


def without_categories(cells: pd.Series) -> pd.Series:
    """Give the values of a pandas categorical as objects, and other cells as they are."""
    return cells.astype(object) if cells.dtype == "category" else cells


def arrow_type_of(cells: pd.Series) -> str | None:
    """Write the cells' Arrow type, if they have one, as text: a serialised schema of one field."""
    if not isinstance(cells.dtype, pd.ArrowDtype):
        return None
    return base64.b64encode(pa.schema([("", cells.dtype.pyarrow_dtype)]).serialize()).decode()


def as_arrow(cells: pd.Series, stored_type: str | None) -> pd.Series:
    """Give plain cells the type that ``arrow_type_of`` wrote. With None they stay as they are."""
    if stored_type is None:
        return cells
    (arrow_type,) = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored_type))).types
    array = pa.array(cells, from_pandas=True)
    if pa.types.is_dictionary(arrow_type) and not pa.types.is_dictionary(array.type):
        array = array.cast(arrow_type.value_type).dictionary_encode()
    return pd.Series(pd.arrays.ArrowExtensionArray(array.cast(arrow_type)), cells.index)


def cell_type(cells: pd.Series) -> str:
    """Say what the cells of a numeric column are in Python: "text", "decimal" or "number"."""
    return {"string": "text", "decimal": "decimal"}.get(types.infer_dtype(cells), "number")


def storage_range(dtype: Any) -> tuple[float, float]:
    """Give the least and the greatest number of a plain dtype. For integers they are exact."""
    storage = dtype.type  # A nullable dtype has numpy's scalar type here too.
    if dtype.kind in "iu":
        integers = np.iinfo(storage)
        return integers.min, integers.max
    largest = float(np.finfo(storage).max) if dtype.kind == "f" else math.inf
    return -largest, largest


def largest_decimal(cells: pd.Series) -> float:
    """Give the largest magnitude that an Arrow decimal column holds, or infinity for any other."""
    if isinstance(cells.dtype, pd.ArrowDtype) and pa.types.is_decimal(cells.dtype.pyarrow_dtype):
        decimal = cells.dtype.pyarrow_dtype
        return 10.0 ** (decimal.precision - decimal.scale) - 10.0**-decimal.scale
    return math.inf


def is_flat(cells: pd.Series) -> bool:
    """Say whether each of the plain cells is one value, and no list or record."""
    return cells.dtype != object or not any(map(types.is_list_like, cells))


def check_flat(name: Any, cells: pd.Series) -> None:
    if not is_flat(cells):
        raise TypeError(
            f"column {name!r} holds lists or records; spread it over columns of single values, or "
            f"pass {how_to_declare(name, 'ignore')}"
        )


def with_filled(cells: pd.Series, drawn: pd.Series) -> pd.Series:
    """Replace the cells at the index of ``drawn`` by its values, keeping the dtype if possible."""
    if cells.dtype == "category":
        filled = with_filled(cells.astype(object), drawn.astype(object))
        return filled.astype(pd.CategoricalDtype(_all_categories(cells, drawn), cells.cat.ordered))
    if not cells.count():  # The dtype of an empty column means nothing.
        return drawn.reindex(cells.index)
    if stored_type := arrow_type_of(cells):
        return as_arrow(with_filled(plain(cells), drawn), stored_type)
    drawn = plain(drawn)
    if isinstance(cells.dtype, pd.DatetimeTZDtype) and isinstance(drawn.dtype, pd.DatetimeTZDtype):
        drawn = drawn.dt.tz_convert(cells.dt.tz)
    filled = pd.concat([cells.drop(drawn.index), drawn]).reindex(cells.index)
    are_alike = types.infer_dtype(cells) == types.infer_dtype(drawn)
    return filled.astype(cells.dtype) if are_alike else filled


def _all_categories(cells: pd.Series, drawn: pd.Series) -> pd.Index:
    """List the categories of a pandas categorical, and any new ones among the drawn values."""
    levels = cells.cat.categories
    further = pd.Index(drawn.unique().tolist()).difference(levels, sort=False)
    if not further.empty and drawn.dtype == "category" and levels.isin(drawn.cat.categories).all():
        # These are in the training frame's order, which appending the new ones would break.
        return drawn.cat.categories
    return levels.append(further)
