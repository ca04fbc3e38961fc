"""Find an order of the columns, and few parents for each, from their ranks.

Each column is expanded in a few smooth functions of its rank. Correlations between two columns'
functions then show a dependence of the mean, of the spread or of the shape, straight or curved.
"""

import math
from collections.abc import Sequence

import torch
from scipy.special import chdtri
from torch import Tensor

MOST_PARENTS = 16
_MOST_ROWS = 4000
_FUNCTIONS = 8
_PROBES = 4
# The chance that a column takes one more parent than it needs.
_FALSE_PARENT = 0.02


def is_auto(option: object) -> bool:
    return isinstance(option, str) and option == "auto"


class Dependence:
    """The functions ``(columns, functions, n)`` of some rows: centred, and orthonormal."""

    def __init__(self, rows: tuple[Tensor, Tensor, Tensor]) -> None:
        self.generator = generator = torch.Generator().manual_seed(0)
        weights = rows[2]
        # Rows are thinned by their weights. Repeating them instead would fake evidence.
        kept = torch.rand(len(weights), generator=generator) < (
            weights * weights.sum() / weights.square().sum()
        )
        kept |= int(kept.sum()) < 2
        chosen = kept.nonzero()[:, 0]
        chosen = chosen[torch.randperm(len(chosen), generator=generator)[:_MOST_ROWS]]
        self.rows, self.table = len(chosen), _functions_of_rank(len(chosen))
        self.columns, self.context = (self._expand(part[chosen].T) for part in rows[:2])

    def order(self) -> list[int]:
        """Each next column is the one tied most closely to an earlier one.

        A column waits for one that predicts it better than it predicts that one, as x does x^2.
        """
        count, functions, _ = self.columns.shape
        probes = self.columns[:, :_PROBES].flatten(0, 1)
        ties, predicts = torch.zeros(2, count, count)
        for column, own in enumerate(self.columns):
            squares = (own @ probes.T).view(functions, count, -1).square()
            ties[column], predicts[column] = squares[:_PROBES].sum((0, 2)), squares[..., 0].sum(0)
        ties.fill_diagonal_(0)
        leads = (predicts - predicts.T - 4 * functions / self.rows).clamp(min=0)
        closeness = 1e-3 * ties.mean(0)
        order: list[int] = []
        for _ in range(count):
            merit = closeness - 4 * leads.amax(0)
            merit[order] = -math.inf
            order.append(int(merit.argmax()))
            closeness, leads[order[-1]] = closeness.maximum(ties[order[-1]]), 0
        return order

    def parents(self, order: Sequence[int]) -> dict[int, list[int]]:
        """For each column, the earlier ones that it still depends on given its other parents."""
        ordered = self.columns[list(order)]
        affordable = max(self.rows // 10 // max(len(self.context), 1), 1)
        known = _orthonormal(self.context[:, :affordable].flatten(0, 1))
        return {
            column: [order[place] for place in self._select(ordered[:stage], ordered[stage], known)]
            for stage, column in enumerate(order)
        }

    def _expand(self, values: Tensor) -> Tensor:
        """The functions of columns ``(columns, n)``. Ties are broken at random."""
        ranks = torch.empty(values.shape, dtype=torch.int64)
        for rank, column in zip(ranks, values, strict=True):
            shuffle = torch.randperm(self.rows, generator=self.generator)
            rank[shuffle[column[shuffle].argsort(stable=True)]] = torch.arange(self.rows)
        return self.table[ranks].mT.contiguous()

    def _select(self, candidates: Tensor, own: Tensor, known: Tensor) -> list[int]:
        """Add the candidate that says most about the residual, until none says more than chance."""
        count, functions, _ = candidates.shape
        chosen: list[int] = []
        # What is left of each candidate's Gram matrix once the known functions are taken off.
        overlap = candidates @ known.T
        gram = 1.001 * torch.eye(functions) - overlap @ overlap.mT
        while len(chosen) < min(count, MOST_PARENTS) and len(known) < self.rows / 3:
            residual = _without(own[:1], known)
            shapes = self._expand(residual)[0, 1:_PROBES]
            products = residual * candidates[chosen[:2], 0]
            probes = _orthonormal(_without(torch.cat([residual, shapes, products]), known))
            evidence = (self.rows - len(known)) * torch.linalg.solve_triangular(
                torch.linalg.cholesky(gram), candidates @ probes.T, upper=False
            ).square()
            # A straight line, any mean, and anything at all: each against its own threshold.
            tests = [evidence[:, :1, :1], evidence[:, :, :1], evidence[:, :_PROBES], evidence]
            level = _FALSE_PARENT / count / len(tests)
            gains = [test.sum((1, 2)) - float(chdtri(test[0].numel(), level)) for test in tests]
            gain = torch.stack(gains).amax(0)
            gain[chosen] = -math.inf
            if not gain.max() > 0:
                break
            chosen.append(int(gain.argmax()))
            added = _orthonormal(_without(candidates[chosen[-1]], known))
            overlap = candidates @ added.T
            gram, known = gram - overlap @ overlap.mT, torch.cat([known, added])
        return chosen


def _functions_of_rank(rows: int) -> Tensor:
    """``(rows, functions)``: the normal score, its capped square, and cosines."""
    u = (torch.arange(rows) + 0.5) / rows
    score = torch.special.ndtri(u)
    waves = [(math.pi * k * u).cos() for k in (3, 4, 1, 2, 5, 6)]
    functions = torch.stack([score, score.square().clamp(max=5), *waves])
    return _orthonormal(functions[: min(rows // 12 + 1, _FUNCTIONS)]).T.contiguous()


def _without(functions: Tensor, known: Tensor) -> Tensor:
    return functions - functions @ known.T @ known


def _orthonormal(functions: Tensor) -> Tensor:
    """Gram-Schmidt after centring. A function that adds nothing new becomes zero."""
    centred = functions - functions.mean(1, keepdim=True)
    basis, triangle = torch.linalg.qr(centred.T.double())
    return (basis * (triangle.diagonal().abs() > 1e-4)).T.to(functions.dtype)
