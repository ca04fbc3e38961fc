"""The sweep over the columns in torch's operations, which define its result.

``sweep.py`` states a ``Draft``, and ``complete`` fills it in stage by stage, running each network
once. One step serves drawing, inverting and scoring, for every type of column. ``fused.py`` gives
the same result faster, where the kernels apply. A *cell* is one column's entry in one row.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triflow import modes
from triflow.cdfs.functions import Noise
from triflow.columns.laws import Invertible
from triflow.columns.protocol import State
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers

_STAGES_AT_ONCE = 32  # This bounds the memory that the networks' units take.


class Draft(NamedTuple):
    """Rows to complete, in as many leading stages as ``inverted`` has entries.

    Attributes:
        context: ``(n, c)``. Its dtype is that of the sweep.
        noise: ``(stages, n)``.
        inverted: Whether each stage takes the quantile at the noise's log-odds. The others draw in
            their family's own way, which is faster.
        values: ``(d, n)``, in the data's order: the fixed cells' values, after ``Margins``.
        states: ``(d, n)``, as int8: the ``State`` of each cell. By default all are free.
    """

    context: Tensor
    noise: Noise
    inverted: Sequence[bool]
    values: Tensor | None = None
    states: Tensor | None = None


class Completed(NamedTuple):
    """Completed rows. Their values have yet to go back through ``Margins``.

    Attributes:
        values: ``(d, n)``, in the data's order.
        log_probs: ``(d, n)``: the log-probability of what each state scores, given earlier cells.
            It may be None if the draft had no states.
        lines: ``(stages, n)``: where each draw fell on its column's line, or NaN if off it.
            It may be None unless all stages were inverted.
    """

    values: Tensor
    log_probs: Any
    lines: Any


def complete(coordinates: Coordinates, layers: Layers, draft: Draft) -> Completed:
    """Draw the free cells of a draft, and score what is known of the others."""
    rows = _Rows(coordinates, layers, draft)
    for stages in _batches(coordinates, draft.inverted):
        rows.step(stages)
    return Completed(rows.values, rows.log_probs, rows.lines[: len(draft.inverted)])


class _Rows:
    """Partly completed rows: their cells so far, and those cells' bounded levels and features."""

    def __init__(self, coordinates: Coordinates, layers: Layers, draft: Draft) -> None:
        self.coordinates = coordinates
        self.layers = layers
        self.draft = draft
        wiring, context = coordinates.wiring, draft.context
        count = context.shape[0]  # Unlike ``len``, this stays symbolic under ``torch.export``.
        blank = context.new_zeros(wiring.stages, count)
        self.values = (blank if draft.values is None else draft.values.to(blank)).clone()
        self.log_probs = blank.clone()
        self.lines = blank
        bounded, inputs = coordinates.of_context(context)
        self.bounded = torch.cat([bounded, blank])
        # A sparse network reads unused inputs with a weight of zero, so they must not be NaN.
        allocate = context.new_empty if wiring.dense else context.new_zeros
        self.inputs = allocate(wiring.starts[-1], count, dtype=layers.dtype)
        self.inputs = _written(self.inputs, slice(0, len(inputs)), inputs)

    def step(self, stages: slice) -> None:
        """Complete these stages, which are of one type and do not depend on each other."""
        coordinates, wiring = self.coordinates, self.coordinates.wiring
        column = coordinates.columns[stages.start]
        places = slice(wiring.context + stages.start, wiring.context + stages.stop, stages.step)

        # The earlier columns give each row its law.
        slots = places.start if wiring.dense else wiring.slots
        prediction = coordinates.predict_places(places, self.bounded, slots)
        prefix = coordinates.prefix(
            stages, prediction, self.inputs, column.restriction(self.values)
        )
        outputs = self.layers.networks.forward_some(stages, self.inputs)
        indices = range(wiring.stages)[stages]
        laws = self.layers.laws_of_one_kind(outputs, indices, column.anchors(prefix))

        if self.draft.states is None:
            values, lines = column.values_at(self._draw(stages, laws), prefix)
            positions = column.locate(values, prefix.restriction)
        else:
            states = self.draft.states[prefix.columns]
            fixed = states == State.FIXED.value
            present_laws, log_present = laws.given_present(states == State.PRESENT.value)
            drawn, lines = column.values_at(self._draw(stages, present_laws), prefix)
            values = self.values[prefix.columns].where(fixed, drawn)
            positions = column.locate(values, prefix.restriction)
            points, log_sizes = column.points(positions, prefix)
            log_probs = laws.log_density(points) + log_sizes
            scored = fixed | (states == State.SCORED.value)
            log_probs = log_probs.where(scored, log_present)
            self.log_probs = _written(self.log_probs, prefix.columns, log_probs)
        self.values = _written(self.values, prefix.columns, values)
        self.lines = _written(self.lines, stages, lines)

        # Store the new cells' features for later layers. The last stage has no later layer.
        if stages.start < wiring.stages - 1:
            bounded = column.bounded(positions.level)
            self.bounded = _written(self.bounded, places, bounded)
            errors = positions.level - prediction
            features = coordinates.features(places, positions.values, bounded, errors, self.values)
            for start, block in zip(wiring.starts[places], features, strict=True):
                self.inputs = _written(self.inputs, slice(start, start + len(block)), block)

    def _draw(self, stages: slice, laws: Invertible) -> Tensor:
        picks, log_odds, generator = self.draft.noise
        if self.draft.inverted[stages.start]:
            return laws.quantile(log_odds[stages])
        return laws.sample(Noise(picks[stages], log_odds[stages], generator))


def _written(table: Tensor, rows: slice | Tensor, values: Tensor) -> Tensor:
    """Give the table with these values in these rows. It is changed in place where that is allowed.

    ``vmap`` does not allow it, since the values may have a batch axis that the table lacks.
    """
    values = values.to(table.dtype)
    if not modes.is_transformed():
        table[rows] = values
        return table
    indices = torch.arange(len(table), device=table.device)[rows]
    return table.index_put((indices,), values)


def _batches(coordinates: Coordinates, inverted: Sequence[bool]) -> Iterator[slice]:
    """Give the leading stages in batches that can take one step together, parents first."""
    for generation in coordinates.generations:
        alike: dict[object, list[int]] = {}
        for stage in generation:
            if stage < len(inverted):
                key = coordinates.columns[stage].batch_key, inverted[stage]
                alike.setdefault(key, []).append(stage)
        for stages in alike.values():
            yield from _evenly_spaced(stages)


def _evenly_spaced(stages: list[int]) -> Iterator[slice]:
    """Cut ascending stages into slices, since slicing the networks' weights copies nothing.

    Examples:
        >>> list(_evenly_spaced([0, 2, 4, 5, 6]))
        [slice(0, 5, 2), slice(5, 7, 1)]
    """
    while stages:
        first = stages[0]
        step = stages[1] - first if len(stages) > 1 else 1
        most = min(len(stages), _STAGES_AT_ONCE)
        count = 1
        while count < most and stages[count] == first + count * step:
            count += 1
        yield slice(first, stages[count - 1] + 1, step)
        stages = stages[count:]
