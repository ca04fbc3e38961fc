"""Build rows one column after another, running each layer's network once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from triflow.cdfs.functions import Noise, logistic_noise
from triflow.cdfs.mixture import FAR_TAIL
from triflow.columns import Mixed
from triflow.columns.laws import Conditionals
from triflow.columns.outcomes import BODY, Outcomes
from triflow.flow import fused
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers

_STAGES_AT_ONCE = 32


class Drawn(NamedTuple):
    """Rows whose tensors are ``(stages, n)``.

    Attributes:
        values: Levels, or a mixed column's values.
        lines: The same, but a mixed column has its body's draw, or NaN for another outcome.
        scores: The log-probability of what is known of each cell, given the cells before it.
    """

    values: Tensor
    lines: Tensor
    scores: Tensor | None


def complete(
    coordinates: Coordinates,
    layers: Layers,
    context: Tensor,
    noise: Noise,
    inverted: Sequence[bool],
    known: Any = None,
    scored: bool = False,
) -> Drawn:
    """Draw the free cells of as many leading stages as ``inverted`` has entries.

    An inverted stage takes the quantiles at the noise's log-odds, and the others draw faster. The
    result has the dtype of the contexts ``(n, c)``. If all are free, the draws can be ``scored``.
    """
    stages, states, fixed = len(inverted), None, None
    if known:
        order = coordinates.order[:stages]
        states = (known.present * fused.PRESENT).masked_fill(known.fixed, fused.FIXED).T[order]
        usable = known.values.T.where(coordinates.margins.stepped, known.values.T.nan_to_num(0))
        fixed = coordinates.margins(usable)[0][order]
    elif scored:
        fixed = context.new_zeros(stages, len(context))
        states = torch.full_like(fixed, fused.SCORED, dtype=torch.int8)
    if not fused.applies(layers, noise.log_odds, context) or (
        any(inverted) and noise.log_odds.numel() and noise.log_odds.abs().max() > -FAR_TAIL
    ):
        return Draft(coordinates, layers, context, noise, inverted, states, fixed).complete()
    if fixed is None:
        values = context.new_empty(stages, len(context), dtype=torch.float64)
    else:
        values = fixed.double().contiguous()
    lines = torch.empty_like(values) if coordinates.mixed else values
    scores = fused.complete(coordinates, layers, context, values, noise, inverted, states, lines)
    if coordinates.mixed:
        smooth = [stage for stage in range(stages) if stage not in coordinates.mixed]
        lines[smooth] = values[smooth]
        return Drawn(values.to(context.dtype), lines.to(context.dtype), scores)
    values = values.to(context.dtype)
    return Drawn(values, values, scores)


class Draft:
    """Rows in the making, by torch's operations. ``states`` tells which values are ``fixed``."""

    def __init__(
        self,
        coordinates: Coordinates,
        layers: Layers,
        context: Tensor,
        noise: Noise,
        inverted: Sequence[bool],
        states: Tensor | None,
        fixed: Tensor | None,
    ) -> None:
        self.coordinates, self.layers, self.noise = coordinates, layers, noise
        self.inverted, self.states, self.fixed = inverted, states, fixed
        wiring, (bounded, inputs) = coordinates.wiring, coordinates.of_context(context)
        self.lines = context.new_zeros(wiring.stages, len(context))
        self.bounded = torch.cat([bounded, self.lines])
        self.inputs = context.new_empty(wiring.starts[-1], len(context), dtype=layers.dtype)
        self.inputs[: len(inputs)] = inputs
        if not wiring.dense:  # the weights of unused inputs are zero, and must not meet a NaN
            self.inputs[len(inputs) :] = 0
        # Those of the mixed columns, in the data's order.
        self.values = torch.zeros_like(self.lines) if coordinates.mixed else self.lines[:0]
        self.scores = self.lines[:0] if states is None else torch.zeros_like(self.lines)

    def complete(self) -> Drawn:
        count = len(self.inverted)
        for stages in _batches(self.coordinates, self.inverted):
            self._add(stages)
        values = self.lines.clone() if self.coordinates.mixed else self.lines
        for stage, own in self.coordinates.mixed.items():
            values[stage] = self.values[own.column]
        scores = None if self.states is None else self.scores[:count]
        return Drawn(values[:count], self.lines[:count], scores)

    def _add(self, stages: slice) -> None:
        coordinates, wiring = self.coordinates, self.coordinates.wiring
        places = slice(wiring.context + stages.start, wiring.context + stages.stop, stages.step)
        own, spread = coordinates.types[places.start], coordinates.spread[places, None]
        slots = places.start if wiring.dense else wiring.slots
        prediction = coordinates.predict_some(places, self.bounded, slots)
        if isinstance(own, Mixed):
            level = self._draw_mixed(stages, own, prediction)
        else:
            self.lines[stages] = level = self._draw_smooth(stages, prediction, spread)
        if stages.start < wiring.stages - 1:
            self.bounded[places] = bounded = own.bounded(level)
            features = own.describe(
                bounded, (level - prediction) / spread, coordinates.frequencies, self.values
            )
            for start, block in zip(wiring.starts[places], features, strict=True):
                self.inputs[start : start + len(block)] = block

    def _choose(self, stages: slice, laws: Conditionals) -> Tensor:
        if self.inverted[stages.start]:
            return laws.quantile(self.noise.log_odds[stages])
        picks, log_odds, generator = self.noise
        return laws.sample(Noise(picks[stages], log_odds[stages], generator))

    def _draw_smooth(self, stages: slice, prediction: Tensor, spread: Tensor) -> Tensor:
        laws = self.layers.forward_some(stages, self.inputs, prediction[..., None][..., :0])
        columns, stretch = self.coordinates.order[stages], self.coordinates.margins.stretch
        drawn = stretch.inverse(prediction + spread * self._choose(stages, laws)[..., 0], columns)
        if self.states is None or self.fixed is None:
            return drawn
        values = self.fixed[stages].where(self.states[stages] == fused.FIXED, drawn)
        level, log_slope = stretch(values, columns)
        density = laws.log_density(((level - prediction) / spread)[..., None])
        scored = (self.states[stages] == fused.FIXED) | (self.states[stages] == fused.SCORED)
        self.scores[stages] = (density + log_slope - spread.log()).where(scored, 0)
        return values

    def _draw_mixed(self, stages: slice, own: Mixed, prediction: Tensor) -> Tensor:
        margins, stage = self.coordinates.margins, stages.start
        choice = own.choice(self.values) if own.relations else None
        terms = margins.terms(own, choice, self.values)
        anchors = self.coordinates.anchor(stage, self.inputs, prediction[0], terms)[None]
        laws = drawn = cast(Outcomes, self.layers.forward_some(stages, self.inputs, anchors))
        if self.states is not None:  # a hole that the relations force stays one
            present = self.states[stage] == fused.PRESENT
            present = present & choice.outcomes[BODY:].any(0) if choice else present
            drawn, log_chance = laws.given_present(present[None])
            self.scores[stage] = log_chance[0].where(present, 0)
        points = self._choose(stages, drawn)[0].to(self.values)
        x, self.lines[stage] = margins.decode(own, points, choice)
        self.values[own.column] = x
        if self.states is None or self.fixed is None:
            return own.bounded(own.encode(own.distance(self.values))[1].level)[None]
        fixed = self.states[stage] == fused.FIXED
        self.values[own.column] = self.fixed[stage].where(fixed, x)
        level, log_size, points, _ = margins.cells(own, self.values)
        scored = fixed | (self.states[stage] == fused.SCORED)
        self.scores[stage] += (laws.log_density(points[None])[0] + log_size).where(scored, 0)
        return level[None]


