"""The discriminator D = c / (c + g), for flows c of the real observations and g of simulated ones.

Deconvolution magnifies every error in which c and g differ. So they are twins: both begin as one
flow of the real observations, the *base*, and take the same few steps, c on the real observations
and g on the simulated ones. If those have the same law, D is 1/2 whatever the base has missed.
"""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.columns import ColumnType
from triflow.columns.ties import TieSpreader
from triflow.flow import TriangularFlow
from triflow.flow.calibration.start import calibrate
from triflow.history import StageHistory
from triflow.rows import RowSource
from triflow.training import recipe
from triflow.training.draws import by_likelihood, leave_tails_unmatched
from triflow.training.feed import Feed
from triflow.training.loop import Block
from triflow.training.options import plan
from triflow.training.run import train_on
from triflow.training.split import Folds, Split, hold_out

TWIN_STEPS = 100
_TWIN_RATE = 0.001  # At higher rates, the noise of the batches outweighs what the twins learn.
_TWIN_BATCH = 256
_BLUR_QUANTILES = 64  # The blur of a normal column is then a twentieth of its deviation.
_TWIN_CHECKED_ROWS = 3000
_BASE_RATE = 0.01
_BASE_SHARE_OF_STEPS = 0.4  # The base need not be precise, as the twins share its errors.


class _Blur:
    """Adds the same slight noise to real and to simulated observations, so both have a density.

    Without it, rounded values have none, and nor have outputs that lie on a curve. The noise
    spreads ties, and then moves each value by about the gap between the nearest real quantiles.
    """

    def __init__(
        self, real: Tensor, types: Sequence[ColumnType], generator: torch.Generator
    ) -> None:
        self.generator = generator
        self.spread_ties = TieSpreader(real, types)
        probabilities = (torch.arange(_BLUR_QUANTILES).double() + 0.5) / _BLUR_QUANTILES
        self.quantiles = self.spread_ties(real, generator).quantile(probabilities, dim=0).T
        gaps = self.quantiles.diff()
        # A gap between two modes, or in a tail, says nothing of the detail beside it.
        self.deviations = gaps.minimum(gaps.median(1, keepdim=True).values)

    def __call__(self, observations: Tensor) -> Tensor:
        columns = self.spread_ties(observations, self.generator).T.contiguous()
        gaps = torch.searchsorted(self.quantiles[:, 1:-1].contiguous(), columns)
        noise = torch.randn(columns.shape, generator=self.generator)
        return (columns + self.deviations.gather(1, gaps) * noise).T


class Discriminator:
    """Tells simulated observations from the ``real`` ones. ``validation`` is as for ``train``.

    The weights of c are the mean of those of ``real_twins`` runs, whose batches differ.

    Attributes:
        held_out: The real observations that the base did not train on.
    """

    def __init__(
        self,
        real: RowSource,
        validation: Data | None,
        real_twins: int,
        device: torch.device,
        generator: torch.Generator,
    ) -> None:
        self.generator = generator
        width, _ = real.widths
        training, held_out = hold_out(real, validation, generator)
        # Waves would add to the twins' noise more than to what they can see.
        self.base = TriangularFlow(width, frequencies=0, seed=generator).to(device)
        self._blur = _Blur(real.sample().x, self.base.types, generator)
        training, self.held_out, real = map(self._blurred_source, (training, held_out, real))

        calibrate(self.base.coordinates, self.base.layers, training.sample(), {})
        leave_tails_unmatched(self.base)
        steps = round(_BASE_SHARE_OF_STEPS * recipe.default_steps(len(training)))
        split = Split(training, self.held_out, Folds.none(len(training)))
        checks.check_finished(
            train_on(self.base, split, by_likelihood(steps, _BASE_RATE), generator)
        )
        self.c = _mean_of([self._twin(real) for _ in range(real_twins)])
        self.g = self.base

    def learn(self, simulated: Tensor) -> None:
        """Fit g to simulated observations, which are in a random order."""
        rows = self._blur(simulated[: TWIN_STEPS * _TWIN_BATCH])
        self.g = self._twin(RowSource.checked(rows, None))

    @torch.no_grad()
    def logits(self, observations: Tensor) -> Tensor:
        """Give log c - log g, ``(m,)``."""
        return _log_ratios(self.c, self.g, self._blur(observations))

    @torch.no_grad()
    def misfit(self, simulated: Tensor) -> float:
        """Give a rough KL divergence from the real observations' law to that of simulated ones.

        Both are taken as normal in the base's normal scores, where the real ones are standard.
        """
        scores = self.base.to_normal(self._blur(simulated)).cpu().double()
        variances = scores.var(0)
        divergences = ((1 + scores.mean(0).square()) / variances + variances.log() - 1) / 2
        return float(divergences.sum().nan_to_num(math.inf))

    @torch.no_grad()
    def auc(self, simulated: Tensor) -> float:
        """Give the chance that a held-out real observation seems more real than a simulated one.

        One half of the simulated ones trains g, and the other is scored. The base stands in for c,
        which has seen the held-out rows.
        """
        training, scored = simulated.chunk(2)
        self.learn(training)
        real, _, weights = self.held_out.sample()
        real_logits = _log_ratios(self.base, self.g, real)
        simulated_logits = _log_ratios(self.base, self.g, self._blur(scored)).sort().values
        below = torch.searchsorted(simulated_logits, real_logits)
        not_above = torch.searchsorted(simulated_logits, real_logits, right=True)
        return float(weights @ (below + not_above).double() / weights.sum()) / (2 * len(scored))

    def _twin(self, rows: RowSource) -> TriangularFlow:
        """Train a copy of the base. Its own rows check it, so that it does not stop early.

        This runs the loop's one block directly, as the rest of a run would take half as long again.
        """
        twin = copy.deepcopy(self.base)
        is_checked = np.arange(len(rows)) % math.ceil(len(rows) / _TWIN_CHECKED_ROWS) == 0
        split = Split(rows, rows.subset(is_checked), Folds.none(len(rows)))
        options = by_likelihood(TWIN_STEPS, _TWIN_RATE, _TWIN_BATCH)
        (task,) = plan(options, twin.order, len(rows))
        block = Block(twin, task, Feed(twin, split), checks.draw_seed(self.generator))
        for _ in block.run([StageHistory(column) for column in twin.order]):
            pass
        return twin

    def _blurred_source(self, rows: RowSource) -> RowSource:
        """Give a blurred copy of the rows or, of very many, of a sample."""
        x, _, weights = rows.sample()
        return RowSource.checked(self._blur(x), None, weights)


@torch.no_grad()
def _mean_of(twins: list[TriangularFlow]) -> TriangularFlow:
    """Give the first flow, with its weights set to the mean of those of all."""
    for weights in zip(*(twin.parameters() for twin in twins), strict=True):
        weights[0].copy_(torch.stack(weights).mean(0))
    return twins[0]


def _log_ratios(c: TriangularFlow, g: TriangularFlow, observations: Tensor) -> Tensor:
    """Give log c - log g on the CPU. Where both densities underflow, it is far below zero."""
    ratios = (c.log_prob(observations) - g.log_prob(observations)).cpu().double()
    lowest = torch.finfo(torch.float32).min
    return ratios.nan_to_num(lowest, -lowest, lowest)
