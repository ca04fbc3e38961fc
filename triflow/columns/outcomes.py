"""Conditional laws whose CDFs have steps: those of a mixed column.

Such a law first picks an *outcome*: missing, the *body*, a category or a *spike*. The body is a
smooth law on the real line, onto which the margin maps the column's numbers. There a number with a
probability of its own, such as a rounded one, takes up an interval, its *cell*. A spike is a point
mass within one cell, and counts as the body once it is drawn. In the CDF, missing comes first, then
the body with its spikes, and then the categories.

Points (encoded values) and anchors (a law's inputs besides its network's outputs) are each passed
as one packed tensor. ``Point`` and ``Anchors`` name the fields.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from triflow import modes
from triflow.cdfs import Mixture
from triflow.cdfs.functions import Noise, log_odds_between
from triflow.columns.laws import NEVER, Kind, Law, Smooth, Tables

MISSING, BODY, FIRST_CATEGORY = 0, 1, 2
TINY = 1e-30  # A probability or a width this small still has a finite log in float32.
_BELOW_ONE = 1 - 1e-15
END_OF_LINE = 999.0  # A margin's outer segments reach just beyond this.
_OFF_THE_LINE = 1e6
# Values on the line are about standard normal. These limits keep draws in that range, even where
# the earlier columns are outliers.
FARTHEST_LOCATION = 5.0
WIDEST_COMPONENT = -0.3  # This bounds the log scale of a mixture's component.
_WIDEST_FAMILY = 0.3  # This bounds the log scale of any other family.
# The log weight, location and log scale of a fixed component, which caps the cost of an outlier.
BROAD_COMPONENT = (-13.0, 0.0, -0.5)


class Point(NamedTuple):
    """A value as a law with outcomes sees it. The cell means nothing unless it is in the body."""

    lower: Tensor
    upper: Tensor
    width: Tensor
    outcome: Tensor

    @classmethod
    def unpack(cls, points: Tensor) -> "Point":
        return cls(*points.unbind(-1))

    def pack(self) -> Tensor:
        return torch.stack(self, -1)


class Anchors(NamedTuple):
    """A law's inputs that do not come from its network. Tensors are ``(stages, n)``.

    Attributes:
        location: The body's location on the line, as the linear models predict it.
        spread: The scale of that prediction's residuals.
        free: 1, or 0 where a table's rules force the value.
        lower: The lower end of the range that the rules allow, if the body is truncated.
        upper: Its upper end.
        width: Its width.
        logits: ``(outcomes, stages, n)``: what is added to each outcome's logit.
    """

    location: Tensor
    spread: Tensor
    free: Tensor
    lower: Tensor
    upper: Tensor
    width: Tensor
    logits: Tensor

    @classmethod
    def unpack(cls, anchors: Tensor) -> "Anchors":
        rows = anchors.movedim(-1, 0)
        first_logit = cls._fields.index("logits")
        return cls._make([*rows[:first_logit], rows[first_logit:]])

    def pack(self) -> Tensor:
        *fields, logits = self
        rows = torch.stack(torch.broadcast_tensors(*fields))
        return torch.cat([rows, logits]).movedim(0, -1)


@dataclass(frozen=True)
class OutcomeLaw(Law):
    """A law with outcomes. Its outputs are the body's parameters, and then the outcomes' logits.

    It has no body if the column has no segments, which ``starts`` lists.

    Attributes:
        truncated: Whether the body is conditioned on the range in its anchors.
    """

    truncated: bool = False

    @property
    def kind(self) -> Kind:
        if not self.starts:
            return Kind.DISCRETE
        return Kind.TRUNCATED if self.truncated else Kind.MIXED

    def __call__(
        self, outputs: Tensor, anchors: Tensor, tables: Tables, stages: tuple[int, ...]
    ) -> "Outcomes":
        anchored = Anchors.unpack(anchors.to(outputs.dtype))
        count = len(anchored.logits)
        rows = modes.constant(stages, outputs, torch.int64)
        location, log_scale, shape, logits = self.split(outputs)
        start = tables.log_shares[rows, :count].T[..., None] + anchored.logits
        return Outcomes(
            log_shares=(logits[:count] + start).log_softmax(0),
            body=self._body(location, log_scale, shape, anchored) if self.starts else None,
            free=anchored.free,
            spike_levels=tables.spike_levels[rows, :count].T[..., None],
            spikes=slice(FIRST_CATEGORY, FIRST_CATEGORY + tables.most_spikes),
            starts=tables.starts[rows],
            widths=tables.widths[rows],
        )

    def _body(
        self, location: Tensor, log_scale: Tensor, shape: Tensor, anchors: Anchors
    ) -> "Smooth | Truncated":
        """Give the body's law on the line, from outputs that are relative to the anchors."""
        location = anchors.location + anchors.spread * location
        log_scale = log_scale + anchors.spread.log()
        if type(self.cdf) is Mixture:
            body = _clamped_mixture(self.cdf, location, log_scale, shape)
        else:
            location = location.clamp(-FARTHEST_LOCATION, FARTHEST_LOCATION)
            body = Smooth(self.cdf, location, log_scale.clamp(max=_WIDEST_FAMILY), shape)
        if self.truncated:
            return Truncated(body, anchors.lower, anchors.upper, anchors.width)
        return body


