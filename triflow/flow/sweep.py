"""One sweep over a flow's columns, which draws, inverts and scores in the data's own units.

``Sweep`` is all that sampling, the queries and the matching of tails need of a flow. It sends given
values through their margins, has the stages completed by ``stepping.py`` or by the kernels behind
``fused.py``, and sends the draws back. The rows must fit in memory; ``chunk`` says how many do.

A *cell* is one column's entry in one row. An *inverted* stage takes its law's quantile at the
noise, so its draw is a monotone function of that noise. The other stages use a faster sampler.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from triflow import modes
from triflow.cdfs.functions import Noise, logistic_noise
from triflow.cdfs.normal import log_odds_to_normal, normal_to_log_odds
from triflow.columns import ColumnType, Margins
from triflow.columns.protocol import State
from triflow.flow import fused, scoring, stepping
from triflow.flow.chunks import sampling_chunk
from triflow.flow.column_law import ColumnLaw
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.flow.operators import Outcome, differentiable
from triflow.flow.stepping import Completed, Draft
from triflow.flow.tilts import Tilts, factors_of


@dataclass(frozen=True)
class Drawn:
    """A sweep's rows. They go back through the margins only when ``values`` is read.

    ``margins`` is None if the kernels have done that already.
    """

    margins: Margins | None
    completed: Completed
    dtype: torch.dtype

    @property
    def values(self) -> Tensor:
        """The rows ``(n, d)``. The cells of stages that were not swept mean nothing."""
        values = self.completed.values.to(self.dtype)
        return (values if self.margins is None else self.margins.inverse(values)).T

    @property
    def lines(self) -> Tensor:
        """``(stages, n)``: where each quantile fell on its column's line, or NaN if off it."""
        return self.completed.lines.to(self.dtype)


@dataclass(frozen=True)
class Swept:
    """Rows that a sweep completed around known cells. Tensors are ``(n, d)``.

    Attributes:
        x: The values of the ``fixed`` cells.
        log_probs: The log-probability of what is known of each cell, given the earlier ones. It is
            0 for a free cell, and in the stages that were not swept.
    """

    drawn: Drawn
    x: Tensor
    fixed: Tensor
    log_probs: Tensor

    @cached_property
    def values(self) -> Tensor:
        """The given values exactly as they were given, and the draws in the other cells."""
        return self.x.where(self.fixed, self.drawn.values)


