"""Match a trained flow's tails to the estimated ones, by setting its ``Stretch``."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.cdfs.functions import logistic_log_density, logistic_noise, uniform_noise
from triflow.columns.stretch import KNOTS, Stretch
from triflow.flow import sampler
from triflow.flow.calibration.stretch_costs import stretch_costs
from triflow.flow.chunks import sampling_chunk
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.rows import Rows, RowSource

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
_SHORTEST_ONSET = 0.1  # levels; an estimate that misses a lump in the tail can be far too steep
# Nats over all rows. If the stretched law is right, Markov's inequality leaves this a chance of 5%.
_COST_BY_CHANCE = math.log(20)


class _Tail(NamedTuple):
    """A column's lower (0) or upper side, with mirrored levels for each of its ``chances``.

    The ``images`` are the layer's quantiles, and the ``targets`` are where they should be. The
    ``onset`` is the length over which the estimated tail first falls by a factor of e.
    """

    side: int
    column: int
    chances: Tensor
    images: Tensor
    targets: Tensor
    onset: float


@torch.no_grad()
def match_tails(
    coordinates: Coordinates,
    layers: Layers,
    stages: Sequence[int],
    sample: Rows,
    effort: float,
    sources: Sequence[RowSource] = (),
) -> None:
    """Set these stages' tails from at most ``effort`` draws, with the contexts of the ``sample``.

    A stretch that costs the real rows of the ``sources`` more than chance would begins beyond them.
    """
    stretch, columns = coordinates.margins.stretch, coordinates.order[list(stages)]
    if not stretch.chances[..., columns].any():
        return
    width = coordinates.wiring.stages
    count = int(max(min(effort, _MOST_DRAWS, _MOST_VALUES / width), _FEWEST_DRAWS))
    generator = torch.Generator().manual_seed(_SEED)
    # A column's tails depend on those of its parents, so short rounds come first.
    for size in (count // 4, count // 4, count):
        tails = [*_measure_tails(coordinates, layers, stages, sample, size, generator)]
        for tail in tails:
            _match(stretch, tail, start=float(tail.images[0]))
    costs, outermost = stretch_costs(coordinates, layers, sources)
    for tail in tails:
        if costs[tail.side, tail.column] > _COST_BY_CHANCE:
            _match(stretch, tail, start=float(outermost[tail.side, tail.column]))


def _measure_tails(
    coordinates: Coordinates,
    layers: Layers,
    stages: Sequence[int],
    sample: Rows,
    count: int,
    generator: torch.Generator,
) -> Iterator[_Tail]:
    """The layers' far quantiles in ``count`` weighted draws, beside the estimated ones."""
    stretch, columns = coordinates.margins.stretch, coordinates.order[list(stages)]
    contexts = sample.context[torch.multinomial(sample.weights, count, True, generator=generator)]
    noise, weights = _widened_noise(coordinates.wiring.stages, count, generator)
    chunk, pieces = sampling_chunk(coordinates), []
    for piece in zip(contexts.split(chunk), noise.split(chunk, 1), strict=True):
        context, log_odds = (part.to(coordinates.spread) for part in piece)
        levels = sampler.invert(coordinates, layers, context, log_odds).lines
        pieces.append(stretch(levels[list(stages)], columns)[0].float().cpu())
    for stage, column, draws in zip(stages, columns.tolist(), torch.cat(pieces, 1), strict=True):
        known = ~(draws.isnan() | torch.isin(draws, layers.places[stage].float().cpu()))
        tight = bool(coordinates.spread[coordinates.context + stage] < _TIGHT)
        for side, sign in enumerate((-1, 1)):
            chances, least, most = (
                part[:, side, column].cpu().double()
                for part in (stretch.chances, stretch.least, stretch.most)
            )
            if chances[0] and known.sum() >= 10 * _SLOPE_RANKS:
                images = _upper_quantiles(sign * draws[known], weights[known], chances)
                images = _cautious(images, chances)
                targets = _targets(images, least, most, bool(coordinates.context), tight)
                onset = float((most[1] - most[0]) / (chances[0] / chances[1]).log())
                yield _Tail(side, column, chances, images, targets, max(onset, _SHORTEST_ONSET))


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


def _targets(images: Tensor, least: Tensor, most: Tensor, conditional: bool, tight: bool) -> Tensor:
    """Where the layer's quantiles should go, given the band of the estimated ones."""
    # A column that its parents all but fix has their tails. A stretch would break the relation, so
    # it gets one only if it is far too heavy, and then a knot's worth of room.
    if tight and (images < most + _HARMLESS).all():
        return images
    most = torch.cat([most[1:], 2 * most[-1:] - most[-2:-1]]) if tight else most
    # The training contexts do not reach as far as new ones will, so a conditional flow's draws say
    # only where its tails are too heavy.
    return images.minimum(most) if conditional or tight else images.clamp(least, most)


def _match(stretch: Stretch, tail: _Tail, start: float) -> None:
    """Make a tail's stretch the identity up to ``start``, and then lead it to the targets."""
    if not start > 0:
        return
    beyond = tail.images > start
    first = tail.images.new_tensor([start])
    images, knots = (torch.cat([first, part[beyond]]) for part in (tail.images, tail.targets))
    # The layer scores a row at its image. So a tail is shortened gradually, at most to the
    # logarithm of what it was, and a row just beyond the start keeps nearly its density.
    knots = knots.maximum(start + tail.onset * ((images - start) / tail.onset).log1p())
    # Where the images are unsure, a steep stretch would throw a stray draw absurdly far.
    for far in (tail.chances[beyond] <= _TRUSTED_CHANCE).nonzero()[:, 0].tolist():
        reach = knots[far] + _STEEPEST * (images[far + 1] - images[far])
        knots[far + 1] = knots[far + 1].minimum(reach)
    knots = _ascending(knots, 0 * knots[1:])
    images = _ascending(images, _GENTLEST * knots.diff())
    spare = torch.arange(1, KNOTS - len(knots) + 1)  # those go on with a slope of 1
    for buffer, part in ((stretch.knots, knots), (stretch.images, images)):
        buffer[:, tail.side, tail.column] = torch.cat([part, part[-1] + spare]).to(buffer)


def _ascending(values: Tensor, steps: Tensor) -> Tensor:
    """With at least these steps between them, and apart in float32 too."""
    floor = torch.cat([steps.new_zeros(1), (steps + 1e-5 * (1 + values[1:].abs())).cumsum(0)])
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
