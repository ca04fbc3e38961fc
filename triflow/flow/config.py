"""What a flow is built from, checked, and as the JSON of a model file."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from triflow import checks
from triflow.cdfs import CDF, Bernstein, Mixture, Spline
from triflow.conditioners import Wiring
from triflow.flow.scaling import CubeScaling, Scaling
from triflow.supports import Interval, Periodic, Positive, Real, Support

_FAMILIES = {"Mixture": Mixture, "Spline": Spline, "Bernstein": Bernstein}
_SUPPORTS = {"Real": Real, "Positive": Positive, "Interval": Interval, "Periodic": Periodic}

Supports = Support | Sequence[Support] | Mapping[Any, Support] | None


def _resolve_supports(
    supports: Supports, features: int, names: checks.Names, default: Support
) -> tuple[Support, ...]:
    """One support for each column."""
    if supports is None or isinstance(supports, Support):
        return (supports or default,) * features
    if isinstance(supports, Mapping):
        listed = checks.keyed(supports, "supports", names)
        checks.check_columns(listed, "the columns in supports", features)
        supports = [listed.get(column, default) for column in range(features)]
    if not isinstance(supports, Sequence) or not all(isinstance(s, Support) for s in supports):
        raise TypeError(
            f"supports must be one support, such as Positive(), or a list of them: {supports!r}"
        )
    if len(supports) != features:
        raise ValueError(f"supports must have {features} entries, one a column: {supports!r}")
    return tuple(supports)


def resolve_scaling(
    supports: Supports, features: int, cdf: CDF, names: checks.Names = None
) -> Scaling | CubeScaling:
    """The scaling that goes with the family."""
    if not isinstance(cdf, Bernstein):
        return Scaling(_resolve_supports(supports, features, names, Real()))
    resolved = _resolve_supports(supports, features, names, Interval(0, 1))
    if set(resolved) != {Interval(0, 1)}:
        raise ValueError(
            "a flow with a bound or cdf=Bernstein() is on the unit cube; omit supports"
        )
    return CubeScaling(resolved)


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
    context: int,
    order: Sequence[int] | None,
    parents: checks.Parents,
    grown_from: Sequence[int],
    supports: Sequence[Support],
) -> tuple[list[int], Wiring]:
    """The column of each stage, and what each stage sees."""
    ends = (*sorted(checks.check_columns(grown_from, "grown_from", features)), features)
    graph = None
    if parents is None:
        columns = checks.check_order(range(features) if order is None else order, features)
    else:
        listed = checks.check_parents(parents, features)
        columns = checks.order_of_graph(listed, order)
        stage = {column: place for place, column in enumerate(columns)}
        graph = tuple(tuple(sorted(stage[p] for p in listed[c])) for c in columns)
    if not all(end and max(columns[:end]) < end for end in ends):
        raise ValueError(f"a flow that grew from {ends[:-1]} columns must model those first")
    angles = [stage for stage, c in enumerate(columns) if isinstance(supports[c], Periodic)]
    return columns, Wiring(context, ends, graph, angles)


def to_json(arguments: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments as plain values."""
    cdf = arguments["cdf"]
    family = {"kind": "custom", "name": type(cdf).__name__}
    if type(cdf) in _FAMILIES.values():
        family = {"kind": type(cdf).__name__, **_fields(cdf)}
    supports = []
    for support in arguments["supports"]:
        if type(support) not in _SUPPORTS.values():
            raise TypeError(f"a model file cannot hold the support {support!r}; use state_dict()")
        supports.append({"kind": type(support).__name__, **_fields(support)})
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
    supports = [_build(_SUPPORTS, support) for support in config["supports"]]
    return {**config, "cdf": cdf, "supports": supports}


def _fields(value: Any) -> dict[str, Any]:
    fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    # JSON has no infinity, so an open end is the text "inf".
    return {name: str(v) if math.isinf(v) else v for name, v in fields.items()}


def _build(kinds: dict[str, Any], entry: dict[str, Any]) -> Any:
    return kinds[entry["kind"]](**{name: v for name, v in entry.items() if name != "kind"})