@dataclass(frozen=True)
class Sweep:
    """A flow as a function of noise. All tensors are on its device.

    Examples:
        >>> from triflow import TriangularFlow
        >>> flow = TriangularFlow(2, seed=0)
        >>> sweep = Sweep(flow.coordinates, flow.layers)
        >>> x, fixed = torch.tensor([[0.5, 0.0]]), torch.tensor([[True, False]])
        >>> noise = sweep.noise(torch.zeros(1, 2), [True, True], torch.Generator())
        >>> swept = sweep.run(torch.zeros(1, 0), noise, [True, True], x, fixed, ~fixed)
        >>> swept.log_probs[0, 0].float().isclose(flow.conditional_log_probs(swept.values)[0, 0])
        tensor(True)
    """

    coordinates: Coordinates
    layers: Layers
    tilts: Tilts | None = None

    @property
    def columns(self) -> tuple[ColumnType, ...]:
        """The type of each column, in the data's order."""
        return self.coordinates.margins.types

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The column of each stage."""
        return tuple(self.coordinates.order.tolist())

    @property
    def device(self) -> torch.device:
        return self.coordinates.spread.device

    @property
    def chunk(self) -> int:
        """How many rows to sweep at a time."""
        return sampling_chunk(self.coordinates)

    @cached_property
    def spreads(self) -> Tensor:
        """About the standard deviation ``(d,)`` of each column with a density, on the CPU."""
        levels = self.coordinates.spread.new_tensor([-1.0, 1.0]).expand(len(self.columns), 2)
        below, above = self.coordinates.margins.inverse(levels).cpu().T
        return (above - below) / 2

    def parents(self, stage: int) -> Sequence[int]:
        """Give the stages that this one depends on."""
        return self.coordinates.wiring.of(stage)

    def noise(self, scores: Tensor, inverted: Sequence[bool], generator: torch.Generator) -> Noise:
        """Give noise with normal ``scores`` ``(n, stages)`` in the inverted stages, else fresh."""
        fresh = Noise.fresh((len(inverted), len(scores)), self._weights, generator)
        stages = [stage for stage, is_inverted in enumerate(inverted) if is_inverted]
        if not stages:
            return fresh
        log_odds = fresh.log_odds.to(scores.dtype)
        log_odds[stages] = normal_to_log_odds(scores.T[stages]).to(log_odds)
        return fresh._replace(log_odds=log_odds)

    def run(
        self,
        context: Tensor,
        noise: Noise,
        inverted: Sequence[bool],
        x: Tensor,
        fixed: Tensor,
        present: Tensor,
    ) -> Swept:
        """Complete rows in as many leading stages as ``inverted`` has entries.

        Args:
            context: ``(n, c)``. The draws get its dtype.
            noise: ``(stages, n)``.
            inverted: Whether each stage takes the quantile at the noise's log-odds.
            x: ``(n, d)``: the values of the fixed cells.
            fixed: ``(n, d)``: the cells that are scored, and not drawn.
            present: ``(n, d)``: the other cells that are known not to be missing.
        """
        given = x.where(fixed, 0).T
        states = torch.where(present, State.PRESENT, State.FREE).masked_fill(fixed, State.FIXED)
        draft = Draft(context, noise, inverted, given, states.T.to(torch.int8))
        kernels = self._kernels(draft)
        if kernels and kernels.bends():
            drawn = self._complete(kernels, draft)
            return Swept(drawn, x, fixed, drawn.completed.log_probs.T)

        margins = self.coordinates.margins
        bent, log_slopes = margins(given)
        drawn = self._complete(kernels, draft._replace(values=bent))
        log_slopes = log_slopes.masked_fill(margins.is_outside(given), -math.inf)
        unswept_columns = self.coordinates.order[len(inverted) :]
        log_slopes[unswept_columns] = 0
        log_probs = drawn.completed.log_probs + log_slopes.where(fixed.T, 0)
        return Swept(drawn, x, fixed, log_probs.T)

    def invert(self, context: Tensor, log_odds: Tensor) -> Drawn:
        """Sweep the leading stages at these log-odds ``(stages, n)``, without gradients."""
        draft = _at_quantiles(context, log_odds)
        return self._complete(self._kernels(draft), draft)

    def quantiles(self, context: Tensor, log_odds: Tensor, scored: bool = False) -> Tensor:
        """Give the rows ``(n, d)`` whose conditional CDFs have these log-odds ``(d, n)``.

        If they are ``scored``, a further column holds the rows' log densities.
        """
        draft = _at_quantiles(context, log_odds, scored)
        kernels = self._kernels(draft)
        if not (kernels and kernels.needs_gradient(context, log_odds)):
            return _as_rows(self._outcome(kernels, draft))

        def by(kernels: fused.Fused | None, log_odds: Tensor, context: Tensor) -> Outcome:
            return self._outcome(kernels, _at_quantiles(context, log_odds, scored))

        computations = partial(by, kernels), partial(by, None)
        return _as_rows(differentiable(kernels, *computations, log_odds, context))

    def draw(self, context: Tensor, generator: torch.Generator | None, scored: bool) -> Tensor:
        """Draw a row for each context, in the form that ``quantiles`` gives."""
        shape = len(self.coordinates.columns), context.shape[0]
        if torch.is_grad_enabled() or modes.is_forward_mode():  # Only a quantile has a gradient.
            return self.quantiles(context, logistic_noise(shape, self._weights, generator), scored)
        noise = Noise.fresh(shape, self._weights, generator)
        draft = Draft(context, noise, [False] * shape[0], states=_states(noise.log_odds, scored))
        return _as_rows(self._outcome(self._kernels(draft), draft))

    def law(self, column: int, x: Tensor, context: Tensor) -> ColumnLaw:
        """Give a column's law in rows ``(n, d)``, of which only its parents' cells are read."""
        return ColumnLaw.of(self.coordinates, self.layers, self.order.index(column), x, context)

    def normal_scores(self, x: Tensor, context: Tensor, generator: torch.Generator) -> Tensor:
        """Give the normal scores ``(n, stages)`` from which a sweep would draw rows ``x``."""
        whole = self.coordinates.wiring.sections[-1]._replace(start=0)
        log_odds = scoring.log_odds(self.coordinates, self.layers, whole, x, context, generator)
        return log_odds_to_normal(log_odds[self.coordinates.order]).T

    def draw_tilts(self, count: int, generator: torch.Generator) -> Tensor | None:
        """Draw so many tilts, or give None if their law is not known."""
        return self.tilts.draw(count, generator) if self.tilts and self.tilts.is_fitted else None

    def log_ratios(
        self, tilts: Tensor, x: Tensor, context: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Give the log of each tilt's density over the flow's ``(n, tilts)``, at rows ``x``."""
        assert self.tilts
        factors = factors_of(self.coordinates, x, context)
        return self.tilts.log_ratios(tilts, factors, self.normal_scores(x, context, generator))

    @property
    def _weights(self) -> Tensor:
        """A tensor with the dtype and the device of the networks."""
        return self.layers.networks.biases[0]

    def _kernels(self, draft: Draft) -> fused.Fused | None:
        """Give the flow as the kernels run it, if they can read this draft."""
        return fused.fused_flow(self.coordinates, self.layers, draft.noise.log_odds, draft.context)

    def _complete(self, kernels: fused.Fused | None, draft: Draft) -> Drawn:
        """Complete a draft by these kernels, without gradients, or else by torch's operations."""
        margins, dtype = self.coordinates.margins, draft.context.dtype
        if kernels is None:
            return Drawn(margins, stepping.complete(self.coordinates, self.layers, draft), dtype)
        return Drawn(None if kernels.bends() else margins, kernels.complete(draft), dtype)

    def _outcome(self, kernels: fused.Fused | None, draft: Draft) -> Outcome:
        """Draw all cells of a draft, and score them if it has states."""
        drawn = self._complete(kernels, draft)
        values, log_probs = drawn.values.T, None
        if draft.states is not None:
            log_probs = drawn.completed.log_probs
            if drawn.margins is not None:
                log_probs = log_probs + drawn.margins(values)[1]
        return Outcome(values, log_probs, drawn.completed.lines)


def _at_quantiles(context: Tensor, log_odds: Tensor, scored: bool = False) -> Draft:
    noise = Noise(log_odds, log_odds, None)  # A quantile does not read the picks.
    return Draft(context, noise, [True] * log_odds.shape[0], states=_states(log_odds, scored))


def _states(like: Tensor, scored: bool) -> Tensor | None:
    return torch.full_like(like, State.SCORED.value, dtype=torch.int8) if scored else None


def _as_rows(outcome: Outcome) -> Tensor:
    """Give the drawn rows, with their log densities as a further column if they were scored."""
    values, log_probs, _ = outcome
    assert values is not None
    if log_probs is None:
        return values.T
    return torch.cat([values.T, log_probs.sum(0).to(values)[:, None]], dim=1)
