"""The linear expression in which all rules are written.

Its factors are fractions, so that a sum of cents or of seconds stays exact while it is rearranged.
``applying/`` evaluates the finished expressions on tensors. This module imports nothing of triflow.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

_FLOAT_DIGITS = 15


@dataclass(frozen=True)
class Linear:
    """A constant plus a sum of terms, each with a factor other than zero.

    A term is any hashable key, such as the name of a column or the index of a part.

    Examples:
        >>> equation = Linear.of("total") - Linear.of("fare") * 2 - 1
        >>> equation.solved_for("fare")
        Linear(terms={'total': Fraction(1, 2)}, constant=Fraction(-1, 2))
    """

    terms: dict[Any, Fraction] = field(default_factory=dict)
    constant: Fraction = Fraction(0)

    @classmethod
    def of(cls, term: Any) -> "Linear":
        """Give the expression that is just this term."""
        return cls({term: Fraction(1)})

    def __add__(self, other: "Linear | Fraction | float") -> "Linear":
        if not isinstance(other, Linear):
            return Linear(self.terms, self.constant + Fraction(other))
        sums = {term: self.terms.get(term, 0) + factor for term, factor in other.terms.items()}
        terms = {term: factor for term, factor in (self.terms | sums).items() if factor}
        return Linear(terms, self.constant + other.constant)

    def __neg__(self) -> "Linear":
        return self * -1

    def __sub__(self, other: "Linear | Fraction | float") -> "Linear":
        return self + -other

    def __mul__(self, multiple: Fraction | int) -> "Linear":
        terms = {term: factor * multiple for term, factor in self.terms.items() if multiple}
        return Linear(terms, self.constant * multiple)

    def __truediv__(self, divisor: Fraction) -> "Linear":
        return self * (1 / divisor)

    def expanded(self, meaning: Callable[[Any], "Linear"]) -> "Linear":
        """Replace each term by the expression that ``meaning`` gives for it."""
        products = (meaning(term) * factor for term, factor in self.terms.items())
        return sum(products, Linear({}, self.constant))

    def solved_for(self, term: Any) -> "Linear":
        """Give the value of a term at which this expression is zero."""
        return Linear.of(term) - self / self.terms[term]

    @cached_property
    def scale(self) -> Fraction:
        """The least positive multiplier that makes all factors whole: 6 for ``a / 2 + b / 3``."""
        factors = self.terms.values()
        denominator = math.lcm(*(factor.denominator for factor in factors))
        return Fraction(denominator, math.gcd(*(factor.numerator for factor in factors)) or 1)

    def at(self, values: np.ndarray, skip_missing: bool = False) -> np.ndarray:
        """Evaluate it ``(n,)``, where each term is the index of a row of ``values`` ``(k, n)``.

        A missing value gives NaN, or counts as 0 with ``skip_missing``. The sum is taken with whole
        factors, so it is exact for whole values.
        """
        whole = self * self.scale
        terms = values[[*self.terms]]
        if skip_missing:
            terms = np.nan_to_num(terms, posinf=np.inf)
        with np.errstate(invalid="ignore", over="ignore"):
            total = np.array([*whole.terms.values()], dtype=float) @ terms
            return (total + float(whole.constant)) / float(self.scale)


def simplest(value: float, tolerance: float) -> Fraction:
    """Find the number within the tolerance that has the fewest digits, as itself or as 1 / x.

    Examples:
        >>> simplest(0.0801, 0.001), simplest(0.33333, 0.0001)
        (Fraction(2, 25), Fraction(1, 3))
    """
    if abs(value) <= tolerance:
        return Fraction(0)
    exact = Fraction(value)
    for digits in range(_FLOAT_DIGITS):
        for rounded in Fraction(f"{value:.{digits}e}"), 1 / Fraction(f"{1 / value:.{digits}e}"):
            if abs(rounded - exact) <= tolerance:
                return rounded
    return exact
