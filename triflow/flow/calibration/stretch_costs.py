"""Measure how much log-likelihood real rows lose to the stretch of each tail.

Where the loss is too large, ``matching.py`` moves the start of that stretch beyond the rows.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triflow.flow.chunks import scoring_chunk
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.rows import RowSource


def stretch_costs(
    coordinates: Coordinates, layers: Layers, sources: Sequence[RowSource]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nats that the rows lose to each tail's stretch, and the rows' outermost level.

    Both are ``(d, 2)``, for the mirrored lower tail and the upper one. Only the few rows beyond a
    first knot are scored, as the others lose nothing.
    """
    unstretched = copy.deepcopy(coordinates)
    unstretched.margins.stretch.release()
    stages = coordinates.wiring.stages
    first_knots = coordinates.margins.stretch.knots[0].T[coordinates.order, :, None]
    costs, outermost = coordinates.spread.new_zeros(2, stages, 2)

    for source in sources:
        # The weights are scaled to add up to the effective number of rows.
        all_weights = source.row_weights
        scale = 1.0 if all_weights is None else source.effective_count / float(all_weights.sum())
        for piece in source.pieces():
            x, context, weights = (field.to(costs) for field in source[piece])
            levels = unstretched.levels(x, context).levels[coordinates.context :].nan_to_num(0)
            mirrored = torch.stack([-levels, levels], 1)
            outermost = outermost.maximum(mirrored.amax(2))
            is_beyond = mirrored > first_knots
            moved_rows = is_beyond.any(0).any(0).nonzero()[:, 0]
            if not len(moved_rows):
                continue
            for rows in moved_rows.split(scoring_chunk(layers, stages)):
                before = _log_probs(unstretched, layers, x[rows], context[rows])
                after = _log_probs(coordinates, layers, x[rows], context[rows])
                losses = (before - after).nan_to_num(0) * weights[rows] * scale
                costs += losses[:, None].where(is_beyond[..., rows], 0).sum(2)
    results = coordinates.in_data_order(torch.stack([costs, outermost], 2)).cpu().double().numpy()
    return results[..., 0], results[..., 1]


def _log_probs(coordinates: Coordinates, layers: Layers, x: Tensor, context: Tensor) -> Tensor:
    """Return each stage's conditional log-probability ``(stages, n)`` of the rows."""
    encoded = coordinates(x, context)
    return layers(encoded.inputs, encoded.anchors).log_density(encoded.points) + encoded.log_sizes
