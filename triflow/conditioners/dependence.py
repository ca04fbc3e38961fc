"""Find an order of the columns, and few parents for each, from their ranks.

``fit``, ``grow`` and the table model call this for ``order="auto"`` and ``parents="auto"``. Each
column is expanded in a few smooth functions of its rank. Correlations between two columns'
functions then show a dependence of the mean, of the spread or of the shape, straight or curved.
Ranks blur a relation that is finer than their own noise, as between neighbouring points of a smooth
curve. So a linear regression on the values themselves may add parents.
"""

import math
from collections.abc import Sequence
from itertools import islice

import torch
from scipy.special import chdtri
from torch import Tensor

from triflow.conditioners.stepwise import strongest_predictors

# These bound the cost of the search, and the size of the networks that it leads to.
_MOST_PARENTS = 16
_MOST_ROWS = 4000
# A column is expanded in one function for every dozen rows, up to eight. The first is its normal
# score.
_ROWS_A_FUNCTION = 12
# The *probes* are the functions of a column that another column is tested against. These leading
# ones say most about its location and its scale.
_PROBES = 4
# The squared normal score is capped here, so that a few extreme rows cannot dominate it.
_LARGEST_SQUARE = 5
# The probability that a column takes one more parent than it needs.
_FALSE_PARENT = 0.02
# The context's functions use up at most a tenth of the rows' degrees of freedom, and all
# regressors together a third.
_ROWS_A_CONTEXT_FUNCTION = 10
_ROWS_A_REGRESSOR = 3
# The *lead* of a over b is how much better a predicts b than b predicts a. It counts once it is
# this many times what noise gives, and then weighs this many times as much as closeness.
_LEAD = 4
# The mean dependence on all columns only breaks ties, as for the first column.
_TIE_BREAK = 1e-3
# This diagonal keeps a candidate's Gram matrix positive once the regressors are taken off it.
_GRAM_DIAGONAL = 1.001
# A function of which less than this is left adds nothing to the ones before it.
_NEGLIGIBLE_NORM = 1e-4
# A line through the values adds its parents if it leaves at most this part of what the ranks leave.
_SHARPER_THAN_RANKS = 0.5


def is_auto(option: object) -> bool:
    """Say whether an order or a graph is to be found from the rows."""
    return isinstance(option, str) and option == "auto"


