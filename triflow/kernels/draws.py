"""Draws and quantiles of the laws in ``laws.py``, for the same noise as torch's operations take.

In the points that they give, ``lower`` is the position on the line or on the circle.
"""

import math

from triflow.cdfs.mixture import FAR_TAIL
from triflow.columns.laws import LOCATION_AND_SCALE
from triflow.columns.outcomes import BODY, END_OF_LINE, FIRST_CATEGORY, MISSING, TINY, Point
from triflow.kernels.laws import Law, half_tangent, rate_of, scale_of, weigh
from triflow.kernels.networks import CIRCLE, MIXED, Stage
from triflow.kernels.simd import (
    LANES,
    Floats,
    Pointer,
    Single,
    cast,
    compiled,
    floats,
    formula,
    on_stack,
)

_TOLERANCE = 1e-6  # A root's log-odds may be off by this much of their size.
_MOST_STEPS = 138  # Bisection needs one step for each of float32's 23 bits.
_LEAST_MASS = 1e-33  # With this floor, a probability's logarithm is finite and precise.
_FAR_MASS = math.exp(FAR_TAIL)
_LEAST_REST = 1e-9  # Far above the median, the rest of a law's mass is lost to rounding.
_BELOW_PI = math.pi - 2e-4  # Rounding could carry pi itself past the tangent's pole.


@compiled
def draw(law: Law, pick: Floats, log_odds: Floats) -> Point:
    """Draw with these log-odds, within the outcome and the component that ``pick`` chooses."""
    outcome = position = floats(0)
    if law.outcomes:
        outcome = _pick_outcome(law, pick if law.components else log_odds.sigmoid())
        # Where a pick fell within the body's share is uniform again, and picks its component.
        pick = (pick - law.shares[MISSING]) / law.shares[BODY].maximum(TINY)
    if law.is_truncated:
        position = _solve_within_range(law, log_odds)
    elif law.components:
        position = _draw_from_mixture(law, pick, log_odds)
    if law.has_spikes:
        for j in range(FIRST_CATEGORY, law.outcomes):
            position = position.masked_fill(outcome == j, law.spike_levels[j])
        outcome = outcome.minimum(BODY)
    return Point(position, position, floats(0), outcome)


@compiled
def _pick_outcome(law: Law, pick: Floats) -> Floats:
    """Give the outcome on which a uniform number falls. It is never one without a share."""
    outcome = floats(0)
    for j in range(law.outcomes):
        outcome = outcome.masked_fill((pick >= 0) & (law.shares[j] > 0), j)
        pick -= law.shares[j]
    return outcome


@compiled
def _draw_from_mixture(law: Law, pick: Floats, log_odds: Floats) -> Floats:
    left = pick * law.total
    centre, rate = law.centres[0], law.rates[0]
    for k in range(1, law.components):
        left -= law.weights[k - 1]
        centre = law.centres[k].where(left > 0, centre)
        rate = law.rates[k].where(left > 0, rate)
    if law.kind != CIRCLE:
        return centre + log_odds / rate
    angle, _ = _wrapped(centre + 2 * (log_odds / rate).atan())
    return _uniform_angle(log_odds).where(left > 0, angle)


@compiled
def draw_on_line(
    law: Law, count: int, outputs: Pointer[Floats], pick: Floats, log_odds: Floats
) -> Floats:
    """Draw from a law on the line straight from its outputs, which needs one component's scale.

    ``law`` only lends its memory.
    """
    logits = outputs + LOCATION_AND_SCALE
    offsets, raw_scales = logits + count, logits + 2 * count
    left = pick * weigh(logits, law.logits, law.weights, count)
    offset, raw_scale = offsets[0], raw_scales[0]
    for k in range(1, count):
        left -= law.weights[k - 1]
        offset = offsets[k].where(left > 0, offset)
        raw_scale = raw_scales[k].where(left > 0, raw_scale)
    return outputs[0] + scale_of(outputs[1])[0] * (offset + log_odds / rate_of(raw_scale)[0])


@formula
def _wrapped(angle: Floats) -> tuple[Floats, Floats]:
    """Take the whole turns off an angle, and give those too."""
    turns = (angle * (1 / math.tau)).round()
    return angle - math.tau * turns, turns


@formula
def _uniform_angle(log_odds: Floats) -> Floats:
    return math.pi * (2 * log_odds.sigmoid() - 1)


@formula
def _winding_cdf(angle: Floats, rate: Floats) -> tuple[Floats, Floats]:
    """Give a bump's CDF, which gains 1 with each whole turn, and its density."""
    angle, turns = _wrapped(angle)
    tangent = half_tangent(angle.clamp(-_BELOW_PI, _BELOW_PI))
    share = (tangent * rate).sigmoid()
    return share + turns, share * (1 - share) * rate * 0.5 * (1 + tangent * tangent)


