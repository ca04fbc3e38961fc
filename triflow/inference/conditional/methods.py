"""The four ways to get a column's law: from a list, from its layer, by quadrature, or from draws.

``choice.py`` picks one for each row, and ``law.py`` puts a caller's questions to it. A method
serves B rows. Its arguments and results are ``(m, B)``, in float64 and the flow's units, on the
CPU.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.chunks import map_rows
from triflow.inference.conditional.quadrature import Pieces, count_up_to, integrate, last_up_to
from triflow.inference.posterior import Posterior
from triflow.inference.protocols import ColumnLaw
from triflow.inference.sampler import DISTINCT, FOR_STATISTICS, Effort

# Up to _ROWS_IN_FULL rows get the most draws each. A larger batch shares the same total of draws.
_ROWS_IN_FULL = 8
_FEWEST_DRAWS = 256
_MOST_EXACT_DRAWS = 2**16
_MOST_DRAWS_BY_PARTICLES = 2**12
_DRAWS_BEYOND = 4  # For a far quantile, the draws are increased until this many lie beyond it.
# These bound the memory: of all draws of the column, and of the whole rows drawn at once.
_MOST_DRAWS_KEPT = 2**24
_DRAWS_AT_ONCE = 2**18
_EXTREME_LOG_ODDS = (-80, 37)  # They stand in for q = 0 and q = 1; float64 rounds to 1 at 37.
_SAME_VALUE = 1e-9  # It bounds the relative error that a change of units gives a value.


class Method(ABC):
    """The law of one column in each of B rows, given that row's evidence and context."""

    @abstractmethod
    def cdf(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def quantile(self, q: Tensor) -> Tensor: ...

    @abstractmethod
    def log_prob(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def moments(self) -> tuple[Tensor, Tensor]:
        """Give the mean and the variance, both ``(B,)``."""

    def masses(self, y: Tensor) -> Tensor:
        """Give the probabilities of discrete values."""
        return self.log_prob(y).exp()

    def far_quantile(self, q: Tensor) -> Tensor:
        """Give quantiles near 0 or 1. A law from draws gives its least or greatest draw."""
        return self.quantile(q)

    def sample(self, u: Tensor, generator: torch.Generator) -> Tensor:
        """Give a draw for each uniform number."""
        return self.quantile(u)


class Served(NamedTuple):
    """A method, and the indices of the rows that it serves."""

    rows: Tensor
    method: Method


class Listed(Method):
    """A law over a few ascending values ``(k,)``, from the log of each one's weight ``(k, B)``."""

    def __init__(self, values: Tensor, log_weights: Tensor) -> None:
        self.values = values
        self.log_probs = log_weights.log_softmax(0)
        self.probabilities = self.log_probs.exp()
        # The probability below each value, and then exactly 1. It is NaN for a row with no weight.
        totals = torch.cat([0 * self.probabilities[:1], self.probabilities.cumsum(0)])
        self.below = totals / totals[-1]

    def cdf(self, y: Tensor) -> Tensor:
        return self.below.gather(0, torch.searchsorted(self.values, y.contiguous(), right=True))

    def quantile(self, q: Tensor) -> Tensor:
        # It is the last value that has a probability of less than q below it.
        index = last_up_to(self.below[:-1], q.nextafter(torch.zeros_like(q)))
        return self.values[index].masked_fill(self.below[-1].isnan(), math.nan)

    def log_prob(self, y: Tensor) -> Tensor:
        index = torch.searchsorted(self.values, y.contiguous()).clamp(max=len(self.values) - 1)
        return self.log_probs.gather(0, index).where(self.values[index] == y, -math.inf)

    def moments(self) -> tuple[Tensor, Tensor]:
        mean = self.values @ self.probabilities
        return mean, (self.probabilities * (self.values[:, None] - mean).square()).sum(0)


class ByMarginals(Method):
    """A method whose density at y is the ratio p(evidence, column = y) / p(evidence).

    The evidence of the ``posterior`` includes that the column is present.
    """

    def __init__(self, posterior: Posterior, column: int) -> None:
        self.posterior = posterior
        self.column = column

    @cached_property
    def log_total(self) -> Tensor:
        return self.posterior.log_marginals()

    def log_prob(self, y: Tensor) -> Tensor:
        ratios = log_joints(self.posterior, self.column, y) - self.log_total
        # Both may be estimates, whose ratio could put a probability above 1.
        has_mass = self.posterior.sweep.columns[self.column].has_mass(y)
        return ratios.clamp(max=0).where(has_mass, ratios)


class OfLayer(ByMarginals):
    """The layer's own ``law``, where the column's parents are known and no descendant is."""

    rows_at_once = 4096  # This bounds the memory of the moments, which cut each row into pieces.

    def __init__(self, posterior: Posterior, column: int, law: ColumnLaw) -> None:
        super().__init__(posterior, column)
        self.law = law

    def cdf(self, y: Tensor) -> Tensor:
        return self._layer_log_odds(y).sigmoid()

    def quantile(self, q: Tensor) -> Tensor:
        return self._layer_quantile(q.logit().clamp(*_EXTREME_LOG_ODDS))

    def moments(self) -> tuple[Tensor, Tensor]:
        return self._moments

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.law.moments()

    def _layer_log_odds(self, y: Tensor) -> Tensor:
        return self._ask_layer(lambda law, y: law.log_odds(y), y)

    def _layer_quantile(self, log_odds: Tensor) -> Tensor:
        return self._ask_layer(lambda law, log_odds: law.quantile(log_odds), log_odds)

    def _ask_layer(self, question: Callable[[ColumnLaw, Tensor], Tensor], x: Tensor) -> Tensor:
        def ask(x: Tensor, rows: Tensor) -> Tensor:
            return question(self.law.take(rows), x.to(self.law.log_present)).cpu()

        return _map_cells(ask, x, self.posterior.sweep.chunk)


class Integrated(OfLayer):
    """The layer's law times the likelihood of later columns, whose other parents are all known."""

    rows_at_once = 512  # Each has up to 520 nodes of quadrature, and each node is a whole row.

    @cached_property
    def pieces(self) -> Pieces:
        return integrate(self.law, self._log_likelihood)

    @cached_property
    def log_total(self) -> Tensor:
        return self.pieces.log_total + self.law.log_present.cpu()

    def cdf(self, y: Tensor) -> Tensor:
        return self.pieces.cdf(self._layer_log_odds(y))

    def quantile(self, q: Tensor) -> Tensor:
        return self._layer_quantile(self.pieces.log_odds_at(q))

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.pieces.moments()

    def _log_likelihood(self, values: Tensor, rows: Tensor) -> Tensor:
        """Give log p(evidence | column = values). Forcing the column leaves out its own density."""
        posterior = self.posterior.take(rows).with_value(self.column, values, forced=True)
        return posterior.log_marginals()


class Sampled(ByMarginals):
    """The law of many draws, which serves any evidence."""

    def __init__(self, posterior: Posterior, column: int) -> None:
        super().__init__(posterior, column)
        most = _MOST_DRAWS_BY_PARTICLES if posterior.needs_particles.any() else _MOST_EXACT_DRAWS
        self.count = min(max(_ROWS_IN_FULL * most // len(posterior), _FEWEST_DRAWS), most)

    @cached_property
    def draws(self) -> Tensor:
        """The draws ``(count, B)``, ascending. They are made on first use, and may repeat."""
        return self._draw(self.posterior, self.count, FOR_STATISTICS).sort(0).values

    def cdf(self, y: Tensor) -> Tensor:
        return count_up_to(self.draws, y).double() / self.count

    def quantile(self, q: Tensor) -> Tensor:
        """Draw again, with more draws, if a probability is too near 0 or 1 for those so far."""
        rarest = float(q.minimum(1 - q).where((q > 0) & (q < 1), 1).min())
        if (count := math.ceil(_DRAWS_BEYOND / rarest)) > self.count:
            if count * len(self.posterior) > _MOST_DRAWS_KEPT:
                raise ValueError(
                    f"this law comes from draws, and a probability of {rarest:g} needs too many; "
                    "ask for fewer rows, or give all columns that come before this one"
                )
            self.count = count
            vars(self).pop("draws", None)
        ranks = (q * self.count).ceil().long().clamp(min=1)
        return self.draws.gather(0, ranks - 1)

    def moments(self) -> tuple[Tensor, Tensor]:
        return moments_of(self.draws)

    def masses(self, y: Tensor) -> Tensor:
        return self.cdf(y) - self.cdf(y.nextafter(y.new_tensor(-math.inf)))

    def far_quantile(self, q: Tensor) -> Tensor:
        return self.quantile(q.round())

    def log_prob(self, y: Tensor) -> Tensor:
        """Where evidence on a copy of the column fixes its value, that value has probability 1."""
        value = self.posterior.evidence.values[:, self.column]
        step, _ = self.posterior.sweep.columns[self.column].grid
        sure = y.isclose(value, rtol=0 if step else _SAME_VALUE, atol=0).log()
        return super().log_prob(y).where(value.isnan(), sure)

    def sample(self, u: Tensor, generator: torch.Generator) -> Tensor:
        return self._draw(replace(self.posterior, generator=generator), len(u), DISTINCT)

    def values_of(self, rows: Tensor) -> Tensor:
        """Read the column's values ``(m, B)`` from whole rows ``(m, B, d)``."""
        return rows[..., self.column].clone()

    def _draw(self, posterior: Posterior, count: int, effort: Effort) -> Tensor:
        batches = torch.arange(len(posterior)).split(max(_DRAWS_AT_ONCE // count, 1))
        draws = (posterior.take(batch).draw_each(count, effort) for batch in batches)
        return torch.cat([self.values_of(rows.double()) for rows, _ in draws], dim=1)


def moments_of(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Give the mean and the variance ``(B,)`` of those draws ``(m, B)`` that are not NaN."""
    mean = draws.nanmean(0)
    return mean, (draws - mean).square().nanmean(0)


def log_joints(posterior: Posterior, column: int, y: Tensor) -> Tensor:
    """Give the log marginals ``(m, B)`` of the evidence together with these values of a column."""

    def score(values: Tensor, rows: Tensor) -> Tensor:
        return posterior.take(rows).observing(column, values).log_marginals()

    return _map_cells(score, y, posterior.sweep.chunk)


def _map_cells(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, chunk: int) -> Tensor:
    """Apply a function of values ``(n,)`` and their rows ``(n,)`` to ``(m, B)``, in chunks."""
    rows = torch.arange(x.shape[1])[:, None]
    return map_rows(
        lambda x, rows: function(x[:, 0], rows[:, 0]), x.shape, (x[..., None], rows), chunk
    )
