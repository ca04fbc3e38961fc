"""The arguments that a flow is built from: checked, read back, and as the JSON of a model file.

The constructor calls the ``resolve_`` functions. ``arguments_of`` gives arguments that build a flow
of the same shape, and ``to_config`` writes them as plain values. ``building.py`` inverts both.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from triflow import checks
from triflow.cdfs import CDF, Bernstein, Mixture, Spline
from triflow.columns import ColumnType, Tail, column_for
from triflow.columns.tails import Tails, as_tails
from triflow.conditioners.ordering import order_of_graph
from triflow.supports import Interval, Periodic, Positive, Real, Support

if TYPE_CHECKING:
    from triflow.flow.module import TriangularFlow

Entry = Support | ColumnType
Supports = Entry | Sequence[Entry] | Mapping[Any, Entry] | None
DeclaredTails = Mapping[Any, Tail | Tails] | None
# For each "kind" of entry in a model file, the constructor that takes the entry's other keys.
Kinds = Mapping[str, Callable[..., Any]]

_FAMILIES: Kinds = {"Mixture": Mixture, "Spline": Spline, "Bernstein": Bernstein}
_SUPPORTS: Kinds = {"Real": Real, "Positive": Positive, "Interval": Interval, "Periodic": Periodic}


def resolve_types(
    supports: Supports, features: int, cdf: CDF, names: checks.Names = None
) -> tuple[ColumnType, ...]:
    """Give the type of each column: the one that is listed, or else the one for its support."""
    on_cube = isinstance(cdf, Bernstein)
    default = Interval(0, 1) if on_cube else Real()
    entries: Any = supports
    if supports is None or _is_entry(supports):
        entries = [supports or default] * features
    elif isinstance(supports, Mapping):
        listed = checks.keyed(supports, "supports", names)
        checks.check_columns(listed, "the columns in supports", features)
        entries = [listed.get(column, default) for column in range(features)]
    if not isinstance(entries, Sequence) or not all(map(_is_entry, entries)):
        raise TypeError(
            f"supports must be one support, such as Positive(), or a list of them: {entries!r}"
        )
    for entry in entries:
        checks.check_numeric_ends(entry, "supports")
    if len(entries) != features:
        raise ValueError(f"supports must have {features} entries, one a column: {entries!r}")
    if on_cube and set(entries) != {default}:
        raise ValueError(
            "a flow with a bound or cdf=Bernstein() is on the unit cube; omit supports"
        )
    return tuple(
        column_for(entry, cdf) if isinstance(entry, Support) else entry for entry in entries
    )


def entry_of(column: ColumnType) -> Entry:
    """Give a column's entry in ``supports``: its support if it has a density, else its type."""
    return column.support if column.has_density else column


def resolve_tails(tails: DeclaredTails, features: int, names: checks.Names) -> dict[int, Tails]:
    """Give the lower and the upper tail that each column declares. A lone Tail is the upper."""
    if not isinstance(tails, Mapping | None):
        raise TypeError(f"tails must map columns to a Tail, or to a lower and an upper: {tails!r}")
    listed = checks.keyed(tails or {}, "tails", names)
    checks.check_columns(listed, "the columns in tails", features)
    return {column: as_tails(declared) for column, declared in listed.items()}


def resolve_cdf(cdf: CDF | None, bound: float | None, features: int) -> CDF:
    """Give the family of every layer."""
    if cdf is None:
        cdf = Mixture() if bound is None else Bernstein()
    if not isinstance(cdf, CDF):
        raise TypeError(f"cdf must be a family such as triflow.cdfs.Spline(), not {cdf!r}")
    if bound is None:
        return cdf
    if not isinstance(cdf, Bernstein):
        raise ValueError(f"a bound needs cdf=Bernstein(), which is its default, not {cdf!r}")
    # The density is a product over d layers, so each gets the d-th root of 1 / (d! K^d) and of K.
    bound = checks.check_between(bound, "bound", 1, math.inf)
    floor = math.exp(-math.lgamma(features + 1) / features) / bound
    ceiling = bound ** (1 / features)
    return Bernstein(cdf.degree, max(floor, cdf.floor), min(ceiling, cdf.ceiling))


