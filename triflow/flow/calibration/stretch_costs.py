"""What the stretch of each tail costs real rows."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from triflow.flow.chunks import scoring_chunk
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.rows import RowSource


def stretch_costs(
    coordinates: Coordinates, layers: Layers, sources: Sequence[RowSource]
) -> tuple[Tensor, Tensor]:
    """The log-likelihood that the rows lose to each tail's stretch, and their outermost level.

    Both are ``(2, d)``, for the mirrored lower tail and the upper one. Only the few rows beyond a
    first knot are scored, as the others lose nothing.
    """
    plain = copy.deepcopy(coordinates)
    plain.margins.stretch.release()
    like, stages = coordinates.spread, coordinates.wiring.stages
    starts = coordinates.margins.stretch.knots[0][:, coordinates.order, None]
    costs, outermost = like.new_zeros(2, 2, stages)
    for source in sources:
        weights = source.own_weights
        worth = 1.0 if weights is None else source.effective_count / float(weights.sum())
        for piece in source.pieces():
            x, context, weights = (part.to(like) for part in source[piece])
            levels = plain.levels(x, context).levels[coordinates.context :].nan_to_num(0)
            mirrored = torch.stack([-levels, levels])
            outermost = outermost.maximum(mirrored.amax(2))
            beyond = mirrored > starts
            moved = beyond.any(0).any(0).nonzero()[:, 0]
            for rows in moved.split(scoring_chunk(layers, stages)) if len(moved) else ():
                before, after = (
                    _log_densities(version, layers, x[rows], context[rows])
                    for version in (plain, coordinates)
                )
                losses = (before - after).nan_to_num(0) * weights[rows] * worth
                costs += losses.where(beyond[..., rows], 0).sum(2)
    costs = coordinates.in_data_order(costs.T).T
    outermost = coordinates.in_data_order(outermost.T).T
    return costs.cpu(), outermost.cpu()


def _log_densities(coordinates: Coordinates, layers: Layers, x: Tensor, context: Tensor) -> Tensor:
    encoded = coordinates(x, context)
    return layers(encoded.inputs, encoded.anchors).log_density(encoded.points) + encoded.log_sizes
