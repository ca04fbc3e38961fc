"""Send large batches through the native kernel, for flows of the usual kind."""

from torch import Tensor

from triflow import native
from triflow.cdfs import mixture
from triflow.conditioners import Section
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import LIMITS, Layers


def applies(
    coordinates: Coordinates, layers: Layers, columns: Tensor, section: Section | None = None
) -> bool:
    """Whether the kernel can take ``(..., n)`` through the flow, or as far as a section's end."""
    _, stop, _, dense = section or coordinates.wiring.sections[-1]
    usual = (
        dense and type(layers.cdf) is mixture.Mixture and min(layers.angles, default=stop) >= stop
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
    fixed = LIMITS.tensor(), coordinates.regression[:count, :count], coordinates.spread, bounded
    return native.run_flow(layers.networks, mode, fixed, inputs, *values).to(context.dtype)


def score(coordinates: Coordinates, layers: Layers, x: Tensor, context: Tensor) -> Tensor:
    """The conditional log densities ``(stages, n)`` of leading columns."""
    levels, log_slopes = coordinates.levels(x, context)
    own = slice(coordinates.context, len(levels))
    densities = run(coordinates, layers, context, "score", levels[own])
    return densities + log_slopes - coordinates.spread[own, None].to(x.dtype).log()
