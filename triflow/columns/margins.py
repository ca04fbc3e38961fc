"""The fixed maps from the columns' own units and ranges to their levels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triflow import modes
from triflow.columns.bend import Bend
from triflow.columns.clusters import MOST_CLUSTERS, from_clusters, with_clusters
from triflow.columns.mixed import Choice, Mixed
from triflow.columns.outcomes import BODY, NEVER
from triflow.columns.segments import POINT
from triflow.columns.stretch import Stretch
from triflow.columns.types import ColumnType

# A knee this many spreads out makes the bend linear. Bounded columns get it, because their
# logarithm already gives heavy tails.
LINEAR_KNEE = 1e4
_DEFAULT_KNEE = 4.0
_NARROW_CELL = 1e-6  # the slope measures such a cell better than the distance of its ends does


class Margins(nn.Module):
    """A value goes to the line by its type, and then through a ``Bend`` and any clusters.

    Tensors hold one column a row, ``(d, n)``, and buffers have the columns on their last axis.

    Attributes:
        centre: The sum of two rows that each fit in float32, so that a cast cannot move it.
        insets: How far inside its lower and upper bound a value on that bound is read.
        clusters: Their distances from the centre, then their scales, then their shares.
    """

    centre: Tensor
    knee: Tensor
    gain: Tensor
    shift: Tensor
    insets: Tensor
    clusters: Tensor
    bent: Tensor | None
    stepped: Tensor

    def __init__(self, types: Sequence[ColumnType]) -> None:
        super().__init__()
        self.types, count = tuple(types), len(types)
        self.special = [column for column, own in enumerate(types) if not own.is_plain]
        self.clustered: dict[int, int] = {}  # the columns with clusters, and how many each has
        knee = torch.tensor([_DEFAULT_KNEE if own.is_plain else LINEAR_KNEE for own in types])
        self.register_buffer("centre", torch.zeros(2, count))
        self.register_buffer("knee", knee)
        self.register_buffer("gain", knee.clone())
        self.register_buffer("shift", torch.zeros(count))
        self.register_buffer("insets", torch.full((2, count), 1e-6))
        unused = torch.tensor([0.0, 1.0, 0.0]).repeat_interleave(MOST_CLUSTERS)
        self.register_buffer("clusters", unused[:, None].repeat(1, count))
        bent = [[own.fitted] for own in types]
        self.register_buffer("bent", torch.tensor(bent) if [False] in bent else None, False)
        self.register_buffer("stepped", torch.tensor([[own.stepped] for own in types]), False)
        self.stretch = Stretch(count)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The levels and log-slopes of leading columns. Those of mixed ones come from ``cells``."""
        y, log_slope = self.to_line(x)
        coarse, fine, *bend = (part[: len(x), None].to(x.dtype) for part in self._bend())
        centred = y - coarse - fine
        t, steepness = Bend(*bend).curve(centred)
        for count in set(self.clustered.values()):  # columns with as many clusters go together
            if alike := [c for c, own in self.clustered.items() if own == count and c < len(x)]:
                at = modes.constant(tuple(alike), x, torch.int64)
                found = with_clusters(centred[at], self._mixtures(at, count))
                t, steepness = t.index_copy(0, at, found[0]), steepness.index_copy(0, at, found[1])
        if self.bent is not None:
            t, steepness = t.where(self.bent[: len(x)], y), steepness.where(self.bent[: len(x)], 0)
        return t, log_slope + steepness

    def inverse(self, t: Tensor) -> Tensor:
        """Values that are finite and strictly inside their supports."""
        largest = torch.finfo(t.dtype).max
        coarse, fine, *bend = (part[:, None] for part in self._bend())
        y = Bend(*bend).inverse(t)
        for column, count in self.clustered.items():
            y[column] = from_clusters(
                t[column], self._mixtures(slice(column, column + 1), count)[:, 0]
            )
        y = (y + fine + coarse).clamp(-largest, largest)
        y = y if self.bent is None else y.where(self.bent, t)
        if not self.special:
            return y
        columns = list(y)
        for column in self.special:
            columns[column] = self.types[column].from_line(columns[column])
        return torch.stack(columns)

    def to_line(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        if not (special := [column for column in self.special if column < len(x)]):
            return x, 0.0
        columns, log_slopes = list(x), list(torch.zeros_like(x))
        for column in special:
            insets = self.insets[:, column].to(x.dtype)
            columns[column], log_slopes[column] = self.types[column].to_line(x[column], insets)
        return torch.stack(columns), torch.stack(log_slopes)

    def cells(self, own: Mixed, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A mixed column's levels, log sizes, points and ``terms``.

        A forced value has a log size of 0, and a value that its relations rule out has -inf.
        """
        outcomes, (lower, upper, width, log_size, level) = own.encode(own.distance(x))
        body = outcomes == BODY
        if own.segments:
            cell, ratio = self._stretched(own, lower, upper, width, body)
            log_size = log_size + ratio.log()
        else:
            cell = torch.stack([lower, upper, width])
        choice = own.choice(x) if own.relations else None
        terms = self.terms(own, choice, x)
        if own.relations and choice:
            value, single = x[own.column], body & (choice.low == choice.high)
            inside = (value >= choice.low) & (value <= choice.high)
            inside |= single & ((value - choice.low).abs() <= own.relations.slack)
            cell = terms[1:4].where(single, cell)
            log_size = cell[2].log().where(single, log_size).where(terms[0] > 0, 0)
            allowed = choice.outcomes.gather(0, outcomes.long()[None])[0] & (inside | ~body)
            log_size = log_size.where(allowed, -torch.inf)
        return own.bounded(level), log_size, torch.cat([cell, outcomes[None]]).T, terms

    def decode(self, own: Mixed, points: Tensor, choice: Choice | None) -> tuple[Tensor, Tensor]:
        """A mixed column's values at its law's points, and their levels, or NaN off the line."""
        outcomes, column = points[:, 3], modes.constant((own.column,), points, torch.int64)
        z = self.stretch.inverse(points[None, :, 0], column)[0]
        x, on_line = own.decode(outcomes, z), outcomes == BODY
        if choice:
            inside = x.clamp(choice.first, choice.last) + choice.base
            x = inside.clamp(choice.low, choice.high).where(on_line, x)
            on_line = on_line & (choice.low < choice.high)
        return x, z.where(on_line, torch.nan)

    def of_column(self, column: int) -> "Margins":
        """Those of one column that is not mixed, in float64."""
        own = Margins([self.types[column]]).to(self.centre.device, torch.float64)
        own.load_state_dict({name: part[..., [column]] for name, part in self.state_dict().items()})
        return own

    def terms(self, own: Mixed, choice: Choice | None, x: Tensor) -> Tensor:
        """What a mixed column's relations put into its ``Steps.anchors``, from the third on."""
        count = len(own.shares)
        terms = modes.constant((1.0, 0.0, 1.0, 1.0, *[0.0] * count), x, x.dtype)
        terms = terms[:, None].expand(-1, x.shape[1])
        if not choice:
            return terms
        span, several = terms[1:4], choice.outcomes[BODY] & (choice.low < choice.high)
        if own.segments and own.relations and own.relations.has_range:
            lower, upper = own.segments.encode(choice.first)[0], own.segments.encode(choice.last)[1]
            width = (upper - lower).clamp(min=POINT)
            span = self._stretched(own, lower, upper, width, torch.ones_like(several))[0]
        free = several | (choice.outcomes.sum(0) > 1)
        return torch.cat([free[None], span, NEVER * ~choice.outcomes]).to(x.dtype)

    def _stretched(
        self, own: Mixed, lower: Tensor, upper: Tensor, width: Tensor, real: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The ends and the widths of cells, of which some are ``real``, and the widths' factors."""
        column = modes.constant((own.column,), lower, torch.int64)
        ends, log_slope = self.stretch(torch.cat([lower, upper])[None], column)
        ratio = torch.ones_like(width)
        if log_slope.ndim:
            (lower, upper), slope = ends.view(2, -1), log_slope.view(2, -1)[0].exp()
            ratio = slope.where((width < _NARROW_CELL) | ~real, (upper - lower) / width)
        return torch.stack([lower, upper, width * ratio]), ratio

    def broad_log_densities(self, x: Tensor, typical: Tensor) -> Tensor:
        """Of each cell of ``x``, under a law that finds no value absurd. Both have all columns."""
        return torch.stack(
            [
                own.broad_log_density(own.distance(x) if isinstance(own, Mixed) else values, usual)
                for own, values, usual in zip(self.types, x, typical, strict=True)
            ]
        )

    def note_clusters(self) -> None:
        """Call this after a change to ``clusters``."""
        counts = (self.clusters[-MOST_CLUSTERS:] > 0).sum(0).tolist()
        self.clustered = {column: count for column, count in enumerate(counts) if count}

    def _bend(self) -> tuple[Tensor, ...]:
        return *self.centre, self.knee, self.gain, self.shift

    def _mixtures(self, columns: Tensor | slice, count: int) -> Tensor:
        """The parameters ``(size, k)`` of columns that have this many clusters."""
        clusters = self.clusters[:, columns].unflatten(0, (3, -1))[:, :count]
        return torch.cat([torch.stack(self._bend()[2:])[:, columns], clusters.flatten(0, 1)])

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.note_clusters()