def _clamped_mixture(cdf: Mixture, location: Tensor, log_scale: Tensor, shape: Tensor) -> Smooth:
    """Give the mixture with each component's location and scale clamped, plus a broad one."""
    logits, offsets, raw_scales = shape.chunk(3)
    locations = torch.addcmul(location, offsets, log_scale.exp())
    learned = (
        logits.log_softmax(0),
        locations.clamp(-FARTHEST_LOCATION, FARTHEST_LOCATION),
        (cdf.log_scales(raw_scales) + log_scale).clamp(max=WIDEST_COMPONENT),
    )
    parameters = []
    for rows, broad in zip(learned, BROAD_COMPONENT, strict=True):
        parameters += [rows, torch.full_like(rows[:1], broad)]
    return Smooth.in_place(_Components(cdf.components + 1), torch.cat(parameters))


class _Components(Mixture):
    """A mixture whose parameters are its logits, locations and log scales as they stand."""

    def log_scales(self, raw: Tensor) -> Tensor:
        return raw.clone()  # The caller may overwrite the result.

    def log_mass(self, low: Tensor, high: Tensor, width: Tensor, parameters: Tensor) -> Tensor:
        """Use sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)) by component."""
        logits, locations, log_scales = parameters.chunk(3)
        rates = (-log_scales).exp()
        log_ends = logsigmoid((high - locations) * rates) + logsigmoid((locations - low) * rates)
        # 1 - exp(-w) = 2 tanh(w / 2) / (1 + tanh(w / 2)), and tanh is faster than expm1.
        tanh = (0.5 * width * rates).tanh()
        log_rest = (2 * tanh / (1 + tanh)).log()
        return (logits.log_softmax(0) + log_ends + log_rest).logsumexp(0)


@dataclass(frozen=True)
class Truncated:
    """Smooth laws, given that the value lies in a range ``(stages, n)`` of the line."""

    whole: Smooth
    lower: Tensor
    upper: Tensor
    width: Tensor

    def log_mass(self, lower: Tensor, upper: Tensor, width: Tensor) -> Tensor:
        log_range = self.whole.log_mass(self.lower, self.upper, self.width)
        return self.whole.log_mass(lower, upper, width) - log_range

    def log_odds(self, points: Tensor) -> Tensor:
        z = points[..., 0].to(self.lower).clamp(self.lower, self.upper)
        log_below = self.whole.log_mass(self.lower.expand_as(z), z, (z - self.lower).clamp(TINY))
        log_above = self.whole.log_mass(z, self.upper, (self.upper - z).clamp(TINY))
        return log_below - log_above

    def quantile(self, log_odds: Tensor) -> Tensor:
        lower, upper = self.lower[..., None], self.upper[..., None]
        in_whole = log_odds_between(
            self.whole.log_odds(lower), self.whole.log_odds(upper), log_odds
        )
        return self.whole.quantile(in_whole).clamp(lower, upper)

    def sample(self, noise: Noise) -> Tensor:
        return self.quantile(noise.log_odds)


