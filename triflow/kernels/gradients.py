"""The gradient of a weighted sum of a law's log densities, in its network's outputs.

Each point's density is taken with slopes, and ``add_point`` then adds its derivatives in the law's
own terms. ``output_gradient`` applies the chain rule through ``set_law`` once for all points. A
*pull* is the derivative of the loss in a point's log density.
"""

from triflow.columns.laws import LOCATION_AND_SCALE
from triflow.columns.outcomes import BODY, FARTHEST_LOCATION, Point
from triflow.kernels.laws import (
    LEAST_RATE,
    Law,
    mixture_log_density_with_slopes,
    most_components,
    range_of,
)
from triflow.kernels.networks import CIRCLE, MIXED, Layers, Stage
from triflow.kernels.simd import Floats, Heap, Pointer, Record, allocate, compiled, floats


class LawGradient(Record):
    """A gradient in each component's logit, centre and log scale, and in each outcome's logit.

    The components' logits are treated as if their weights were not normalised. ``of_body`` is the
    sum of the pulls on the body.
    """

    logits: Pointer[Floats]
    centres: Pointer[Floats]
    log_scales: Pointer[Floats]
    outcomes: Pointer[Floats]
    of_body: Floats


@compiled
def new_gradient(heap: Heap, layers: Layers) -> LawGradient:
    gradient = allocate(heap, LawGradient, 1)[0]
    gradient.logits = allocate(heap, Floats, most_components(layers))
    gradient.centres = allocate(heap, Floats, most_components(layers))
    gradient.log_scales = allocate(heap, Floats, most_components(layers))
    gradient.outcomes = allocate(heap, Floats, layers.most_outcomes)
    return gradient


@compiled
def clear(gradient: LawGradient, law: Law) -> None:
    for k in range(law.components):
        gradient.logits[k] = gradient.centres[k] = gradient.log_scales[k] = floats(0)
    for j in range(law.outcomes):
        gradient.outcomes[j] = floats(0)
    gradient.of_body = floats(0)


@compiled
def add_point(gradient: LawGradient, law: Law, point: Point, pull: Floats) -> None:
    """Add the point whose density was taken last. A truncated range's mass is left for later."""
    if law.outcomes:
        pull *= law.free
        for j in range(law.outcomes):
            as_itself = law.body_share.where(point.outcome == j, 0)
            as_spike = (1 - law.body_share).where(law.spike == j, 0)
            gradient.outcomes[j] += pull * (as_itself + as_spike - law.shares[j])
        pull = (pull * law.body_share).where(point.outcome == BODY, 0)
        gradient.of_body += pull
    if law.components:
        add_terms(gradient, law, pull)


@compiled
def add_terms(gradient: LawGradient, law: Law, pull: Floats) -> None:
    """Add the mixture's part. Each component takes the share of the pull that its term has."""
    pull /= law.term_total
    for k in range(law.components):
        share = pull * law.terms[k]
        gradient.logits[k] += share
        gradient.centres[k] += share * law.by_centre[k]
        gradient.log_scales[k] += share * law.by_log_scale[k]


@compiled
def output_gradient(
    result: Pointer[Floats], gradient: LawGradient, law: Law, stage: Stage, outputs: Pointer[Floats]
) -> None:
    """Set the gradient in the outputs from which the law was set."""
    for j in range(law.outcomes):
        result[stage.outputs - law.outcomes + j] = gradient.outcomes[j]
    count = law.learned
    if not count:
        return
    if law.is_truncated:
        mixture_log_density_with_slopes(law, range_of(law))
        add_terms(gradient, law, -gradient.of_body)

    of_learned = floats(0)
    for k in range(count):
        of_learned += gradient.logits[k]
    mean_pull = of_learned / law.learned_total
    by_location = by_log_scale = floats(0)
    for k in range(count):
        by_centre, by_its_scale = gradient.centres[k], gradient.log_scales[k]
        if law.kind == MIXED:  # A clamped value has no gradient.
            by_centre = by_centre.where(law.centres[k].abs() < FARTHEST_LOCATION, 0)
            by_its_scale = by_its_scale.where(law.rates[k] > LEAST_RATE, 0)
        logit = LOCATION_AND_SCALE + k
        result[logit] = gradient.logits[k] - law.weights[k] * mean_pull
        result[logit + count] = by_offset = by_centre * law.scale
        result[logit + 2 * count] = by_its_scale * law.squash_slopes[k]
        by_location += by_centre
        by_log_scale += by_offset * outputs[logit + count] + by_its_scale

    if law.kind == CIRCLE:  # There the second output is the uniform law's logit.
        of_uniform = gradient.logits[count]
        by_logit = of_uniform - law.weights[count] / law.total * (of_learned + of_uniform)
        result[0], result[1] = by_location, by_logit * law.squash_slope
    else:
        result[0], result[1] = by_location * law.spread, by_log_scale * law.squash_slope