def resolve_graph(
    features: int, order: Sequence[int] | None, parents: checks.Parents, grown_from: Sequence[int]
) -> tuple[list[int], tuple[int, ...], Sequence[Sequence[int]] | None]:
    """Give the column of each stage, the ends of the sections, and each stage's parent stages.

    A section is the stages that were added together: a flow grown from 2 to 5 columns has the ends
    (2, 5). The parents are None if every stage depends on all earlier ones.
    """
    earlier_ends = tuple(sorted(checks.check_columns(grown_from, "grown_from", features)))
    graph = None
    if parents is None:
        columns = checks.check_order(range(features) if order is None else order, features)
    else:
        listed = checks.check_parents(parents, features)
        columns = order_of_graph(listed, order)
        stage_of = {column: stage for stage, column in enumerate(columns)}
        graph = [sorted(stage_of[parent] for parent in listed[column]) for column in columns]
    if not all(end and max(columns[:end]) < end for end in earlier_ends):
        raise ValueError(f"a flow that grew from {earlier_ends} columns must model those first")
    return columns, (*earlier_ends, features), graph


def arguments_of(flow: "TriangularFlow") -> dict[str, Any]:
    """Give the arguments that build a flow of this shape. Columns are named by their indices."""
    wiring = flow.coordinates.wiring
    return {
        "features": flow.features,
        "context": flow.context,
        "order": flow.order,
        "cdf": flow.cdf,
        "names": flow.names,
        "context_names": flow.context_names,
        "supports": tuple(map(entry_of, flow.types)),
        "parents": None if wiring.dense else flow.parents,
        "indicators": flow.coordinates.indicators,
        "grown_from": wiring.ends[:-1],
        **dataclasses.asdict(flow.architecture),
    }


def build(
    cls: "type[TriangularFlow]", arguments: dict[str, Any], seed: int | torch.Generator
) -> "TriangularFlow":
    """Invert ``arguments_of``. The names are set last, so no index is taken for a numeric name."""
    unnamed: dict[str, Any] = arguments | {"names": None}
    flow = cls(**unnamed, seed=seed)
    flow.names = checks.check_names(arguments.get("names"), "names", flow.features)
    return flow


def blueprint(flow: "TriangularFlow") -> object:
    """Give a value whose ``repr`` tells a checkpoint whether it belongs to this flow."""
    return arguments_of(flow) | {"cdf": (type(flow.cdf).__name__, flow.cdf.size)}


def to_config(flow: "TriangularFlow") -> dict[str, Any]:
    """Give the flow's shape as the JSON of a model file. A user's own family is only named."""
    family = {"kind": "custom", "name": type(flow.cdf).__name__}
    if type(flow.cdf) in _FAMILIES.values():
        family = _to_entry(flow.cdf)
    supports = [column.to_config() or _support_entry(column.support) for column in flow.types]
    config = arguments_of(flow) | {"cdf": family, "supports": supports}
    if not config["indicators"]:
        del config["indicators"]
    if flow.embedding:
        config["embedding"] = flow.embedding.to_config()
    return config


def saved_arguments(config: dict[str, Any], cdf: CDF | None, kinds: Kinds) -> dict[str, Any]:
    """Invert ``to_config``, given a user's own family as ``cdf``, and further kinds of column."""
    family = config["cdf"]
    if family["kind"] != "custom":
        saved_cdf = _from_entry(_FAMILIES, **family)
        if cdf not in (None, saved_cdf):
            raise ValueError(f"it was saved with {saved_cdf!r}; leave the cdf argument out")
        cdf = saved_cdf
    elif type(cdf).__name__ != family["name"]:
        raise ValueError(f"its family is your own; pass cdf={family['name']}(...) as when training")
    supports = [_from_entry({**_SUPPORTS, **kinds}, **entry) for entry in config["supports"]]
    arguments = config | {"cdf": cdf, "supports": supports}
    arguments.pop("embedding", None)
    return arguments


def _is_entry(value: object) -> bool:
    """Tell whether a value is a support, or follows the ``ColumnType`` protocol."""
    return isinstance(value, Support) or hasattr(value, "batch_key")


def _support_entry(support: Support) -> dict[str, Any]:
    if type(support) not in _SUPPORTS.values():
        raise TypeError(f"a model file cannot hold the support {support!r}; use state_dict()")
    return _to_entry(support)


def _to_entry(value: Any) -> dict[str, Any]:
    """Give a dataclass of numbers as JSON. JSON has no infinity, so that is written "inf"."""
    entry: dict[str, Any] = {"kind": type(value).__name__}
    for field in dataclasses.fields(value):
        if field.init:
            number = getattr(value, field.name)
            entry[field.name] = str(number) if math.isinf(number) else number
    return entry


def _from_entry(kinds: Kinds, /, kind: str, **fields: Any) -> Any:
    return kinds[kind](**fields)
