"""The fixed triangular change of coordinates in front of the layers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from triflow import modes
from triflow.columns import ColumnType, Continuous, Margins, Mixed, Positions
from triflow.columns.laws import LOGITS
from triflow.conditioners import Wiring
from triflow.storage import upgrade_margins


class Encoded(NamedTuple):
    """Rows as the layers see them. The layers' order runs down the first axis.

    Attributes:
        inputs: ``(features, n)``, of the context and of every column.
        points: ``(stages, n, k)``, as the laws take them.
        anchors: As in ``Steps``; of width zero if no column is mixed.
        log_sizes: ``(stages, n)``: what turns a law's log density into the data's own units.
    """

    inputs: Tensor
    points: Tensor
    anchors: Tensor
    log_sizes: Tensor

    def of_stages(self, stages: Tensor | slice) -> "Encoded":
        return Encoded(self.inputs, *(part[stages] for part in self[1:]))


class Levels(NamedTuple):
    """The margins' results, by place. ``cells`` has each mixed stage's points and terms."""

    levels: Tensor
    log_sizes: Tensor
    cells: dict[int, tuple[Tensor, Tensor]]

    def positions(self, stage: int) -> Positions:
        level = self.levels[stage - len(self.log_sizes)]
        true = torch.ones_like(level, dtype=torch.bool)
        if stage not in self.cells:
            return Positions(level, level, level, true.long(), true, true, true[None][:0])
        points, terms = self.cells[stage]
        lower, upper, _, outcome = points.T
        return Positions(
            level, lower, upper, outcome.long(), outcome == 1, terms[0] > 0, terms[4:] == 0
        )


class Coordinates(nn.Module):
    """Maps each column to a level, then takes off what its parents' levels predict linearly.

    The context comes first in ``regression`` and ``spread``, then the columns in ``order``. The
    buffers take the dtype of the training data, whatever the dtype of the networks.

    Attributes:
        effects: The linear start of the mixed stages. Each has a row for its body's location, and
            one for each outcome's logit. The columns are a constant, and then its ``causes``.
        causes: For each mixed stage, the features that it starts from.
        blocks: For each mixed stage, its row of ``causes``, their count, and its effects' rows.
    """

    order: Tensor
    regression: Tensor
    sources: Tensor | None
    spread: Tensor
    calibrated: Tensor
    effects: Tensor
    causes: Tensor

    def __init__(
        self, types: Sequence[ColumnType], wiring: Wiring, order: Sequence[int], frequencies: int
    ) -> None:
        super().__init__()
        self.wiring, self.context, self.frequencies = wiring, wiring.context, frequencies
        self.margins, self.context_margins = Margins(types), Margins([Continuous()] * self.context)
        self.types = (*self.context_margins.types, *(types[column] for column in order))
        self.mixed = {
            place - self.context: own
            for place, own in enumerate(self.types)
            if isinstance(own, Mixed)
        }
        # Neighbouring places of one kind get their features in one call.
        kinds = itertools.groupby(self.types, lambda own: id(own) if own.stepped else type(own))
        self.run_ends = list(itertools.accumulate(len([*run]) for _, run in kinds))
        self.register_buffer("order", torch.tensor(order))
        self.register_buffer("regression", torch.zeros(len(self.types), wiring.slots))
        self.register_buffer("sources", wiring.sources(), persistent=False)
        self.register_buffer("spread", torch.ones(len(self.types)))
        self.register_buffer("calibrated", torch.tensor(False))
        causes = [wiring.plain_features(stage) for stage in self.mixed]
        sizes, width = (
            [1 + len(own.shares) for own in self.mixed.values()],
            max(map(len, causes), default=0),
        )
        rows = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)]))
        self.blocks = dict(
            zip(self.mixed, zip(itertools.count(), map(len, causes), rows), strict=True)
        )
        self.outcomes = max(sizes, default=1) - 1
        padded = [own + [0] * (width - len(own)) for own in causes]
        self.register_buffer("causes", torch.tensor(padded, dtype=torch.int64), persistent=False)
        self.register_buffer("effects", torch.zeros(sum(sizes), 1 + width))

    def forward(self, x: Tensor, context: Tensor) -> Encoded:
        """Encode rows ``(n, d)``, or their leading sections, with contexts ``(n, c)``."""
        levels, log_sizes, cells = self.levels(x, context)
        _, inputs, predictions = self.whiten(levels, x.T)
        own = slice(self.context, len(levels))
        stretched, log_slopes = self.margins.stretch(levels[own], self.order[: x.shape[1]])
        spread = self.spread[own, None].to(x.dtype)
        points = ((stretched - predictions[own]) / spread)[..., None]
        anchors, scaled = points[..., :0], log_sizes + log_slopes - spread.log()
        if self.mixed:
            points, anchors = (
                pad(points, [0, 3]),
                points.new_zeros(*scaled.shape, LOGITS + self.outcomes),
            )
            for stage, (own_points, terms) in cells.items():
                points[stage], scaled[stage] = own_points, log_sizes[stage]
                anchors[stage] = self.anchor(stage, inputs, predictions[own][stage], terms)
        return Encoded(inputs, points, anchors, scaled)

    def anchor(self, stage: int, inputs: Tensor, prediction: Tensor, terms: Tensor) -> Tensor:
        """A mixed stage's ``Steps.anchors``, from the features ``(..., n)`` so far."""
        _, count, rows = self.blocks[stage]
        effects = self.effects[rows, : 1 + count].to(prediction.dtype)
        start = (
            effects[:, 1:].contiguous() @ self.causes_of(stage, inputs).to(effects) + effects[:, :1]
        )
        spread = self.spread[self.context + stage].to(prediction.dtype).expand_as(prediction)
        own = torch.cat([torch.stack([prediction + spread * start[0], spread]), terms.to(spread)])
        own[LOGITS:] += start[1:]
        return pad(own, [0, 0, 0, LOGITS + self.outcomes - len(own)]).T

    @property
    def columns(self) -> tuple[ColumnType, ...]:
        return self.types[self.context :]

    def effects_of(self, stage: int) -> Tensor:
        _, count, rows = self.blocks.get(stage, (0, 0, slice(0)))
        return self.effects[rows, : 1 + count]

    def locations(self, x: Tensor, context: Tensor) -> Tensor:
        levels, _, cells = self.levels(x, context)
        if not cells:
            return self.predict(self.bounded(levels))[self.context :]
        _, inputs, predictions = self.whiten(levels, x.T)
        located = predictions[self.context :].clone()
        for stage, (_, terms) in cells.items():
            located[stage] = self.anchor(stage, inputs, located[stage], terms)[:, 0]
        return located

    def inputs(self, x: Tensor, context: Tensor) -> Tensor:
        return self.whiten(self.levels(x, context).levels, x.T)[1]

    def causes_of(self, stage: int, inputs: Tensor) -> Tensor:
        row, count, _ = self.blocks[stage]
        return inputs.index_select(0, self.causes[row, :count])

    def levels(self, x: Tensor, context: Tensor) -> Levels:
        """The levels ``(c + d, n)``, and the log sizes ``(d, n)`` of the columns."""
        order, columns, cells = self.order[: x.shape[1]], x.T.contiguous(), {}
        levels, log_sizes = (part.index_select(0, order) for part in self.margins(columns))
        for stage, own in self.mixed.items():
            if stage < len(order):
                levels[stage], log_sizes[stage], points, terms = self.margins.cells(own, columns)
                cells[stage] = points, terms
        if self.context:
            levels = torch.cat([self.context_margins(context.T)[0], levels])
        return Levels(levels, log_sizes, cells)

    def restore(self, levels: Tensor) -> Tensor:
        """The values ``(d, n)`` with these levels. A mixed column's values stay as they are."""
        return self.margins.inverse(self.in_data_order(levels))

    def of_context(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """The bounded levels and the features of contexts ``(n, c)``."""
        if not self.context:
            return context.T, context.T
        return self.whiten(self.context_margins(context.T)[0], context.T)[:2]

    def whiten(self, levels: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The bounded levels, the features and the predictions of the leading places."""
        bounded = self.bounded(levels)
        predictions = self.predict(bounded)
        residuals = (levels - predictions) / self.spread[: len(levels), None]
        features = [
            own.describe(bounded[run], residuals[run], self.frequencies, x).flatten(0, 1)
            for run, own in self._runs(len(levels))
        ]
        return bounded, _joined(features), predictions

    def bounded(self, levels: Tensor) -> Tensor:
        return _joined([own.bounded(levels[run]) for run, own in self._runs(len(levels))])

    def predict(self, bounded: Tensor) -> Tensor:
        """What the parents predict of each level."""
        count = len(bounded)
        stages = count - self.context
        section = self.wiring.sections[sum(end < stages for end in self.wiring.ends)]
        if section.dense or not stages:
            return self.regression[:count, :count].to(bounded.dtype).contiguous() @ bounded
        return self.predict_some(slice(count), bounded, section.slots)

    def predict_some(self, places: slice, bounded: Tensor, slots: int) -> Tensor:
        """The same for these places, from their first ``slots`` parents."""
        weights = self.regression[places, :slots].to(bounded.dtype)
        if self.sources is None:
            return weights @ (
                bounded[:slots].clone() if torch.is_grad_enabled() else bounded[:slots]
            )
        return torch.bmm(weights[:, None].contiguous(), bounded[self.sources[places, :slots]])[:, 0]

    def outside(self, x: Tensor, closed: bool) -> tuple[Tensor, Tensor]:
        """Which of the values ``(d, n)`` are below, and which above, their closed or open range."""
        largest = torch.finfo(x.dtype).max
        ends = tuple((own.support.low, own.support.high) for own in self.margins.types[: len(x)])
        low, high = modes.constant(ends, x, x.dtype).clamp(-largest, largest).split(1, dim=1)
        return (x < low, x > high) if closed else (x <= low, x >= high)

    def in_data_order(self, values: Tensor, start: int = 0) -> Tensor:
        """Rearrange ``(d, n)``, or a section's part, from the layers' order to the data's."""
        return values.index_select(0, self.order[start : start + len(values)].argsort())

    def _runs(self, count: int) -> Iterator[tuple[slice, ColumnType]]:
        for start, stop in itertools.pairwise([0, *self.run_ends]):
            if start < count:
                yield slice(start, stop), self.types[start]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A new module is float32. Copying into it would forget that the data were float64.
        if state.get(prefix + "spread", self.spread).dtype == torch.float64:
            self.double()
        upgrade_margins(state, prefix, self.state_dict())
        super()._load_from_state_dict(state, prefix, *args)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
