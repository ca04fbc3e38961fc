"""The ways to get a column's law: from its layer, by quadrature, by a list, or from draws.

Each serves some rows. Arguments and results are ``(m, rows)``, in float64, on the CPU.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from triflow.columns import ColumnType, Mixed
from triflow.flow.chunks import map_rows, sampling_chunk
from triflow.flow.column_law import ColumnLaw
from triflow.inference.conditional.quadrature import Quadrature
from triflow.inference.conditioning import Conditions, has_mass
from triflow.inference.particles import DISTINCT, FOR_STATISTICS, ROUGH

_ROWS_AT_ONCE = 512
_MOST_LISTED, _MOST_ESTIMATED = 64, 32  # values, where each is scored exactly or by particles
_DRAWS = 256, 2**12, 2**16  # for one row: the fewest, and the most with particles and without
_MOST_DRAWS = 2**24  # for all rows
_DRAWS_BEYOND = 4  # at least so many lie beyond a quantile


class Method(ABC):
    """The law of a column for each of some conditions."""

    @abstractmethod
    def cdf(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def quantile(self, q: Tensor) -> Tensor: ...

    @abstractmethod
    def log_prob(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance ``(rows,)``."""

    def masses(self, y: Tensor) -> Tensor:
        """The probabilities of discrete values."""
        return self.log_prob(y).exp()

    def reach(self, q: Tensor) -> Tensor:
        """The quantiles, or the farthest values that the method knows of."""
        return self.quantile(q)

    def sample(self, u: Tensor, generator: torch.Generator) -> Tensor:
        """A draw for each uniform number."""
        return self.quantile(u)


class Listed(Method):
    """Ascending values ``(k,)``, and the log of each one's weight ``(k, rows)``."""

    def __init__(self, values: Tensor, log_weights: Tensor) -> None:
        self.values, self.log_shares = values, log_weights.log_softmax(0)
        self.shares = self.log_shares.exp()
        self.totals = torch.cat([0 * self.shares[:1], self.shares.cumsum(0)])
        self.totals /= self.totals[-1].clone()

    def cdf(self, y: Tensor) -> Tensor:
        return self.totals.gather(0, torch.searchsorted(self.values, y.contiguous(), right=True))

    def quantile(self, q: Tensor) -> Tensor:
        places = torch.searchsorted(
            self.totals[1:].T.contiguous(), q.clamp(min=1e-300).T.contiguous()
        )
        return self.values[places.T.clamp(max=len(self.values) - 1)] + 0 * self.shares[0]

    def log_prob(self, y: Tensor) -> Tensor:
        places = torch.searchsorted(self.values, y.contiguous()).clamp(max=len(self.values) - 1)
        return self.log_shares.gather(0, places).where(self.values[places] == y, -math.inf)

    def moments(self) -> tuple[Tensor, Tensor]:
        mean = self.values @ self.shares
        return mean, (self.shares * (self.values[:, None] - mean).square()).sum(0)


class Scored(Method):
    """A method whose density is that of the conditions with a value, over that of them alone."""

    def __init__(self, conditions: Conditions, column: int) -> None:
        self.conditions, self.column = conditions, column

    @cached_property
    def log_total(self) -> Tensor:
        return self.conditions.log_marginals()

    def log_prob(self, y: Tensor) -> Tensor:
        ratios = log_joints(self.conditions, self.column, y) - self.log_total
        # Both may be estimates, whose ratio could put a probability above 1.
        return ratios.clamp(max=0).where(has_mass(self.conditions.types[self.column], y), ratios)


class OfLayer(Scored):
    """The column's parents are known, and nothing that depends on it."""

    def __init__(self, conditions: Conditions, column: int, law: ColumnLaw) -> None:
        super().__init__(conditions, column)
        self.law = law

    @cached_property
    def quadrature(self) -> Quadrature:
        return Quadrature(self.law, None)

    def cdf(self, y: Tensor) -> Tensor:
        return self._apply(ColumnLaw.log_odds, y).sigmoid()

    def quantile(self, q: Tensor) -> Tensor:
        return self._apply(ColumnLaw.quantile, q.logit().clamp(-80, 37))

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self.quadrature.moments()
        return mean.cpu(), variance.cpu()

    def _apply(self, function: Callable[[ColumnLaw, Tensor], Tensor], values: Tensor) -> Tensor:
        def apply(values: Tensor, rows: Tensor) -> Tensor:
            return function(self.law.take(rows[:, 0]), values[:, 0].to(self.law.prediction)).cpu()

        rows = torch.arange(values.shape[1])[:, None]
        return map_rows(apply, values.shape, (values[..., None], rows), 2**14)


