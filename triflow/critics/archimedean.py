"""Clayton's and Gumbel's copulas, whose columns are extreme together in one tail.

An Archimedean copula is C(u) = psi(sum of psi^-1(u_j)). Given k columns whose terms add up to t,
the next one has the CDF psi^(k)(t + psi^-1(u)) / psi^(k)(t), for the k-th derivative psi^(k). See
Hofert, Mächler and McNeil (2012). All values here are normal scores, and probabilities are logs.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr

from triflow.critics.margin import FARTHEST_SCORE, interpolate
from triflow.critics.protocol import NODES

_PARENT_SCORES = torch.linspace(
    FARTHEST_SCORE, -FARTHEST_SCORE - 1, 69, dtype=torch.float64, device="cpu"
)
_BISECTIONS = 18


@dataclass(frozen=True)
class Archimedean(ABC):
    """The copula whose pairs of columns have this Kendall's ``tau``, given so many ``parents``."""

    tau: float
    parents: int

    @abstractmethod
    def inverse(self, log_u: Tensor) -> Tensor:
        """Give psi^-1(u)."""

    @abstractmethod
    def log_derivative(self, t: Tensor, order: int) -> Tensor:
        """Give the logarithm of the size of psi's derivative of this order."""

    def log_density(self, log_u: Tensor) -> Tensor:
        """Give the copula density ``(n,)`` of the last of the columns ``(n, parents + 1)``."""
        terms = self.inverse(log_u)
        given, last = terms[:, :-1].sum(1), terms[:, -1]
        joint = self.log_derivative(given + last, self.parents + 1)
        return joint - self.log_derivative(given, self.parents) - self.log_derivative(last, 1)

    def quantiles(self, scores: Tensor) -> Tensor:
        """Give the next column's quantiles ``(nodes, n)``, given scores ``(n, parents)``."""
        log_given = self.inverse(log_ndtr(scores)).sum(1).log()
        knots, table = self._table
        return torch.stack([interpolate(log_given, knots, row) for row in table])

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """Some values of log t, and the quantiles there. The law depends on nothing else."""
        given = self.inverse(log_ndtr(_PARENT_SCORES))
        targets = log_ndtr(NODES)[:, None] + self.log_derivative(given, self.parents)
        scores, step = torch.zeros_like(targets), FARTHEST_SCORE
        for _ in range(_BISECTIONS):
            step /= 2
            reached = self.log_derivative(given + self.inverse(log_ndtr(scores)), self.parents)
            scores += torch.where(reached < targets, step, -step)
        return given.log().numpy(), scores.numpy()


class Clayton(Archimedean):
    """psi(t) = (1 + t)^(-1 / theta). Low values come together."""

    @property
    def theta(self) -> float:
        return 2 * self.tau / (1 - self.tau)

    def inverse(self, log_u: Tensor) -> Tensor:
        return (-self.theta * log_u).expm1()

    def log_derivative(self, t: Tensor, order: int) -> Tensor:
        power = 1 / self.theta
        return math.lgamma(power + order) - math.lgamma(power) - (power + order) * t.log1p()


class Gumbel(Archimedean):
    """psi(t) = exp(-t^alpha), with alpha = 1 - tau. High values come together."""

    def inverse(self, log_u: Tensor) -> Tensor:
        return ((-log_u).log() / (1 - self.tau)).exp()

    def log_derivative(self, t: Tensor, order: int) -> Tensor:
        """The derivative is psi(t) / t^order, times a polynomial in t^alpha."""
        alpha, log_t = 1 - self.tau, t.log()
        coefficients = np.ones(1)
        for taken in range(order):
            kept = (taken - alpha * np.arange(taken + 1)) * coefficients
            coefficients = np.r_[kept, 0] + np.r_[0, alpha * coefficients]
        power = (alpha * log_t).exp()
        polynomial = torch.zeros_like(t)
        for coefficient in coefficients[::-1].tolist():
            polynomial = polynomial * power + coefficient
        return polynomial.log() - power - order * log_t
