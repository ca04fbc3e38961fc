"""The default family's laws for one block: the twins of ``columns/laws.py`` and ``outcomes.py``.

Every law here has a mixture of logistic components, or outcomes, or both. On the circle, it is the
tangent of half the angle that is logistic, as in ``cdfs/circular.py``. Probabilities are summed as
they are, and in logs only where they would underflow. ``gradients.py`` and ``draws.py`` go on from
here.
"""

import math
from typing import NamedTuple

from triflow.cdfs import circular, mixture
from triflow.cdfs.functions import squash
from triflow.columns import laws
from triflow.columns.laws import LOCATION_AND_SCALE
from triflow.columns.outcomes import (
    BODY,
    BROAD_COMPONENT,
    FARTHEST_LOCATION,
    FIRST_CATEGORY,
    WIDEST_COMPONENT,
    Anchors,
    Point,
)
from triflow.kernels.networks import CIRCLE, DISCRETE, LINE, MIXED, Layers, Stage
from triflow.kernels.simd import (
    Floats,
    Heap,
    Pointer,
    Record,
    Single,
    allocate,
    compiled,
    floats,
    formula,
    inlined,
)

LOCATION, SPREAD, FREE, LOWER, UPPER, WIDTH, LOGITS = range(len(Anchors._fields))
# A component's rate is the inverse of its scale.
LEAST_RATE = math.exp(-WIDEST_COMPONENT)
_BROAD_LOGIT, _BROAD_CENTRE, _BROAD_LOG_SCALE = BROAD_COMPONENT
_BROAD_RATE = math.exp(-_BROAD_LOG_SCALE)
_NEGLIGIBLE_LOGIT = (
    -79
)  # Below this, the vectors' exponential saturates, so the weight is set to 0.
_SMALL_SUM = 1e-16  # Below this, a sum of densities is taken again in logs.
_NARROW_CELL = 0.25  # Below this many scales, a series gives a cell's mass more precisely.
_WIDE_CELL = 60  # Beyond this many scales, a cell's width no longer changes its mass.
_LARGEST_TANGENT = math.tan(circular.EDGE)
_BUMPS = circular.COMPONENTS


class Law(Record):
    """A block's laws. Its arrays have an entry for each component, or for each outcome.

    Attributes:
        learned: How many components come from the network. A mixed law has a broad one after those,
            and a circle's has a uniform one.
        spike_levels: Each outcome's level. It is read only if the law ``has_spikes``.
        weights: The exponentials of the ``logits``. Their sum is ``total``, and not 1.
        scale: The factor on all components' offsets and scales.
        squash_slopes: The slope of the function that bounds each component's log scale.
        squash_slope: The same for the second output.
        lower: With ``upper`` and ``width``, the range of a truncated law.
        log_mass: The probability of that range, before truncation.
    """

    kind: int
    is_truncated: bool
    components: int
    learned: int
    outcomes: int
    has_spikes: bool
    spike_levels: Pointer[Single]
    logits: Pointer[Floats]
    weights: Pointer[Floats]
    centres: Pointer[Floats]
    rates: Pointer[Floats]
    squash_slopes: Pointer[Floats]
    log_shares: Pointer[Floats]
    shares: Pointer[Floats]
    # The latest point whose density was taken with slopes leaves these; see ``gradients.py``.
    terms: Pointer[Floats]
    by_centre: Pointer[Floats]
    by_log_scale: Pointer[Floats]
    term_total: Floats
    spike: Floats
    body_share: Floats

    total: Floats
    learned_total: Floats
    free: Floats
    spread: Floats
    scale: Floats
    squash_slope: Floats
    lower: Floats
    upper: Floats
    width: Floats
    log_mass: Floats


class Term(NamedTuple):
    """A component's density, as ``factor * power``, and the derivatives of its logarithm.

    ``power`` is the exponential of ``exponent``, and the factor cannot underflow.
    """

    factor: Floats
    power: Floats
    exponent: Floats
    by_centre: Floats
    by_log_scale: Floats


@compiled
def most_components(layers: Layers) -> int:
    return max(layers.components, _BUMPS) + 1


