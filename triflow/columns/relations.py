"""What the values of earlier columns say about a mixed column's: its range, and its base.

Columns are named by their indices into ``x`` ``(d, n)``, and all are mixed. An infinite value is
one that is not known, and says nothing.
"""

import math
from dataclasses import dataclass, field, fields
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triflow import modes
from triflow.columns.outcomes import MISSING


class Form(NamedTuple):
    """``(factors @ x[columns] + constant) / divisor``, rounded to ``step`` if that is not 0.

    With whole factors, whole values give an exact result. With ``skip_missing`` a missing value
    counts as 0, and otherwise the result is NaN.
    """

    columns: list[int]
    factors: list[float]
    constant: float = 0.0
    divisor: float = 1.0
    step: float = 0.0
    skip_missing: bool = False

    @classmethod
    def of(cls, linear: Any, step: float = 0.0, skip_missing: bool = False) -> "Form":
        scale = linear.scale if linear.terms else Fraction(linear.constant.denominator)
        scale *= scale.denominator  # so that the divisor is whole too
        factors = [float(factor * scale) for factor in linear.terms.values()]
        constant = float(linear.constant * scale)
        return cls([*linear.terms], factors, constant, float(scale), step, skip_missing)

    @property
    def linear(self) -> Any:
        from triflow.tables.rules.linear import Linear  # TRANSITIONAL

        terms = dict(zip(self.columns, map(Fraction, self.factors), strict=True))
        return Linear(terms, Fraction(self.constant)) * (1 / Fraction(self.divisor))

    def __call__(self, x: Tensor) -> Tensor:
        total = torch.full_like(x[0], self.constant)
        for column, factor in zip(self.columns, self.factors, strict=True):
            own = x[column]
            total = total + factor * (own.nan_to_num(0, math.inf) if self.skip_missing else own)
        total = total / self.divisor
        return (total / self.step).round() * self.step if self.step else total

    def least(self, lows: Tensor, highs: Tensor) -> Tensor:
        """Its least result where each column lies between these ends; NaN if one may be missing."""
        falling = [c for c, factor in zip(self.columns, self.factors, strict=True) if factor < 0]
        corner = lows.clone()
        corner[falling] = highs[falling]
        return self._replace(skip_missing=False)(corner)


class Case(NamedTuple):
    """The least and the greatest value, outcomes that cannot occur, and an addition to the base."""

    low: float | None = None
    high: float | None = None
    barred: tuple[int, ...] = ()
    shift: float = 0.0

    @classmethod
    def of(cls, value: float) -> "Case":
        """The case that leaves only this value. NaN is missing."""
        return ABSENT if math.isnan(value) else cls(value, value, (MISSING,))

    def allows(self, value: float, outcome: int) -> bool:
        outside = (self.low is not None and value < self.low) or (
            self.high is not None and value > self.high
        )
        return not outside and outcome not in self.barred

    @property
    def is_range(self) -> bool:
        """Whether it bounds the values, and yet leaves a choice."""
        forced = self == ABSENT or (self.low == self.high and MISSING in self.barred)
        return (self.low, self.high) != (None, None) and not forced


ABSENT, PRESENT = Case(1.0, 0.0), Case(barred=(MISSING,))


class Cases:
    """A case for the keys below the first edge, one from each edge on, and a last for missing."""

    def __init__(self, key: Any, edges: Any, cases: Any) -> None:
        self.key, self.edges = Form(*key), [*edges]
        self.cases = [Case(low, high, (*barred,), shift) for low, high, barred, shift in cases]
        outcomes = range(1 + max(max(case.barred, default=-1) for case in self.cases))
        rows = [
            [-math.inf if low is None else low, math.inf if high is None else high, shift]
            + [outcome in barred for outcome in outcomes]
            for low, high, barred, shift in self.cases
        ]
        self.table, self.starts = self._moved = [
            torch.tensor(own, dtype=torch.float64, device="cpu")
            for own in (rows, [-math.inf, *self.edges])
        ]

    def at(self, x: Tensor) -> Tensor:
        """Each row's case ``(3 + outcomes, n)``: its low, high and shift, and 1 where barred."""
        if self._moved[0].device != x.device:
            self._moved = [self.table.to(x.device), self.starts.to(x.device)]
        (table, starts), key = self._moved, self.key(x)
        places = torch.searchsorted(starts, key.double(), right=True) - 1
        rows = table[places.masked_fill(key.isnan(), len(table) - 1)].T.to(x.dtype)
        unknown = torch.stack([x[column] for column in self.key.columns]).isinf().any(0)
        free = modes.constant((-math.inf, math.inf, *[0.0] * (len(rows) - 2)), x, x.dtype)
        return rows.where(~unknown, free[:, None])

    def __repr__(self) -> str:
        return f"Cases{self.to_config()}"

    def to_config(self) -> tuple[Any, ...]:
        return self.key, self.edges, self.cases


