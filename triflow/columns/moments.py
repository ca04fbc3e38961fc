"""The mean and variance of one column's laws, for ``flow/column_law.py``.

A law has a *body*, which is smooth on the column's line of stretched levels, and it may have point
masses beside that. The body goes to ``moments_on_line``, and the point masses are added exactly.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from triflow.cdfs import Mixture
from triflow.cdfs.moments import RowCDF, moments_on_line
from triflow.chunks import map_rows
from triflow.columns.laws import Invertible, Smooth
from triflow.columns.margins import Margins
from triflow.columns.outcomes import BODY, FIRST_CATEGORY, Outcomes, Point, Truncated
from triflow.columns.protocol import ColumnType, Prefix

_POINTS_AT_ONCE = 4096  # The parameters of so many laws stay in the processor's cache.


def column_moments(
    laws: Invertible, column: ColumnType, prefix: Prefix, margins: Margins
) -> tuple[Tensor, Tensor]:
    """Give the means and the variances ``(n,)``, on the CPU, of laws ``(1, n)`` in float64.

    The laws must give no probability to a missing value.
    """
    device, index = prefix.prediction.device, int(prefix.columns)
    shared_prefix = _of_any_row(prefix)

    def value_of(levels: Tensor, outcomes: Tensor | int = BODY) -> Tensor:
        levels = levels.to(device)[None]
        point = Point(levels, levels, torch.zeros_like(levels), torch.zeros_like(levels) + outcomes)
        bent, _ = column.values_at(point.pack(), shared_prefix)
        return margins.inverse(bent, index)[0].cpu()

    body = _body_on_line(laws, prefix)
    medians = body.quantile(torch.zeros_like(prefix.prediction))[0, :, 0]
    cdf, centres = _row_cdf(body, device), value_of(medians)
    if isinstance(laws, Outcomes):
        shares = laws.log_shares[BODY:, 0].softmax(0).cpu()
        mean, variance = moments_on_line(cdf, value_of, centres, shares[0])
        levels = laws.spike_levels[FIRST_CATEGORY:, 0, 0].double()
        outcomes = torch.arange(FIRST_CATEGORY, len(laws.spike_levels), device=device)
        # A category has no level, and a spike is a value of the body.
        values = value_of(levels.nan_to_num(0), outcomes.where(levels.isnan(), BODY))
        means = torch.cat([mean[None], values[:, None].expand(-1, len(mean))])
        mean = (shares * means).sum(0)
        variance = shares[0] * variance + (shares * (means - mean).square()).sum(0)
    else:
        mean, variance = moments_on_line(cdf, value_of, centres)
    if prefix.restriction:
        mean = mean + prefix.restriction.base.cpu()
    return mean, variance


def _of_any_row(prefix: Prefix) -> Prefix:
    """Give a prefix in which a point is a stretched level, and a value has no base or limit."""
    zero = prefix.prediction.new_zeros(1, 1)
    restriction = prefix.restriction and prefix.restriction._replace(
        low=zero - math.inf, high=zero + math.inf, base=zero
    )
    return prefix._replace(prediction=zero, spread=zero + 1, restriction=restriction)


def _body_on_line(laws: Invertible, prefix: Prefix) -> Smooth | Truncated:
    """Give the laws of the stretched level. Without outcomes, ``laws`` are of its residual."""
    if isinstance(laws, Outcomes):
        assert laws.body
        return laws.body
    assert isinstance(laws, Smooth)
    location = prefix.prediction + prefix.spread * laws.location
    return replace(laws, location=location, log_scale=laws.log_scale + prefix.spread.log())


def _row_cdf(body: Smooth | Truncated, device: torch.device) -> RowCDF:
    """Give the function that evaluates the CDFs of any rows, a chunk at a time."""
    components = _components(body)

    def of_chunk(points: Tensor, rows: Tensor) -> Tensor:
        points, rows = points.to(device), rows[:, 0].to(device)
        if components is None:
            return _take(body, rows).log_odds(points[None])[0].sigmoid().cpu()
        # A probability needs no logs, which makes this several times as fast as the log-odds.
        weights, locations, rates = (field.index_select(0, rows) for field in components)
        return (points - locations).mul_(rates).sigmoid_().mul_(weights).sum(1).cpu()

    return lambda points, rows: map_rows(
        of_chunk, points.shape, (points[:, None], rows[:, None]), _POINTS_AT_ONCE
    )


def _components(body: Smooth | Truncated) -> list[Tensor] | None:
    """Give the weights, locations and inverse scales ``(n, components)``, if it is a mixture."""
    if not (isinstance(body, Smooth) and isinstance(body.cdf, Mixture)):
        return None
    logits, offsets, raw_scales = body.parameters[:, 0].chunk(3)
    locations = body.location + body.log_scale.exp() * offsets
    rates = (-body.cdf.log_scales(raw_scales) - body.log_scale).exp()
    return [field.T.contiguous() for field in (logits.softmax(0), locations, rates)]


def _take(body: Smooth | Truncated, rows: Tensor) -> Smooth | Truncated:
    """Give the laws of these rows, which may repeat."""
    if isinstance(body, Truncated):
        ends = (field[:, rows] for field in (body.lower, body.upper, body.width))
        return Truncated(_take_smooth(body.whole, rows), *ends)
    return _take_smooth(body, rows)


def _take_smooth(laws: Smooth, rows: Tensor) -> Smooth:
    fields = laws.location, laws.log_scale, laws.parameters
    return Smooth(laws.cdf, *(field[..., rows] for field in fields))
