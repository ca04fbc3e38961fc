"""What the query methods of a flow and of a table share: their mode, and their arguments.

``flow/queries.py`` and ``tables/queries/`` call these before they build their evidence.
"""

from collections.abc import Callable, Mapping, Set
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from triflow import checks
from triflow.checks import Seed
from triflow.modes import plain_mode
from triflow.supports import Interval

if TYPE_CHECKING:
    import pandas as pd

_Function = TypeVar("_Function", bound=Callable)


def query(function: _Function) -> _Function:
    """Run a public method without gradients, in full precision, and with new tensors on the CPU."""
    return torch.no_grad()(plain_mode()(function))


class Given(NamedTuple):
    """The entries of ``given`` and ``do``, sorted by what they say. The keys are the caller's."""

    values: dict[Any, Any]
    ranges: dict[Any, Interval]
    sets: dict[Any, Set]
    interventions: dict[Any, Any]


def sort_given(given: Mapping[Any, Any] | None, do: Mapping[Any, Any] | None) -> Given:
    """Tell a caller's values, ranges, sets and interventions apart.

    Examples:
        >>> sort_given({"a": 1, "b": {2}}, {"c": 3})
        Given(values={'a': 1}, ranges={}, sets={'b': {2}}, interventions={'c': 3})
    """
    result = Given({}, {}, {}, _entries(do, "do"))
    if any(isinstance(entry, Interval | Set) for entry in result.interventions.values()):
        raise TypeError("do sets a column to one value; a range or a set belongs in given")
    for name, entry in _entries(given, "given").items():
        if name in result.interventions:
            raise ValueError(f"given and do both name {name!r}; it is either observed or set")
        if isinstance(entry, Interval):
            result.ranges[name] = entry
        elif not isinstance(entry, Set):
            result.values[name] = entry
        elif entry:
            result.sets[name] = entry
        else:
            raise ValueError(f"given[{name!r}] is an empty set, which no row can meet")
    return result


def generator_of(seed: Seed, generator: Seed) -> torch.Generator:
    """Make a query's private generator, from its ``generator`` if it has one, else its ``seed``."""
    return checks.as_generator(seed if generator is None else generator)


def row_labels(frames: list[Any], count: int) -> "pd.Index":
    """Give the index of the first data frame that has ``count`` rows, or else 0, 1, 2, ..."""
    import pandas as pd  # It is slow to import.

    for frame in frames:
        if isinstance(frame, pd.DataFrame) and len(frame) == count:
            return frame.index
    return pd.RangeIndex(count)


def _entries(mapping: Any, argument: str) -> dict[Any, Any]:
    """Give a mapping, or the columns of a frame of any library, as a dict."""
    if mapping is None:
        return {}
    names = checks.column_labels(mapping)
    if not names and not hasattr(mapping, "keys"):
        raise TypeError(f"{argument} must map columns to values, not be a {type(mapping).__name__}")
    return {name: mapping[name] for name in names or mapping.keys()}
