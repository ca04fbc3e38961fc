"""The completed rows of a run, and when they are drawn anew.

A run has one ``Completions``. It gives each source of rows a few *copies*, which differ in their
unknown cells, and ``feed.py`` reads its batches from those. The loop has them *renewed* under the
flow's best state so far, every so many steps.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from triflow.columns.ties import TieSpreader
from triflow.flow import TriangularFlow
from triflow.flow.sweep import Sweep
from triflow.inference.chains import Chains
from triflow.inference.evidence import Evidence, indices
from triflow.observed import Readings
from triflow.rows import Rows, RowSource
from triflow.supports import Support
from triflow.training import recipe
from triflow.training.incomplete.first_guess import first_guess
from triflow.training.incomplete.ranges import are_ranges, childless_columns
from triflow.training.incomplete.smooth_cells import mixture_draws, smooth_cells
from triflow.training.options import Task
from triflow.training.split import Split


def with_first_guess(
    split: Split, supports: Sequence[Support], generator: torch.Generator
) -> Split:
    """Give the split with a guess in each of its cells that is not exact."""
    if not any(source.readings for source in split.sources):
        return split
    for source in split.sources:
        source.check_within(supports)
    readings, contexts = _joined(split.sources)
    guesses = first_guess(readings, contexts, supports, generator, _weights(split.sources))

    def guessed(source: RowSource, rows: Tensor) -> RowSource:
        x = source.x.astype(np.result_type(source.x, np.float32))
        x[source.index.numpy()] = rows.numpy()
        return replace(source, x=x)

    return split.with_sources(map(guessed, split.sources, _by_source(guesses, split.sources)))


class Completions:
    """Draws of the unknown cells in a split, whose sources hold a first guess.

    Attributes:
        split: The same rows, with their ``completions``.
        scored_columns: The columns whose ranges are scored by their probability, and never drawn.
        has_draws: Whether training reads any drawn cell.
        has_categories: Whether some column has only a few values, which no normal law suits.
        interval: The steps between two renewals.
        renewals: How many there have been.
    """

    state_attributes = ("chains", "renewals")

    def __init__(
        self, flow: TriangularFlow, split: Split, tasks: Sequence[Task], generator: torch.Generator
    ) -> None:
        readings, contexts = self._readings, self._contexts = _joined(split.sources)
        # The joint game shows its discriminator whole rows, so it needs a value in every cell.
        self.scored_columns = [] if any(task.joint for task in tasks) else childless_columns(flow)
        self._incomplete = indices(readings.is_uncertain.any(1))
        readings, contexts = readings.take(self._incomplete), contexts[self._incomplete]
        self._is_renewed = readings.is_uncertain & ~are_ranges(readings, self.scored_columns)
        self.has_draws = bool(self._is_renewed.any())
        self.has_categories = any(column.listed_values() is not None for column in flow.types)

        steps, batch_size = max((task.steps, task.batch_size) for task in tasks)
        rows, is_noisy = len(split.training), bool(readings.noise.any())
        ranges = int((self._is_renewed & ~readings.is_hole & (readings.noise == 0)).sum())
        copies, self.interval = recipe.completion_plan(rows, ranges, steps, batch_size, is_noisy)
        self.renewals = 0
        self.split = split.with_sources(_with_copies(rows, copies) for rows in split.sources)
        self._sources = self.split.sources

        self._x = torch.cat([source[:].x for source in self._sources]).repeat(copies, 1, 1)
        # A hole is filled as if it had been seen, and says nothing by being a hole.
        evidence = Evidence.read(readings, self._x.dtype).requesting(readings.is_hole)
        self.chains = Chains(
            evidence, contexts.to(self._x), self._x[:, self._incomplete], generator
        )

    def settle(self, flow: TriangularFlow) -> Split:
        """Draw all unknown cells, and drop the rows that no draw completes within the rules.

        A flow that is only calibrated knows no curved relation, so mixtures draw what they can.
        """
        readings = self._readings.take(self._incomplete)
        by_mixtures = smooth_cells(flow, readings) & self._is_renewed & flow.layers.is_untrained
        needs_chains = (readings.is_uncertain & ~by_mixtures).any(1)
        self._advance(flow, indices(needs_chains), recipe.SETTLING_MOVES)

        if by_mixtures.any() and self._draw_from_mixtures(flow):
            self.chains.met[:, ~needs_chains] = True
        else:
            self._advance(flow, indices(~needs_chains), recipe.SETTLING_MOVES)
        self.chains.rescue(Sweep(flow.coordinates, flow.layers))
        self.publish()
        is_possible = torch.ones(self._x.shape[1], dtype=torch.bool)
        is_possible[self._incomplete] = self.chains.met.all(0)
        masks = _by_source(is_possible[:, None], self._sources)
        self.split = self.split.subsets(*(mask[:, 0].numpy() for mask in masks))
        return self.split

    def renew(self, flow: TriangularFlow) -> None:
        """Draw anew the cells that training reads, under a flow that has changed a little."""
        self._advance(flow, indices(self._is_renewed.any(1)), recipe.RENEWING_MOVES)

    def is_due(self, steps: range) -> bool:
        """Tell whether a renewal falls within these steps."""
        if steps.stop < recipe.STEPS_BEFORE_RENEWALS or not self._is_renewed.any():
            return False
        return steps.stop // self.interval > steps.start // self.interval

    def publish(self) -> None:
        """Write the chains' rows into the sources."""
        self._x[:, self._incomplete] = self.chains.rows
        for source, rows in zip(self._sources, _by_source(self._x, self._sources), strict=True):
            assert source.completions is not None
            source.completions[:, source.index] = rows

    def calibration_rows(self, flow: TriangularFlow) -> tuple[Rows, Tensor]:
        """Give all copies of the training sample, and their groups, in which a row's copies lie.

        Ties are spread here, since calibration could not tell exact cells from drawn ones.
        """
        training = self.split.training
        assert training.completions is not None
        places, copies = training.sample_places(), len(training.completions)
        _, context, weights = training[places]
        exact = training.exact_sample()
        spread = TieSpreader(exact, flow.types)(exact, torch.Generator().manual_seed(0))
        x = training.completions[:, training.index[places]]
        x = x.where(exact.isnan(), spread.to(x)).flatten(0, 1)
        groups = training.sample_groups()
        groups = torch.arange(len(exact)) if groups is None else groups
        return Rows(x, context.repeat(copies, 1), weights.repeat(copies)), groups.repeat(copies)

    def _draw_from_mixtures(self, flow: TriangularFlow) -> bool:
        """Let mixtures draw the smooth cells, and tell whether they have."""
        rows = Rows(self._x[0], self._contexts, _weights(self._sources))
        draws = mixture_draws(flow, rows, self._readings, len(self._x), self.chains.generator)
        if draws is None:
            return False
        draws = draws[:, self._incomplete].to(self._x)
        self.chains.move_to(draws)
        self.publish()
        # For noise, the mixtures have had hundreds of rounds. A few more would only blur them.
        if not self.has_categories:
            self._is_renewed &= self._readings.is_hole[self._incomplete] | draws.isnan().all(0)
        return True

    def _advance(self, flow: TriangularFlow, chosen: Tensor, moves: int) -> None:
        if len(chosen):
            self.chains.advance(Sweep(flow.coordinates, flow.layers), chosen, moves)
        self.renewals += 1
        self.publish()


def _with_copies(source: RowSource, copies: int) -> RowSource:
    completions = torch.tensor(source.x, dtype=source[:1].x.dtype).repeat(copies, 1, 1)
    return replace(source, x=completions[0].numpy(), completions=completions)


def _joined(sources: Sequence[RowSource]) -> tuple[Readings, Tensor]:
    """Give the readings and the contexts of the sources' rows, one source after another."""
    readings = [source.row_readings or Readings.exact(source[:].x) for source in sources]
    contexts = torch.cat([source[:].context.double() for source in sources])
    return Readings(*map(torch.cat, zip(*readings, strict=True))), contexts


def _weights(sources: Sequence[RowSource]) -> Tensor:
    return torch.cat([source[:].weights for source in sources])


def _by_source(rows: Tensor, sources: Sequence[RowSource]) -> Sequence[Tensor]:
    return rows.split([*map(len, sources)], dim=-2)
