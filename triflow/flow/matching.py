"""Match a trained flow's tails to the estimated ones, by setting its ``Stretch``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from triflow.columns.stretch import Stretch
from triflow.flow import sampler
from triflow.flow.chunks import sampling_chunk
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.rows import Rows

_DRAWS = (2**13, 2**20)
_MOST_VALUES = 2**23
# Beyond this rank among the draws, the tail is taken to be exponential, as the layers' own are.
_LAST_RANK, _SLOPE_RANKS = 10, 40
_SEED = 2**40  # unlike a user's, whose draws should not be those that set the tails
_TIGHT = 0.2  # the spread that a regression leaves
_GENTLEST = 0.02  # the least slope between two knots


@torch.no_grad()
def match_tails(
    coordinates: Coordinates, layers: Layers, stages: Sequence[int], rows: Rows, effort: int
) -> None:
    """Set these stages' tails from about ``effort`` draws, whose contexts come from the rows."""
    stretch, columns = coordinates.margins.stretch, coordinates.order[list(stages)]
    if not stretch.chances[..., columns].any():
        return
    # Mixed columns are slow to draw. Fewer than half the draws would blur their far quantiles.
    cost = 1 + len(coordinates.mixed) / coordinates.wiring.stages
    count = min(effort, _DRAWS[1], _MOST_VALUES // coordinates.wiring.stages)
    count = max(round(count / cost), _DRAWS[0])
    generator, chunk = torch.Generator().manual_seed(_SEED), sampling_chunk(coordinates)
    # A column's tails depend on those of its parents, so short rounds come first.
    for size in (count // 8, count // 8, count):
        contexts = rows.context[torch.multinomial(rows.weights, size, True, generator=generator)]
        pieces = []
        for piece in contexts.to(coordinates.spread).split(chunk):
            levels = sampler.draw(coordinates, layers, piece, generator, as_levels=True)
            pieces.append(stretch(levels[list(stages)], columns)[0].float().cpu())
        for stage, column, draws in zip(
            stages, columns.tolist(), torch.cat(pieces, 1), strict=True
        ):
            draws, spread = draws[~draws.isnan()], coordinates.spread[coordinates.context + stage]
            for side, sign in enumerate((-1, 1)):
                _match(
                    stretch,
                    side,
                    column,
                    sign * draws,
                    bool(coordinates.context),
                    bool(spread < _TIGHT),
                )


def _match(
    stretch: Stretch, side: int, column: int, draws: Tensor, conditional: bool, tight: bool
) -> None:
    """``draws`` are the layer's own, before the stretch is undone."""
    bounds = stretch.chances, stretch.least, stretch.most
    chances, least, most = (part[:, side, column].cpu().double() for part in bounds)
    if not chances[0] or len(draws) < 10 * _SLOPE_RANKS:
        return
    images = _upper_quantiles(draws, chances)
    # A column that its parents all but fix has their tails. A stretch would break the relation, so
    # it gets one only where it is far too heavy.
    most = torch.cat([most[1:], 2 * most[-1:] - most[-2:-1]]) if tight else most
    # The training contexts do not reach as far as new ones will, so a conditional flow's draws say
    # only where its tails are too heavy.
    knots = images.minimum(most) if conditional or tight else images.clamp(least, most)
    images[0] = knots[0] = images[0].minimum(most[0])
    if knots[0] > 0:
        knots = _ascending(knots, 0 * knots[1:])
        stretch.knots[:, side, column] = knots.to(stretch.knots)
        stretch.images[:, side, column] = _ascending(images, _GENTLEST * knots.diff()).to(
            stretch.knots
        )


def _ascending(values: Tensor, steps: Tensor) -> Tensor:
    """With at least these steps between them, and apart in float32 too."""
    floor = torch.cat([steps[:1] * 0, (steps + 1e-5 * (1 + values[1:].abs())).cumsum(0)])
    return (values - floor).cummax(0).values + floor


def _upper_quantiles(values: Tensor, chances: Tensor) -> Tensor:
    ranks = chances * len(values)
    top = values.topk(max(math.ceil(ranks[0]), _SLOPE_RANKS) + 1).values.double()
    slope = top[:_SLOPE_RANKS].mean() - top[_SLOPE_RANKS]
    return top[ranks.clamp(min=_LAST_RANK).long()] + slope * (_LAST_RANK / ranks).clamp(min=1).log()
