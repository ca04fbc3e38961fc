"""Layers whose conditional CDFs have steps."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from triflow.cdfs import Mixture
from triflow.cdfs.functions import uniform_noise
from triflow.conditioners import RESIDUAL_FEATURE, Jitter, Sight, StageNetworks
from triflow.flow.layers import log_scale_of
from triflow.tables.margins import POINT
from triflow.tables.stages import BODY, MISSING, Stage

FAMILY = Mixture()
_FARTHEST, _WIDEST = 5.0, -0.3  # a component's location and log scale
# The log weight, location and log scale of a fixed component, which caps the cost of an outlier.
_BROAD = (-13.0, 0.0, -0.5)
_NEVER = -1e4  # a logit whose probability is zero in any precision


class _Body(Mixture):
    """A mixture whose parameters are its logits, locations and log scales as they stand."""

    def log_scales(self, raw: Tensor) -> Tensor:
        return raw.clone()

    def log_mass(self, low: Tensor, high: Tensor, width: Tensor, parameters: Tensor) -> Tensor:
        """log(F(high) - F(low)). It is accurate for any ``width``, which is their distance."""
        logits, locations, log_scales = parameters.chunk(3)
        shrink = (-log_scales).exp()
        ends = logsigmoid((high - locations) * shrink) + logsigmoid((locations - low) * shrink)
        half = (0.5 * width * shrink).tanh()  # for 1 - exp(-w), and faster than expm1
        return (logits.log_softmax(0) + ends + (2 * half / (1 + half)).log()).logsumexp(0)


_BODY = _Body(FAMILY.components + 1)


class Grids(NamedTuple):
    """For each stage, where its segments start on the line, and the width of their cells."""

    starts: Tensor
    widths: Tensor


@dataclass(frozen=True)
class Outcomes:
    """Laws ``(stages, n)``: a choice of outcome, and for the body a law on the margin's line.

    A value is four numbers on the last axis: its outcome, and its cell's ends and width.
    """

    log_shares: Tensor
    body: Tensor  # the parameters of a _Body
    grids: Grids

    def log_density(self, values: Tensor) -> Tensor:
        """The log mass, less a term that depends on the value alone. ``values`` may be stacked."""
        outcomes, lower, upper, width = values.unbind(-1)
        body = self.body[(slice(None), *[None] * (values.ndim - 3))]
        mass = _BODY.log_mass(lower, upper, width, body) - width.log()
        places = outcomes.long().view(-1, *outcomes.shape[-2:])
        return self.log_shares.gather(0, places).view_as(mass) + mass * (outcomes == BODY)

    log_densities = log_density

    def surprise(self, values: Tensor) -> Tensor:
        """The log ratio to this law of a broad one: even outcomes, and a Cauchy body."""
        outcomes, lower, upper, width = values.double().unbind(-1)
        # The mass between the cell's ends, in a form that holds for a point too.
        cauchy = torch.atan2(width, 1 + lower * upper) / (math.pi * width)
        broad = cauchy.log() * (outcomes == BODY) - math.log(len(self.log_shares))
        return broad - self.log_density(values)

    @torch.no_grad()
    def sample(self, generator: torch.Generator | None) -> Tensor:
        z, totals = _BODY.sample(self.body, generator), self.log_shares.exp().cumsum(0)
        outcomes = (totals <= uniform_noise(z.shape, z, generator) * totals[-1]).sum(0)
        z = z.clamp(-999, 999).contiguous()
        segment = torch.searchsorted(self.grids.starts, z, right=True) - 1
        start, width = (table.gather(1, segment) for table in self.grids)
        lower = z - (z - start) % width
        return torch.stack([outcomes.clamp(max=len(totals) - 1), lower, lower + width, width], -1)

    def pick(
        self, noise: Tensor, present: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The generalised inverse at normal scores, for one stage: the outcomes, and their places.

        Where ``present`` is set, the law is that given that the value is not missing. With
        a generator the places are fresh draws instead, which need no root search.
        """
        log_shares = self.log_shares[:, 0].double()
        log_shares[MISSING].masked_fill_(present, -math.inf)
        shares, (u, rest) = log_shares.softmax(0), torch.special.ndtr(torch.stack([noise, -noise]))
        totals = shares.cumsum(0)
        outcomes = (totals <= u.clamp(max=1 - 1e-15) * totals[-1]).sum(0)
        if not shares[BODY].any():
            return outcomes, noise
        if generator:
            return outcomes, _BODY.sample(self.body, generator)[0].double()
        # The upper side is measured from the top, which keeps that tail accurate.
        below, above = u - shares[MISSING], rest - shares[BODY + 1 :].sum(0)
        log_odds = below.clamp(min=1e-30).log() - above.clamp(min=1e-30).log()
        return outcomes, _BODY.quantile(log_odds[None].float(), self.body)[0].double()

    def cdf(self, values: Tensor, u: Tensor) -> Tensor:
        """The CDF, a share ``u`` of the way up each value's step."""
        outcomes, lower, upper, _ = values.unbind(-1)
        shares, places = self.log_shares.double().softmax(0), outcomes.long()[None]
        low, high = (_BODY.log_odds(end, self.body).double().sigmoid() for end in (lower, upper))
        within = torch.lerp(low, high, u).where(outcomes == BODY, u)
        return (shares.cumsum(0).gather(0, places) - shares.gather(0, places) * (1 - within))[0]


