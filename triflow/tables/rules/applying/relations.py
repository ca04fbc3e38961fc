"""What the values of earlier columns say about a column: its range, its value and its base.

A *base* is a value that the column is modelled by its distance from, as an end is from its start.
``tables/rules/relating.py`` states each rule in these terms, and a model file holds them as they
are. ``ruled.py`` turns them into a restriction for each row.

Columns are named by their indices into ``x`` ``(d, n)``, and all have the type ``Mixed``. NaN is a
missing value. An infinite value is one that is not known, and says nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triflow.columns.outcomes import MISSING
from triflow.tables.rules.linear import Linear


class Limits(NamedTuple):
    """What a table's rules demand of a column, given earlier ones. Tensors are ``(n,)``.

    Attributes:
        low: Its least value.
        high: Its greatest value.
        value: The one value that it must have unless it is missing, or else NaN.
        barred: ``(outcomes, n)``: the outcomes that cannot occur.
        base: The column is modelled as its value minus this, as an end time is minus its start.
        slack: How far the column may be off where only one value is allowed.
    """

    low: Tensor
    high: Tensor
    value: Tensor
    barred: Tensor
    base: Tensor
    slack: float


class Form(NamedTuple):
    """A linear expression on tensors: ``(factors @ x[columns] + constant) / divisor``.

    With whole factors, whole values give an exact result.

    Attributes:
        step: What the result is rounded to, unless this is 0.
        skip_missing: Whether a missing value counts as 0. Otherwise it makes the result NaN.
    """

    columns: list[int]
    factors: list[float]
    constant: float = 0.0
    divisor: float = 1.0
    step: float = 0.0
    skip_missing: bool = False

    @classmethod
    def of(cls, linear: Linear, step: float = 0.0, skip_missing: bool = False) -> "Form":
        """Convert an exact expression whose terms are column indices."""
        scale = linear.scale if linear.terms else Fraction(linear.constant.denominator)
        divisor = scale.numerator  # It is whole, and a multiple of what makes the factors whole.
        factors = [float(factor * divisor) for factor in linear.terms.values()]
        constant = float(linear.constant * divisor)
        return cls([*linear.terms], factors, constant, float(divisor), step, skip_missing)

    @property
    def linear(self) -> Linear:
        """The exact expression, before any rounding."""
        terms = dict(zip(self.columns, map(Fraction, self.factors), strict=True))
        return Linear(terms, Fraction(self.constant)) * (1 / Fraction(self.divisor))

    def __call__(self, x: Tensor) -> Tensor:
        total = torch.full_like(x[0], self.constant)
        for column, factor in zip(self.columns, self.factors, strict=True):
            values = x[column]
            if self.skip_missing:
                values = values.nan_to_num(0, posinf=math.inf)
            total = total + (values if factor == 1 else factor * values)
        if self.divisor != 1:
            total = total / self.divisor
        return (total / self.step).round() * self.step if self.step else total

    def least(self, lows: Tensor, highs: Tensor) -> Tensor:
        """Give its least result ``(n,)`` if each column lies between its ends ``(d, n)``.

        Swapping the ends gives the greatest result. An end that is NaN gives NaN.
        """
        terms = zip(self.columns, self.factors, strict=True)
        falling = [column for column, factor in terms if factor < 0]
        corner = lows.clone()
        corner[falling] = highs[falling]
        return self._replace(skip_missing=False)(corner)


class Case(NamedTuple):
    """What one value, or one range, of a lookup's key says about a column.

    Attributes:
        low: The column's least value, if there is one.
        high: Its greatest. If that is below the least, the column has no value at all.
        barred: The indices of the outcomes (missing, the body, a category) that cannot occur.
        shift: An addition to the column's base.
    """

    low: float | None = None
    high: float | None = None
    barred: tuple[int, ...] = ()
    shift: float = 0.0

    @classmethod
    def of(cls, value: float) -> "Case":
        """Give the case that leaves only this value. NaN is missing."""
        return ABSENT if math.isnan(value) else cls(value, value, (MISSING,))

    @property
    def is_one_value(self) -> bool:
        """Whether it forces one present value."""
        return self.low is not None and self.low == self.high and MISSING in self.barred

    @property
    def is_range(self) -> bool:
        """Whether it has a bound, but forces neither one present value nor a missing one."""
        is_bounded = (self.low, self.high) != (None, None)
        return is_bounded and not (self == ABSENT or self.is_one_value)

    def allows(self, values: Tensor, outcomes: Tensor) -> Tensor:
        """Tell which of the values ``(n,)``, whose outcomes are given, keep to it."""
        is_off = torch.isin(outcomes, outcomes.new_tensor(self.barred))
        if self.low is not None:
            is_off |= values < self.low
        if self.high is not None:
            is_off |= values > self.high
        return ~is_off


ABSENT = Case(low=1.0, high=0.0)
PRESENT = Case(barred=(MISSING,))


class CaseTable(NamedTuple):
    """The fields of m cases as tensors ``(m,)``. ``barred`` is a mask ``(outcomes, m)``."""

    low: Tensor
    high: Tensor
    barred: Tensor
    shift: Tensor


class Cases:
    """A lookup of a ``Case`` by a key, which is an expression of earlier columns.

    The edges ``[a, b]`` go with four cases: key < a, a <= key < b, b <= key, and a missing key.
    """

    def __init__(self, key: Sequence[Any], edges: Sequence[float], cases: Sequence[Any]) -> None:
        self.key = Form(*key)
        self.edges = [*edges]
        self.cases = [Case(low, high, (*barred,), shift) for low, high, barred, shift in cases]
        self._tensors: dict[torch.device, tuple[Tensor, CaseTable]] = {}

    def at(self, x: Tensor) -> CaseTable:
        """Give the case of each row. Where the key is not known, that case says nothing."""
        index = self.index(x)
        return CaseTable(*(field.index_select(-1, index) for field in self.table(x.device)))

    def index(self, x: Tensor) -> Tensor:
        """Give the index ``(n,)`` of each row's case in ``table``."""
        edges, _ = self._tensors_on(x.device)
        key = self.key(x)
        unknown = torch.stack([x[column] for column in self.key.columns]).isinf().any(0)
        index = torch.searchsorted(edges, key.double(), right=True)
        index = index.masked_fill(key.isnan(), len(self.cases) - 1)
        return index.masked_fill(unknown, len(self.cases))

    def needs_a_missing_key(self, values: Tensor, outcomes: Tensor) -> Tensor:
        """Tell which values ``(n,)`` of the column, with these outcomes, only a missing key has."""
        *with_key, without_key = self.cases
        if without_key.is_one_value:
            # In a table of values, only keys that are too rare to be listed have an empty case.
            with_key = [case for case in with_key if case != Case()]
        needs = without_key.allows(values, outcomes) & ~values.isinf()
        for case in {*with_key}:
            needs &= ~case.allows(values, outcomes)
        return needs

    def table(self, device: torch.device) -> CaseTable:
        """Give all cases, and a last one for a key that is not known."""
        _, table = self._tensors_on(device)
        return table

    def _tensors_on(self, device: torch.device) -> tuple[Tensor, CaseTable]:
        if device not in self._tensors:
            self._tensors[device] = self._tabulate(device)
        return self._tensors[device]

    def _tabulate(self, device: torch.device) -> tuple[Tensor, CaseTable]:
        """Give the edges as a tensor, and the cases with a last one that says nothing."""
        cases = [*self.cases, Case()]
        outcomes = 1 + max(max(case.barred, default=0) for case in cases)
        as_tensor = partial(torch.tensor, dtype=torch.float64, device=device)
        barred = [[outcome in case.barred for case in cases] for outcome in range(outcomes)]
        return as_tensor(self.edges), CaseTable(
            low=as_tensor([-math.inf if case.low is None else case.low for case in cases]),
            high=as_tensor([math.inf if case.high is None else case.high for case in cases]),
            barred=torch.tensor(barred, device=device),
            shift=as_tensor([case.shift for case in cases]),
        )

    def __repr__(self) -> str:
        return f"Cases{self.to_config()}"

    def to_config(self) -> tuple[Any, ...]:
        return self.key, self.edges, self.cases


