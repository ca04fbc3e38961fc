"""The completed rows of a run, and when they are drawn anew.

A run has one ``Completions``. It gives each source of rows a few *copies*, which differ in their
unknown cells, and ``feed.py`` reads its batches from those. The loop has them *renewed* under the
flow's best state so far, every so many steps. Each copy of an incomplete row is one Markov chain.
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
from triflow.rows import Rows, RowSource
from triflow.supports import Support
from triflow.training import recipe
from triflow.training.incomplete.first_guess import first_guess
from triflow.training.incomplete.joined import Joined
from triflow.training.incomplete.many_holes import has_many_holes, redrawn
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
    joined = Joined.of(split.sources)
    guesses = first_guess(joined.readings, joined.contexts, supports, generator, joined.weights)

    def guessed(source: RowSource, rows: Tensor) -> RowSource:
        x = source.x.astype(np.result_type(source.x, np.float32))
        x[source.index.numpy()] = rows.numpy()
        return replace(source, x=x)

    return split.with_sources(guessed(source, rows) for source, rows in joined.apart(guesses))


class Completions:
    """Draws of the unknown cells in a split, whose sources hold a first guess.

    Of its n rows, B are incomplete. Only those have chains.

    Attributes:
        split: The same rows, with their ``completions``.
        chains: A chain for each copy of each incomplete row.
        copies: How many copies of each row there are.
        scored_columns: The columns whose ranges are scored by their probability, and never drawn.
        columns_with_ranges: Those of them that have such a range in some row.
        has_draws: Whether training reads any drawn cell.
        has_categories: Whether some column has only a few values, which no normal law suits.
        has_many_holes: Whether the first draws come from ``many_holes.py``.
        steps: The most steps that any phase of the run takes.
        interval: The steps between two renewals.
        renewals: How many there have been.
    """

    state_attributes = ("chains", "renewals")

    def __init__(
        self, flow: TriangularFlow, split: Split, tasks: Sequence[Task], generator: torch.Generator
    ) -> None:
        joined = Joined.of(split.sources)
        self._incomplete = indices(joined.readings.is_uncertain.any(1))  # (B,), among the n rows.
        self._readings = readings = joined.readings.take(self._incomplete)  # (B, d)

        # The joint game shows its discriminator whole rows, so it needs a value in every cell.
        self.scored_columns = [] if any(task.joint for task in tasks) else childless_columns(flow)
        is_scored = are_ranges(readings, self.scored_columns)
        self.columns_with_ranges = indices(is_scored.any(0)).tolist()
        self._is_renewed = readings.is_uncertain & ~is_scored
        self.has_draws = bool(self._is_renewed.any())
        self.has_categories = any(column.listed_values() is not None for column in flow.types)
        self.has_many_holes = flow.layers.is_untrained and has_many_holes(flow, joined.readings)
        self.steps, batch_size = max((task.steps, task.batch_size) for task in tasks)
        self.copies, self.interval = self._plan(len(split.training), batch_size)
        self.renewals = 0

        self.split = split.with_sources(_with_copies(rows, self.copies) for rows in split.sources)
        self._joined = joined._replace(sources=self.split.sources)
        guesses = torch.cat([source[:].x for source in self.split.sources])
        self._x = guesses.repeat(self.copies, 1, 1)  # (copies, n, d)

        low, high = torch.from_numpy(np.percentile(guesses.nan_to_num(0), [25, 75], axis=0))
        is_smooth = torch.tensor([column.has_density for column in flow.types])
        readings, _ = readings.sharpened((high - low).where(is_smooth, 0))
        # A hole is filled as if it had been seen, and says nothing by being a hole.
        evidence = Evidence.read(readings, guesses.dtype).requesting(readings.is_hole)
        contexts = joined.contexts[self._incomplete].to(guesses)
        self.chains = Chains(evidence, contexts, self._x[:, self._incomplete], generator)

    @property
    def distinct_copies(self) -> int:
        """How many copies of a row differ in the cells that training reads."""
        return self.copies if self.has_draws else 1

    def settle(self, flow: TriangularFlow) -> Split:
        """Draw all unknown cells for the first time, and give the rows that could be completed.

        A flow that is only calibrated knows no curved relation, so mixtures draw what they can.
        """
        if self.has_many_holes:
            self._settle_many_holes(flow)
        else:
            self._settle(flow)
        self.chains.rescue(Sweep(flow.coordinates, flow.layers))
        self.publish()
        self.split = self._possible_rows()
        return self.split

    def renew(self, flow: TriangularFlow) -> None:
        """Draw anew the cells that training reads, under a flow that has changed a little."""
        self._advance(flow, self._is_renewed.any(1), recipe.RENEWING_MOVES)

    def is_due(self, steps: range) -> bool:
        """Tell whether a renewal falls within these steps."""
        if steps.stop < recipe.STEPS_BEFORE_RENEWALS or not self._is_renewed.any():
            return False
        return steps.stop // self.interval > steps.start // self.interval

    def publish(self) -> None:
        """Write the chains' rows into the sources."""
        self._x[:, self._incomplete] = self.chains.rows
        for source, rows in self._joined.apart(self._x):
            assert source.completions is not None
            source.completions[:, source.index] = rows

    def calibration_rows(self, flow: TriangularFlow) -> tuple[Rows, Tensor]:
        """Give all copies of the training sample, and their groups, in which a row's copies lie.

        Ties are spread here, since calibration could not tell exact cells from drawn ones.
        """
        training = self.split.training
        assert training.completions is not None
        places, copies = training.sample_places(), self.copies
        _, context, weights = training[places]
        exact = training.exact_sample()
        spread = TieSpreader(exact, flow.types)(exact, torch.Generator().manual_seed(0))
        x = training.completions[:, training.index[places]]
        x = x.where(exact.isnan(), spread.to(x)).flatten(0, 1)
        groups = training.sample_groups()
        groups = torch.arange(len(exact)) if groups is None else groups
        return Rows(x, context.repeat(copies, 1), weights.repeat(copies)), groups.repeat(copies)

    def _plan(self, training_rows: int, batch_size: int) -> tuple[int, int]:
        """Give the number of copies, and the steps between two renewals."""
        steps = self.steps
        if self.has_many_holes:
            return recipe.plan_for_many_holes(training_rows, steps, batch_size)
        is_noisy = self._readings.noise > 0
        drawn_ranges = int((self._is_renewed & ~self._readings.is_hole & ~is_noisy).sum())
        has_noise = bool(is_noisy.any())
        return recipe.completion_plan(training_rows, drawn_ranges, steps, batch_size, has_noise)

    def _settle(self, flow: TriangularFlow) -> None:
        """Draw the smooth cells from exact mixtures if affordable, and the others by chains."""
        by_mixtures = smooth_cells(flow, self._readings) & self._is_renewed
        by_mixtures &= flow.layers.is_untrained
        needs_chains = (self._readings.is_uncertain & ~by_mixtures).any(1)
        # The chains go first, since the mixtures take all other cells as exact.
        self._advance(flow, needs_chains, recipe.SETTLING_MOVES)

        draws = self._mixture_draws(flow) if by_mixtures.any() else None
        if draws is None:
            self._advance(flow, ~needs_chains, recipe.SETTLING_MOVES)
        else:
            self._accept(draws)
            self.chains.met[:, ~needs_chains] = True

    @torch.no_grad()
    def _settle_many_holes(self, flow: TriangularFlow) -> None:
        """Draw each copy from a mixture of its own. The chains mend the rows that break a rule."""
        chains, (_, readings, contexts, _) = self.chains, self._joined
        for copy, x in enumerate(self._x):
            rows = redrawn(flow, x, contexts, readings.is_hole, chains.generator)[self._incomplete]
            chains.rows[copy] = rows
            log_probs = flow.log_prob(rows, chains.contexts if flow.context else None)
            chains.met[copy] = log_probs.isfinite().cpu()
        self._advance(flow, ~chains.met.all(0), recipe.SETTLING_MOVES)

    def _mixture_draws(self, flow: TriangularFlow) -> Tensor | None:
        """Give the mixtures' draws ``(copies, B, d)``, with NaN in other cells, or else None."""
        _, readings, contexts, weights = self._joined
        rows = Rows(self._x[0], contexts, weights)
        draws = mixture_draws(flow, rows, readings, self.copies, self.chains.generator)
        return None if draws is None else draws[:, self._incomplete].to(self._x)

    def _accept(self, draws: Tensor) -> None:
        """Move the chains to the mixtures' draws, and stop renewing those that are final."""
        self.chains.move_to(draws)
        # For noise, the mixtures have had hundreds of rounds. A few more would only blur them.
        if not self.has_categories:
            is_final = ~self._readings.is_hole & ~draws.isnan().all(0)
            self._is_renewed &= ~is_final

    def _advance(self, flow: TriangularFlow, is_chosen: Tensor, moves: int) -> None:
        """Move the chains of the rows in a mask ``(B,)``."""
        if is_chosen.any():
            self.chains.advance(Sweep(flow.coordinates, flow.layers), indices(is_chosen), moves)
        self.renewals += 1
        self.publish()

    def _possible_rows(self) -> Split:
        """Give the split without the rows that some chain could not complete within the rules."""
        is_possible = torch.ones(self._x.shape[1], 1, dtype=torch.bool)
        is_possible[self._incomplete, 0] = self.chains.met.all(0)
        masks = (mask[:, 0].numpy() for _, mask in self._joined.apart(is_possible))
        return self.split.subsets(*masks)


def _with_copies(source: RowSource, copies: int) -> RowSource:
    completions = torch.tensor(source.x, dtype=source[:1].x.dtype).repeat(copies, 1, 1)
    return replace(source, x=completions[0].numpy(), completions=completions)
