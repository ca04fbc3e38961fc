"""Arrow-backed columns as the plain ones that are modelled, and back."""

import base64
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import pandas as pd
import pyarrow as pa
from pyarrow import types as kinds

from triflow.tables.kinds import how_to_declare

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def takes_frames(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let it take Polars and Arrow frames. It gets them as pandas frames with Arrow dtypes."""

    @functools.wraps(function)
    def converting(*arguments: Any, **options: Any) -> _Result:
        return function(
            *map(_in_pandas, arguments), **{k: _in_pandas(v) for k, v in options.items()}
        )

    return converting


def _in_pandas(value: Any) -> Any:
    if type(value) is tuple:  # such as validation rows with their context
        return tuple(map(_in_pandas, value))
    if isinstance(value, pd.DataFrame) or not all(
        hasattr(type(value), own) for own in ("__arrow_c_stream__", "columns")
    ):
        return value
    table = pa.table(value)
    schema = pa.schema([field.with_type(_without_views(field.type)) for field in table.schema])
    return table.cast(schema).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars gives its text as views, on which pandas cannot work."""
    if kinds.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _without_views(kind.value_type), kind.ordered)
    return pa.large_string() if str(kind) == "string_view" else kind


def plain(cells: pd.Series) -> pd.Series:
    """The same values in the nearest numpy, nullable or object dtype."""
    if not isinstance(cells.dtype, pd.ArrowDtype):
        return cells
    array = pa.array(cells.array)
    # An ordered dictionary, such as a Polars Enum, becomes an ordered categorical.
    if kinds.is_dictionary(array.type) and not array.type.ordered:
        array = array.cast(array.type.value_type)
    return from_arrow(array).set_axis(cells.index)


def from_arrow(array: Any) -> pd.Series:
    """As pyarrow converts it, but integers with holes stay integers."""
    if kinds.is_integer(array.type) and array.null_count:
        nullable = str(array.type).replace("int", "Int").replace("uI", "UI")
        return array.to_pandas(types_mapper=lambda _: pd.api.types.pandas_dtype(nullable))
    return array.to_pandas()


def arrow_type_of(cells: pd.Series) -> str | None:
    """The column's Arrow type as text for a model file: a serialised schema of one field."""
    if not isinstance(cells.dtype, pd.ArrowDtype):
        return None
    return base64.b64encode(pa.schema([("", cells.dtype.pyarrow_dtype)]).serialize()).decode()


def as_arrow(cells: pd.Series, stored: str) -> pd.Series:
    """The cells in a type from ``arrow_type_of``."""
    return to_arrow(cells, pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))).types[0])


def to_arrow(cells: pd.Series, kind: pa.DataType) -> pd.Series:
    array = pa.array(cells, from_pandas=True)
    if kinds.is_dictionary(kind) and not kinds.is_dictionary(array.type):
        array = array.cast(kind.value_type).dictionary_encode()
    return pd.Series(pd.arrays.ArrowExtensionArray(array.cast(kind)), cells.index)


def decimal_room(cells: pd.Series) -> float:
    """The largest size that an Arrow decimal column can hold; infinite for other columns."""
    kind = getattr(cells.dtype, "pyarrow_dtype", pa.null())
    if not kinds.is_decimal(kind):
        return float("inf")
    return 10.0 ** (kind.precision - kind.scale) - 10.0**-kind.scale


def is_flat(cells: pd.Series) -> bool:
    """Whether each cell is one value, and not a list or a record."""
    return cells.dtype != object or not any(map(pd.api.types.is_list_like, cells))


def check_flat(name: Any, cells: pd.Series) -> None:
    if not is_flat(cells):
        raise TypeError(
            f"column {name!r} holds lists or records; spread it over columns of single values, or "
            f"pass {how_to_declare(name, 'ignore')}"
        )


def with_filled(cells: pd.Series, drawn: pd.Series) -> pd.Series:
    """The cells, in their own dtype where it can hold the values drawn for some of them."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        new = pd.Index(drawn.unique().tolist()).difference(cells.cat.categories, sort=False)
        known = drawn.cat.categories if isinstance(drawn.dtype, pd.CategoricalDtype) else new[:0]
        # The training frame's order, so that an ordered categorical keeps its meaning.
        levels = known if len(new) and cells.cat.categories.isin(known).all() else None
        dtype = pd.CategoricalDtype(
            cells.cat.categories.append(new) if levels is None else levels, cells.dtype.ordered
        )
        return with_filled(cells.astype(object), drawn.astype(object)).astype(dtype)
    arrow = getattr(cells.dtype, "pyarrow_dtype", pa.null())
    if not cells.count():
        return drawn.reindex(cells.index)
    if arrow != pa.null():
        return to_arrow(with_filled(plain(cells), plain(drawn)), arrow)
    drawn = plain(drawn)
    if getattr(cells.dtype, "tz", None) and getattr(drawn.dtype, "tz", None):
        drawn = drawn.dt.tz_convert(cells.dtype.tz)
    filled = pd.concat([cells.drop(drawn.index), drawn]).reindex(cells.index)
    alike = pd.api.types.infer_dtype(cells) == pd.api.types.infer_dtype(drawn)
    return filled.astype(cells.dtype) if alike else filled