@compiled
def mass_below(law: Law, y: Floats, sign: Floats) -> tuple[Floats, Floats]:
    """Give the mixture's weight below y and its density there, after mirroring it by the sign."""
    mass = density = floats(0)
    for k in range(law.components):
        share = ((y - sign * law.centres[k]) * law.rates[k]).sigmoid()
        mass += law.weights[k] * share
        density += law.weights[k] * share * (1 - share) * law.rates[k]
    return mass, density


@compiled
def log_mass_below(law: Law, y: Floats, sign: Floats) -> tuple[Floats, Floats]:
    """Give the logarithm of that weight and its slope, which are precise however far out y lies.

    Each component's share of the weight is left in ``law.terms``.
    """
    for k in range(law.components):
        law.terms[k] = law.logits[k] + ((y - sign * law.centres[k]) * law.rates[k]).log_sigmoid()
    highest = law.terms[0]
    for k in range(1, law.components):
        highest = highest.maximum(law.terms[k])
    total = weigh(law.terms, law.terms, law.terms, law.components)
    slope = floats(0)
    for k in range(law.components):
        law.terms[k] /= total
        slope += (
            law.terms[k] * ((sign * law.centres[k] - y) * law.rates[k]).sigmoid() * law.rates[k]
        )
    return highest + total.log(), slope


@compiled
def log_odds_at(law: Law, y: Floats) -> Floats:
    """Give the log-odds of the CDF of a mixture on the line."""
    up = floats(1)
    below, above = mass_below(law, y, up)[0], mass_below(law, -y, -up)[0]
    if (below.minimum(above) < _FAR_MASS).any():
        return log_mass_below(law, y, up)[0] - log_mass_below(law, -y, -up)[0]
    return (below / above).log()


@compiled
def _lower_curve(law: Law, y: Floats, sign: Floats, is_far: bool) -> tuple[Floats, Floats]:
    """Give the mirrored mixture's log-odds and their slope, which are precise below the median."""
    if is_far:
        log_mass, slope = log_mass_below(law, y, sign)
        rest = (law.total - log_mass.exp()).maximum(_LEAST_REST)
        return log_mass - rest.log(), slope * law.total / rest
    mass, density = _mass_on_arc(law, y, sign) if law.kind == CIRCLE else mass_below(law, y, sign)
    mass = mass.maximum(_LEAST_MASS)
    rest = (law.total - mass).maximum(_LEAST_REST)
    return (mass / rest).log(), density * law.total / (mass * rest)


@compiled
def _mass_on_arc(law: Law, y: Floats, sign: Floats) -> tuple[Floats, Floats]:
    """Do as ``mass_below`` does on the circle. ``law.terms`` has each bump's CDF at -pi."""
    density = law.weights[law.learned] * (1 / math.tau)
    mass = density * (y + math.pi)
    for k in range(law.learned):
        cdf, slope = _winding_cdf(y - sign * law.centres[k], law.rates[k])
        mass += law.weights[k] * (cdf - law.terms[k]).maximum(0)
        density += law.weights[k] * slope
    return mass, density


@compiled
def _bracket(law: Law, target: Floats, sign: Floats) -> tuple[Floats, Floats, Floats]:
    """Give two bounds on the mirrored mixture's quantile, and a guess."""
    if law.kind == CIRCLE:
        for k in range(law.learned):
            law.terms[k] = _winding_cdf(-math.pi - sign * law.centres[k], law.rates[k])[0]
        return floats(-math.pi), floats(math.pi), _uniform_angle(target)
    low, high, guess = floats(math.inf), floats(-math.inf), floats(0)
    for k in range(law.components):
        of_component = sign * law.centres[k] + target / law.rates[k]
        low, high = low.minimum(of_component), high.maximum(of_component)
        guess += law.weights[k] * of_component
    return low, high, guess / law.total


@compiled
def solve(law: Law, log_odds: Floats) -> Floats:
    """Give the mixture's quantile by Newton's steps in a bracket, as ``cdfs/roots.py`` does.

    The upper half is mirrored, so that only small probabilities, which are precise, matter.
    """
    sign = floats(1).masked_fill(log_odds > 0, -1)
    target = log_odds * sign
    low, high, y = _bracket(law, target, sign)
    stride = high - low
    earlier_stride = 2 * stride
    tolerance = _TOLERANCE * (1 - target)
    is_far = law.kind != CIRCLE and (target < FAR_TAIL).any()
    for _ in range(_MOST_STEPS):
        value, slope = _lower_curve(law, y, sign, is_far)
        error = value - target
        low, high = low.where(error > 0, y), y.where(error > 0, high)

        step = error / slope
        newton = y - step
        trusted = (newton >= low) & (newton <= high) & (2 * step.abs() <= earlier_stride)
        proposal = newton.where(trusted, 0.5 * (low + high))
        unsolved = (error.abs() > tolerance) & (proposal != y)
        if not unsolved.any():
            break
        earlier_stride, stride = stride, (proposal - y).abs()
        y = proposal.where(unsolved, y)
    return y * sign


