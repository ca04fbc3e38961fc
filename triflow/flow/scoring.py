"""Score complete rows: their conditional log densities, and their conditional CDFs.

When all values are known, no stage waits for another. So ``Coordinates`` encodes the rows for all
layers at once, through the same column methods that the sweep calls stage by stage. The work is
done for one ``Section`` (the stages that were added together) at a time, so that growing a flow
changes no earlier column's result.

Rows ``x`` are ``(n, d)``. Results are ``(columns of the section, n)``, in the data's order.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow.cdfs.functions import uniform_noise
from triflow.columns.laws import Conditionals
from triflow.conditioners import Section
from triflow.flow.coordinates import Coordinates, Encoded
from triflow.flow.fused import Fused, fused_flow
from triflow.flow.layers import Layers
from triflow.flow.operators import Outcome, differentiable


def log_densities(
    coordinates: Coordinates, layers: Layers, section: Section, x: Tensor, context: Tensor
) -> Tensor:
    """Give log f(x_j | earlier columns). It is -inf outside the column's support."""

    def in_torch(section: Section, values: Tensor, context: Tensor) -> Tensor:
        laws, encoded = _laws(coordinates, layers, section, values.T, context)
        by_stage = laws.log_density(encoded.points) + encoded.log_sizes
        densities = coordinates.in_data_order(by_stage, section.start)
        outside = coordinates.margins.is_outside(values[section.start :], section.start)
        return densities.masked_fill(outside, -math.inf)

    def by_kernels(kernels: Fused, values: Tensor, context: Tensor, keeps_levels: bool) -> Outcome:
        levels = values.new_empty(values.shape, dtype=torch.float64) if keeps_levels else None
        if kernels.bends(len(values)):
            return Outcome(None, kernels.score(values, context, levels), levels)
        bent, log_slopes = coordinates.margins(values.contiguous())
        densities = log_slopes + kernels.score(bent, context, levels)
        outside = coordinates.margins.is_outside(values)
        return Outcome(None, densities.masked_fill_(outside, -math.inf), levels)

    kernels = fused_flow(coordinates, layers, x, context)
    return _score(kernels, by_kernels, in_torch, section, x, context)


def log_odds(
    coordinates: Coordinates,
    layers: Layers,
    section: Section,
    x: Tensor,
    context: Tensor,
    generator: torch.Generator | None,
) -> Tensor:
    """Give the log-odds of F(x_j | earlier columns). ``generator`` draws a point within a step."""

    def in_torch(section: Section, values: Tensor, context: Tensor) -> Tensor:
        laws, encoded = _laws(coordinates, layers, section, values.T, context)
        # `within` is the fraction of a step in the CDF. Continuous laws ignore it, so for them any
        # tensor of the right shape will do, and no random numbers are used up.
        within = encoded.log_sizes
        if not all(column.has_density for column in coordinates.columns):
            within = uniform_noise(within.shape, x, generator)
        by_stage = laws.log_odds(encoded.points, within).to(x.dtype)
        return coordinates.in_data_order(by_stage, section.start)

    def by_kernels(kernels: Fused, values: Tensor, context: Tensor, _: bool) -> Outcome:
        bent = values if kernels.bends(len(values)) else coordinates.margins(values.contiguous())[0]
        return Outcome(None, kernels.log_odds(bent, context), None)

    kernels = fused_flow(coordinates, layers, x, context)
    kernels = kernels if kernels and kernels.is_on_line else None
    odds = _score(kernels, by_kernels, in_torch, section, x, context)
    values = x.T[section.start : section.stop]
    low, high = coordinates.margins.bounds(values, section.start)
    return odds.masked_fill(values <= low, -math.inf).masked_fill(values >= high, math.inf)


def _score(
    kernels: Fused | None,
    by_kernels: Callable[[Fused, Tensor, Tensor, bool], Outcome],
    in_torch: Callable[[Section, Tensor, Tensor], Tensor],
    section: Section,
    x: Tensor,
    context: Tensor,
) -> Tensor:
    """Score a section on one of two paths, which take the values ``(k, n)`` up to its end.

    The kernels score all of those, and keep their levels if they are told that a gradient is
    needed.
    """
    values = x.T if section.stop == x.shape[1] else x.T[: section.stop]
    if kernels is None:
        return in_torch(section, values, context)

    def forward(values: Tensor, context: Tensor) -> Outcome:
        return by_kernels(kernels, values, context, True)

    def reference(values: Tensor, context: Tensor) -> Outcome:
        return Outcome(None, in_torch(section._replace(start=0), values, context), None)

    if kernels.needs_gradient(x, context):
        _, scores, _ = differentiable(kernels, forward, reference, values, context)
    else:
        _, scores, _ = by_kernels(kernels, values, context, False)
    assert scores is not None
    return scores[section.start :] if section.start else scores


def _laws(
    coordinates: Coordinates, layers: Layers, section: Section, leading: Tensor, context: Tensor
) -> tuple[Conditionals, Encoded]:
    """Give a section's laws, and its encoded rows, from the columns up to its end."""
    encoded = coordinates(leading, context).of_stages(slice(section.start, None))
    is_whole = section.stop - section.start == len(layers.law_builders)
    return layers(encoded.inputs, encoded.anchors, None if is_whole else section), encoded