def invert(coordinates: Coordinates, layers: Layers, context: Tensor, log_odds: Tensor) -> Drawn:
    """The rows whose conditional CDFs have these log-odds ``(stages, n)``."""
    noise = Noise(log_odds, log_odds, None)  # nothing is picked
    return complete(coordinates, layers, context, noise, [True] * len(log_odds))


def draw(
    coordinates: Coordinates,
    layers: Layers,
    context: Tensor,
    generator: torch.Generator | None,
    scored: bool = False,
) -> Drawn:
    """Random rows, with gradients if those are on."""
    stages = coordinates.wiring.stages
    noise = (stages, len(context)), layers.networks.biases[0], generator
    if torch.is_grad_enabled():
        log_odds = logistic_noise(*noise)
        own = Noise(log_odds, log_odds, None)
    else:
        own = Noise.fresh(*noise)
    inverted = [torch.is_grad_enabled()] * stages
    return complete(coordinates, layers, context, own, inverted, scored=scored)


def _batches(coordinates: Coordinates, inverted: Sequence[bool]) -> Iterator[slice]:
    """Evenly spaced stages of one kind that do not depend on each other."""

    def kind(stage: int) -> tuple[str, bool]:
        own = coordinates.types[coordinates.context + stage]
        return str(stage) if own.stepped else type(own).__name__, inverted[stage]

    for wave in coordinates.wiring.waves():
        wave = [stage for stage in wave if stage < len(inverted)]
        for _, run in itertools.groupby(sorted(wave, key=kind), kind):
            batch = range(0)
            for stage in run:
                step = stage - batch[-1] if batch else 1
                if len(batch) == _STAGES_AT_ONCE or (len(batch) > 1 and step != batch.step):
                    yield slice(batch.start, batch.stop, batch.step)
                    batch, step = range(0), 1
                batch = range(batch.start if batch else stage, stage + 1, step)
            yield slice(batch.start, batch.stop, batch.step)
