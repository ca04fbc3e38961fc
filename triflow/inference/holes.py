"""Which holes are to stay, the best single value for the others, and which cell is at fault."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from triflow.columns import Angle, ColumnType, Mixed
from triflow.inference.conditioning import Conditions
from triflow.inference.known import Known
from triflow.inference.particles import ROUGH

_DRAWS, _ROWS_AT_ONCE = 128, 1024
_OFTEN_MISSING, _NEXT_TO_NEVER = 0.05, 0.02  # shares of the rows
_ABSURD = -60.0  # the broad log density of a value that its column cannot have


def best_rows(conditions: Conditions, wholes: Sequence[Sequence[int]] = ()) -> Tensor:
    """Rows whose free cells are their means, or their likeliest categories.

    Where those would break a rule, the columns that have rules take the values of the draw that is
    nearest to them. So do ``wholes``: the groups of columns that are parts of one value.
    """
    types, demand = conditions.types, replace(ROUGH, attempts=4)
    parted, pieces = [column for whole in wholes for column in whole], []
    for rows in torch.arange(len(conditions)).split(_ROWS_AT_ONCE):
        known = conditions.known.take(rows)
        draws = conditions.draw(rows.repeat(_DRAWS), demand).cpu().unflatten(0, (_DRAWS, -1))
        best = torch.stack([_centre(own, draws[..., c]) for c, own in enumerate(types)], 1)
        best = known.values.where(known.fixed, best)
        if columns := sorted({*conditions.tied, *parted}):
            whole = replace(Known.of(best), fixed=torch.ones_like(known.fixed))
            broken = conditions.changed(whole, rows).log_marginals() == -math.inf
            broken |= ~known.fixed[:, parted].all(1)
            gaps = sum(_gaps(types[c], draws[..., c], best[:, c]) for c in columns)
            nearest = draws.take_along_dim(torch.as_tensor(gaps).argmin(0)[None, :, None], 0)[0]
            best[:, columns] = nearest.where(broken[:, None], best)[:, columns]
        pieces.append(best.masked_fill(draws.isnan().all(2).all(0)[:, None], math.nan))
    return torch.cat(pieces)


def structural_holes(conditions: Conditions) -> Tensor:
    """The holes ``(n, d)`` where rows with the same other cells next to never have a value."""
    shares = torch.tensor([own.missing_share for own in conditions.types])
    holes = conditions.known.present & (shares >= _OFTEN_MISSING)
    rare = ((1 - shares) / 20).clamp(max=_NEXT_TO_NEVER)
    if not holes.any():
        return holes
    first, kinds = conditions.known.kinds(conditions.contexts)
    for rows in first[holes[first].any(1)].split(_ROWS_AT_ONCE):
        known = conditions.known.take(rows)
        open_minded = conditions.changed(replace(known, present=known.present & ~holes[rows]), rows)
        draws = open_minded.draw(
            torch.arange(len(rows)).repeat(2 * _DRAWS), replace(ROUGH, each=0.2)
        )
        holes[rows] &= (~draws.isnan()).cpu().unflatten(0, (2 * _DRAWS, -1)).float().mean(0) < rare
    return holes[first[kinds]]


def fault_log_weights(conditions: Conditions, x: Tensor) -> Tensor:
    """``(n, d)``: the log density that each cell of ``x`` would have as a stray value."""
    rows = torch.arange(len(x)).repeat(math.ceil(256 / len(x)))[: max(len(x), 256)]
    nothing = Known.of(torch.full((len(rows), x.shape[1]), math.nan, dtype=x.dtype))
    typical = conditions.changed(nothing, rows).draw(torch.arange(len(rows)))
    margins = conditions.coordinates.margins
    broad = margins.broad_log_densities(x.T.double(), typical.T.cpu().double()).T
    return broad.nan_to_num(_ABSURD, None, _ABSURD)


def fault_shares(log_weights: Tensor, impossible: Tensor) -> Tensor:
    """Each row's weights as shares. Where no one cell explains a row, the impossible ones share."""
    explained = log_weights.amax(-1, keepdim=True) > -math.inf
    return log_weights.where(explained, impossible.log()).softmax(-1)


def _centre(own: ColumnType, draws: Tensor) -> Tensor:
    if isinstance(own, Angle):
        angles = own.support.to_line(draws)[0]
        return own.from_line(angles.sin().mean(0).atan2(angles.cos().mean(0)))
    if isinstance(own, Mixed) and (own.categories or not own.segments):
        return draws.nan_to_num(math.inf).mode(0).values.nan_to_num(posinf=math.nan)
    # One draw from a heavy tail must not carry the mean away.
    ordered = draws.sort(0).values
    mean = draws.minimum(ordered[-2].nan_to_num(math.inf)).maximum(ordered[1]).nanmean(0)
    if not isinstance(own, Mixed) or not own.segments:
        return mean
    if not own.is_derived:
        mean = own.segments.rounded(mean)
        draws = torch.stack(own.segments.snap(mean, mean))
    nearest = draws.gather(0, (draws - mean).abs().nan_to_num(math.inf).argmin(0)[None])[0]
    return nearest.where(~ordered[len(ordered) // 2].isnan(), math.nan)


def _gaps(own: ColumnType, draws: Tensor, centre: Tensor) -> Tensor:
    """Squared distances, in the draws' own spread."""
    gaps = (draws - centre).square()
    if isinstance(own, Mixed) and own.categories:
        gaps = 4 * gaps.sign()
    else:
        gaps = gaps / gaps.nanmean(0).clamp(min=1e-300)
    return gaps.nan_to_num(0) + 4 * (draws.isnan() != centre.isnan())