@compiled
def new_laws(heap: Heap, layers: Layers, count: int) -> Pointer[Law]:
    """Make room for so many laws of any of these layers."""
    all_laws = allocate(heap, Law, count)
    size = most_components(layers)
    for index in range(count):
        law = all_laws[index]
        law.logits = allocate(heap, Floats, 8 * size + 2 * layers.most_outcomes)
        law.weights = law.logits + size
        law.centres = law.weights + size
        law.rates = law.centres + size
        law.squash_slopes = law.rates + size
        law.terms = law.squash_slopes + size
        law.by_centre = law.terms + size
        law.by_log_scale = law.by_centre + size
        law.log_shares = law.by_log_scale + size
        law.shares = law.log_shares + layers.most_outcomes
    return all_laws


def _squashed(raw: Floats, bounds: tuple[float, float]) -> tuple[Floats, Floats]:
    """Give ``squash`` and its slope."""
    low, high = bounds
    value = squash(raw, low, high)
    return value, (1 - value * (1 / low)) * (1 - value * (1 / high))


@formula
def scale_of(raw: Floats) -> tuple[Floats, Floats]:
    """Give a law's scale from its second output, and the slope of the log scale."""
    log_scale, slope = _squashed(raw, laws.LOG_SCALE_RANGE)
    return log_scale.exp(), slope


@formula
def rate_of(raw: Floats) -> tuple[Floats, Floats]:
    """Give a component's rate from its raw scale, and the slope of the log scale."""
    offset, slope = _squashed(raw, mixture.LOG_SCALE_RANGE)
    return (-mixture.BASE_LOG_SCALE - offset).exp(), slope


@formula
def _bump_rate_of(raw: Floats) -> tuple[Floats, Floats]:
    offset, slope = _squashed(raw, circular.LOG_SCALE_RANGE)
    return (-circular.BASE_LOG_SCALE - offset).exp(), slope


@formula
def _uniform_logit_of(raw: Floats) -> tuple[Floats, Floats]:
    offset, slope = _squashed(raw, circular.UNIFORM_LOGIT_RANGE)
    return circular.BASE_UNIFORM_LOGIT + offset, slope


@formula
def relative_weight(logit: Floats) -> Floats:
    """Give the exponential of a logit of at most 0. It is exactly 0 for an impossible choice."""
    return logit.exp().masked_fill(logit < _NEGLIGIBLE_LOGIT, 0)


@compiled
def weigh(
    raw: Pointer[Floats], logits: Pointer[Floats], weights: Pointer[Floats], count: int
) -> Floats:
    """Shift raw logits to a largest of 0, take their exponentials, and give the sum of those."""
    highest = raw[0]
    for k in range(1, count):
        highest = highest.maximum(raw[k])
    total = floats(0)
    for k in range(count):
        logits[k] = logit = raw[k] - highest
        weights[k] = weight = relative_weight(logit)
        total += weight
    return total


@compiled
def set_law(law: Law, stage: Stage, outputs: Pointer[Floats], anchors: Pointer[Floats]) -> None:
    """Set the laws from a network's outputs. Only a law with outcomes reads the anchors."""
    law.kind = stage.kind
    law.is_truncated = stage.is_truncated
    law.outcomes = stage.outcomes
    law.has_spikes = False
    law.components = law.learned = 0 if stage.kind == DISCRETE else stage.components
    if law.outcomes:
        _set_outcomes(law, stage, outputs + (stage.outputs - stage.outcomes), anchors)
    if not law.learned:
        return
    law.learned_total = weigh(outputs + LOCATION_AND_SCALE, law.logits, law.weights, law.learned)
    law.total = law.learned_total
    if law.kind == CIRCLE:
        _set_bumps(law, outputs)
        return
    _set_components(law, outputs, anchors)
    if law.is_truncated:
        law.lower, law.upper, law.width = anchors[LOWER], anchors[UPPER], anchors[WIDTH]
        law.log_mass = mixture_log_density(law, range_of(law)) + law.width.log()


@compiled
def _set_outcomes(
    law: Law, stage: Stage, logits: Pointer[Floats], anchors: Pointer[Floats]
) -> None:
    layers = stage.layers[0]
    row = stage.number * layers.most_outcomes
    law.spike_levels = layers.spike_levels + row
    law.has_spikes = law.outcomes > FIRST_CATEGORY and not math.isnan(
        law.spike_levels[FIRST_CATEGORY]
    )
    law.free = anchors[FREE]
    for j in range(law.outcomes):
        law.log_shares[j] = logits[j] + (layers.log_shares[row + j] + anchors[LOGITS + j])
    total = weigh(law.log_shares, law.log_shares, law.shares, law.outcomes)
    log_total, inverse = total.log(), 1 / total
    for j in range(law.outcomes):
        law.log_shares[j] -= log_total
        law.shares[j] *= inverse