class Integrated(OfLayer):
    """Columns that depend on it are known too, with all that they depend on."""

    def __init__(self, conditions: Conditions, column: int, law: ColumnLaw) -> None:
        super().__init__(conditions, column, law)

        def likelihood(values: Tensor, rows: Tensor) -> Tensor:
            rows = rows.cpu()
            known = conditions.known.take(rows).with_column(column, values.cpu(), forced=True)
            return conditions.changed(known, rows).log_marginals().to(values)

        self.quadrature = Quadrature(law, likelihood)
        self.log_total = (self.quadrature.log_total + law.log_present).cpu()

    def cdf(self, y: Tensor) -> Tensor:
        return self.quadrature.cdf(self._apply(ColumnLaw.log_odds, y).to(self.law.prediction)).cpu()

    def quantile(self, q: Tensor) -> Tensor:
        return self._apply(
            ColumnLaw.quantile, self.quadrature.log_odds_at(q.to(self.law.prediction))
        )


class Sampled(Scored):
    """The law of many draws. A draw in which a rule leaves the column missing does not count."""

    def __init__(self, conditions: Conditions, column: int) -> None:
        super().__init__(conditions, column)
        most = _DRAWS[1] if conditions.needed.any() else _DRAWS[2]
        self.count = min(max(8 * most // max(len(conditions), 1), _DRAWS[0]), most)

    @cached_property
    def draws(self) -> Tensor:
        """``(rows, count)``, ascending."""
        return self._draw(self.conditions, self.count, sorted=True)

    @cached_property
    def log_total(self) -> Tensor:
        """The weights keep the rows in which a rule leaves the column missing, so those go here."""
        total, own = self.conditions.log_marginals(), self.conditions.types[self.column]
        if own.missing_share and self.column in self.conditions.tied:
            total = total + (self._present() / self.count).log()
        return total

    def cdf(self, y: Tensor) -> Tensor:
        filled = self.draws.nan_to_num(math.inf)
        below = torch.searchsorted(filled, y.T.clamp(max=1e308).contiguous(), right=True)
        return below.T / self._present()

    def quantile(self, q: Tensor) -> Tensor:
        rarest = float(q.minimum(1 - q).where((q > 0) & (q < 1), 1).min()) if q.numel() else 1
        if (count := math.ceil(_DRAWS_BEYOND / rarest)) > self.count:
            if count * len(self.conditions) > _MOST_DRAWS:
                raise ValueError(
                    f"this law comes from draws, and a chance of {rarest:g} needs too many; ask "
                    "for fewer rows, or give all columns that come before this one"
                )
            self.count = count
            self.draws = self._draw(self.conditions, count, sorted=True)
        places = ((q * self._present()).ceil().long() - 1).clamp(min=0)
        return self.draws.T.gather(0, places)

    def moments(self) -> tuple[Tensor, Tensor]:
        mean = self.draws.nanmean(1)
        return mean, (self.draws - mean[:, None]).square().nanmean(1)

    def masses(self, y: Tensor) -> Tensor:
        return self.cdf(y) - self.cdf(y.nextafter(y.new_tensor(-math.inf)))

    def reach(self, q: Tensor) -> Tensor:
        return self.quantile(q.round())

    def log_prob(self, y: Tensor) -> Tensor:
        known = self.conditions.known
        rounding = 0 if getattr(self.conditions.types[self.column], "grid", (0,))[0] else 1e-9
        same = y.isclose(known.values[:, self.column], rounding, 0).log()
        return same.where(known.fixed[:, self.column], super().log_prob(y))

    def sample(self, u: Tensor, generator: torch.Generator) -> Tensor:
        own = self.conditions.take(torch.arange(len(self.conditions)))
        own.generator = generator
        return self._draw(own, len(u), sorted=False).T

    def _values(self, rows: Tensor) -> Tensor:
        return rows[:, self.column]

    def _present(self) -> Tensor:
        return (~self.draws.isnan()).sum(1).double()

    def _draw(self, conditions: Conditions, count: int, sorted: bool) -> Tensor:
        """For statistics they come ``sorted``, and may repeat."""
        demand, parts = FOR_STATISTICS if sorted else DISTINCT, []
        for rows in torch.arange(len(conditions)).split(max(2**18 // max(count, 1), 1)):
            drawn = conditions.draw(rows.repeat_interleave(count), demand).cpu().double()
            parts.append(self._values(drawn).view(len(rows), count))
        return torch.cat(parts).sort(1).values if sorted else torch.cat(parts)


def log_joints(conditions: Conditions, column: int, y: Tensor) -> Tensor:
    """The log marginals of the conditions with these values ``(m, rows)`` in the column."""

    def score(values: Tensor, rows: Tensor) -> Tensor:
        known = conditions.known.take(rows[:, 0]).with_column(column, values[:, 0])
        return conditions.changed(known, rows[:, 0]).log_marginals()

    rows, chunk = torch.arange(len(conditions))[:, None], sampling_chunk(conditions.coordinates)
    return map_rows(score, y.shape, (y[..., None], rows), chunk)


def listed_values(own: ColumnType) -> Tensor | None:
    """All values of a column of categories, or of one with few."""
    if not isinstance(own, Mixed) or own.is_derived:
        return None
    if own.categories:
        return torch.arange(own.ends[1] + 1, dtype=torch.float64)
    margin = own.segments
    if not margin or not margin.discrete.all() or margin.cells.sum() > _MOST_LISTED:
        return None
    parts = zip(margin.first, margin.steps, margin.cells, strict=True)
    return torch.cat([a + step * torch.arange(n, dtype=torch.float64) for a, step, n in parts])


def choose_methods(conditions: Conditions, column: int) -> Iterator[tuple[Tensor, Method]]:
    """The best method for each row, with the rows that it serves."""
    known, values = conditions.known, listed_values(conditions.types[column])
    alone = ~conditions.changed(known.with_column(column, known.values[:, column])).needed.any(1)
    left, free = torch.ones_like(alone), ~known.fixed[:, column]
    if values is not None:
        # Particles would search in vain for each value that a rule bars.
        estimated = len(values) <= _MOST_ESTIMATED and column not in conditions.tied
        rows = (free & (alone | estimated)).nonzero()[:, 0]
        if len(rows):
            each = values[:, None].expand(-1, len(rows))
            log_weights = log_joints(conditions.take(rows), column, each)
            found = log_weights.amax(0) > -math.inf
            left[rows[found]] = False
            yield rows[found], Listed(values, log_weights[:, found])
    else:
        # Where a later column all but fixes this one, the sampler solves for it.
        plain = free & alone & ~conditions.solver.involved & ~conditions.limited[:, column]
        weighted = conditions.needed.any(1)
        for method, mask in ((OfLayer, plain & ~weighted), (Integrated, plain & weighted)):
            for rows in mask.nonzero()[:, 0].split(_ROWS_AT_ONCE):
                rows, own = _by_layer(method, conditions, column, rows)
                if own:
                    left[rows] = False
                    yield rows, own
    if len(rows := with_a_value(conditions, column, left.nonzero()[:, 0])):
        yield rows, Sampled(conditions.take(rows), column)


def with_a_value(conditions: Conditions, column: int, rows: Tensor) -> Tensor:
    """Those of these rows in which the rules leave the column a value.

    One impossible row must not stop the others. If all are, they stay, and the sampler raises.
    """
    known = conditions.known
    rows = rows[~(known.fixed[rows, column] & known.values[rows, column].isnan())]
    if not len(rows) or not conditions.tied:
        return rows
    search = replace(ROUGH, attempts=3, rivals=len(conditions))
    found = conditions.take(rows).log_marginals(search) > -math.inf
    lost = rows[~found]
    if len(lost) and conditions.types[column].missing_share:
        missing = known.take(lost).with_column(column, torch.tensor(math.nan))
        lost = lost[conditions.changed(missing, lost).log_marginals(search) == -math.inf]
    if len(lost) == len(conditions):
        return rows
    if len(lost):
        warnings.warn(
            f"no value was found that fits the rules in {len(lost):,} of {len(conditions):,} rows, "
            f"such as the one at position {int(lost[0])}; their results are NaN",
            stacklevel=2,
        )
    return rows[found]


def _by_layer(
    method: type[OfLayer], conditions: Conditions, column: int, rows: Tensor
) -> tuple[Tensor, Method | None]:
    """Without the rows whose value a rule fixes, or whose nodes all miss the possible ones."""
    if not len(rows):
        return rows, None
    own, device = conditions.take(rows), conditions.coordinates.spread.device
    x, context = own.known.values.to(device), own.contexts.to(device)
    law = ColumnLaw(own.coordinates, own.layers, column, x, context)
    usable = law.open.cpu()
    if usable.all():
        found = method(own, column, law)
        if (usable := found.log_total > -math.inf).all():
            return rows, found
    return _by_layer(method, conditions, column, rows[usable])
