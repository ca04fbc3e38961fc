"""The type of a column with categories, missing values, rounding or point masses."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow import modes
from triflow.cdfs import CDF
from triflow.columns.laws import Law
from triflow.columns.outcomes import BODY, FIRST_CATEGORY, MISSING, CutLaw, DiscreteLaw, MixedLaw
from triflow.columns.relations import Case, Cases, Relations
from triflow.columns.segments import Cells, Segments
from triflow.columns.types import ColumnType, Positions
from triflow.conditioners import Features, describe
from triflow.supports import Real, Support

HEAP_SHARE = 0.8  # of a heap's rows start in its own outcome, and the rest in the body
_FARTHEST_LEVEL = 6.0


class Choice(NamedTuple):
    """What each row's cell may be.

    Attributes:
        outcomes: ``(outcomes, n)``: which are allowed.
        low: The least value of the body.
        high: The greatest.
        first: The least distance from the base.
        last: The greatest.
    """

    outcomes: Tensor
    low: Tensor
    high: Tensor
    first: Tensor
    last: Tensor
    base: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixed(ColumnType):
    """A category is its code, and a missing value is NaN. Without segments it is *discrete*.

    Attributes:
        column: Its own index. Other columns are named by their indices too.
        shares: The share of each outcome: missing, the body, and each category or heap.
        segments: The margin of the body, which has the numbers, or the rarer of many categories.
        frequencies: The sine waves of its level that later layers see.
        flags: Values that they see an indicator of, each with its size. None is missing.
        heaps: Ascending values of the body that can also come as outcomes of their own, since a
            smooth law could not make one of them likelier than its neighbours.
        relations: What earlier columns say about its value. With a base, all but the timeline are
            about its distance from that.
        timeline: The columns of a time so far, each with its length in days.
        periods: The waves of that time that later layers see, in days.
    """

    support: Support = Real()
    column: int
    shares: list[float]
    segments: Segments | None
    frequencies: int
    flags: list[tuple[float | None, float]]
    heaps: list[float] = dataclasses.field(default_factory=list)
    relations: Relations | None = None
    timeline: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    periods: list[float] = dataclasses.field(default_factory=list)

    fitted = False
    stepped = True
    # No two are alike, although all have one support.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def categories(self) -> int:
        """How many have an outcome of their own."""
        return len(self.shares) - FIRST_CATEGORY - len(self.heaps)

    @property
    def missing_share(self) -> float:
        return self.shares[MISSING]

    @property
    def has_base(self) -> bool:
        return bool(self.relations and (self.relations.base or self.relations.shifted))

    @property
    def is_derived(self) -> bool:
        """Whether a base or a formula can take its values beyond its margin's."""
        return self.has_base or bool(self.relations and self.relations.formula)

    @property
    def ends(self) -> tuple[float, float]:
        """Its least and its greatest value, or distance."""
        values: list[float] = [
            c for c, share in enumerate(self.shares[FIRST_CATEGORY:][: self.categories]) if share
        ]
        values += [self.segments.first[0], self.segments.last[-1]] if self.segments else []
        return float(min(values, default=0)), float(max(values, default=0))

    @property
    def grid(self) -> tuple[float, float]:
        """The step of its values, or 0 if some are continuous, and one of them."""
        if not self.segments:
            return 1.0, 0.0
        several = self.segments.cells > 1
        if not self.segments.discrete.all():
            return 0.0, 0.0
        step = float(self.segments.steps[several].min()) if several.any() else 1.0
        return step, float(self.segments.first[len(several) // 2])

    has_density = False
    least_spread = 0.01

    @property
    def reads(self) -> frozenset[int]:
        return frozenset(self.relations.sources if self.relations else ())

    @property
    def outcome_shares(self) -> list[float]:
        return self.shares

    @property
    def solver(self) -> Any:  # TRANSITIONAL
        if not self.relations:
            return None
        try:
            from triflow.tables.rules.solving import Solver
        except ImportError:
            return None
        return Solver

    def has_mass(self, values: Tensor) -> Tensor:
        if self.grid[0] or self.has_base:
            return torch.full_like(values, self.grid[0] > 0, dtype=torch.bool)
        outcomes, cells = self.encode(values.double().flatten())
        return ((outcomes != BODY) | (cells.upper > cells.lower)).view(values.shape)

    def listed_values(self) -> Tensor | None:
        if self.is_derived:
            return None
        if self.categories:
            return torch.arange(self.ends[1] + 1, dtype=torch.float64)
        margin = self.segments
        if not margin or not margin.discrete.all() or margin.cells.sum() > 64:
            return None
        parts = zip(margin.first, margin.steps, margin.cells, strict=True)
        return torch.cat([a + step * torch.arange(n, dtype=torch.float64) for a, step, n in parts])

    def centre(self, draws: Tensor) -> Tensor:
        if self.categories or not self.segments:
            return draws.nan_to_num(math.inf).mode(0).values.nan_to_num(posinf=math.nan)
        ordered, mean = draws.sort(0).values, super().centre(draws)
        if not self.is_derived:
            mean = self.segments.rounded(mean)
            draws = torch.stack(self.segments.snap(mean, mean))
        nearest = draws.gather(0, (draws - mean).abs().nan_to_num(math.inf).argmin(0)[None])[0]
        return nearest.where(~ordered[len(ordered) // 2].isnan(), math.nan)

    def squared_gaps(self, draws: Tensor, centre: Tensor) -> Tensor:
        return (
            4.0 * ~same(draws, centre) if self.categories else super().squared_gaps(draws, centre)
        )

    @property
    def tail_shares(self) -> Any:
        return self.segments.tail_shares if self.segments else None

    @property
    def observed_outcomes(self) -> int:
        return FIRST_CATEGORY + self.categories

    def needs_missing_key(self, cases: Cases, x: np.ndarray) -> np.ndarray:
        return self.needs_a_hole(cases, x)

    def starting_levels(self, positions: Positions, uniform: Tensor) -> tuple[Tensor, Tensor]:
        ndtr, ndtri = torch.special.ndtr, torch.special.ndtri
        levels = ndtri(torch.lerp(ndtr(positions.lower), ndtr(positions.upper), uniform))
        weights = (positions.in_body & positions.free).to(levels)
        if self.segments:
            spikes = self.segments.encode(levels.new_tensor(self.heaps)).level
            weights = weights * (1 - HEAP_SHARE * torch.isin(positions.level, spikes))
        return levels.clamp(-6, 6), weights

    def encode(self, x: Tensor) -> tuple[Tensor, Cells]:
        """Each value's outcome and cell. The cell is a dummy unless the outcome is the body."""
        listed = (x >= 0) & (x < self.categories) & (x == x.round())
        outcomes = torch.where(listed, FIRST_CATEGORY + x, torch.where(x.isnan(), MISSING, BODY))
        zero = torch.zeros_like(x)
        cells = Cells(zero, zero, zero + 1, zero, zero)
        if self.segments:
            body, own = outcomes == BODY, self.segments.encode(x.nan_to_num(0))
            cells = Cells(*(a.where(body, b) for a, b in zip(own, cells, strict=True)))
        possible = with_missing(self.shares, x)[outcomes.long()] > 0
        return outcomes, cells._replace(log_size=cells.log_size.where(possible, -math.inf))

    def decode(self, outcomes: Tensor, z: Tensor) -> Tensor:
        x = (outcomes - FIRST_CATEGORY).masked_fill(outcomes == MISSING, math.nan)
        return self.segments.decode(z).where(outcomes == BODY, x) if self.segments else x

    def distance(self, x: Tensor) -> Tensor:
        """Its values among ``x`` ``(d, n)``, less their bases."""
        return x[self.column] - self.relations.base_at(x) if self.relations else x[self.column]

    def choice(self, x: Tensor) -> Choice:
        """What the earlier columns of ``x`` leave. Where that is nothing, they are not heeded."""
        assert self.relations
        low, high, value, barred = self.relations.limits(x, len(self.shares))
        base, pinned = self.relations.base_at(x), ~value.isnan()
        low, high = value.where(pinned, low), value.where(pinned, high)
        codes = torch.arange(len(self.shares), device=x.device)[:, None] - FIRST_CATEGORY
        allowed, first, last = (codes >= low) & (codes <= high), low - base, high - base
        if self.segments and self.relations.has_range:
            inner = self.segments.snap(first, last)
            first, last = first.where(pinned, inner[0]), last.where(pinned, inner[1])
            low = low.maximum(base + first).where(~pinned, value)
            high = high.minimum(base + last).where(~pinned, value)
        if self.heaps:
            heaps = with_missing(self.heaps, x)[:, None]
            allowed[FIRST_CATEGORY:] = (
                (heaps >= first) & (heaps <= last) & (low < high) & ~barred[BODY]
            )
        allowed[MISSING] = True
        allowed[BODY] = (low <= high) & ~(pinned & allowed[FIRST_CATEGORY:].any(0))
        possible = with_missing(self.shares, x)[:, None] > 0
        allowed &= possible & ~barred
        bounded = allowed[BODY]
        low, first = (own.where(bounded, -math.inf) for own in (low, first))
        high, last = (own.where(bounded, math.inf) for own in (high, last))
        return Choice(allowed | (possible & ~allowed.any(0)), low, high, first, last, base)

    def is_possible(self, x: Tensor) -> Tensor:
        """Whatever the earlier columns hold."""
        if self.is_derived:
            return x.isfinite() | (x.isnan() & (self.missing_share > 0))
        return self.encode(x)[1].log_size.isfinite()

    def within(self, low: float, high: float) -> tuple[float, float]:
        if not self.segments or self.is_derived:
            return low, high
        least, most = self.segments.snap(*torch.tensor([[low], [high]], dtype=torch.float64))
        return float(least), float(most)

    def breaks_relations(self, x: Tensor) -> Tensor:
        """In which rows of ``x`` ``(d, n)`` its value cannot follow those that are known."""
        assert self.relations
        own, (low, high, value, barred) = x[self.column], self.relations.limits(x, len(self.shares))
        outcomes, cells = self.encode(self.distance(x))
        off = ((own - value).abs() > self.relations.slack).where(
            ~value.isnan(), (own < low) | (own > high)
        )
        if self.has_base:
            off |= cells.log_size.isinf() & ~x[[*self.relations.sources]].isinf().any(0)
        return off | barred.gather(0, outcomes.long()[None])[0]

    def needs_a_hole(self, cases: Cases, x: np.ndarray) -> np.ndarray:
        """Which of its values only the case for a missing key allows, as far as the cases say."""
        distinct, places = np.unique(x, return_inverse=True)
        outcomes = self.encode(torch.from_numpy(distinct))[0].long().tolist()
        said = {case for case in cases.cases[:-1] if case != Case()}
        found = [
            bool(said)
            and cases.cases[-1] != Case()
            and cases.cases[-1].allows(*own)
            and not any(case.allows(*own) for case in said)
            for own in zip(distinct.tolist(), outcomes, strict=True)
        ]
        return np.array(found, dtype=bool)[places]

    def broad_log_density(self, x: Tensor, typical: Tensor) -> Tensor:
        """Even outcomes, and a Cauchy law on the line."""
        outcomes, (lower, upper, width, log_size, _) = self.encode(x)
        # The mean density between the cell's ends, in a form that holds for a point too.
        cauchy = torch.atan2(width, 1 + lower * upper) / (math.pi * width)
        return (cauchy.log() + log_size).where(outcomes == BODY, 0) - math.log(
            FIRST_CATEGORY + self.categories
        )

    def features(self, frequencies: int) -> Features:
        own = Features.smooth(self.frequencies) if self.segments else Features([], None)
        # A category counts as one input, however many flags it has.
        flags = [min(2 / max(len(self.flags), 1), 1) ** 0.5] * len(self.flags)
        return own._replace(sizes=[*own.sizes, *flags, *[0.0] * (2 * len(self.periods))])

    def bounded(self, level: Tensor) -> Tensor:
        return level.clamp(-_FARTHEST_LEVEL, _FARTHEST_LEVEL)

    def describe(self, bounded: Tensor, residual: Tensor, frequencies: int, x: Tensor) -> Tensor:
        own, single = self.distance(x), bounded.float()
        rows = [single[:0]]
        if self.segments:
            rows.append(describe(single, residual.float() * ~own.isnan(), self.frequencies)[0])
        if self.flags:
            flagged, sizes = (
                with_missing(part, x)[:, None] for part in zip(*self.flags, strict=True)
            )
            rows.append(same(own, flagged) * sizes.float())
        if self.periods:
            days = sum(x[column].nan_to_num(0, 0, 0) * length for column, length in self.timeline)
            turns = (days / with_missing(self.periods, x)[:, None]).frac().float()
            rows += [(math.tau * turns).sin(), (math.tau * turns).cos()]
        return torch.cat(rows)[None]

    def law(self, cdf: CDF) -> Law:
        if not self.segments:
            return DiscreteLaw(cdf)
        return CutLaw(cdf) if self.relations and self.relations.has_range else MixedLaw(cdf)

    def to_config(self) -> dict[str, Any]:
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)[1:]}
        parts = {name: fields[name] for name in ("segments", "relations")}
        return fields | {name: own and own.to_config() for name, own in parts.items()}

    @classmethod
    def from_config(cls, segments: Any, relations: Any, **fields: Any) -> "Mixed":
        own = relations and Relations.from_config(relations)
        return cls(segments=segments and Segments(**segments), relations=own, **fields)


def same(first: Tensor, second: Tensor) -> Tensor:
    """Equality, with missing equal to missing."""
    return (first == second) | (first.isnan() & second.isnan())


def with_missing(values: Any, like: Tensor) -> Tensor:
    """Numbers as a tensor like this one, with NaN for None."""
    numbers = tuple(math.nan if value is None else value for value in values)
    return modes.constant(numbers, like, like.dtype)
