"""Conditional laws whose CDFs have steps.

Such a law first picks an *outcome*: missing, the *body*, or a category. The body is a law on the
margin's line, where a value with a probability of its own is a *cell*. A point has four numbers:
its cell's lower end, upper end and width, and its outcome. A *heap* is a further outcome that lands
in one cell of the body, and counts as the body once it is drawn.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from triflow import modes
from triflow.cdfs import Mixture
from triflow.cdfs.functions import Noise, log_odds_between
from triflow.columns.laws import (
    CUT,
    DISCRETE,
    FREE,
    LOGITS,
    MIXED,
    RANGE,
    LineLaw,
    Smooth,
    Steps,
    log_scale_of,
)

MISSING, BODY, FIRST_CATEGORY = 0, 1, 2
NEVER = -1e4  # a logit whose probability is zero in any precision
# The line is about standard normal. Held to it, an odd prefix cannot give an absurd value.
_FARTHEST, _WIDEST = 5.0, -0.3  # a component's location and log scale
# The log weight, location and log scale of a fixed component, which caps the cost of an outlier.
_BROAD = (-13.0, 0.0, -0.5)


@dataclass(frozen=True)
class DiscreteLaw(LineLaw):
    """Outcomes alone. Their logits follow the outputs that a body would read."""

    kind = DISCRETE

    def outputs(self, outcomes: int) -> int:
        return 2 + self.cdf.size + outcomes

    def __call__(self, outputs: Tensor, steps: Steps | None) -> "Outcomes":
        assert steps is not None
        logits = outputs[2 + self.cdf.size :][: steps.log_shares.shape[1]]
        start = steps.log_shares.transpose(0, 1) + steps.anchors[..., LOGITS:].permute(2, 0, 1)
        log_shares = (logits + start).log_softmax(0)
        return Outcomes(log_shares, self.body(outputs, steps), steps, self.kind == CUT)

    def body(self, outputs: Tensor, steps: Steps) -> Smooth | None:
        return None


@dataclass(frozen=True)
class MixedLaw(DiscreteLaw):
    """Outcomes, of which the body follows the family."""

    kind = MIXED

    def body(self, outputs: Tensor, steps: Steps) -> Smooth:
        prediction, spread = steps.anchors[..., :2].unbind(-1)
        location = prediction + spread * outputs[0]
        log_scale, parameters = (
            log_scale_of(outputs[1]) + spread.log(),
            outputs[2 : 2 + self.cdf.size],
        )
        if type(self.cdf) is not Mixture:
            location = location.clamp(-_FARTHEST, _FARTHEST)
            return Smooth(self.cdf, location, log_scale.clamp(max=-_WIDEST), parameters)
        logits, offsets, raw_scales = parameters.chunk(3)
        own = (
            logits.log_softmax(0),
            torch.addcmul(location, offsets, log_scale.exp()).clamp(-_FARTHEST, _FARTHEST),
            (self.cdf.log_scales(raw_scales) + log_scale).clamp(max=_WIDEST),
        )
        broad = (torch.full_like(log_scale[None], value) for value in _BROAD)
        parameters = torch.cat([part for pair in zip(own, broad, strict=True) for part in pair])
        zero = torch.zeros_like(location)
        return Smooth(_Components(self.cdf.components + 1), zero, zero, parameters)


@dataclass(frozen=True)
class CutLaw(MixedLaw):
    """The same, with the body's law given that it lies in the range that its relations leave."""

    kind = CUT


class _Components(Mixture):
    """A mixture whose parameters are its logits, locations and log scales as they stand."""

    def log_scales(self, raw: Tensor) -> Tensor:
        return raw.clone()

    def log_mass(self, low: Tensor, high: Tensor, width: Tensor, parameters: Tensor) -> Tensor:
        logits, locations, log_scales = parameters.chunk(3)
        shrink = (-log_scales).exp()
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b))
        ends = logsigmoid((high - locations) * shrink) + logsigmoid((locations - low) * shrink)
        half = (0.5 * width * shrink).tanh()  # for 1 - exp(-w), and faster than expm1
        return (logits.log_softmax(0) + ends + (2 * half / (1 + half)).log()).logsumexp(0)


