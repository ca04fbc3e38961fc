"""What a flow is built from, checked, and as the JSON of a model file."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from triflow import checks
from triflow.cdfs import CDF, Bernstein, Mixture, Spline
from triflow.columns import Angle, ColumnType, Continuous, Cube, Mixed, Tail
from triflow.columns.tails import Tails, as_tails
from triflow.conditioners.ordering import order_of_graph
from triflow.supports import Interval, Periodic, Positive, Real, Support

_FAMILIES = {"Mixture": Mixture, "Spline": Spline, "Bernstein": Bernstein}
_SUPPORTS = {"Real": Real, "Positive": Positive, "Interval": Interval, "Periodic": Periodic}

_Entry = Support | ColumnType
Supports = _Entry | Sequence[_Entry] | Mapping[Any, _Entry] | None
DeclaredTails = Mapping[Any, Tail | Tails] | None


def resolve_types(
    supports: Supports, features: int, cdf: CDF, names: checks.Names = None
) -> tuple[ColumnType, ...]:
    """The type of each column: the one that is given, or the one for its support and the family."""
    cube = isinstance(cdf, Bernstein)
    default = Interval(0, 1) if cube else Real()
    if supports is None or isinstance(supports, _Entry):
        supports = [supports or default] * features
    if isinstance(supports, Mapping):
        listed = checks.keyed(supports, "supports", names)
        checks.check_columns(listed, "the columns in supports", features)
        supports = [listed.get(column, default) for column in range(features)]
    if not isinstance(supports, Sequence) or not all(isinstance(s, _Entry) for s in supports):
        raise TypeError(
            f"supports must be one support, such as Positive(), or a list of them: {supports!r}"
        )
    for support in supports:
        checks.check_numeric_ends(support, "supports")
    if len(supports) != features:
        raise ValueError(f"supports must have {features} entries, one a column: {supports!r}")
    if cube and set(supports) != {default}:
        raise ValueError(
            "a flow with a bound or cdf=Bernstein() is on the unit cube; omit supports"
        )
    return tuple(
        own
        if isinstance(own, ColumnType)
        else Cube()
        if cube
        else Angle(own)
        if isinstance(own, Periodic)
        else Continuous(own)
        for own in supports
    )


def entry_of(own: ColumnType) -> _Entry:
    """What ``supports`` lists for a column of this type."""
    return own if own.stepped else own.support


def resolve_tails(tails: DeclaredTails, features: int, names: checks.Names) -> dict[int, Tails]:
    """The lower and the upper tail of each column that has one declared. One alone is the upper."""
    if not isinstance(tails, Mapping | None):
        raise TypeError(f"tails must map columns to a Tail, or to a lower and an upper: {tails!r}")
    listed = checks.keyed(tails or {}, "tails", names)
    checks.check_columns(listed, "the columns in tails", features)
    return {column: as_tails(own) for column, own in listed.items()}


def resolve_cdf(cdf: CDF | None, bound: float | None, features: int) -> CDF:
    """The family of every layer."""
    if cdf is None:
        cdf = Mixture() if bound is None else Bernstein()
    if not isinstance(cdf, CDF):
        raise TypeError(f"cdf must be a family such as triflow.cdfs.Spline(), not {cdf!r}")
    if bound is None:
        return cdf
    if not isinstance(cdf, Bernstein):
        raise ValueError(f"a bound needs cdf=Bernstein(), which is its default, not {cdf!r}")
    # Each layer gets the d-th root of the limits 1 / (d! K^d) and K.
    bound = checks.check_between(bound, "bound", 1, math.inf)
    floor = math.exp(-math.lgamma(features + 1) / features) / bound
    ceiling = bound ** (1 / features)
    return Bernstein(cdf.degree, max(floor, cdf.floor), min(ceiling, cdf.ceiling))


def resolve_graph(
    features: int,
    order: Sequence[int] | None,
    parents: checks.Parents,
    grown_from: Sequence[int],
) -> tuple[list[int], tuple[int, ...], Sequence[Sequence[int]] | None]:
    """The column of each stage, the ends of the sections, and the stages that each stage sees."""
    ends = (*sorted(checks.check_columns(grown_from, "grown_from", features)), features)
    graph = None
    if parents is None:
        columns = checks.check_order(range(features) if order is None else order, features)
    else:
        listed = checks.check_parents(parents, features)
        columns = order_of_graph(listed, order)
        stage = {column: place for place, column in enumerate(columns)}
        graph = tuple(tuple(sorted(stage[p] for p in listed[c])) for c in columns)
    if not all(end and max(columns[:end]) < end for end in ends):
        raise ValueError(f"a flow that grew from {ends[:-1]} columns must model those first")
    return columns, ends, graph


def to_json(arguments: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments as plain values."""
    cdf = arguments["cdf"]
    family = {"kind": "custom", "name": type(cdf).__name__}
    if type(cdf) in _FAMILIES.values():
        family = {"kind": type(cdf).__name__, **_fields(cdf)}
    supports = []
    for own in arguments["supports"]:
        if not isinstance(own, Mixed) and type(own) not in _SUPPORTS.values():
            raise TypeError(f"a model file cannot hold the support {own!r}; use state_dict()")
        fields = own.to_config() if isinstance(own, Mixed) else _fields(own)
        supports.append({"kind": type(own).__name__, **fields})
    return {**arguments, "cdf": family, "supports": supports}


def from_json(config: dict[str, Any], cdf: CDF | None) -> dict[str, Any]:
    """The inverse of ``to_json``. A user's family is not in the file, and comes in as ``cdf``."""
    family = config["cdf"]
    if family["kind"] != "custom":
        saved = _build(_FAMILIES, family)
        if cdf not in (None, saved):
            raise ValueError(f"it was saved with {saved!r}; leave the cdf argument out")
        cdf = saved
    elif type(cdf).__name__ != family["name"]:
        raise ValueError(f"its family is your own; pass cdf={family['name']}(...) as when training")
    supports = [_build(_SUPPORTS | {"Mixed": Mixed.from_config}, own) for own in config["supports"]]
    return {**config, "cdf": cdf, "supports": supports}


def _fields(value: Any) -> dict[str, Any]:
    fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    # JSON has no infinity, so an open end is the text "inf".
    return {name: str(v) if math.isinf(v) else v for name, v in fields.items()}


def _build(kinds: dict[str, Any], entry: dict[str, Any]) -> Any:
    return kinds[entry["kind"]](**{name: v for name, v in entry.items() if name != "kind"})


def to_config(flow: Any) -> dict[str, Any]:  # TRANSITIONAL bodies
    return flow.to_config()


def arguments_of(flow: Any) -> dict[str, Any]:
    return flow.arguments()


def blueprint(flow: Any) -> object:
    return flow.blueprint()
