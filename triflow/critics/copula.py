"""A parametric copula of a column and its strongest parents. It knows the joint tails.

Beyond the rows, a network can only guess whether extremes come together. A copula that fits the
rows says so at any depth. The families are Student's, which includes the normal one, and Clayton's
and Gumbel's in either tail. The likeliest one is taken.
"""

import math
from dataclasses import dataclass
from itertools import islice, product
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr

from triflow.conditioners.stepwise import strongest_predictors
from triflow.critics import student
from triflow.critics.archimedean import Archimedean, Clayton, Gumbel
from triflow.critics.protocol import NODES, Cases, Guest

_MOST_PARENTS = 8
_ARCHIMEDEAN_FAMILIES: tuple[type[Archimedean], ...] = (Clayton, Gumbel)
_MOST_ARCHIMEDEAN_PARENTS = 4  # All pairs of them are alike, which seldom holds for more.
_TAUS = (0.02, 0.88)  # Beyond this range, the generators overflow.
_TAU_CHANGES = np.linspace(-0.06, 0.06, 7)
# Tail dependence must gain so many nats over the normal copula, as Akaike's criterion has it.
_COST_OF_A_PARAMETER = 1.0
_RIDGE = 1e-6  # This keeps the correlations of exact copies definite.


class _Family(Protocol):
    """A conditional law of the last column's normal score, given the others'."""

    def quantiles(self, scores: Tensor) -> Tensor:
        """Give the scores ``(nodes, n)`` at the ``NODES``, given the parents' ``(n, k)``."""

    def refitted(self, scores: Tensor, weights: Tensor) -> "_Family":
        """Give the law of these rows ``(n, k + 1)``, in the same family."""


def fit_copula(cases: Cases) -> Guest | None:
    """Fit the copula to a stage's rows. It is None if the column has no margin."""
    *input_margins, margin = cases.margins
    numbers = [index for index, input_margin in enumerate(input_margins) if input_margin]
    if not margin:
        return None
    scores, weights = _scores(cases, numbers), cases.weights
    steps = islice(strongest_predictors(_correlations(scores, weights)), _MOST_PARENTS)
    strongest = [predictor for predictor, _ in steps]
    scores = scores[:, [*strongest, -1]]
    fits = _student_fits(scores, weights)
    if numbers:  # Without parents, each family is just the margin.
        fits.append(_archimedean_fit(scores, weights))
    _, family = max(fits, key=lambda fit: fit[0])
    return _Copula(cases, [numbers[index] for index in strongest], family)


@dataclass(frozen=True)
class _Copula:
    """A ``family`` for the inputs with the indices ``parents``, with the margins of the cases."""

    cases: Cases
    parents: list[int]
    family: _Family

    def quantiles(self, inputs: Tensor) -> Tensor:
        return self._quantiles(self.family, inputs)

    def held_out_quantiles(self) -> Tensor:
        def predict(others: Cases, inputs: Tensor) -> Tensor:
            family = self.family.refitted(_scores(others, self.parents), others.weights)
            return self._quantiles(family, inputs)

        return self.cases.held_out(predict)

    def _quantiles(self, family: _Family, inputs: Tensor) -> Tensor:
        margins: list = self.cases.margins
        return margins[-1].to_levels(
            family.quantiles(_parent_scores(margins, self.parents, inputs))
        )


@dataclass(frozen=True)
class _Student:
    """Student's copula. Its conditional laws are Student's too (Ding 2016).

    Attributes:
        factor: The Cholesky factor of the correlations of the parents and the column.
    """

    freedom: float
    factor: Tensor

    @classmethod
    def of(cls, x: Tensor, weights: Tensor, freedom: float, start: Tensor) -> "_Student":
        """Fit it to Student values ``(n, k + 1)`` by two steps of EM, from these correlations."""
        factor = torch.linalg.cholesky(start)
        for _ in range(2):
            distances = _whitened(x, factor).square().sum(0)
            factor = torch.linalg.cholesky(_correlations(x, weights / (freedom + distances)))
        return cls(freedom, factor)

    def log_density(self, x: Tensor) -> Tensor:
        """Give the copula density ``(n,)`` of the last of the Student values ``(n, k + 1)``."""
        locations, scales, freedom = self._conditional(x[:, :-1])
        conditional = student.log_density((x[:, -1] - locations) / scales, freedom) - scales.log()
        return conditional - student.log_density(x[:, -1], self.freedom)

    def quantiles(self, scores: Tensor) -> Tensor:
        locations, scales, freedom = self._conditional(student.from_scores(scores, self.freedom))
        x = locations + scales * student.from_scores(NODES, freedom)[:, None]
        return student.to_scores(x, self.freedom)

    def refitted(self, scores: Tensor, weights: Tensor) -> "_Student":
        x = student.from_scores(scores, self.freedom)
        return self.of(x, weights, self.freedom, _correlations(scores, weights))

    def _conditional(self, parents: Tensor) -> tuple[Tensor, Tensor, float]:
        white = _whitened(parents, self.factor[:-1, :-1])
        freedom = self.freedom + len(white)
        spreads = ((self.freedom + white.square().sum(0)) / freedom).sqrt()
        return self.factor[-1, :-1] @ white, self.factor[-1, -1] * spreads, freedom


