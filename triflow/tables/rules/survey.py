"""A table's rows, as the search for rules sees them."""

import math
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from triflow.columns import ColumnType
from triflow.tables.margins.column_types import Sample
from triflow.tables.rules.linear import Linear
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.numbers import NumberColumn
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import Schema
from triflow.tables.schema.times import TimeColumn

# A rule is no accident if this many rows would break it, were its columns independent.
EVIDENCE = 20
NUMBER, DURATION, FLAG = "number", "duration", "flag"
_ENTROPY_ROWS = 4000


class Quantity(NamedTuple):
    """A column that can take part in arithmetic. Times and durations are in seconds.

    Attributes:
        linear: Its value, from those of its parts that vary.
        family: Only columns of one family are compared. Times share one if they share a clock.
        step: That of its grid, or 0.
    """

    linear: Linear
    family: Any
    step: Fraction
    values: np.ndarray

    @property
    def is_time(self) -> bool:
        return isinstance(self.family, tuple)

    @property
    def in_seconds(self) -> bool:
        return self.family == DURATION or (self.is_time and not self.family[0])


class Precedence:
    """Which columns must come before which."""

    def __init__(self, leading: list[Any], before: dict[Any, list[Any]]) -> None:
        self.ranks = {name: rank for rank, name in enumerate(leading)}
        self.before = {name: set(own) for name, own in before.items()}

    def allows(self, target: Any, sources: Collection[Any]) -> bool:
        seen: set[Any] = set()
        waiting, rank = [*sources], self.ranks.get(target, math.inf)
        while waiting:
            if (name := waiting.pop()) == target or self.ranks.get(name, math.inf) > rank:
                return False
            waiting += self.before.get(name, set()) - seen
            seen |= self.before.get(name, set())
        return True

    def add(self, target: Any, sources: Collection[Any]) -> bool:
        """Require that order, if it can be had."""
        if allowed := self.allows(target, sources):
            self.before.setdefault(target, set()).update(sources)
        return allowed


class Survey:
    """Parts before ``first`` belong to a trained model, and ``old`` has its learned ones' types.

    Attributes:
        carried: The others of those.
        hidden: Parts that no rule can read.
        owner: The column of each part.
    """

    def __init__(
        self,
        schema: Schema,
        parts: list[Part],
        sample: Sample,
        first: int,
        old: Mapping[int, ColumnType],
    ) -> None:
        self.schema, self.parts, self.sample, self.first = schema, parts, sample, first
        self.values, self.carried = sample.values, {*range(first)} - {*old}
        self.persons = sample.persons
        self.owner = {part: name for name, own in schema.parts.items() for part in own}
        self.hidden = self.carried | {part for part, own in old.items() if not own.stepped}
        self.hidden |= {part for part in self.owner if parts[part].private}
        self._entropies: dict[Any, float] = {}
        self.rng = np.random.default_rng(0)
        found = {name: self._quantity(name) for name in schema.columns}
        self.quantities = {name: own for name, own in found.items() if own}

    @property
    def usable(self) -> dict[Any, Quantity]:
        return {
            name: own
            for name, own in self.quantities.items()
            if own.linear.terms and self.hidden.isdisjoint(own.linear.terms)
        }

    def is_new(self, name: Any) -> bool:
        return self.schema.parts[name][0] >= self.first

    def entropy_of(self, name: Any) -> float:
        if name not in self._entropies:
            quantity = self.quantities[name]
            self._entropies[name] = entropy(quantity.values, resolution(quantity))
        return self._entropies[name]

    def in_parts(self, linear: Linear) -> Linear:
        return linear.expanded(lambda name: self.quantities[name].linear)

    def at(self, linear: Linear, values: Any = None, skip_missing: bool = False) -> np.ndarray:
        """The values of an expression in columns, in these rows or in others."""
        return self.in_parts(linear).at(self.values if values is None else values, skip_missing)

    def shuffled(self, names: Iterable[Any]) -> np.ndarray:
        """These columns' parts with each column in a new order, as if they were independent."""
        values = np.empty_like(self.values)
        for name in names:
            own = self.schema.parts[name]
            values[own] = self.values[own][:, self.rng.permutation(values.shape[1])]
        return values

    def _quantity(self, name: Any) -> Quantity | None:
        column, own = self.schema.columns[name], self.schema.parts[name]
        family: Any = NUMBER
        if isinstance(column, NumberColumn):
            unit = Fraction(1, 10 ** (column.decimals or 0))
            if column.dtype.startswith("timedelta"):
                family, unit = DURATION, unit / 10**6
            linear = Linear({own[0]: unit})
        elif isinstance(column, TimeColumn) and not column.zones:
            lengths, origin = column.lengths()
            family = (column.is_monthly, column.zone, column.cells == "time")
            linear = Linear(dict(zip(own[bool(column.sentinels) :], lengths, strict=False)), origin)
        elif isinstance(column, CategoryColumn) and len(column.levels) == 2 and not column.pool:
            # The level that sorts last counts as 1, as True and "yes" do.
            rising = str(column.levels[0]) < str(column.levels[1])
            linear, family = Linear.of(own[0]) * (2 * rising - 1) + (not rising), FLAG
        else:
            return None
        linear = linear.expanded(self._unless_constant)
        values, step = linear.at(self.values), Fraction(0)
        distinct = np.unique(values[np.isfinite(values)])
        if getattr(column, "decimals", 0) is not None and len(distinct) > 1:
            wholes = ((distinct - distinct[0]) * float(linear.scale)).round()
            step = int(np.gcd.reduce(wholes.clip(max=2**62).astype(np.int64))) / linear.scale
        binary = family == NUMBER and distinct.tolist() == [0, 1]
        return Quantity(linear, FLAG if binary else family, step, values)

    def _unless_constant(self, part: int) -> Linear:
        values = self.values[part][np.isfinite(self.values[part])]
        if len(values) and values.min() < values.max():
            return Linear.of(part)
        return Linear({}, Fraction(values[0] if len(values) else 0))


def entropy(values: np.ndarray, step: float) -> float:
    """In nats, of values rounded to a step, from the distance to each one's neighbours."""
    x = values[np.isfinite(values)]
    x = np.sort((x[:: len(x) // _ENTROPY_ROWS + 1] / step).round())
    if len(x) < 2 or x[0] == x[-1]:
        return 0.0
    grid = np.gcd.reduce(np.diff(x).clip(max=2**62).astype(np.int64))
    reach, places = max(len(x) // 200, 4), np.arange(len(x))
    common = x.searchsorted(x, "right") - x.searchsorted(x) > reach
    low, high = (
        np.where(common, x, x[(places + own).clip(0, len(x) - 1)]) for own in (-reach, reach)
    )
    others = x.searchsorted(high, "right") - x.searchsorted(low) - 1
    return float(-np.log(others / len(x) / ((high - low) / grid + 1)).mean())


def resolution(quantity: Quantity) -> float:
    """Its step, or for a continuous column one that is too fine to matter."""
    return float(quantity.step) or 1e-9 * float(np.nanmax(abs(quantity.values)))


def correlations(values: np.ndarray) -> np.ndarray:
    """Between the rows of ``(k, n)``, with each hole at its row's mean."""
    present = ~np.isnan(values)
    lowest = np.where(present, values, np.inf).min(1, keepdims=True)
    filled = np.where(present, values - np.where(np.isinf(lowest), 0, lowest), 0)
    centred = filled - filled.sum(1, keepdims=True) / present.sum(1, keepdims=True).clip(1)
    centred *= present
    centred /= abs(centred).max(1, keepdims=True).clip(1e-300)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-300)
    return unit @ unit.T
