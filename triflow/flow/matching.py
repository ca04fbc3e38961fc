"""Match a trained flow's tails to the estimated ones, by setting its ``Stretch``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triflow.cdfs.functions import logistic_log_density, logistic_noise, uniform_noise
from triflow.columns.stretch import Stretch
from triflow.flow import sampler
from triflow.flow.chunks import sampling_chunk
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.rows import Rows

_FEWEST_DRAWS, _MOST_DRAWS, _MOST_VALUES = 2**13, 2**17, 2**22
# Importance sampling reaches chances that millions of plain draws would not: in each row, the noise
# of one or two stages is this much wider.
_WIDENING = 5.0
_FARTHEST = 25.0  # log-odds, for a chance of 1e-11
# Beyond this rank among the draws, the tail is taken to be exponential, as the layers' own are.
_LAST_RANK, _SLOPE_RANKS = 10, 40
_TRUSTED_CHANCE = 3e-6  # the draws find a quantile well down to about here
_SEED = 2**40  # unlike a user's, whose draws should not be those that set the tails
_HARMLESS = 3.0  # levels beyond the last knot; less room would cost real outliers their density
_TIGHT = 0.2  # the spread that a regression leaves
_STEEPEST = 4.0  # levels for each unit of an image, beyond the trusted chance
_GENTLEST = 0.02  # the least slope between two knots


@torch.no_grad()
def match_tails(
    coordinates: Coordinates, layers: Layers, stages: Sequence[int], rows: Rows, effort: float
) -> None:
    """Set these stages' tails from at most ``effort`` draws, whose contexts come from the rows."""
    stretch, columns = coordinates.margins.stretch, coordinates.order[list(stages)]
    if not stretch.chances[..., columns].any():
        return
    width = coordinates.wiring.stages
    count = int(max(min(effort, _MOST_DRAWS, _MOST_VALUES / width), _FEWEST_DRAWS))
    generator, chunk = torch.Generator().manual_seed(_SEED), sampling_chunk(coordinates)
    # A column's tails depend on those of its parents, so short rounds come first.
    for size in (count // 4, count // 4, count):
        contexts = rows.context[torch.multinomial(rows.weights, size, True, generator=generator)]
        noise, weights = _widened_noise(width, size, generator)
        pieces = []
        for piece in zip(contexts.split(chunk), noise.split(chunk, 1), strict=True):
            context, log_odds = (part.to(coordinates.spread) for part in piece)
            levels = sampler.invert(coordinates, layers, context, log_odds).lines
            pieces.append(stretch(levels[list(stages)], columns)[0].float().cpu())
        for stage, column, draws in zip(
            stages, columns.tolist(), torch.cat(pieces, 1), strict=True
        ):
            known = ~(draws.isnan() | torch.isin(draws, layers.places[stage].float().cpu()))
            tight = bool(coordinates.spread[coordinates.context + stage] < _TIGHT)
            for side, sign in enumerate((-1, 1)):
                chances = stretch.chances[:, side, column].cpu().double()
                if chances[0] and known.sum() >= 10 * _SLOPE_RANKS:
                    images = _upper_quantiles(sign * draws[known], weights[known], chances)
                    images = _cautious(images, chances)
                    _match(stretch, side, column, images, bool(coordinates.context), tight)


def _widened_noise(stages: int, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Log-odds ``(stages, rows)``, and the rows' weights, under which those are logistic."""
    share, like = min(1.5 / stages, 0.4), torch.empty(0, device="cpu")
    noise = logistic_noise((stages, rows), like, generator)
    wide = uniform_noise((stages, rows), like, generator) < share
    noise = (noise * _WIDENING).where(wide, noise).clamp(-_FARTHEST, _FARTHEST)
    ratios = (logistic_log_density(noise / _WIDENING) - logistic_log_density(noise)).exp()
    return noise, (-(1 - share + share * ratios / _WIDENING).log().sum(0).double()).exp()


def _cautious(images: Tensor, chances: Tensor) -> Tensor:
    """Far out, the draws miss rare routes into a tail, so it is never taken to fall faster there.

    Otherwise several knots could share one image, and a draw just beyond it would pass them all.
    """
    steps = images.diff()[1:]  # the first may span a gap before a cluster
    steps = steps.where(chances[2:] > _TRUSTED_CHANCE, steps.cummax(0).values)
    return torch.cat([images[:2], images[1] + steps.cumsum(0)])


def _match(
    stretch: Stretch, side: int, column: int, images: Tensor, conditional: bool, tight: bool
) -> None:
    """``images`` are the layer's own quantiles, before the stretch is undone."""
    least, most = (part[:, side, column].cpu().double() for part in (stretch.least, stretch.most))
    # A column that its parents all but fix has their tails. A stretch would break the relation, so
    # it gets one only where it is far too heavy.
    most = torch.cat([most[1:], 2 * most[-1:] - most[-2:-1]]) if tight else most
    # The training contexts do not reach as far as new ones will, so a conditional flow's draws say
    # only where its tails are too heavy.
    knots = images.minimum(most) if conditional or tight else images.clamp(least, most)
    # Where the images are unsure, a steep stretch would throw a stray draw absurdly far.
    for far in (stretch.chances[:, side, column] <= _TRUSTED_CHANCE).nonzero()[:, 0].tolist():
        reach = knots[far - 1] + _STEEPEST * (images[far] - images[far - 1])
        knots[far] = knots[far].minimum(reach)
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


def _upper_quantiles(values: Tensor, weights: Tensor, chances: Tensor) -> Tensor:
    # Only the rows up to the first chance need sorting, and seldom are those more than an eighth.
    for count in (max(len(values) // 8, 2 * _SLOPE_RANKS), len(values)):
        top, order = values.topk(count)
        if weights[order].sum() > chances[0] * weights.sum():
            break
    values, depths = top.double(), -(weights[order].cumsum(0) / weights.sum()).log()
    slope = (values[_LAST_RANK] - values[_SLOPE_RANKS]) / (
        depths[_LAST_RANK] - depths[_SLOPE_RANKS]
    )
    ranks = torch.searchsorted(-depths, chances.log()).clamp(_LAST_RANK, len(values) - 1)
    found = values[ranks] + slope * (-chances.log() - depths[_LAST_RANK]).clamp(min=0)
    # Nothing holds back a draw far beyond the last knot, and one such can swamp a million others.
    found[-1] = found[-1].maximum(values[2] - _HARMLESS)
    return found