@compiled
def _set_components(law: Law, outputs: Pointer[Floats], anchors: Pointer[Floats]) -> None:
    count, is_mixed = law.learned, law.kind == MIXED
    offsets = outputs + (LOCATION_AND_SCALE + count)
    raw_scales = offsets + count
    law.spread = anchors[SPREAD] if is_mixed else floats(1)
    location = anchors[LOCATION] + law.spread * outputs[0] if is_mixed else outputs[0]
    scale, law.squash_slope = scale_of(outputs[1])
    law.scale = scale = law.spread * scale
    inverse_scale = 1 / scale
    for k in range(count):
        centre = location + scale * offsets[k]
        rate, law.squash_slopes[k] = rate_of(raw_scales[k])
        rate *= inverse_scale
        if is_mixed:
            centre = centre.clamp(-FARTHEST_LOCATION, FARTHEST_LOCATION)
            rate = rate.maximum(LEAST_RATE)
        law.centres[k], law.rates[k] = centre, rate
    if is_mixed:
        _add_fixed_component(law, floats(_BROAD_LOGIT))


@compiled
def _set_bumps(law: Law, outputs: Pointer[Floats]) -> None:
    count = law.learned
    offsets = outputs + (LOCATION_AND_SCALE + count)
    for k in range(count):
        law.centres[k] = outputs[0] + offsets[k]
        law.rates[k], law.squash_slopes[k] = _bump_rate_of(offsets[count + k])
    law.scale = floats(1)
    uniform_logit, law.squash_slope = _uniform_logit_of(outputs[1])
    _add_fixed_component(law, uniform_logit)


@compiled
def _add_fixed_component(law: Law, logit: Floats) -> None:
    """Add the broad or the uniform component, with a logit relative to all others together."""
    last = law.learned
    law.components = last + 1
    law.centres[last], law.rates[last] = floats(_BROAD_CENTRE), floats(_BROAD_RATE)
    law.logits[last] = law.total.log() + logit
    law.weights[last] = law.total * logit.exp()
    law.total += law.weights[last]


@compiled
def range_of(law: Law) -> Point:
    """Give a truncated law's range as a cell."""
    return Point(law.lower, law.upper, law.width, floats(BODY))


@formula
def point_at(position: Floats) -> Point:
    """Give a point of the line or of the circle."""
    return Point(position, position, position.ones_like() * 0, position.ones_like() * BODY)


@formula
def _logistic_term(distance: Floats, rate: Floats) -> Term:
    exponent = -(distance * rate).abs()
    power = exponent.exp()
    tail = 1 / (1 + power)
    lean = 2 * tail - 1  # This is tanh(|distance * rate| / 2).
    by_centre = lean.copysign(distance) * rate
    return Term(tail * tail * rate, power, exponent, by_centre, -lean * exponent - 1)


@formula
def half_tangent(angle: Floats) -> Floats:
    return ((0.5 * angle).sin() / (0.5 * angle).cos()).clamp(-_LARGEST_TANGENT, _LARGEST_TANGENT)


@formula
def _bump_term(angle: Floats, rate: Floats) -> Term:
    tangent = half_tangent(angle)
    term = _logistic_term(tangent, rate)
    slope = 0.5 * (1 + tangent * tangent)
    return term._replace(factor=term.factor * slope, by_centre=term.by_centre * slope - tangent)


@formula
def _uniform_term(zero: Floats) -> Term:
    return Term(zero + 1 / math.tau, zero + 1, zero, zero, zero)