class Dependence:
    """The dependence among the columns of some rows: ``x``, their contexts, and their weights.

    Attributes:
        columns: The functions ``(columns, functions, n)`` of each column, centred and orthonormal.
        context: The same for the context's columns.
        correlations: Those of the columns' values, in float64.

    Examples:
        >>> x = torch.randn(500, 3, generator=torch.Generator().manual_seed(0))
        >>> x[:, 2] += 2 * x[:, 0] ** 2
        >>> Dependence((x, x[:, :0], torch.ones(500))).parents([0, 1, 2])
        {0: [], 1: [], 2: [0]}
    """

    def __init__(self, rows: tuple[Tensor, Tensor, Tensor]) -> None:
        x, context, weights = rows
        self.generator = torch.Generator().manual_seed(0)
        chosen = self._thinned(weights)
        self.rows = len(chosen)
        self.functions_of_rank = _functions_of_rank(self.rows)
        self.columns = self._expand(x[chosen].T)
        self.context = self._expand(context[chosen].T)
        self.correlations = x[chosen].T.double().corrcoef().view(x.shape[1], -1).nan_to_num(0)

    def order(self) -> list[int]:
        """Order the columns so that each next one is the most dependent on an earlier one.

        If a predicts b better than b predicts a, a tends to come first, as x does before x^2.
        """
        count, functions, _ = self.columns.shape
        probes = self.columns[:, :_PROBES].flatten(0, 1)
        strengths, r_squared = torch.zeros(2, count, count)
        for column, expansion in enumerate(self.columns):
            squared_correlations = (expansion @ probes.T).view(functions, count, -1).square()
            strengths[column] = squared_correlations[:_PROBES].sum((0, 2))
            r_squared[column] = squared_correlations[..., 0].sum(0)
        strengths.fill_diagonal_(0)
        noise_level = functions / self.rows  # Independent columns have about this R squared.
        leads = (r_squared - r_squared.T - _LEAD * noise_level).clamp(min=0)

        closeness = _TIE_BREAK * strengths.mean(0)
        order: list[int] = []
        for _ in range(count):
            priority = closeness - _LEAD * leads.amax(0)
            priority[order] = -math.inf
            column = int(priority.argmax())
            order.append(column)
            closeness = closeness.maximum(strengths[column])
            leads[column] = 0
        return order

    def parents(self, order: Sequence[int]) -> dict[int, list[int]]:
        """Give each column the earlier ones that it still depends on, given its other parents."""
        ordered = self.columns[list(order)]
        # Every regression includes the context, with at least one function of each column.
        functions_each = self.rows // (_ROWS_A_CONTEXT_FUNCTION * len(self.context) or 1)
        regressors = _orthonormal(self.context[:, : functions_each or 1].flatten(0, 1))
        correlations = self.correlations[list(order)][:, list(order)]
        parents = {}
        for stage, column in enumerate(order):
            stages, left = self._select(ordered[:stage], ordered[stage, :1], regressors)
            on_a_line, left_by_line = self._select_linear(correlations[: stage + 1, : stage + 1])
            if left_by_line < _SHARPER_THAN_RANKS * left:
                stages = [*dict.fromkeys(on_a_line + stages)][:_MOST_PARENTS]
            parents[column] = [order[parent] for parent in stages]
        return parents

    def _thinned(self, weights: Tensor) -> Tensor:
        """Sample rows by weight, each at most once, since repeats would overstate dependence."""
        probabilities = weights * weights.sum() / weights.square().sum()
        (chosen,) = torch.where(torch.rand(len(weights), generator=self.generator) < probabilities)
        if len(chosen) < 2:
            chosen = torch.arange(len(weights))
        return chosen[torch.randperm(len(chosen), generator=self.generator)[:_MOST_ROWS]]

    def _expand(self, columns: Tensor) -> Tensor:
        """Give the functions of columns ``(columns, n)``. Ties are broken at random."""
        ranks = torch.empty(columns.shape, dtype=torch.int64)
        for rank, values in zip(ranks, columns, strict=True):
            shuffle = torch.randperm(self.rows, generator=self.generator)
            rank[shuffle[values[shuffle].argsort(stable=True)]] = torch.arange(self.rows)
        return self.functions_of_rank[ranks].mT.contiguous()

    def _select(
        self, candidates: Tensor, score: Tensor, regressors: Tensor
    ) -> tuple[list[int], float]:
        """Choose parents greedily for the column with this normal score ``(1, n)``.

        Each round adds the candidate that says most about the residual, until none says more than
        noise would. The share of the score's variance that is then left comes with the parents.
        """
        count, functions, _ = candidates.shape
        chosen: list[int] = []
        # This is the Gram matrix of what the regressors leave of each candidate's functions.
        gram = _GRAM_DIAGONAL * torch.eye(functions) - _explained(candidates, regressors)
        for _ in range(min(count, _MOST_PARENTS)):
            if _ROWS_A_REGRESSOR * len(regressors) >= self.rows:
                break
            first_parents = candidates[chosen[:2], 0]  # These are two parents' normal scores.
            probes = self._probes(_residuals(score, regressors), first_parents, regressors)
            correlations = torch.linalg.solve_triangular(
                torch.linalg.cholesky(gram), candidates @ probes.T, upper=False
            )
            excess = _excess_over_noise((self.rows - len(regressors)) * correlations.square())
            excess[chosen] = -math.inf
            largest, best = excess.max(0)
            if not largest > 0:
                break
            chosen.append(int(best))
            added = _orthonormal(_residuals(candidates[best], regressors))
            gram = gram - _explained(candidates, added)
            regressors = torch.cat([regressors, added])
        return chosen, float(_residuals(score, regressors).square().sum())

    def _select_linear(self, correlations: Tensor) -> tuple[list[int], float]:
        """Act as ``_select``, by likelihood ratio tests of lines through the values."""
        threshold = chdtri(1, _FALSE_PARENT / len(correlations))
        chosen: list[int] = []
        left = 1.0
        for parent, left_after in islice(strongest_predictors(correlations), _MOST_PARENTS):
            if (self.rows - len(chosen) - 2) * math.log(left / left_after) < threshold:
                break
            chosen.append(parent)
            left = left_after
        return chosen, left

    def _probes(self, residual: Tensor, first_parents: Tensor, regressors: Tensor) -> Tensor:
        """Give the residual, functions of its rank, and its products with the first parents."""
        shapes = self._expand(residual)[0, 1:_PROBES]
        probes = torch.cat([residual, shapes, residual * first_parents])
        return _orthonormal(_residuals(probes, regressors))


def _excess_over_noise(statistics: Tensor) -> Tensor:
    """Give how far each candidate passes the threshold of the best of four chi-squared tests.

    ``statistics`` are ``(candidates, functions, probes)``. The tests look for a straight line, for
    any mean, for a smooth effect on any probe, and for anything at all.
    """
    tests = [statistics[:, :1, :1], statistics[:, :, :1], statistics[:, :_PROBES], statistics]
    significance = _FALSE_PARENT / len(statistics) / len(tests)
    excesses = [test.sum((1, 2)) - chdtri(test[0].numel(), significance) for test in tests]
    return torch.stack(excesses).amax(0)


def _functions_of_rank(rows: int) -> Tensor:
    """Give ``(rows, functions)``: the normal score, its capped square, and cosines."""
    u = (torch.arange(rows) + 0.5) / rows
    score = torch.special.ndtri(u)
    # The two slowest cosines come late, as they resemble the score and its square.
    cosines = (math.pi * torch.tensor([3, 4, 1, 2, 5, 6]).outer(u)).cos()
    functions = torch.vstack([score, score.square().clamp(max=_LARGEST_SQUARE), cosines])
    return _orthonormal(functions[: rows // _ROWS_A_FUNCTION + 1]).T.contiguous()


def _explained(candidates: Tensor, regressors: Tensor) -> Tensor:
    """Give the share of each candidate's Gram matrix that orthonormal regressors account for."""
    overlap = candidates @ regressors.T
    return overlap @ overlap.mT


def _residuals(functions: Tensor, regressors: Tensor) -> Tensor:
    return functions - functions @ regressors.T @ regressors


def _orthonormal(functions: Tensor) -> Tensor:
    """Centre functions ``(k, n)`` and make them orthonormal. One that adds nothing becomes zero."""
    centred = functions - functions.mean(1, keepdim=True)
    basis, triangle = torch.linalg.qr(centred.T.double())
    is_new = triangle.diagonal().abs() > _NEGLIGIBLE_NORM
    return basis.where(is_new, 0).T.to(functions.dtype)
