"""The kinds of rule. Each can say how it is written, and which rows break it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from triflow.tables.rules import wording
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.survey import Survey


@dataclass(kw_only=True, eq=False)
class Rule(ABC):
    """What holds among some columns.

    Attributes:
        evidence: How many rows would break it, were those columns independent.
        risk: How many are expected to break it in a new table of the same size.
        said: Its text, if it was declared.
    """

    evidence: float = math.inf
    risk: float = 0.0
    said: str | None = None

    @abstractmethod
    def names(self, survey: Survey) -> list[Any]:
        """Its columns."""

    @abstractmethod
    def text(self, survey: Survey) -> str:
        """As a user would declare it."""

    @abstractmethod
    def broken(self, survey: Survey, values: np.ndarray) -> np.ndarray:
        """Which rows of the parts ``(parts, n)`` break it."""

    def parts(self, survey: Survey) -> list[int]:
        """The parts that it reads or restricts."""
        return [p for name in self.names(survey) for p in survey.quantities[name].linear.terms]


@dataclass(eq=False)
class Order(Rule):
    """An expression in columns is at least 0, unless one of them is missing."""

    linear: Linear

    def names(self, survey: Survey) -> list[Any]:
        return [*self.linear.terms]

    def text(self, survey: Survey) -> str:
        return wording.inequality(self.linear, survey)

    def broken(self, survey: Survey, values: np.ndarray) -> np.ndarray:
        return survey.at(self.linear, values) < 0


@dataclass(eq=False)
class Formula(Rule):
    """A column equals an expression in others.

    Attributes:
        slack: How far it may be off. On a grid that is 0, or half a step if it is rounded.
        nudge: An addition that makes rounding to the nearest step round down, or up.
        skip_missing: Whether a missing term counts as 0. Otherwise the rule then says nothing.
    """

    target: Any
    linear: Linear
    slack: float = 0.0
    nudge: float = 0.0
    skip_missing: bool = False

    def names(self, survey: Survey) -> list[Any]:
        return [self.target, *self.linear.terms]

    def text(self, survey: Survey) -> str:
        return wording.equality(self.target, self.linear, survey)

    def broken(self, survey: Survey, values: np.ndarray) -> np.ndarray:
        own = Linear.of(self.target)
        errors = abs(survey.at(own - self.linear - self.nudge, values, self.skip_missing))
        broken = errors >= self.slack if self.slack else errors > 0
        return broken & ~np.isnan(survey.at(own, values))


class Bins(NamedTuple):
    """A key's values as states: those below the first edge, from each edge on, and missing."""

    key: Linear
    edges: np.ndarray

    @classmethod
    def of_codes(cls, part: int, levels: int) -> "Bins":
        return cls(Linear.of(part), np.arange(1.0, levels))

    @property
    def size(self) -> int:
        return len(self.edges) + 2

    def at(self, values: np.ndarray) -> np.ndarray:
        key = self.key.at(values)
        return np.where(np.isnan(key), self.size - 1, self.edges.searchsorted(key, "right"))


@dataclass(eq=False)
class Lookup(Rule):
    """A part has the entry of its source's state, where that is ``listed``. NaN is missing."""

    part: int
    source: Any
    bins: Bins
    entries: np.ndarray
    listed: np.ndarray

    def names(self, survey: Survey) -> list[Any]:
        return [survey.owner[self.part], self.source]

    def parts(self, survey: Survey) -> list[int]:
        return [self.part, *self.bins.key.terms]

    def text(self, survey: Survey) -> str:
        target, source = map(wording.quoted, self.names(survey))
        return f"{target} == lookup({source})"

    def broken(self, survey: Survey, values: np.ndarray) -> np.ndarray:
        states = self.bins.at(values)
        return self.listed[states] & ~np.isclose(
            values[self.part], self.entries[states], 0, 0, True
        )


@dataclass(eq=False)
class Pairs(Rule):
    """Some pairs of two parts' states are ``barred``."""

    sides: tuple[Bins, Bins]
    barred: np.ndarray

    def names(self, survey: Survey) -> list[Any]:
        return [survey.owner[part] for part in self.parts(survey)]

    def parts(self, survey: Survey) -> list[int]:
        return [part for side in self.sides for part in side.key.terms]

    def text(self, survey: Survey) -> str:
        return f"pairs({', '.join(map(wording.quoted, self.names(survey)))})"

    def broken(self, survey: Survey, values: np.ndarray) -> np.ndarray:
        return self.barred[self.sides[0].at(values), self.sides[1].at(values)]


@dataclass(eq=False)
class Near(Rule):
    """A column is modelled by its distance from a base, which rules nothing out.

    The base is an expression in other columns, or else a shift for each state of a ``group``.

    Attributes:
        calendar: For a time, the one whose first part is to have the base.
    """

    target: Any
    linear: Linear
    group: tuple[Bins, np.ndarray] | None = None
    calendar: str | None = None

    def names(self, survey: Survey) -> list[Any]:
        keys = self.group[0].key.terms if self.group else ()
        return [self.target, *self.linear.terms, *(survey.owner[part] for part in keys)]

    def parts(self, survey: Survey) -> list[int]:
        if not self.group:
            return super().parts(survey)
        return [*survey.quantities[self.target].linear.terms, *self.group[0].key.terms]

    def text(self, survey: Survey) -> str:
        target, source, *_ = map(wording.quoted, self.names(survey))
        base = source if self.group else wording.expression(self.linear, survey, self.target)
        return f"near({target}, {base})"

    def broken(self, survey: Survey, values: np.ndarray) -> np.ndarray:
        return np.zeros(values.shape[1], dtype=bool)