@dataclass(frozen=True)
class Relations:
    """All rules of one column. An expression whose result is NaN or infinite says nothing.

    Attributes:
        lows: The column is at least each of these.
        highs: It is at most each of these.
        formula: It equals this, unless it is missing.
        base: Its margin and its law are those of its distance from this.
        cases: Lookups, which give further bounds, barred outcomes and shifts of the base.
        exact: Whether the formula or the base needs no rounding, so that it can be solved.
        slack: How far a continuous value may be from the single value that the rules force.
        hidden_share: As for ``ColumnType``, in the rows where a lookup's key is a hole.
    """

    lows: list[Form] = field(default_factory=list)
    highs: list[Form] = field(default_factory=list)
    formula: Form | None = None
    base: Form | None = None
    cases: list[Cases] = field(default_factory=list)
    exact: bool = False
    slack: float = 0.0
    hidden_share: float = 1.0

    @property
    def sources(self) -> set[int]:
        """The columns that it reads."""
        keys = [lookup.key for lookup in self.cases]
        expressions = filter(None, [*self.lows, *self.highs, self.formula, self.base, *keys])
        return {column for expression in expressions for column in expression.columns}

    @cached_property
    def shifted(self) -> list[Cases]:
        """The lookups that add to the base."""
        return [lookup for lookup in self.cases if any(case.shift for case in lookup.cases)]

    @property
    def has_base(self) -> bool:
        return bool(self.base or self.shifted)

    @property
    def is_derived(self) -> bool:
        """Whether a base or a formula can take the column's values beyond its margin's."""
        return self.has_base or self.formula is not None

    @cached_property
    def has_range(self) -> bool:
        """Whether it can truncate the law of the column's numbers to a range, or to one value."""
        by_lookup = any(case.is_range for lookup in self.cases for case in lookup.cases)
        return bool(by_lookup or self.lows or self.highs or self.formula)

    @cached_property
    def sole_lookup(self) -> Cases | None:
        """Its lookup, if that is its only rule."""
        has_expressions = self.lows or self.highs or self.formula or self.base
        return self.cases[0] if len(self.cases) == 1 and not has_expressions else None

    def base_at(self, x: Tensor) -> Tensor:
        """Give each row's base ``(n,)``, which is 0 where nothing is known of it."""
        return self._base(x, [lookup.at(x) for lookup in self.shifted])

    def _base(self, x: Tensor, row_cases: Sequence[CaseTable]) -> Tensor:
        base = _finite_or(self.base(x), 0) if self.base else torch.zeros_like(x[0])
        for case in row_cases:
            base += case.shift
        return base

    def limits(self, x: Tensor, outcomes: int) -> Limits:
        """Give what the earlier columns of ``x`` demand of a column with so many outcomes."""
        return self._limits(x, [lookup.at(x) for lookup in self.cases], outcomes)

    def limits_by_case(self, outcomes: int) -> Limits:
        """Give what each case in the table of its ``sole_lookup`` demands, on the CPU."""
        assert self.sole_lookup
        table = self.sole_lookup.table(torch.device("cpu"))
        unread_rows = torch.zeros_like(table.low)[None]
        return self._limits(unread_rows, [table], outcomes)

    def _limits(self, x: Tensor, row_cases: Sequence[CaseTable], outcomes: int) -> Limits:
        """Combine its expressions of ``x`` with the case that each lookup has in those rows."""
        high = torch.full_like(x[0], math.inf)
        low = -high
        value = torch.full_like(high, math.nan)
        barred = x.new_zeros(outcomes, len(high), dtype=torch.bool)
        for bound in self.lows:
            low = low.maximum(_finite_or(bound(x), -math.inf))
        for bound in self.highs:
            high = high.minimum(_finite_or(bound(x), math.inf))
        for case in row_cases:
            low = low.maximum(case.low)
            high = high.minimum(case.high)
            value = case.low.where(case.low == case.high, value)
            barred[: len(case.barred)] |= case.barred
        if self.formula:
            result = self.formula(x)
            value = result.where(result.isfinite(), value)
        return Limits(low, high, value, barred, self._base(x, row_cases), self.slack)

    def excludes(self, column: int, lows: Tensor, highs: Tensor) -> Tensor:
        """Tell in which rows all values between the ends ``(d, n)`` break a bound or formula."""
        formulas = [self.formula] if self.formula else []
        excluded = torch.zeros_like(lows[column], dtype=torch.bool)
        for bound in self.lows + formulas:
            excluded |= bound.least(lows, highs) > highs[column] + self.slack
        for bound in self.highs + formulas:
            greatest = bound.least(highs, lows)
            excluded |= greatest < lows[column] - self.slack
        return excluded

    def to_config(self) -> dict[str, Any]:
        config = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return config | {"cases": [lookup.to_config() for lookup in self.cases]}

    @classmethod
    def from_config(
        cls,
        lows: Sequence[Any] = (),
        highs: Sequence[Any] = (),
        formula: Any = None,
        base: Any = None,
        cases: Sequence[Any] = (),
        **plain: Any,
    ) -> "Relations":
        return cls(
            lows=[Form(*bound) for bound in lows],
            highs=[Form(*bound) for bound in highs],
            formula=formula and Form(*formula),
            base=base and Form(*base),
            cases=[Cases(*lookup) for lookup in cases],
            **plain,
        )


def _finite_or(values: Tensor, filler: float) -> Tensor:
    return values.nan_to_num(nan=filler, posinf=filler, neginf=filler)
