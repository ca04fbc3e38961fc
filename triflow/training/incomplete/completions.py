"""The completed rows of a run, and when they are drawn anew.

A run has one ``Completions``. It gives each source of rows a few *copies*, which differ in their
unknown cells, and ``feed.py`` reads its batches from those. The loop has them *renewed* under the
flow's best state so far, every so many steps.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from triflow.columns.ties import TieSpreader
from triflow.flow import TriangularFlow
from triflow.flow.sweep import Sweep
from triflow.inference.chains import Chains
from triflow.inference.evidence import Evidence, indices
from triflow.observed import Readings
from triflow.rows import Rows, RowSource
from triflow.supports import Support
from triflow.training import recipe
from triflow.training.incomplete.deconvolution import HOLE, deconvolved
from triflow.training.incomplete.first_guess import first_guess
from triflow.training.incomplete.ranges import are_ranges, childless_columns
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
    guesses = first_guess(readings, contexts, supports, generator)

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

        steps, batch_size = max((task.steps, task.batch_size) for task in tasks)
        rows, is_noisy = len(split.training), bool(readings.noise.any())
        copies, self.interval = recipe.completion_plan(rows, steps, batch_size, is_noisy)
        self.renewals = 0
        self.split = split.with_sources(_with_copies(rows, copies) for rows in split.sources)
        self._sources = self.split.sources

        self._x = torch.cat([source[:].x for source in self._sources]).repeat(copies, 1, 1)
        # A hole is filled as if it had been seen, and says nothing by being a hole.
        evidence = Evidence.read(readings, self._x.dtype).requesting(readings.is_hole)
        self.chains = Chains(
            evidence, contexts.to(self._x), self._x[:, self._incomplete], generator
        )

    def settle(self, flow: TriangularFlow) -> None:
        """Draw all unknown cells under a flow that the chains have not followed so far."""
        self._advance(flow, torch.arange(len(self._incomplete)), recipe.SETTLING_MOVES)

    @torch.no_grad()
    def refine(self, flow: TriangularFlow) -> None:
        """Draw the holes and the noisy values of smooth columns again, from mixtures.

        ``flow`` is only calibrated, and so knows no curved relation. It lends its margins.
        """
        readings = self._readings
        is_smooth = torch.tensor([c.has_density and c.regressed for c in flow.types])
        is_noisy = (readings.noise > 0) & (readings.low == readings.high) & is_smooth
        is_hole = readings.is_hole & is_smooth
        if not self.has_draws or not (is_noisy | is_hole).any():
            return
        coordinates = copy.deepcopy(flow.coordinates).cpu().double()
        x = self._x[0].double()
        levels = coordinates.levels(x, self._contexts).levels.nan_to_num(0)
        given = levels[: flow.context].T
        levels = coordinates.in_data_order(levels[flow.context :]).T

        # An error is normal in the data's own units, so a noisy column is not bent.
        is_unbent, centres, scales = is_noisy.any(0), x.mean(0), x.std(0)
        values = ((readings.low.where(is_noisy, x) - centres) / scales).where(is_unbent, levels)
        variances = (readings.noise / scales).square().where(is_noisy, 0).clamp(max=HOLE)
        values = torch.cat([values.masked_fill(is_hole, 0), given], 1)
        variances = pad(variances.masked_fill(is_hole, HOLE), [0, flow.context])
        draws = deconvolved(values, variances, len(self._x), self.chains.generator)
        if draws is None:
            return

        draws = draws[:, self._incomplete, : flow.features]
        bent_back = torch.stack([coordinates.margins.inverse(rows.T).T for rows in draws])
        draws = (centres + scales * draws).where(is_unbent, bent_back).to(self._x)
        is_possible = torch.stack(
            [c.is_possible(draws[..., i]) for i, c in enumerate(flow.types)], -1
        )
        self.chains.move_to(draws, (is_noisy | is_hole)[self._incomplete] & is_possible)
        self.publish()
        # The mixtures have had hundreds of rounds. A few more by the flow would only blur them.
        self._is_renewed &= ~is_noisy[self._incomplete]

    def renew(self, flow: TriangularFlow) -> None:
        """Draw anew the cells that training reads, under a flow that has changed a little."""
        self._advance(flow, indices(self._is_renewed.any(1)), recipe.RENEWING_MOVES)

    def is_due(self, steps: range) -> bool:
        """Tell whether a renewal falls within these steps."""
        is_due = steps.stop // self.interval > steps.start // self.interval
        return (
            is_due and steps.stop >= recipe.STEPS_BEFORE_RENEWALS and bool(self._is_renewed.any())
        )

    def publish(self) -> None:
        """Write the chains' rows into the sources."""
        self._x[:, self._incomplete] = self.chains.rows
        for source, rows in zip(self._sources, _by_source(self._x, self._sources), strict=True):
            assert source.completions is not None
            source.completions[:, source.index] = rows

    def drop_impossible_rows(self) -> Split:
        """Take the rows that no draw could complete within the rules out of ``split``."""
        is_possible = torch.ones(self._x.shape[1], dtype=torch.bool)
        is_possible[self._incomplete] = self.chains.met.all(0)
        masks = _by_source(is_possible[:, None], self._sources)
        self.split = self.split.subsets(*(mask[:, 0].numpy() for mask in masks))
        return self.split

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

    def _advance(self, flow: TriangularFlow, chosen: Tensor, moves: int) -> None:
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


def _by_source(rows: Tensor, sources: Sequence[RowSource]) -> Sequence[Tensor]:
    return rows.split([*map(len, sources)], dim=-2)