@dataclass(frozen=True)
class Outcomes:
    """The outcomes' log shares ``(outcomes, stages, n)``, and the law of the body."""

    log_shares: Tensor
    body: Smooth | None
    steps: Steps
    cut: bool

    def log_density(self, points: Tensor) -> Tensor:
        """The outcome's log share, and the body's mean log density over the cell. 0 if forced."""
        lower, upper, width, outcomes = points.to(self.log_shares.dtype).unbind(-1)
        places = outcomes.long().reshape(-1, *outcomes.shape[-2:])
        total = self.log_shares.gather(0, places).view_as(lower)
        if self.body:
            mass = self.body.log_mass(lower, upper, width)
            mass = mass - self.body.log_mass(*self._range()) if self.cut else mass
            heaped = self.log_shares.movedim(0, -1).where(self._within(lower, upper), NEVER)
            inner = (total + mass).logaddexp(heaped.logsumexp(-1)) - width.log()
            total = inner.where(outcomes == BODY, total)
        return total * self.steps.anchors[..., FREE]

    def log_odds(self, points: Tensor, within: Tensor | None) -> Tensor:
        assert within is not None
        shares, outcomes = self.log_shares.double().softmax(0), points[..., 3].long()[None]
        within, places = within.double(), self._places()
        below, above = within, 1 - within
        # A heap comes before or after a point as its place does, or else as the body does.
        ranks = torch.arange(len(shares), device=shares.device)[:, None, None]
        earlier = ranks.where(places.isnan(), BODY) < outcomes
        later = ranks.where(places.isnan(), BODY) > outcomes
        own = shares.gather(0, outcomes)[0]
        below, above = own * below, own * above
        if self.body:
            low, high = (self._body_odds(self.body, points[..., end]).double() for end in (0, 1))
            body = outcomes[0] == BODY
            earlier, later = (
                earlier | (body & (places < points[..., 0])),
                later | (body & (places > points[..., 1])),
            )
            heaped = (shares * self._within(points[..., 0], points[..., 1]).movedim(-1, 0)).sum(0)
            below = (
                own * torch.lerp(low.sigmoid(), high.sigmoid(), within) + heaped * within
            ).where(body, below)
            above = (
                own * torch.lerp((-low).sigmoid(), (-high).sigmoid(), within)
                + heaped * (1 - within)
            ).where(body, above)
        below, above = below + (shares * earlier).sum(0), above + (shares * later).sum(0)
        return (below.log() - above.log()).where(self.steps.anchors[..., FREE] > 0, within.logit())

    def quantile(self, log_odds: Tensor) -> Tensor:
        """The generalised inverse."""
        shares, log_odds = self.log_shares.double().softmax(0), log_odds.double()
        u = log_odds.sigmoid().clamp(max=1 - 1e-15)
        if not self.body:
            return self._points(log_odds, self._pick(shares, u))
        places = self._places()
        heaps, at = shares * ~places.isnan(), places.nan_to_num(0).expand_as(shares)
        before = torch.zeros_like(shares)
        for heap in range(FIRST_CATEGORY, len(shares)):
            # Another column's many categories need not slow this one.
            if not modes.on_host(places) or not places[heap].isnan().all():
                before[heap] = self._body_odds(self.body, at[heap]).sigmoid()
        starts = shares[MISSING] + shares[BODY] * before + heaps.cumsum(0) - heaps
        passed = heaps * (starts <= u)
        hit = (passed > 0) & (u < starts + heaps)
        # The upper side is measured from the top, which keeps that tail accurate.
        below = u - shares[MISSING] - passed.sum(0)
        above = (-log_odds).sigmoid() - (shares - passed)[BODY + 1 :].sum(0)
        z = self._body_quantile(
            self.body, below.clamp(min=1e-30).log() - above.clamp(min=1e-30).log()
        )
        return self._points(
            at.where(hit, -math.inf).amax(0).where(hit.any(0), z), self._pick(shares, u)
        )

    @torch.no_grad()
    def sample(self, noise: Noise) -> Tensor:
        if not self.body:
            return self.quantile(noise.log_odds.expand_as(self.log_shares[0])).to(self.log_shares)
        shares = self.log_shares.exp()
        if self.cut:
            z = self._body_quantile(self.body, noise.log_odds)
        else:  # where within the body's share a pick fell is uniform again
            picks = (noise.picks - shares[MISSING]) / shares[BODY].clamp(min=1e-30)
            z = self.body.sample(noise._replace(picks=picks))[..., 0]
        outcomes = self._pick(shares, noise.picks)
        place = self.steps.places[..., 0].gather(1, outcomes)
        return self._points(z.where(place.isnan(), place), outcomes)

    @torch.no_grad()
    def fakes(self, noise: Noise) -> Tensor:
        z, _, _, outcomes = self.sample(noise).unbind(-1)
        z = z.clamp(-999, 999).contiguous()
        segment = torch.searchsorted(self.steps.starts, z, right=True) - 1
        start, width = self.steps.starts.gather(1, segment), self.steps.widths.gather(1, segment)
        lower = z - (z - start) % width
        return torch.stack([lower, lower + width, width, outcomes], -1)

    def given_present(self, rows: Tensor) -> tuple["Outcomes", Tensor]:
        """The laws given that these rows are not missing, and the log-probability of that."""
        log_shares = self.log_shares.clone()
        log_shares[MISSING].masked_fill_(rows, -math.inf)
        log_chance = log_shares.logsumexp(0)
        return replace(self, log_shares=log_shares - log_chance), log_chance

    def _places(self) -> Tensor:
        """``(outcomes, stages, 1)``."""
        return self.steps.places.transpose(0, 1)

    def _within(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Which outcomes ``(..., stages, n, outcomes)`` are heaps in these cells."""
        places = self.steps.places.mT
        return (places >= lower[..., None]) & (places <= upper[..., None])

    def _range(self) -> tuple[Tensor, ...]:
        return self.steps.anchors[..., RANGE].unbind(-1)

    def _body_odds(self, body: Smooth, z: Tensor) -> Tensor:
        if not self.cut:
            return body.log_odds(z[..., None])
        low, high, _ = self._range()
        z = z.to(low).clamp(low, high)
        sides = [body.log_mass(a, b, (b - a).clamp(min=1e-30)) for a, b in ((low, z), (z, high))]
        return sides[0] - sides[1]

    def _body_quantile(self, body: Smooth, log_odds: Tensor) -> Tensor:
        if not self.cut:
            return body.quantile(log_odds)[..., 0]
        low, high, _ = self._range()
        ends = body.log_odds(low[..., None]), body.log_odds(high[..., None])
        return body.quantile(log_odds_between(*ends, log_odds))[..., 0].clamp(low, high)

    def _pick(self, shares: Tensor, u: Tensor) -> Tensor:
        totals = shares.cumsum(0)
        return (totals <= u * totals[-1]).sum(0).clamp(max=len(shares) - 1)

    def _points(self, z: Tensor, outcomes: Tensor) -> Tensor:
        outcomes = outcomes.where(self.steps.places[..., 0].gather(1, outcomes).isnan(), BODY)
        return torch.stack([z, z, torch.zeros_like(z), outcomes.to(z.dtype)], -1)