class Limits(NamedTuple):
    """For each row, the ends of the range, the one value left or NaN, and what is barred."""

    low: Tensor
    high: Tensor
    value: Tensor
    barred: Tensor


@dataclass(frozen=True)
class Relations:
    """A form whose result is NaN says nothing.

    Attributes:
        lows: The column is at least each of these.
        highs: It is at most each of these.
        formula: It equals this, unless it is missing.
        base: Its margin and its law are those of its distance from this.
        cases: More of the same, by the values of keys.
        exact: Whether the formula or the base needs no rounding, so that it can be solved.
        slack: How far a continuous value may miss the one value that is left.
    """

    lows: list[Form] = field(default_factory=list)
    highs: list[Form] = field(default_factory=list)
    formula: Form | None = None
    base: Form | None = None
    cases: list[Cases] = field(default_factory=list)
    exact: bool = False
    slack: float = 0.0

    @property
    def sources(self) -> set[int]:
        """The columns that it reads."""
        forms = [*self.lows, *self.highs, self.formula, self.base, *(c.key for c in self.cases)]
        return {column for form in forms if form for column in form.columns}

    @cached_property
    def shifted(self) -> list[Cases]:
        return [own for own in self.cases if any(case.shift for case in own.cases)]

    @property
    def has_base(self) -> bool:
        return bool(self.base or self.shifted)

    @property
    def is_derived(self) -> bool:
        return self.has_base or bool(self.formula)

    @cached_property
    def has_range(self) -> bool:
        ranged = any(case.is_range for own in self.cases for case in own.cases)
        return bool(ranged or self.lows or self.highs or self.formula)

    def excludes(self, column: int, lows: Tensor, highs: Tensor) -> Tensor:
        """In which rows no values between these ends ``(d, n)`` keep the bounds and the formula."""
        formula, found = [self.formula] if self.formula else [], torch.zeros_like(lows[0]).bool()
        for form in self.lows + formula:
            found |= form.least(lows, highs) > highs[column] + self.slack
        for form in self.highs + formula:
            found |= form.least(highs, lows) < lows[column] - self.slack
        return found

    def base_at(self, x: Tensor) -> Tensor:
        total = self.base(x).nan_to_num(0, 0, 0) if self.base else torch.zeros_like(x[0])
        return sum((own.at(x)[2] for own in self.shifted), total)

    def limits(self, x: Tensor, outcomes: int) -> Limits:
        high = torch.full_like(x[0], math.inf)
        low, value = -high, torch.full_like(high, math.nan)
        barred = x.new_zeros(outcomes, x.shape[1], dtype=torch.bool)
        for form in self.lows:
            low = low.maximum(form(x).nan_to_num(*[-math.inf] * 3))
        for form in self.highs:
            high = high.minimum(form(x).nan_to_num(*[math.inf] * 3))
        for own in self.cases:
            rows = own.at(x)
            low, high = low.maximum(rows[0]), high.minimum(rows[1])
            value = rows[0].where(rows[0] == rows[1], value)
            barred[: len(rows) - 3] |= rows[3:] > 0
        if self.formula:
            found = self.formula(x)
            value = found.where(found.isfinite(), value)
        return Limits(low, high, value, barred)

    def to_config(self) -> dict[str, Any]:
        own = {part.name: getattr(self, part.name) for part in fields(self)}
        return own | {"cases": [own.to_config() for own in self.cases]}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Relations":
        lists = {name: [Form(*own) for own in config.get(name, ())] for name in ("lows", "highs")}
        forms = {name: Form(*config[name]) for name in ("formula", "base") if config.get(name)}
        cases = [Cases(*own) for own in config.get("cases", ())]
        own: dict[str, Any] = config | lists | forms | {"cases": cases}
        return cls(**own)