@compiled
def _solve_within_range(law: Law, log_odds: Floats) -> Floats:
    """Give a truncated law's quantile; see ``cdfs.functions.log_odds_between``."""
    of_lower, of_upper, up = (-log_odds).sigmoid(), log_odds.sigmoid(), floats(1)
    below = of_lower * mass_below(law, law.lower, up)[0]
    below += of_upper * mass_below(law, law.upper, up)[0]
    above = of_lower * mass_below(law, -law.lower, -up)[0]
    above += of_upper * mass_below(law, -law.upper, -up)[0]
    in_whole = below.maximum(_LEAST_MASS).log() - above.maximum(_LEAST_MASS).log()
    return solve(law, in_whole).clamp(law.lower, law.upper)


@compiled
def _body_cdf(law: Law, level: float) -> Floats:
    up = floats(1)
    start, stop = floats(0), law.total
    if law.is_truncated:
        start, stop = mass_below(law, law.lower, up)[0], mass_below(law, law.upper, up)[0]
    mass = mass_below(law, floats(level), up)[0]
    return ((mass - start) / (stop - start).maximum(TINY)).clamp(0, 1)


@compiled
def quantile(law: Law, log_odds: Floats) -> Point:
    """Give the first point at which the CDF reaches these log-odds."""
    outcome, spike_level = floats(0), floats(math.nan)
    if law.outcomes:
        outcome, spike_level, log_odds = _outcome_at(law, log_odds)
    position = log_odds
    if law.is_truncated:
        position = _solve_within_range(law, log_odds)
    elif law.components:
        position = solve(law, log_odds)
    position = position.where(spike_level.isnan(), spike_level)
    return Point(position, position, floats(0), outcome)


@compiled
def _outcome_at(law: Law, log_odds: Floats) -> tuple[Floats, Floats, Floats]:
    """Give a quantile's outcome, the level of its spike or NaN, and its log-odds within the body.

    The body's upper side is measured from the top, which keeps that tail accurate.
    """
    u = log_odds.sigmoid()
    below = left = u - law.shares[MISSING]
    above = (-log_odds).sigmoid()
    spike_level = floats(math.nan)
    for j in range(FIRST_CATEGORY, law.outcomes):
        share, passed = law.shares[j], floats(0)
        if law.has_spikes:  # Each is a step in the CDF, on top of all lower values' probability.
            into = left - law.shares[BODY] * _body_cdf(law, law.spike_levels[j])
            spike_level = spike_level.masked_fill((into >= 0) & (into < share), law.spike_levels[j])
            passed = share.where(into >= 0, 0)
            left -= share
        below -= passed
        above -= share - passed
    in_body = (below > 0) & (above > 0) & (law.shares[BODY] > 0)
    outcome = _pick_outcome(law, u).masked_fill(in_body, BODY)
    if law.has_spikes:
        outcome = outcome.minimum(BODY)
    in_body_odds = below.maximum(TINY).log() - above.maximum(TINY).log()
    return outcome, spike_level, in_body_odds.where((outcome == BODY) & spike_level.isnan(), 0)


@compiled
def find_sorted(
    found: Pointer[int], ascending: Pointer[float], count: int, values: Pointer[float]
) -> None:
    """Find for each lane's value the last of some numbers that is at most it, or else the first."""
    for lane in range(LANES):
        found[lane] = 0
    while count > 1:
        half = count // 2
        for lane in range(LANES):
            found[lane] += half * (ascending[found[lane] + half] <= values[lane])
        count -= half


@compiled
def as_fake(stage: Stage, point: Point) -> Point:
    """Widen a mixed law's draw to its cell, since that is all that a real value shows."""
    if stage.kind != MIXED:
        return point
    layers = stage.layers[0]
    row = stage.number * layers.most_segments
    z = point.lower.clamp(-END_OF_LINE, END_OF_LINE)
    found = on_stack(int, LANES)
    starts, widths = on_stack(Single, LANES), on_stack(Single, LANES)
    cast(starts, Floats)[0] = z
    find_sorted(found, layers.starts + row, layers.most_segments, starts)
    for lane in range(LANES):
        starts[lane] = layers.starts[row + found[lane]]
        widths[lane] = layers.widths[row + found[lane]]
    start, width = cast(starts, Floats)[0].double(), cast(widths, Floats)[0]
    lower = (start + ((z - start) / width).floor() * width).float()
    return Point(lower, lower + width, width, point.outcome)