class TableLayers(nn.Module):
    """Like a flow's layers. The inputs end with two rows a stage: its prediction, and its gate."""

    places: Tensor
    spread: Tensor
    log_shares: Tensor
    starts: Tensor
    widths: Tensor

    def __init__(
        self, stages: Sequence[Stage], hidden: Sequence[int], generator: torch.Generator
    ) -> None:
        super().__init__()
        self.features = sum(stage.width for stage in stages)
        outcomes = max(len(stage.shares) for stage in stages)
        self.networks = StageNetworks(_sight(stages), 2 + FAMILY.size + outcomes, hidden, generator)
        self.register_buffer("spread", torch.ones(len(stages), 1))
        starts, widths = [], []
        for margin in (stage.margin for stage in stages):
            starts.append(margin.edges[:-1] if margin else [-1e3])
            widths.append(np.where(margin.discrete, margin.widths, POINT) if margin else [1.0])
        fixed = {
            "places": self.features + torch.arange(2 * len(stages)).view(-1, 2),
            "log_shares": _padded([s.shares for s in stages], 0).log().clamp(min=_NEVER)[..., None],
            "starts": _padded(starts, math.inf),
            "widths": _padded(widths, 1).clamp(min=POINT),
        }
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor, persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.spread.dtype

    @torch.no_grad()
    def start_from(self, quantiles: Tensor) -> None:
        """Start each layer's body near the law with these quantiles ``(m, stages)``."""
        self.networks.biases[-1][:, 2 : 2 + FAMILY.size, 0] = FAMILY.start(quantiles).T

    def forward(self, inputs: Tensor, jitter: Jitter = None) -> Outcomes:
        return self._laws(self.networks(inputs, jitter=jitter), inputs, slice(None))

    def forward_one(self, stage: int, inputs: Tensor) -> Outcomes:
        """The laws ``(1, n)`` of one layer, which reads only what it sees."""
        count, sources = int(self.networks.visible[stage]), self.networks.sources
        seen = inputs[:count] if sources is None else inputs[sources[stage, :count]]
        outputs = self.networks.forward_one(stage, seen[None])
        return self._laws(outputs, inputs, slice(stage, stage + 1))

    def _laws(self, outputs: Tensor, inputs: Tensor, stages: slice) -> Outcomes:
        sizes = [1, 1, FAMILY.size, self.log_shares.shape[1]]
        location, raw_scale, parameters, logits = outputs.transpose(0, 1).split(sizes)
        prediction, gate = inputs[self.places[stages].T]
        spread = self.spread[stages]
        log_scale = log_scale_of(raw_scale[0]) + spread.log()
        weights, offsets, raw_scales = parameters.chunk(3)
        # The line is about standard normal. Held to it, an odd prefix cannot give an absurd value.
        locations = torch.addcmul(prediction + spread * location[0], offsets, log_scale.exp())
        log_scales = (FAMILY.log_scales(raw_scales) + log_scale).clamp(max=_WIDEST)
        own = weights.log_softmax(0), locations.clamp(-_FARTHEST, _FARTHEST), log_scales
        broad = (torch.full_like(log_scale[None], value) for value in _BROAD)
        body = torch.cat([part for pair in zip(own, broad, strict=True) for part in pair])
        logits = logits + self.log_shares[stages].transpose(0, 1)
        logits[MISSING] -= 2 * _NEVER * gate
        return Outcomes(
            logits.log_softmax(0), body, Grids(self.starts[stages], self.widths[stages])
        )


def count_weights(stages: Sequence[Stage], hidden: Sequence[int]) -> int:
    """The number of weights of all networks, without building any."""
    widths = [stage.width for stage in stages]
    before = [0, *itertools.accumulate(widths)]
    seen = max(
        before[index] if stage.parents is None else sum(widths[p] for p in stage.parents)
        for index, stage in enumerate(stages)
    )
    sizes = [seen, *hidden, 2 + FAMILY.size + max(len(stage.shares) for stage in stages)]
    return len(stages) * sum(a * b for a, b in itertools.pairwise(sizes)) + before[-1]


def _sight(stages: Sequence[Stage]) -> Sight:
    """Every feature is a slot of its own."""
    ends = np.cumsum([0, *(stage.width for stage in stages)])
    dense, seen = all(stage.parents is None for stage in stages), []
    eager = torch.zeros(ends[-1])  # waves start at zero, and a category counts as one input
    for stage, start, stop in zip(stages, ends, ends[1:], strict=False):
        eager[start : start + 2 * bool(stage.margin)] = 1
        stop -= 2 * len(stage.periods)
        eager[stop - len(stage.flags) : stop] = min(2 / max(len(stage.flags), 1), 1) ** 0.5
    for index, stage in enumerate(stages):
        parents = range(index) if stage.parents is None else stage.parents
        # A parent's residual would give away that parent's own parents.
        hidden = {
            ends[p] + RESIDUAL_FEATURE
            for p in parents
            if stage.parents is not None and stages[p].margin
        }
        seen.append([f for p in parents for f in range(ends[p], ends[p + 1]) if f not in hidden])
    visible, sources = torch.tensor([len(own) for own in seen]), _padded(seen, 0).long()
    mask = (torch.arange(sources.shape[1]) < visible[:, None]).float()
    return Sight(1, visible, mask, eager[sources] * mask, None if dense else sources)


def _padded(rows: Sequence[Sequence[float] | np.ndarray], filler: float) -> Tensor:
    table = np.full((len(rows), max(1, *map(len, rows))), filler, dtype=np.float32)
    for place, row in enumerate(rows):
        table[place, : len(row)] = row
    return torch.from_numpy(table)
