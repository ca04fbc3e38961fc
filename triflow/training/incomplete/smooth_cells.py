"""Draw the holes and the noisy values of a flow's smooth columns from mixtures.

This puts a flow's rows into the form that ``deconvolution.py`` takes, and its draws back. The other
cells and the context count as exact, at the values that they have been given so far.
"""

import copy
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from triflow.flow import TriangularFlow
from triflow.observed import Readings
from triflow.rows import Rows
from triflow.training.incomplete.deconvolution import HOLE, deconvolved

# A row with a value beyond so many spreads is left out, as it would widen every component's prior.
_FARTHEST = 30.0


def smooth_cells(flow: TriangularFlow, readings: Readings) -> Tensor:
    """Mark the cells ``(n, d)`` that a mixture can draw."""
    is_smooth = torch.tensor([column.has_density and column.regressed for column in flow.types])
    is_noisy = (readings.noise > 0) & (readings.low == readings.high)
    return (is_noisy | readings.is_hole) & is_smooth


@torch.no_grad()
def mixture_draws(
    flow: TriangularFlow, rows: Rows, readings: Readings, copies: int, generator: torch.Generator
) -> Tensor | None:
    """Give draws ``(copies, n, d)`` of the smooth cells, or None if mixtures would not help.

    All other cells are NaN, and so is a draw outside its support. The flow lends only its margins.
    """
    coordinates = copy.deepcopy(flow.coordinates).cpu().double()
    x, cells = rows.x.double(), smooth_cells(flow, readings)
    is_hole, is_noisy = cells & readings.is_hole, cells & ~readings.is_hole
    levels = coordinates.levels(x, rows.context).levels.nan_to_num(0)
    context, by_stage = levels.tensor_split([flow.context])
    x = x.where(~x.isnan(), x.nanmedian(0).values).nan_to_num(0)  # Some cells have no value.

    # An error is normal in the data's own units, so a noisy column is only moved and scaled.
    # So is a category's code, as it has no level.
    is_listed = torch.tensor([column.listed_values() is not None for column in flow.types])
    is_unbent, centres = is_noisy.any(0) | is_listed, x.median(0).values
    spreads = (x - centres).abs().median(0).values.maximum(readings.noise.median(0).values)
    spreads = spreads.where(spreads > 0, x.std(0).clamp(min=torch.finfo(x.dtype).tiny))
    unbent = (readings.low.where(is_noisy, x) - centres) / spreads
    values = unbent.where(is_unbent, coordinates.in_data_order(by_stage).T)
    variances = (readings.noise / spreads).square().where(is_noisy, 0).clamp(max=HOLE)
    values = torch.cat([values, context.T], 1)
    variances = pad(variances.masked_fill(is_hole, HOLE), [0, flow.context])

    is_near = (values.abs() < _FARTHEST).all(1)
    if 2 * is_near.sum() < len(x):
        return None
    near = deconvolved(
        values[is_near], variances[is_near], rows.weights[is_near], copies, generator
    )
    if near is None:
        return None

    draws = x.new_full((copies, *x.shape), math.nan)
    for copy_of_rows, drawn in zip(draws, near[..., : flow.features], strict=True):
        bent_back = coordinates.margins.inverse(drawn.T).T
        copy_of_rows[is_near] = (centres + spreads * drawn).where(is_unbent, bent_back)
    by_column = zip(flow.types, draws.unbind(-1), strict=True)
    is_possible = torch.stack([column.is_possible(values) for column, values in by_column], -1)
    return draws.where(cells & is_possible, math.nan)
