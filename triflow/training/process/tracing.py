"""Simulate observations of the particles, and find which particles each output came from.

A process does not say that. Many have a *layout*, in which an output's place tells its rows, so one
call serves. Any other is called on many small groups of rows, and all rows of a group are taken as
the sources of its outputs.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from triflow.inference.sampler.weights import resample
from triflow.training.process.simulator import LARGEST_GROUP, Simulator

# A round aims at this many outputs for each particle, whose mean credit is then steady enough.
_OUTPUTS_A_PARTICLE = 3
_MOST_COPIES = 64  # This bounds the rows of a round, where a process drops nearly all of them.
_PROBE_OUTPUTS = 2048
_CLEAR_CORRELATION = 6.0  # In standard errors. Chance never gives so much.
_SMALL_PROBE_OUTPUTS = 64  # So many are enough to tell a rate of outputs from half of it.
# Calls are slow, so neighbours share one. Their cells come from this many halvings and one more
# for each column, up to a limit. Coarser cells leave their outlines in the law.
_FEWEST_CUTS = 8
_MOST_CUTS = 12

# It maps a count of outputs and the rows that each takes to those rows' places, (outputs, rows).
Layout = Callable[[int, int], Tensor]


def _side_by_side(outputs: int, rows: int) -> Tensor:
    return torch.arange(outputs * rows).view(outputs, rows)


def _in_turn(outputs: int, rows: int) -> Tensor:
    return torch.arange(outputs * rows).view(rows, outputs).T


class Particles(NamedTuple):
    """Rows ``(n, d)``, the normal scores that they were drawn from, and log weights ``(n,)``."""

    x: Tensor
    scores: Tensor
    log_weights: Tensor

    @classmethod
    def evenly_weighted(cls, x: Tensor, scores: Tensor) -> "Particles":
        return cls(x, scores, torch.zeros(len(x), dtype=torch.float64))


class Simulation(NamedTuple):
    """The outputs of a round.

    Attributes:
        observations: Outputs that follow the law of the weighted particles, in a random order.
        traced: Outputs ``(m, k)`` with known sources. Under a layout they are the same ones.
        sources: The indices ``(m, rows)`` of the particles behind each traced output.
    """

    observations: Tensor
    traced: Tensor
    sources: Tensor


class Tracer:
    """Runs a process on particles, in the way that probes on the rows ``x`` show it to need.

    Args:
        simulator: The process.
        multiple: It takes any multiple of so many rows.
        x: Rows of the starting law.
        generator: The source of all random choices.

    Attributes:
        rate: The number of outputs for each row, at the latest call.
        layout: The process's layout, or None.
        group: The number of rows behind one output.
    """

    def __init__(
        self, simulator: Simulator, multiple: int, x: Tensor, generator: torch.Generator
    ) -> None:
        self.simulator = simulator
        self.multiple = multiple
        self.generator = generator
        rows = len(x) // multiple * multiple
        self.rate = len(simulator(x[:rows])) / rows
        self.group = max(round(1 / self.rate), 1)
        layouts = (_side_by_side, _in_turn) if self.group <= LARGEST_GROUP else ()
        self.layout = next((layout for layout in layouts if self._follows(layout, x)), None)
        if self.layout is None:
            self.group = self._smallest_group(x)

    def simulate(self, particles: Particles) -> Simulation:
        """Observe draws from the particles, and trace outputs to them."""
        x = particles.x
        copies = min(math.ceil(_OUTPUTS_A_PARTICLE / self.rate), _MOST_COPIES)
        # Without a layout, this call only trains the discriminator, which needs half as many.
        drawn = self._draw(particles.log_weights, copies * len(x) // (1 if self.layout else 2))
        outputs = self.simulator(x[drawn])
        if len(outputs) < _SMALL_PROBE_OUTPUTS:
            raise ValueError(f"observe kept only {len(outputs)} of {len(drawn):,} simulated rows")
        self.rate = len(outputs) / len(drawn)
        observations = self._shuffled(outputs)

        if self.layout and len(outputs) * self.group != len(drawn):  # It has begun to drop rows.
            self.layout = None
            self.group = self._smallest_group(x[drawn])
        if self.layout:
            return Simulation(observations, outputs, drawn[self.layout(len(outputs), self.group)])

        if self.group == 1:  # Rows do not meet, so similar ones can share a call and their credit.
            groups = self._neighbours(particles.scores)
            traced, calls = self.simulator.each(x[groups.repeat(1, copies)])
        else:
            groups = self._draw(particles.log_weights, len(x)).view(-1, self.group)
            traced, calls = self.simulator.each(x[groups])
        return Simulation(observations, traced, groups[calls])

    def _draw(self, log_weights: Tensor, count: int) -> Tensor:
        """Draw about so many indices by their weights, in a number that the process takes."""
        count -= count % math.lcm(self.multiple, self.group)
        return self._shuffled(resample(log_weights[None], count, self.generator)[0])

    def _shuffled(self, rows: Tensor) -> Tensor:
        return rows[torch.randperm(len(rows), generator=self.generator)]

    def _follows(self, layout: Layout, x: Tensor) -> bool:
        """Tell whether the outputs move along when the layout's groups of rows change places.

        The process is random, so this compares two calls by their rank correlation.
        """
        if self.group % self.multiple:
            return False
        places = layout(_PROBE_OUTPUTS, self.group)
        rows = x[torch.randint(len(x), (places.numel(),), generator=self.generator)]
        order = self._shuffled(torch.arange(_PROBE_OUTPUTS))
        moved = torch.empty_like(rows)
        moved[places] = rows[places[order]]
        before, after = self.simulator(rows), self.simulator(moved)
        if not len(before) == len(after) == _PROBE_OUTPUTS:
            return False
        correlations = (_rank_features(before[order]) * _rank_features(after)).mean(0)
        return bool((correlations * _PROBE_OUTPUTS**0.5 > _CLEAR_CORRELATION).any())

    def _smallest_group(self, x: Tensor) -> int:
        """Find the fewest rows on which a call gives outputs at about the rate of a large one."""
        for group in range(self.multiple, LARGEST_GROUP + 1, self.multiple):
            calls = math.ceil(_SMALL_PROBE_OUTPUTS / self.rate / group)
            rows = x[torch.randint(len(x), (calls, group), generator=self.generator)]
            with suppress(ValueError):  # A call on very few rows may fail, as by a `squeeze`.
                outputs, _ = self.simulator.each(rows)
                if len(outputs) >= self.rate * calls * group / 2:
                    return group
        raise ValueError(
            f"observe fails or drops nearly all rows when it gets {LARGEST_GROUP} or fewer, so its "
            "outputs cannot be traced to their rows. Let each output depend on fewer rows"
        )

    def _neighbours(self, scores: Tensor) -> Tensor:
        """Cut the particles into cells of equal size, and give their indices ``(cells, size)``.

        Each cut is at the median of a score, or of its size so that cells differ in spread too.
        It is made where the cell is widest, give or take a random factor. The number of particles
        is a power of two.
        """
        keys = torch.cat([scores, scores.abs()], dim=1).float()
        cells = torch.arange(len(scores))[None]
        for _ in range(min(_FEWEST_CUTS + scores.shape[1], _MOST_CUTS)):
            low, high = keys[cells].aminmax(dim=1)
            widths = (high - low) * (1 + torch.rand(low.shape, generator=self.generator))
            axes = widths.argmax(1, keepdim=True)
            cells = cells.gather(1, keys[cells, axes].argsort(1)).view(2 * len(cells), -1)
        return cells


def _rank_features(outputs: Tensor) -> Tensor:
    """Give each column's ranks and their distances from the middle, standardised, ``(m, 2 k)``."""
    ranks = torch.from_numpy(scipy.stats.rankdata(outputs, axis=0))
    features = torch.cat([ranks, (ranks - ranks.mean(0)).abs()], dim=1)
    return (features - features.mean(0)) / features.std(0)