@dataclass(frozen=True)
class Outcomes:
    """A batch ``(stages, n)`` of laws with outcomes.

    Attributes:
        log_shares: ``(outcomes, stages, n)``: the log-probability of each outcome.
        body: The law on the line, given the body.
        free: 1, or 0 where the value is forced. A forced value has probability 1.
        spike_levels: ``(outcomes, stages, 1)``: each spike's level; NaN for other outcomes.
        spikes: The outcomes that are spikes in at least one stage.
        starts: As in ``Tables``.
        widths: As in ``Tables``.
    """

    log_shares: Tensor
    body: Smooth | Truncated | None
    free: Tensor
    spike_levels: Tensor
    spikes: slice
    starts: Tensor
    widths: Tensor

    def log_density(self, points: Tensor) -> Tensor:
        """Give the outcome's log-probability; in the body, the log mean density over the cell."""
        lower, upper, width, outcome = Point.unpack(points.to(self.log_shares.dtype))
        index = outcome.long()[None].flatten(0, -3)  # Any leading axes become one.
        log_density = self.log_shares.gather(0, index).view_as(lower)
        if self.body:
            levels = self.spike_levels[self.spikes].movedim(0, -1)
            in_cell = (levels >= lower[..., None]) & (levels <= upper[..., None])
            from_spikes = self.log_shares[self.spikes].movedim(0, -1).where(in_cell, NEVER)
            from_body = log_density + self.body.log_mass(lower, upper, width)
            log_mass = torch.logaddexp(from_body, from_spikes.logsumexp(-1))
            log_density = (log_mass - width.log()).where(outcome == BODY, log_density)
        return log_density * self.free

    def log_odds(self, points: Tensor, within: Tensor) -> Tensor:
        """Give the log-odds of the CDF, a fraction ``within`` of the way up any step in it.

        Missing and the categories are put beyond the ends of the line. Then every outcome but the
        body is a point mass on that line, and all are treated alike.
        """
        lower, upper, _, outcome = Point.unpack(points)
        within = within.double()
        in_body = outcome == BODY
        indices = torch.arange(len(self.spike_levels), device=points.device)[:, None, None]
        levels = _off_the_line(indices).where(self.spike_levels.isnan(), self.spike_levels)
        off_the_line = _off_the_line(outcome)
        lower = lower.where(in_body, off_the_line)
        upper = upper.where(in_body, off_the_line)

        # The fraction of each outcome that lies below the point, and the fraction above it.
        below = torch.lerp((levels < lower).double(), (levels <= upper).double(), within)
        above = 1 - below
        if self.body:
            ends = torch.stack([lower, upper])
            # Missing lies below the whole body, and a category above: their log-odds are infinite.
            odds = self.body.log_odds(ends[..., None]).double().where(in_body, ends * math.inf)
            at_lower, at_upper = odds
            below[BODY] = torch.lerp(at_lower.sigmoid(), at_upper.sigmoid(), within)
            above[BODY] = torch.lerp((-at_lower).sigmoid(), (-at_upper).sigmoid(), within)
        shares = self._shares()
        log_odds = (shares * below).sum(0).log() - (shares * above).sum(0).log()
        return log_odds.where(self.free > 0, within.logit())

    def quantile(self, log_odds: Tensor) -> Tensor:
        """Give the first point at which the CDF reaches these log-odds."""
        shares, log_odds = self._shares(), log_odds.double()
        u = log_odds.sigmoid().clamp(max=_BELOW_ONE)
        outcome = _pick(shares, u)
        if not self.body:
            return self._points(log_odds, outcome)

        # Off the spikes' steps in the CDF, the body supplies the rest. Its upper side is measured
        # from the top, which keeps that tail accurate.
        passed, spike_level = self._spikes_reached(self.body, shares, u)
        below = u - shares[MISSING] - passed
        above = (-log_odds).sigmoid() - (shares[FIRST_CATEGORY:].sum(0) - passed)
        z = self.body.quantile(below.clamp(TINY).log() - above.clamp(TINY).log())[..., 0]
        return self._points(z.where(spike_level.isnan(), spike_level), outcome)

    @torch.no_grad()
    def sample(self, noise: Noise) -> Tensor:
        if not self.body:
            return self.quantile(noise.log_odds.expand_as(self.free)).to(self.log_shares)
        shares = self.log_shares.exp()
        outcome = _pick(shares, noise.picks)
        # Where a pick fell within the body's share is uniform again, and picks its component.
        picks = (noise.picks - shares[MISSING]) / shares[BODY].clamp(TINY)
        z = self.body.sample(noise._replace(picks=picks))[..., 0]
        level = self._spike_level(outcome)
        return self._points(z.where(level.isnan(), level), outcome)

    @torch.no_grad()
    def fakes(self, noise: Noise) -> Tensor:
        """Draw points, and widen each to its cell, since that is all that a real value shows."""
        points = self.sample(noise)
        if not self.body:
            return points
        z, _, _, outcome = Point.unpack(points)
        z = z.clamp(-END_OF_LINE, END_OF_LINE).contiguous()
        segment = torch.searchsorted(self.starts, z, right=True) - 1
        width = self.widths.gather(1, segment)
        lower = z - (z - self.starts.gather(1, segment)) % width
        return Point(lower, lower + width, width, outcome).pack()

    def given_present(self, rows: Tensor) -> tuple["Outcomes", Tensor]:
        """Condition the marked rows on not being missing, and give the log-probability of that.

        A row whose value can only be missing is left as it is, with a log-probability of 0.
        """
        log_present = self.log_shares[BODY:].logsumexp(0)
        rows = rows & (log_present > NEVER / 2)
        log_present = log_present.where(rows, 0)
        log_shares = self.log_shares - log_present
        log_shares[MISSING].masked_fill_(rows, -math.inf)
        return replace(self, log_shares=log_shares), log_present

    def _spikes_reached(
        self, body: Smooth | Truncated, shares: Tensor, u: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Give the probability of the spikes whose steps in the CDF begin at or below u.

        The second result is the level of the spike on whose step u lies, or else NaN. A column can
        have dozens of spikes, and each costs a value of the body's CDF, so they are bisected.
        """
        levels = self.spike_levels[self.spikes]
        steps = shares[self.spikes].masked_fill(levels.isnan(), 0)
        levels = levels.expand_as(steps)
        totals = pad(steps.cumsum(0), [0, 0, 0, 0, 1, 0])
        reached = torch.zeros_like(shares[:1], dtype=torch.int64)
        spike_level = levels.new_full(reached.shape, math.nan)
        for bit in reversed(range(len(steps).bit_length())):
            index = (reached + 2**bit - 1).clamp(max=len(steps) - 1)
            level = levels.gather(0, index)
            body_before = shares[BODY] * body.log_odds(level.nan_to_num(0)[..., None]).sigmoid()
            foot = shares[MISSING] + body_before + totals.gather(0, index)
            is_reached = (foot <= u) & ~level.isnan()
            reached = (index + 1).where(is_reached, reached)
            spike_level = level.where(is_reached & (u < foot + steps.gather(0, index)), spike_level)
        return totals.gather(0, reached)[0], spike_level[0]

    def _shares(self) -> Tensor:
        """Give the outcomes' probabilities in float64, where they sum to 1 more exactly."""
        return self.log_shares.double().softmax(0)

    def _spike_level(self, outcome: Tensor) -> Tensor:
        """Give the level of each outcome ``(stages, n)`` that is a spike, and NaN for others."""
        return self.spike_levels[..., 0].T.gather(1, outcome)

    def _points(self, z: Tensor, outcome: Tensor) -> Tensor:
        """Pack draws as points of no width. A spike becomes the body."""
        outcome = outcome.where(self._spike_level(outcome).isnan(), BODY)
        return Point(z, z, torch.zeros_like(z), outcome.to(z.dtype)).pack()


def _pick(shares: Tensor, u: Tensor) -> Tensor:
    """Give the outcome on which each uniform number falls, for shares ``(outcomes, stages, n)``."""
    totals = shares.cumsum(0)
    return (totals <= u * totals[-1]).sum(0).clamp(max=len(shares) - 1)


def _off_the_line(outcome: Tensor) -> Tensor:
    """Place missing far below the line, and the categories far above it, in their order."""
    return (outcome - BODY) * _OFF_THE_LINE