@formula
def _cell_term(point: Point, centre: Floats, rate: Floats) -> Term:
    """Give the mean density over a cell from a to b scales away.

    Its mass is sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)).
    """
    a, b, width = (point.lower - centre) * rate, (point.upper - centre) * rate, point.width * rate
    decay_a, decay_b, decay = (-a.abs()).exp(), (-b.abs()).exp(), (-width).exp()
    both = 1 / ((1 + decay_a) * (1 + decay_b))
    series = 1 - width * (1 / 2 - width * (1 / 6 - width * (1 / 24 - width * (1 / 120))))
    mean_decay = series.where(width < _NARROW_CELL, (1 - decay) / width)
    below = both * (1 + decay_b) * decay_a.masked_fill(a > 0, 1)
    above = both * (1 + decay_a) * decay_b.where(b > 0, 1)
    return Term(
        factor=both * mean_decay * rate,
        power=decay_a.where(a > 0, decay_b.where(b < 0, 1)),
        exponent=b.minimum(0) - a.maximum(0),
        by_centre=rate * (below - above),
        by_log_scale=a * below - b * above - (decay / mean_decay).where(width < _WIDE_CELL, 0),
    )


@inlined
def _term(law: Law, k: int, point: Point) -> Term:
    if law.kind == LINE and not (point.width > 0).any():
        return _logistic_term(point.lower - law.centres[k], law.rates[k])
    if law.kind != CIRCLE:
        return _cell_term(point, law.centres[k], law.rates[k])
    if k < law.learned:
        return _bump_term(point.lower - law.centres[k], law.rates[k])
    return _uniform_term(floats(0))


@compiled
def mixture_log_density(law: Law, point: Point) -> Floats:
    """Give the mixture's log density, or its mean over a cell."""
    total = floats(0)
    for k in range(law.components):
        term = _term(law, k, point)
        total += law.weights[k] * term.factor * term.power
    if (total < _SMALL_SUM).any():
        return _log_density_far_out(law, point)
    return (total / law.total).log()


@compiled
def mixture_log_density_with_slopes(law: Law, point: Point) -> Floats:
    """Give the same, and leave each component's term and its derivatives in the law."""
    total = floats(0)
    for k in range(law.components):
        term = _term(law, k, point)
        law.by_centre[k], law.by_log_scale[k] = term.by_centre, term.by_log_scale
        law.terms[k] = density = law.weights[k] * term.factor * term.power
        total += density
    if (total < _SMALL_SUM).any():
        return _log_density_far_out(law, point)
    law.term_total = total
    return (total / law.total).log()


@compiled
def _log_density_far_out(law: Law, point: Point) -> Floats:
    """Sum the terms relative to the largest exponent, and leave them in the law."""
    highest = floats(-math.inf)
    for k in range(law.components):
        highest = highest.maximum(law.logits[k] + _term(law, k, point).exponent)
    total = floats(0)
    for k in range(law.components):
        term = _term(law, k, point)
        law.terms[k] = density = term.factor * (law.logits[k] + term.exponent - highest).exp()
        total += density
    law.term_total = total
    return (total / law.total).log() + highest


@compiled
def log_density(law: Law, point: Point, with_slopes: bool) -> Floats:
    """Give an outcome's log-probability; in the body, the log mean density over the cell."""
    of_body = floats(0)
    if with_slopes:
        law.spike, law.body_share = floats(-1), floats(1)
        if law.components:
            of_body = mixture_log_density_with_slopes(law, point)
    elif law.components:
        of_body = mixture_log_density(law, point)
    if not law.outcomes:
        return of_body

    if law.is_truncated:
        of_body -= law.log_mass
    total = of_body.where(point.outcome == BODY, 0)
    for j in range(law.outcomes):
        total += law.log_shares[j].where(point.outcome == j, 0)
    if law.has_spikes:
        total = _with_spike(law, point, total)
    return total * law.free


@compiled
def _with_spike(law: Law, point: Point, of_body: Floats) -> Floats:
    """Add the spike that lies in a cell, if one does, to the body's log density there."""
    spike, log_share = floats(-1), floats(0)
    for j in range(FIRST_CATEGORY, law.outcomes):
        level = law.spike_levels[j]
        is_inside = (point.lower <= level) & (point.upper >= level)
        spike = spike.masked_fill(is_inside, j)
        log_share = law.log_shares[j].where(is_inside, log_share)
    has_spike = (spike > 0) & (point.outcome == BODY)
    lead = log_share - point.width.log() - of_body
    law.spike = spike
    law.body_share = (-lead).sigmoid().where(has_spike, 1)
    return of_body - (-lead).log_sigmoid().where(has_spike, 0)
