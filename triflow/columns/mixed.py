"""The type of a column with categories, missing values, rounding or point masses.

Its law is an ``OutcomeLaw``, which picks missing, a category, a *spike* (a point mass) or the
*body* (all other numbers). Its margin is a ``Segments``, which maps the body onto the real line,
where each value with a probability of its own gets an interval, its *cell*. The table model chooses
the segments and the outcomes from the data, in ``tables/margins/``. The flow only uses them.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from triflow import modes
from triflow.cdfs import CDF
from triflow.columns.outcomes import BODY, FIRST_CATEGORY, MISSING, Anchors, OutcomeLaw, Point
from triflow.columns.protocol import UNLIKE_GAP, ColumnType, Positions, Prefix, Restriction
from triflow.columns.segments import Cells, Segments
from triflow.conditioners import Features, describe
from triflow.supports import Real

# Before training, a spike gets this share of the rows at its value, and the body gets the rest.
SPIKE_SHARE = 0.8
FARTHEST_LEVEL = 6.0  # Later layers see no level beyond this.
# Below this width, the difference of a cell's stretched ends is mostly rounding error.
_NARROW_CELL = 1e-6
_MOST_LISTED = 64  # Queries score each value of a column with up to so many.
# The fields of `Cells` for a value that has no cell: it is at 0, with width 1 and log size 0.
_OUTSIDE_THE_BODY = (0, 0, 1, 0, 0)
# The model format has these further keys for every mixed column. A table's rules fill them.
_WRAPPER_KEYS: dict[str, Any] = {"relations": None, "timeline": [], "periods": []}


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixed(ColumnType):
    """A category is its code, and a missing value is NaN. Without segments it is *discrete*.

    Attributes:
        column: Its index among the flow's columns.
        shares: The share of each outcome: missing, the body, and then each category or spike.
        segments: The margin of the body, which has the numbers, or the rarer of many categories.
        frequencies: The number of sine waves of its level that later layers see.
        flags: Pairs of a value (None for missing) and the height of its indicator feature.
        heaps: The values of the spikes, ascending. They belong to the body, but have outcomes of
            their own too, since a smooth law could not make them likelier than their neighbours.
    """

    column: int
    shares: list[float]
    segments: Segments | None
    frequencies: int
    flags: list[tuple[float | None, float]]
    heaps: list[float] = dataclasses.field(default_factory=list)

    support = Real()
    has_density = False
    fitted = False
    least_spread = 0.01  # The regression can predict a cell's middle exactly, but not its width.

    # Its values.

    @property
    def outcome_shares(self) -> list[float]:
        return self.shares

    @property
    def missing_share(self) -> float:
        return self.shares[MISSING]

    @property
    def observed_outcomes(self) -> int:
        """The number of leading outcomes that can be told from a value. The rest are spikes."""
        return len(self.shares) - len(self.heaps)

    @property
    def observed_shares(self) -> list[float]:
        shares = self.shares[: self.observed_outcomes] + [0.0] * len(self.heaps)
        shares[BODY] += sum(self.shares[self.observed_outcomes :])
        return shares

    @property
    def categories(self) -> int:
        return self.observed_outcomes - FIRST_CATEGORY

    @property
    def ends(self) -> tuple[float, float]:
        """Its least and its greatest value."""
        shares = self.shares[FIRST_CATEGORY : self.observed_outcomes]
        values: list[float] = [code for code, share in enumerate(shares) if share]
        if self.segments:
            values += [self.segments.first[0], self.segments.last[-1]]
        return float(min(values, default=0)), float(max(values, default=0))

    @property
    def grid(self) -> tuple[float, float]:
        segments = self.segments
        if not segments:
            return 1.0, 0.0
        if not segments.discrete.all():
            return 0.0, 0.0
        step = min(segments.steps[segments.cells > 1], default=1.0)
        return float(step), float(segments.first[len(segments.first) // 2])

    def is_possible(self, values: Tensor) -> Tensor:
        return self.locate(values).log_size.isfinite()

    def has_mass(self, values: Tensor) -> Tensor:
        step, _ = self.grid
        positions = self.locate(values.double())
        return ~positions.in_body | (positions.upper > positions.lower) | (step > 0)

    def listed_values(self) -> Tensor | None:
        if self.categories:
            _, last = self.ends
            return torch.arange(last + 1, dtype=torch.float64)
        segments = self.segments
        if not segments or not segments.discrete.all() or segments.cells.sum() > _MOST_LISTED:
            return None
        runs = zip(segments.first, segments.steps, segments.cells, strict=True)
        return torch.cat(
            [first + step * torch.arange(count, dtype=torch.float64) for first, step, count in runs]
        )

    def snap(
        self, low: Tensor, high: Tensor, restriction: Restriction | None = None
    ) -> tuple[Tensor, Tensor]:
        """Give the body's first value from ``low`` and last up to ``high``; infinite if none."""
        return self.segments.snap(low, high) if self.segments else (low, high)

    # Its margin and its law.

    def locate(self, values: Tensor, restriction: Restriction | None = None) -> Positions:
        outcome = outcomes_of(values, self.categories).long()
        cells = self._cells(values, outcome == BODY)
        possible = as_constant(self.shares, values)[outcome] > 0
        free = torch.ones_like(possible)
        return Positions(
            values=values,
            level=self.bounded(cells.level).to(values.dtype),
            log_size=cells.log_size.where(possible, -math.inf),
            lower=cells.lower,
            upper=cells.upper,
            width=cells.width,
            outcome=outcome,
            free=free,
            allowed=free.expand(len(self.shares), *free.shape),
        )

    def _cells(self, values: Tensor, in_body: Tensor) -> Cells:
        """Give the cells of the values in the body, and a harmless stand-in for the others."""
        if not self.segments:
            return Cells(*(torch.full_like(values, filler) for filler in _OUTSIDE_THE_BODY))
        cells = self.segments.encode(values.nan_to_num(0).flatten())
        return only_in_body(Cells(*(field.view_as(values) for field in cells)), in_body)

    def law(self, cdf: CDF) -> OutcomeLaw:
        segments = self.segments
        if not segments:
            return OutcomeLaw(cdf, self.shares)
        return OutcomeLaw(
            cdf,
            self.shares,
            spikes=self._spike_levels(segments).tolist(),
            starts=segments.edges[:-1].tolist(),
            widths=(segments.widths * segments.discrete).tolist(),
        )

    def _spike_levels(self, segments: Segments) -> Tensor:
        return segments.encode(torch.tensor(self.heaps, dtype=torch.float64, device="cpu")).level

    def anchors(self, prefix: Prefix) -> Tensor:
        shift, logits = prefix.effects[:1], prefix.effects[1:, None]
        location = prefix.prediction + prefix.spread * shift
        zero, one = as_constant((0.0, 1.0), location)
        return Anchors(location, prefix.spread, one, zero, one, one, logits).pack()

    def points(self, positions: Positions, prefix: Prefix) -> tuple[Tensor, Tensor]:
        lower, upper, growth = stretch_cells(
            positions.lower, positions.upper, positions.width, prefix
        )
        point = Point(lower, upper, positions.width * growth, positions.outcome)
        log_size = positions.log_size + growth.log().where(positions.free, 0)
        return point.pack().to(prefix.spread), log_size.to(prefix.spread)

    def values_at(self, points: Tensor, prefix: Prefix) -> tuple[Tensor, Tensor]:
        stretched, _, _, outcome = Point.unpack(points.to(prefix.spread))
        in_body = outcome == BODY
        line = prefix.stretch.inverse(stretched, prefix.columns)
        values = values_of(outcome)
        if self.segments:
            values = self.segments.decode(line[0]).to(values).where(in_body, values)
        return values, line.where(in_body, math.nan)

    # What later layers see of it.

    def features(self, frequencies: int) -> Features:
        smooth = Features.smooth(self.frequencies) if self.segments else Features([], None)
        # All flags together start with at most the weight of a number's two plain features.
        count = len(self.flags)
        flag_size = math.sqrt(2 / max(count, 2))
        return Features([*smooth.sizes, *[flag_size] * count], smooth.residual)

    def bounded(self, level: Tensor) -> Tensor:
        return level.clamp(-FARTHEST_LEVEL, FARTHEST_LEVEL)

    def describe(
        self, values: Tensor, bounded: Tensor, residual: Tensor, frequencies: int
    ) -> Tensor:
        flagged, sizes = self._flags(values)
        flags = sizes[:, None].where(same(values, flagged[:, None]), 0).float()[None]
        if not self.segments:
            return flags
        residual = residual.float().masked_fill(values.isnan(), 0)
        return torch.cat([describe(bounded.float(), residual, self.frequencies), flags], dim=1)

    def _flags(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Give the flagged values, with NaN for missing, and the sizes of their indicators."""
        values = (math.nan if value is None else value for value, _ in self.flags)
        return as_constant(values, like), as_constant((size for _, size in self.flags), like)

    # For calibration.

    @property
    def tail_shares(self) -> Any:
        return self.segments and self.segments.tail_shares

    def starting_levels(self, positions: Positions, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Give each value a level within its cell, as a normal law would, and a weight.

        With tied levels, the starting law would be a narrow peak at each value.
        """
        levels = ndtri(torch.lerp(ndtr(positions.lower), ndtr(positions.upper), uniform))
        weights = (positions.in_body & positions.free).to(levels)
        at_spike = torch.isin(positions.values, as_constant(self.heaps, levels))
        return self.bounded(levels), weights.where(~at_spike, weights * (1 - SPIKE_SHARE))

    # For queries.

    def centre(self, draws: Tensor, on_margin: bool = True) -> Tensor:
        """Give the likeliest category, or else the value nearest to the mean.

        That value is one of the margin's if ``on_margin``, and otherwise one of the draws. It is
        missing where most draws are.
        """
        if self.categories or not self.segments:
            return draws.nan_to_num(math.inf).mode(0).values.nan_to_num(posinf=math.nan)
        mean = super().centre(draws)
        candidates = draws
        if on_margin:
            mean = self.segments.rounded(mean)
            candidates = torch.stack(self.segments.snap(mean, mean))
        nearest = (candidates - mean).abs().nan_to_num(math.inf).argmin(0, keepdim=True)
        mostly_missing = 2 * draws.isnan().sum(0) >= len(draws)
        return candidates.gather(0, nearest)[0].masked_fill(mostly_missing, math.nan)

    def squared_gaps(self, draws: Tensor, centre: Tensor) -> Tensor:
        if self.categories:
            return torch.where(same(draws, centre), 0.0, UNLIKE_GAP)
        return super().squared_gaps(draws, centre)

    def broad_log_density(self, values: Tensor, typical: Tensor, x: Tensor) -> Tensor:
        """All outcomes are equally likely, and the body has a Cauchy law on the line."""
        cell = self.locate(values)
        # This is the mean density between the cell's ends, in a form that holds for a point too.
        cauchy = torch.atan2(cell.width, 1 + cell.lower * cell.upper) / (math.pi * cell.width)
        log_given_outcome = (cauchy.log() + cell.log_size).where(cell.in_body, 0)
        return log_given_outcome - math.log(self.observed_outcomes)

    # For the flow's housekeeping.

    @property
    def batch_key(self) -> Hashable:
        return self

    def kernel_fields(self) -> dict[str, Any]:
        like = torch.empty(0, dtype=torch.float64, device="cpu")
        flagged, flag_sizes = self._flags(like)
        fields = {
            "frequencies": self.frequencies,
            "categories": self.categories,
            "flags": len(self.flags),
            "flagged": flagged,
            "flag_sizes": flag_sizes,
        }
        if not self.segments:
            return fields
        return fields | {
            "segments": len(self.segments.first),
            "segment_table": self.segments.table,
            "grids": len(self.segments.grids),
            "grid_steps": torch.from_numpy(self.segments.grids),
            "grid_origin": self.segments.origin,
        }

    def to_config(self) -> dict[str, Any]:
        segments = self.segments and self.segments.to_config()
        return {"kind": "Mixed", **vars(self), "segments": segments, **_WRAPPER_KEYS}

    def is_consistent(self, index: int) -> bool:
        return self.column == index and not (self.heaps and self.categories)


def stretch_cells(
    lower: Tensor, upper: Tensor, width: Tensor, prefix: Prefix
) -> tuple[Tensor, Tensor, Tensor]:
    """Give cells' ends ``(1, n)`` after the tails' stretch, and new width over old width."""
    ends, log_slopes = prefix.stretch(torch.cat([lower, upper], dim=1), prefix.columns)
    new_lower, new_upper = ends.tensor_split(2, dim=1)
    log_slope, _ = log_slopes.expand_as(ends).tensor_split(2, dim=1)
    growth = cell_growth(upper - lower, width, new_upper - new_lower, log_slope.exp())
    return new_lower, new_upper, growth


def cell_growth(length: Tensor, width: Tensor, new_length: Tensor, slope: Tensor) -> Tensor:
    """Give the factor by which the stretch widens a cell. ``slope`` is that at its lower end."""
    return slope.where(length < _NARROW_CELL, new_length / width)


def outcomes_of(values: Tensor, categories: int) -> Tensor:
    """Give the index of each value's outcome, as a float. A spike counts as the body."""
    is_category = (values >= 0) & (values < categories) & (values == values.round())
    return (FIRST_CATEGORY + values).where(is_category, BODY).masked_fill(values.isnan(), MISSING)


def values_of(outcome: Tensor) -> Tensor:
    """Invert ``outcomes_of``, for all outcomes but the body."""
    return (outcome - FIRST_CATEGORY).masked_fill(outcome == MISSING, math.nan)


def only_in_body(cells: Cells, in_body: Tensor) -> Cells:
    """Keep the cells of the values in the body, and give the others a harmless stand-in."""
    fields = zip(cells, _OUTSIDE_THE_BODY, strict=True)
    return Cells(*(field.where(in_body, filler) for field, filler in fields))


def as_constant(numbers: Iterable[float], like: Tensor) -> Tensor:
    """Give numbers as a tensor with the dtype and the device of ``like``. Do not write to it."""
    return modes.constant(tuple(numbers), like, like.dtype)


def same(first: Tensor, second: Tensor) -> Tensor:
    """Compare values, with a missing value equal to another."""
    return (first == second) | (first.isnan() & second.isnan())
