"""Draws and probabilities given what is known of some columns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr

from triflow import checks
from triflow.cdfs.functions import Noise
from triflow.cdfs.mixture import FAR_TAIL
from triflow.cdfs.normal import normal_to_log_odds
from triflow.columns import ColumnType, Mixed
from triflow.columns.outcomes import BODY
from triflow.flow.chunks import map_rows, sampling_chunk
from triflow.flow.column_law import ColumnLaw
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.flow.sampler import Drawn, complete
from triflow.inference.importance import Sample, Weigh
from triflow.inference.known import Known
from triflow.inference.particles import (
    BROKEN,
    DISTINCT,
    ROUGH,
    ConditioningError,
    Demand,
    draw_noise,
)
from triflow.inference.solving import Solver
from triflow.modes import plain_mode

# More draws of one condition come from several independent populations.
_MOST_DRAWS = 16_384


def sobol_scores(count: int, width: int, generator: torch.Generator) -> Tensor:
    """The normal scores ``(count, width)`` of scrambled Sobol points, in float64."""
    seed = checks.draw_seed(generator)
    with plain_mode():
        engine = torch.quasirandom.SobolEngine(width, scramble=True, seed=seed)
        points = engine.draw(max(count, 1), dtype=torch.float64)[:count]
    # The points lie on a grid that includes 0, so they move to the middle of its cells.
    return torch.special.ndtri(points.clamp(max=1 - 2.0**-30) + 2.0**-31)


def upstream(weighted: Tensor, fixed: Tensor, parents: Sequence[Sequence[int]]) -> Tensor:
    """The free stages ``(conditions, stages)`` on which the weighted stages' laws depend."""
    needed = np.zeros(fixed.shape[::-1], dtype=bool)
    is_weighted, is_free = weighted.T.numpy(), ~fixed.T.numpy()
    for stage in reversed(range(len(parents))):
        needed[stage] &= is_free[stage]
        needed[list(parents[stage])] |= is_weighted[stage] | needed[stage]
    return torch.from_numpy(needed).T


def has_mass(column: ColumnType, values: Tensor) -> Tensor:
    """Which of a column's values surely have a probability, and not a density."""
    if not isinstance(column, Mixed):
        return torch.zeros_like(values, dtype=torch.bool)
    if column.grid[0] or column.has_base:  # the base would be needed to find a value's cell
        return torch.full_like(values, column.grid[0] > 0, dtype=torch.bool)
    outcomes, cells = column.encode(values.double().flatten())
    return ((outcomes != BODY) | (cells.upper > cells.lower)).view(values.shape)


