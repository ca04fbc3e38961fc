"""Linear expressions with exact factors, so that a sum of cents or of seconds stays exact."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Linear:
    """``constant`` plus each term's factor times its value. Terms are column names, or parts."""

    terms: dict[Any, Fraction] = field(default_factory=dict)
    constant: Fraction = Fraction(0)

    @classmethod
    def of(cls, term: Any) -> "Linear":
        return cls({term: Fraction(1)})

    def __add__(self, other: "Linear | Fraction | float") -> "Linear":
        if not isinstance(other, Linear):
            return Linear(self.terms, self.constant + Fraction(other))
        terms = self.terms | {k: self.terms.get(k, 0) + f for k, f in other.terms.items()}
        return Linear({k: f for k, f in terms.items() if f}, self.constant + other.constant)

    def __sub__(self, other: "Linear | Fraction | float") -> "Linear":
        return self + other * -1

    def __mul__(self, factor: Fraction | int) -> "Linear":
        terms = {term: own * factor for term, own in self.terms.items() if factor}
        return Linear(terms, self.constant * factor)

    def expanded(self, meaning: Callable[[Any], "Linear"]) -> "Linear":
        """With each term replaced by an expression."""
        return sum((meaning(t) * f for t, f in self.terms.items()), Linear({}, self.constant))

    def solved_for(self, term: Any) -> "Linear":
        """The value of that term at which this is zero."""
        return Linear.of(term) - self * (1 / self.terms[term])

    @property
    def scale(self) -> Fraction:
        """The least positive number that makes all factors whole."""
        factors = self.terms.values()
        whole = math.lcm(*(own.denominator for own in factors))
        return Fraction(whole, math.gcd(*(own.numerator for own in factors)) or 1)

    def at(self, values: np.ndarray, skip_missing: bool = False) -> np.ndarray:
        """Its values, for parts ``(parts, n)``."""
        scale, rows = self.scale, values[[*self.terms]]
        rows = np.nan_to_num(rows, posinf=np.inf) if skip_missing else rows
        with np.errstate(invalid="ignore", over="ignore"):
            total = np.array([float(own * scale) for own in self.terms.values()]) @ rows
            return (total + float(self.constant * scale)) / float(scale)


def simplest(value: float, tolerance: float) -> Fraction:
    """The number with the fewest digits, or whose inverse has, that is this close to the value."""
    if abs(value) <= tolerance:
        return Fraction(0)
    for digits in range(15):
        for found in (Fraction(f"{value:.{digits}e}"), 1 / Fraction(f"{1 / value:.{digits}e}")):
            if abs(found - Fraction(value)) <= tolerance:
                return found
    return Fraction(value)