@dataclass(frozen=True)
class _Turned:
    """An Archimedean copula of the leading parents. The ``signs`` ``(k + 1,)`` mirror columns.

    Its one parameter is not refitted, as it cannot overfit.
    """

    copula: Archimedean
    signs: Tensor

    def log_likelihood(self, log_u: dict[int, Tensor], weights: Tensor) -> float:
        """Score rows ``(n, k + 1)``, given as the log ranks of their scores times 1 and -1."""
        columns = [*range(self.copula.parents), -1]
        turned = log_u[1][:, columns].where(self.signs[columns] > 0, log_u[-1][:, columns])
        return float((self.copula.log_density(turned) @ weights).nan_to_num(-math.inf))

    def quantiles(self, scores: Tensor) -> Tensor:
        turned = (scores * self.signs[:-1])[:, : self.copula.parents]
        quantiles = self.copula.quantiles(turned)
        return quantiles if self.signs[-1] > 0 else -quantiles.flip(0)

    def refitted(self, scores: Tensor, weights: Tensor) -> "_Turned":
        return self


def _student_fits(scores: Tensor, weights: Tensor) -> list[tuple[float, _Family]]:
    """Give Student's copula for each number of degrees, with its log-likelihood less its costs."""
    start, parents = _correlations(scores, weights), scores.shape[1] - 1
    fits: list[tuple[float, _Family]] = []
    for freedom in student.FREEDOMS:
        x = student.from_scores(scores, freedom)
        family = _Student.of(x, weights, freedom, start)
        parameters = parents + (freedom < student.FREEDOMS[-1])
        log_likelihood = float(family.log_density(x) @ weights)
        fits.append((log_likelihood - _COST_OF_A_PARAMETER * parameters, family))
    return fits


def _archimedean_fit(scores: Tensor, weights: Tensor) -> tuple[float, _Family]:
    """Give the likeliest Archimedean copula, with its log-likelihood less its costs."""
    correlations = _correlations(scores, weights)[-1]
    signs = torch.ones_like(correlations).copysign(correlations)
    # This is Kendall's tau of a normal copula, which is near enough to choose a family by.
    taus = (2 / math.pi * correlations[:-1].abs().asin()).tolist()
    log_u = {sign: log_ndtr(sign * scores) for sign in (1, -1)}

    def fit(
        family: type[Archimedean], tau: float, parents: int, sign: int
    ) -> tuple[float, _Turned]:
        turned = _Turned(family(float(np.clip(tau, *_TAUS)), parents), sign * signs)
        return turned.log_likelihood(log_u, weights), turned

    counts = range(1, min(len(taus), _MOST_ARCHIMEDEAN_PARENTS) + 1)
    fits = [
        fit(family, sum(taus[:count]) / count, count, sign)
        for family, count, sign in product(_ARCHIMEDEAN_FAMILIES, counts, (1, -1))
    ]
    _, rough = max(fits, key=lambda fit: fit[0])
    copula, sign = rough.copula, int(rough.signs[-1])
    fits = [fit(type(copula), copula.tau + step, copula.parents, sign) for step in _TAU_CHANGES]
    log_likelihood, best = max(fits, key=lambda fit: fit[0])
    return log_likelihood - 2 * _COST_OF_A_PARAMETER, best  # Its family counts as a parameter.


def _scores(cases: Cases, parents: list[int]) -> Tensor:
    """Give the normal scores ``(n, k + 1)`` of these inputs and of the column."""
    margins: list = cases.margins
    of_parents = _parent_scores(margins, parents, cases.inputs)
    return torch.cat([of_parents, margins[-1].to_scores(cases.levels)[:, None]], 1)


def _parent_scores(margins: list, parents: list[int], inputs: Tensor) -> Tensor:
    scores = inputs.new_empty(len(parents), len(inputs))
    for row, parent in zip(scores, parents, strict=True):
        row.copy_(margins[parent].to_scores(inputs[:, parent]))
    return scores.T


def _correlations(x: Tensor, weights: Tensor) -> Tensor:
    """Give the weighted correlations of columns ``(n, k)`` whose centres are zero."""
    moments = (x.T * weights) @ x
    scales = moments.diagonal().sqrt().clamp(min=_RIDGE)
    return (moments / scales.outer(scales) * (1 - _RIDGE)).fill_diagonal_(1)


def _whitened(x: Tensor, factor: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, x.T, upper=False)