class Conditions:
    """A flow, and a batch of conditions on it: ``known`` and ``contexts``, both on the CPU.

    A row is a function of normal noise. A known cell gives it a weight, its probability given the
    cells before it. Only the noise that bears on that weight needs particles.

    Attributes:
        tied: The columns that have relations, or that those read.
        limited: The cells ``(conditions, d)`` that have a range or a set.
        picked: The free ones among them whose value is picked from their set.
        spanned: The columns that share a range with others.
        weighted: The stages ``(conditions, stages)`` that give a weight.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        layers: Layers,
        known: Known,
        contexts: Tensor,
        generator: torch.Generator,
    ) -> None:
        self.coordinates, self.layers = coordinates, layers
        self.contexts, self.generator = contexts, generator
        self.types, self.order = coordinates.margins.types, coordinates.order.cpu()
        can_miss = [own.missing_share > 0 for own in self.types]
        present = known.present & torch.tensor(can_miss) & ~known.fixed
        self.known = replace(known, present=present, forced=known.forced & (known.fixed | present))
        related = ((own.column, own.relations) for own in coordinates.mixed.values())
        self.tied = {each for column, own in related if own for each in (column, *own.sources)}
        self.limited, self.picked = torch.zeros(2, *known.fixed.shape, dtype=torch.bool)
        self.spanned = [column for span in known.spans for column in span.columns]
        self.limited[:, [*known.ranges, *self.spanned]] = True
        for column, own in known.choices.items():
            self.limited[:, column] |= own.picked | ~own.allowed.all(1)
            self.picked[:, column] = own.picked & ~known.fixed[:, column]
        self.weighted = ((known.fixed | present) & ~known.forced | self.limited)[:, self.order]

    def __len__(self) -> int:
        return len(self.contexts)

    def changed(self, known: Known, rows: Tensor | slice = slice(None)) -> "Conditions":
        """Other conditions, with the contexts of these rows."""
        return Conditions(self.coordinates, self.layers, known, self.contexts[rows], self.generator)

    def take(self, rows: Tensor) -> "Conditions":
        return self.changed(self.known.take(rows), rows)

    @cached_property
    def solver(self) -> Solver:
        known = self.known
        return Solver(
            self.types,
            replace(known, fixed=known.fixed | self.picked, forced=known.forced & known.fixed),
        )

    @cached_property
    def needed(self) -> Tensor:
        """The stages ``(conditions, stages)`` whose noise bears on the weight."""
        wiring, fixed = self.coordinates.wiring, self.known.fixed
        parents = [wiring.of(stage) for stage in range(wiring.stages)]
        noisy = self.solver.noisy(fixed)
        for column in (*self.known.choices, *self.spanned):
            noisy[:, column] |= self.limited[:, column] & ~fixed[:, column]
        return upstream(self.weighted, fixed[:, self.order], parents) | noisy[:, self.order]

    def draw(self, which: Tensor, demand: Demand = DISTINCT, noise: Tensor | None = None) -> Tensor:
        """A row ``(n, d)`` for each index. If the demand is not strict, one may be all NaN.

        Normal ``noise`` ``(n, d)`` is used as it is, which only exact conditions allow.
        """
        if exact := noise is not None:
            if self.needed.any():
                raise ValueError(
                    "qmc=True can be given only columns whose parents are all given too; fit with "
                    "those columns first in order"
                )
        else:
            noise = torch.randn(len(which), len(self.order), generator=self.generator)
            if self.needed.any():
                first, sets = self.known.kinds(self.contexts)
                self._condition(noise, first[sets][which], demand)
        assert noise is not None
        rows = self._map(partial(self._rows, exact), noise, which)
        met, rows = rows[:, -1] > 0, rows[:, :-1].contiguous()
        if demand.strict and not met.all():
            raise ConditioningError(
                f"the condition is impossible under the model, in row {int(met.byte().argmin())}; "
                "check its ranges and sets against the columns' supports and rules"
            )
        return rows if met.all() else rows.where(met[:, None], math.nan)

    def log_marginals(self, demand: Demand = ROUGH) -> Tensor:
        """The log density or probability of all that is known, in the data's units, as float64."""
        known, needed = self.known, self.needed.any(1)
        totals = torch.zeros(len(self), dtype=torch.float64)
        if len(plain := (~needed).nonzero()[:, 0]):
            noise = torch.zeros(1, len(self.order)).expand(len(plain), -1)
            totals[plain] = self._map(self._weigh, noise, plain).cpu().double()
        for group in self._groups(needed.nonzero()[:, 0]):
            totals[group] = self._populate(group, 1, demand)[0].log_evidence
        x = known.values.T.to(self.coordinates.spread.device)
        stepped, margins = self.coordinates.margins.stepped, self.coordinates.margins
        slopes = margins(x.where(stepped, x.nan_to_num(0)))[1]
        outside = torch.logical_or(*self.coordinates.outside(x, closed=True))
        slopes = slopes.masked_fill(outside, -math.inf).T.cpu()
        totals = totals.masked_fill(self._is_broken(totals), -math.inf)
        totals = totals + slopes.where(known.fixed & ~known.forced, 0).sum(1)
        # Without a density among its cells it is a probability, whose estimate could exceed 1.
        masses = torch.stack([*map(has_mass, self.types, known.values.T)], 1)
        return totals.clamp(max=0).where((masses | ~known.fixed).all(1), totals)

    def _is_broken(self, log_weights: Tensor) -> Tensor:
        penalised = self.tied or self.known.has_limits
        return log_weights <= (BROKEN / 2 if penalised else -math.inf)

    def _condition(self, noise: Tensor, which: Tensor, demand: Demand) -> None:
        """Replace the entries of the noise that each row's condition bears on."""
        rows = self.needed.any(1)[which].nonzero()[:, 0]
        rows = rows[which[rows].argsort(stable=True)]
        widths = self.needed.sum(1).tolist()
        batches: dict[tuple[int, int], list[Tensor]] = {}  # populations of like size run together
        for own in rows.split(which[rows].unique_consecutive(return_counts=True)[1].tolist()):
            for part in own.tensor_split(math.ceil(len(own) / _MOST_DRAWS)):
                key = widths[which[part[0]]], (len(part) // 64).bit_length()
                batches.setdefault(key, []).append(part)
        for parts in batches.values():
            counts, places = torch.tensor([len(part) for part in parts]), torch.cat(parts)
            group = which[[int(part[0]) for part in parts]]
            sample, stages = self._populate(group, int(counts.max()), demand)
            drawn = sample.noise[torch.arange(int(counts.max())) < counts[:, None]]
            noise[places[:, None], stages.repeat_interleave(counts, 0)] = drawn

    def _groups(self, conditions: Tensor) -> Iterator[Tensor]:
        widths = self.needed.sum(1)[conditions]
        return (conditions[widths == width] for width in widths.unique())

    def _populate(self, group: Tensor, draws: int, demand: Demand) -> tuple[Sample, Tensor]:
        """For conditions that need equally many stages; also gives those of each."""
        stages = self.needed[group].nonzero()[:, 1].view(len(group), -1)

        def weigh(values: Tensor, members: Tensor) -> Tensor:
            noise = values.new_zeros(len(values), len(self.order))
            return self._map(
                self._weigh, noise.scatter_(1, stages[members], values), group[members]
            )

        members, width = torch.arange(len(group)), stages.shape[1]
        share = replace(demand, rivals=max(demand.rivals, int(self.needed.any(1).sum())))
        return draw_noise(weigh, members, width, draws, self.generator, share), stages

    def _map(self, function: Weigh, noise: Tensor, which: Tensor) -> Tensor:
        def apply(noise: Tensor, which: Tensor) -> Tensor:
            return function(noise, which[:, 0])

        chunk = sampling_chunk(self.coordinates)
        return map_rows(apply, (len(noise),), (noise, which[:, None]), chunk)

    def _weigh(self, noise: Tensor, which: Tensor) -> Tensor:
        present = which.unique_consecutive()
        stages = int(self.weighted[present].any(0).cumsum(0).argmax()) + 1  # later ones add nothing
        return self._build(noise, which, self.needed[present].any(0)[:stages].tolist())[1]

    def _rows(self, exact: bool, noise: Tensor, which: Tensor) -> Tensor:
        """With a further column, which is 1 where a row meets its condition."""
        # A stage on which no condition bears is drawn afresh, which needs no root search.
        inverted = (self.needed[which.unique_consecutive()].any(0) | exact).tolist()
        rows, log_weights = self._build(noise, which, inverted, whole=True)
        return torch.cat([rows, ~self._is_broken(log_weights)[:, None]], 1)

    def _build(
        self, noise: Tensor, which: Tensor, inverted: list[bool], whole: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The log weights of as many leading stages as ``inverted`` has, and the ``whole`` rows."""
        coordinates, like = self.coordinates, self.layers.networks.biases[0]
        known, context = self.known.take(which, like.device), self.contexts[which].to(like.device)
        noise = noise.to(like.device)
        fresh = Noise.fresh((len(inverted), len(which)), like, self.generator)
        if chosen := [stage for stage, own in enumerate(inverted) if own]:
            wide = normal_to_log_odds(noise.T[chosen])
            # A mixed law has long ended where the kernels' precision does.
            stepped = coordinates.margins.stepped[self.order[chosen]]
            wide = wide.clamp(FAR_TAIL, -FAR_TAIL).where(stepped, wide)
            fresh = fresh._replace(log_odds=fresh.log_odds.to(wide.dtype))
            fresh.log_odds[chosen] = wide

        def draw(count: int, rows: Tensor | slice = slice(None)) -> Drawn:
            leading = Noise(fresh.picks[:count, rows], fresh.log_odds[:count, rows], self.generator)
            own = known if isinstance(rows, slice) else known.take(rows, like.device)
            return complete(coordinates, self.layers, context[rows], leading, inverted[:count], own)

        def rows_of(values: Tensor) -> Tensor:
            values = torch.cat([values, values.new_zeros(noise.shape[1] - len(values), len(which))])
            return known.values.where(known.fixed, coordinates.restore(values).T)

        log_weights = self._pick(known, which, noise)
        ranged = [stage for stage in range(len(inverted)) if int(self.order[stage]) in known.ranges]
        for start, stop in zip([-1, *ranged], [*ranged, len(inverted)], strict=True):
            log_weights += self.solver.solve(
                known, which, noise, lambda *own: draw(*own).values.T, range(start + 1, stop + 1)
            )
            if stop < len(inverted):
                earlier = rows_of(draw(stop).values) if stop else known.values
                log_weights += self._cut(known, stop, earlier, context, noise[:, stop])
        values, _, scores = draw(len(inverted))
        scores = cast(Tensor, scores).nan_to_num(
            -math.inf, None, BROKEN if self.tied else -math.inf
        )
        log_weights += scores.where(~known.forced.T[self.order[: len(scores)]], 0).sum(0)
        rows = rows_of(values) if whole or known.has_limits else known.values
        return rows, log_weights + self._penalties(known, which, rows)

    def _pick(self, known: Known, which: Tensor, noise: Tensor) -> Tensor:
        """Fix each cell that has a set at one of its values, in place, with even chances."""
        log_weights = noise.new_zeros(len(which), dtype=torch.float64)
        for column, own in known.choices.items():
            rows, u = self.picked[which, column].to(noise.device), ndtr(noise[:, column].double())
            known.values[:, column] = own.pick(u).where(rows, known.values[:, column])
            known.fixed[:, column] |= rows
            known.forced[:, column] &= ~rows
            log_weights += own.allowed.sum(1).log().where(rows, 0)
        return log_weights

    def _cut(self, known: Known, stage: int, x: Tensor, context: Tensor, noise: Tensor) -> Tensor:
        """Draw a free cell within its range, in place. Its weight is the range's probability."""
        column = int(self.order[stage])
        law = ColumnLaw(self.coordinates, self.layers, column, x, context)
        values, log_mass = law.within(*known.ranges[column], normal_to_log_odds(noise.double()))
        rows = law.open & (log_mass > -math.inf) & ~known.fixed[:, column]
        known.values[:, column] = values.where(rows, known.values[:, column])
        known.fixed[:, column] |= rows
        known.forced[:, column] |= rows
        return log_mass.where(rows, 0)

    def _penalties(self, known: Known, which: Tensor, rows: Tensor) -> Tensor | float:
        """For cells outside their ranges and sets. Tempering can follow the gap into a range."""
        total: Tensor | float = 0.0
        for column, (low, high) in known.ranges.items():
            x = rows[:, column]
            gap = (x - x.clamp(low, high)).abs() / (x.abs() + x.clamp(low, high).abs())
            total += (BROKEN * (1 + 100 * gap.nan_to_num(1))).where(~((x >= low) & (x <= high)), 0)
        for span in known.spans:
            gap = span.gaps(rows)
            total += BROKEN * (1 + 100 * gap) * (gap > 0)
        for column, own in known.choices.items():
            watched = self.limited[which, column].to(rows.device)
            total += BROKEN * (watched & ~own.allow(rows[:, column]))
        return total
