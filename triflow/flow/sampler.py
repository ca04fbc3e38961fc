"""Build rows one column after another, running each layer's network once."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from triflow.cdfs.functions import logistic_noise, uniform_noise
from triflow.cdfs.mixture import FAR_TAIL
from triflow.columns import Mixed
from triflow.columns.laws import Conditionals
from triflow.columns.outcomes import BODY, Outcomes
from triflow.flow import fused
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers

# (some stages, their laws) -> the points that the rows take
Choice = Callable[[list[int], Conditionals], Tensor]

_STAGES_AT_ONCE = 32


class Known(NamedTuple):
    """What is known of each row. Tensors are ``(n, d)``.

    Attributes:
        values: The values where ``fixed`` is set, among which NaN means missing.
        present: Where a value is known not to be missing.
        allowed: For some columns of categories, the codes ``(n, codes + 1)`` that a row may have.
            The last stands for missing.
    """

    values: Tensor
    fixed: Tensor
    present: Tensor
    allowed: dict[int, Tensor]

    def take(self, rows: Tensor, device: torch.device) -> "Known":
        values, fixed, present = (part[rows].to(device) for part in self[:3])
        return Known(
            values, fixed, present, {k: own[rows].to(device) for k, own in self.allowed.items()}
        )


class Draft:
    """Rows in the making, for contexts ``(n, c)`` whose dtype they take.

    Attributes:
        levels: ``(stages, n)``. A mixed column has the body's draw, or NaN for another outcome.
        log_weights: The log-probability of what is known, given the draws before it.
    """

    def __init__(
        self, coordinates: Coordinates, layers: Layers, context: Tensor, known: Known | None = None
    ) -> None:
        self.coordinates, self.layers, self.known = coordinates, layers, known
        wiring, (bounded, inputs) = coordinates.wiring, coordinates.of_context(context)
        self.levels = context.new_zeros(wiring.stages, len(context))
        self.bounded = torch.cat([bounded, self.levels])
        self.inputs = context.new_empty(wiring.starts[-1], len(context), dtype=layers.dtype)
        self.inputs[: len(inputs)] = inputs
        if not wiring.dense:  # the weights of unused inputs are zero, and must not meet a NaN
            self.inputs[len(inputs) :] = 0
        self.values = torch.zeros_like(self.levels) if coordinates.mixed else self.levels[:0]
        self.log_weights = context.new_zeros(len(context))
        if known:
            self.known_levels = coordinates.margins(known.values.T.nan_to_num(0))[0]

    def complete(self, choose: Choice, last: float = math.inf) -> "Draft":
        """Draw all stages, or those up to the last."""
        for stages in _batches(self.coordinates):
            if stages[0] <= last:
                self._add(stages, choose)
        return self

    def rows(self) -> Tensor:
        """``(n, d)``."""
        x = self.coordinates.restore(
            self.levels.nan_to_num(0) if self.coordinates.mixed else self.levels
        )
        for own in self.coordinates.mixed.values():
            x[own.column] = self.values[own.column]
        return self.known.values.where(self.known.fixed, x.T) if self.known else x.T

    def _add(self, stages: list[int], choose: Choice) -> None:
        coordinates, wiring = self.coordinates, self.coordinates.wiring
        places = [wiring.context + stage for stage in stages]
        own, spread = coordinates.types[places[0]], coordinates.spread[places, None]
        slots = places[0] if wiring.dense else wiring.slots
        prediction = coordinates.predict_some(places, self.bounded, slots)
        if isinstance(own, Mixed):
            level = self._draw_mixed(stages, own, prediction, choose)
        else:
            self.levels[stages] = level = self._draw_smooth(stages, prediction, spread, choose)
        if stages != [wiring.stages - 1]:
            self.bounded[places] = bounded = own.bounded(level)
            features = own.describe(
                bounded, (level - prediction) / spread, coordinates.frequencies, self.values
            )
            for place, block in zip(places, features, strict=True):
                self.inputs[wiring.starts[place] : wiring.starts[place + 1]] = block

    def _draw_smooth(
        self, stages: list[int], prediction: Tensor, spread: Tensor, choose: Choice
    ) -> Tensor:
        laws = self.layers.forward_some(stages, self.inputs, prediction[..., None][..., :0])
        columns, stretch = self.coordinates.order[stages], self.coordinates.margins.stretch

        def drawn() -> Tensor:
            return stretch.inverse(prediction + spread * choose(stages, laws)[..., 0], columns)

        if not self.known or not (fixed := self.known.fixed.T[columns]).any():
            return drawn()
        level = self.known_levels[columns]
        residual = (stretch(level, columns)[0] - prediction) / spread
        self.log_weights += laws.log_density(residual[..., None]).where(fixed, 0).sum(0)
        return level if fixed.all() else level.where(fixed, drawn())

    def _draw_mixed(
        self, stages: list[int], own: Mixed, prediction: Tensor, choose: Choice
    ) -> Tensor:
        margins, known, column = self.coordinates.margins, self.known, own.column
        forced, value = own.forced(self.values)
        anchors = self.coordinates.anchor(stages[0], self.inputs, prediction[0], ~forced)[None]
        laws = drawn = cast(Outcomes, self.layers.forward_some(stages, self.inputs, anchors))
        if known and (present := known.present[:, column]).any():
            drawn, log_chance = laws.given_present(present[None])
            self.log_weights += (
                (~value.isnan()).log().where(forced, log_chance[0]).where(present, 0)
            )
        points = choose(stages, drawn)
        outcomes, z = points[0, :, 3].to(value), points[..., 0].to(value)
        z = margins.stretch.inverse(z, self.coordinates.order[stages])[0]
        self.levels[stages[0]] = z.where((outcomes == BODY) & ~forced, math.nan)
        x = value.where(forced, own.decode(outcomes, z))
        if not known:
            self.values[column] = x
            return own.bounded(own.encode(x)[1].level)[None]
        self.values[column] = known.values[:, column].where(known.fixed[:, column], x)
        level, log_size, points, _ = margins.cells(own, self.values)
        if (fixed := known.fixed[:, column]).any():
            self.log_weights += (laws.log_density(points[None])[0] + log_size).where(fixed, 0)
        if column in known.allowed:
            codes = self.values[column].nan_to_num(known.allowed[column].shape[1] - 1).long()
            self.log_weights += known.allowed[column].gather(1, codes[:, None])[:, 0].log()
        return level[None]


def invert(
    coordinates: Coordinates,
    layers: Layers,
    context: Tensor,
    log_odds: Tensor,
    as_levels: bool = False,
) -> Tensor:
    """The rows whose conditional CDFs have these log-odds ``(stages, n)``; or their levels."""
    if fused.applies(coordinates, layers, log_odds) and log_odds.abs().max() <= -FAR_TAIL:
        levels = fused.run(coordinates, layers, context, "invert", log_odds)
        return levels if as_levels else coordinates.restore(levels).T
    draft = Draft(coordinates, layers, context)
    draft.complete(lambda stages, laws: laws.quantile(log_odds[stages]))
    return draft.levels if as_levels else draft.rows()


def draw(
    coordinates: Coordinates, layers: Layers, context: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Random rows, with gradients if those are on."""
    noise = (coordinates.wiring.stages, len(context)), layers.networks.biases[0], generator
    if torch.is_grad_enabled():
        return invert(coordinates, layers, context, logistic_noise(*noise))
    if fused.applies(coordinates, layers, context.T):
        both = logistic_noise(*noise), uniform_noise(*noise)
        return coordinates.restore(fused.run(coordinates, layers, context, "draw", *both)).T
    return (
        Draft(coordinates, layers, context).complete(lambda _, laws: laws.sample(generator)).rows()
    )


def _batches(coordinates: Coordinates) -> Iterator[list[int]]:
    """Stages of one kind that do not depend on each other."""

    def kind(stage: int) -> str:
        own = coordinates.types[coordinates.context + stage]
        return str(stage) if own.stepped else type(own).__name__

    for wave in coordinates.wiring.waves():
        for _, run in itertools.groupby(sorted(wave, key=kind), kind):
            stages = list(run)
            for start in range(0, len(stages), _STAGES_AT_ONCE):
                yield stages[start : start + _STAGES_AT_ONCE]
