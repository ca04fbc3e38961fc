"""Score complete rows: their conditional log densities, and their conditional CDFs.

When all values are known, no stage waits for another. So ``Coordinates`` encodes the rows for all
layers at once, through the same column methods that the sweep calls stage by stage. The work is
done for one ``Section`` (the stages that were added together) at a time, so that growing a flow
changes no earlier column's result.

Rows ``x`` are ``(n, d)``. Results are ``(columns of the section, n)``, in the data's order.
"""

import math

import torch
from torch import Tensor

from triflow.cdfs.functions import uniform_noise
from triflow.columns.laws import Conditionals
from triflow.conditioners import Section
from triflow.flow import fused
from triflow.flow.coordinates import Coordinates, Encoded
from triflow.flow.layers import Layers


def log_densities(
    coordinates: Coordinates, layers: Layers, section: Section, x: Tensor, context: Tensor
) -> Tensor:
    """Give log f(x_j | earlier columns). It is -inf outside the column's support."""
    leading = x[:, : section.stop]
    if fused.applies(layers, x, context):
        densities = fused.score(coordinates, layers, leading, context)[section.start :]
    else:
        laws, encoded = _laws(coordinates, layers, section, leading, context)
        by_stage = laws.log_density(encoded.points) + encoded.log_sizes
        densities = coordinates.in_data_order(by_stage, section.start)
    outside = coordinates.margins.is_outside(leading.T[section.start :], section.start)
    return densities.masked_fill(outside, -math.inf)


def log_odds(
    coordinates: Coordinates,
    layers: Layers,
    section: Section,
    x: Tensor,
    context: Tensor,
    generator: torch.Generator | None,
) -> Tensor:
    """Give the log-odds of F(x_j | earlier columns). ``generator`` draws a point within a step."""
    leading = x[:, : section.stop]
    laws, encoded = _laws(coordinates, layers, section, leading, context)
    # `within` is the fraction of a step in the CDF. Continuous laws ignore it, so for them any
    # tensor of the right shape will do, and no random numbers are used up.
    within = encoded.log_sizes
    if not all(column.has_density for column in coordinates.columns):
        within = uniform_noise(within.shape, x, generator)
    by_stage = laws.log_odds(encoded.points, within).to(x.dtype)
    values = leading.T[section.start :]
    low, high = coordinates.margins.bounds(values, section.start)
    odds = coordinates.in_data_order(by_stage, section.start)
    return odds.masked_fill(values <= low, -math.inf).masked_fill(values >= high, math.inf)


def _laws(
    coordinates: Coordinates, layers: Layers, section: Section, leading: Tensor, context: Tensor
) -> tuple[Conditionals, Encoded]:
    """Give a section's laws, and its encoded rows, from the columns up to its end."""
    encoded = coordinates(leading, context).of_stages(slice(section.start, None))
    is_whole = section.stop - section.start == len(layers.law_builders)
    return layers(encoded.inputs, encoded.anchors, None if is_whole else section), encoded
