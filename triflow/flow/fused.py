"""Send large batches through the native kernel, for flows of the usual kind."""

import torch
from torch import Tensor

from triflow import native
from triflow.cdfs import mixture
from triflow.columns.laws import LIMITS
from triflow.conditioners import Section
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers


def applies(
    coordinates: Coordinates, layers: Layers, columns: Tensor, section: Section | None = None
) -> bool:
    """Whether the kernel can take ``(..., n)`` through the flow, or as far as a section's end."""
    section = section or coordinates.wiring.sections[-1]
    types = coordinates.types[: coordinates.context + section.stop]
    usual = (
        section.dense and type(layers.cdf) is mixture.Mixture and all(own.fitted for own in types)
    )
    return (
        usual
        and native.available(layers.networks, columns)
        and layers.networks.biases[-1].shape[1] == 2 + layers.cdf.size
    )


def run(
    coordinates: Coordinates, layers: Layers, context: Tensor, mode: str, *values: Tensor
) -> Tensor:
    """``native.run_flow``, in the dtype of the contexts."""
    bounded, inputs = coordinates.of_context(context)
    count = len(bounded) + len(values[0])
    splines = torch.stack(coordinates.margins.stretch.splines(coordinates.order, torch.float64))
    regression, stretches = coordinates.regression[:count, :count], splines.permute(3, 2, 0, 1)
    fixed = LIMITS.tensor(), regression, coordinates.spread, stretches, bounded
    return native.run_flow(
        layers.networks, coordinates.wiring.starts[1], mode, fixed, inputs, *values
    ).to(context.dtype)


def score(coordinates: Coordinates, layers: Layers, x: Tensor, context: Tensor) -> Tensor:
    """The conditional log densities ``(stages, n)`` of leading columns."""
    levels, log_slopes, _ = coordinates.levels(x, context)
    own = slice(coordinates.context, len(levels))
    densities = run(coordinates, layers, context, "score", levels[own])
    return densities + log_slopes - coordinates.spread[own, None].to(x.dtype).log()
