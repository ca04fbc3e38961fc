"""The fixed triangular change of coordinates in front of a flow's layers.

Calibration sets it, and training leaves it alone. A column's *margin* maps each value to a roughly
standard normal *level*. A linear regression predicts that level from the parents' levels, and the
level and its residual become the *features* that later layers read. Called on whole rows, this
module does that for all stages at once. ``stepping.py`` uses the same pieces one stage at a time.

A *place* is a context column or a stage: the context comes first, and then the stages in order. A
*slot* is a position in a place's list of parents. *Bounded* levels have had their outliers limited.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from triflow import modes
from triflow.columns import CONTEXT_COLUMN, ColumnType, Margins, Positions, Prefix, Restriction
from triflow.columns.laws import cat_padded
from triflow.conditioners import Wiring, describe
from triflow.storage import upgrade_margins


class Encoded(NamedTuple):
    """Rows as the layers see them.

    Attributes:
        inputs: ``(features, n)``: the features of all places.
        points: ``(stages, n, size)``: what each stage's law scores.
        anchors: ``(stages, n, size)``: what each law needs besides its network's outputs.
        log_sizes: ``(stages, n)``: what turns a law's log density into the data's own units.
    """

    inputs: Tensor
    points: Tensor
    anchors: Tensor
    log_sizes: Tensor

    def of_stages(self, stages: Tensor | slice) -> "Encoded":
        return Encoded(
            self.inputs, self.points[stages], self.anchors[stages], self.log_sizes[stages]
        )


class Run(NamedTuple):
    """Neighbouring stages with the same ``batch_key``, and where their values lie on the line."""

    stages: slice
    column: ColumnType
    restriction: Restriction | None
    positions: Positions


class Levels(NamedTuple):
    """Rows after their margins.

    Attributes:
        levels: ``(places, n)``.
        bent: ``(stages, n)``: the outputs of ``Margins``. A mixed column's are still its values.
        log_slopes: ``(stages, n)``: the log-slopes of that map.
        runs: The stages, in runs that are computed together.
    """

    levels: Tensor
    bent: Tensor
    log_slopes: Tensor
    runs: list[Run]

    @property
    def log_sizes(self) -> Tensor:
        """``(stages, n)``: what turns a log density of the levels into the data's own units."""
        return torch.cat(
            [self.log_slopes[run.stages] + run.positions.log_size for run in self.runs]
        )

    def positions(self, stage: int) -> Positions:
        """Give where one stage's values ``(n,)`` lie on its line."""
        run = next(run for run in self.runs if stage < run.stages.stop)
        return run.column.locate(self.bent[stage], run.restriction)


class Coordinates(nn.Module):
    """The margins of a flow's columns, and the linear models that their networks correct.

    The buffers take the dtype of the training data, whatever the dtype of the networks.

    Attributes:
        indicators: The context columns that have only two values, and so no waves.
        context_numbers: The other context columns.
        context_frequencies: The number of waves of each context column.
        types: The type of each place.
        columns: The type of each stage.
        place_runs: The slices of neighbouring places that have the same ``batch_key``.
        stage_runs: The same among the stages alone.
        generations: The stages, in groups that depend only on earlier groups.
        order: ``(stages,)``: the data's column that each stage models.
        regression: ``(places, slots)``: the weights that predict a level from its parents'.
        sources: ``(places, slots)``: the place in each slot; None if slot i holds place i.
        spread: ``(places,)``: the scale of the regression's residuals.
        effects: Further linear models for mixed columns. Each such stage has a row that shifts its
            numbers, and one for the logit of each outcome (such as missing, or a category). A row
            is a constant, and then a weight for each of the stage's ``causes``.
        effect_rows: The rows of ``effects`` that belong to each stage.
        causes: The indices of the features that each stage's effects read.
    """

    order: Tensor
    regression: Tensor
    sources: Tensor | None
    spread: Tensor
    calibrated: Tensor
    effects: Tensor

    def __init__(
        self,
        types: Sequence[ColumnType],
        wiring: Wiring,
        order: Sequence[int],
        frequencies: int,
        indicators: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.wiring = wiring
        self.context = wiring.context
        self.frequencies = frequencies
        self.indicators = tuple(indicators)
        self.context_numbers = tuple(sorted({*range(self.context)} - {*indicators}))
        self.context_frequencies = [frequencies] * self.context
        for place in indicators:
            self.context_frequencies[place] = 0
        # The features of the numbers and then of the indicators are put in place by these indices.
        positions = [
            position
            for place in (*self.context_numbers, *indicators)
            for position in range(wiring.starts[place], wiring.starts[place + 1])
        ]
        self._feature_order = tuple(sorted(range(len(positions)), key=positions.__getitem__))
        self.margins = Margins(types)
        self.context_margins = Margins([CONTEXT_COLUMN] * self.context)
        self.columns = tuple(types[column] for column in order)
        self.types = (*self.context_margins.types, *self.columns)
        self.stage_runs = _runs_of(self.columns)
        self.place_runs = _runs_of(self.types)
        self.generations = wiring.generations()

        outcomes = [len(column.outcome_shares) for column in self.columns]
        self.effect_rows = _slices(1 + count if count else 0 for count in outcomes)
        self.causes = [
            tuple(wiring.plain_features(stage)) if count else ()
            for stage, count in enumerate(outcomes)
        ]
        most_causes = max(map(len, self.causes))

        self.register_buffer("order", torch.tensor(order))
        self.register_buffer("regression", torch.zeros(len(self.types), wiring.slots))
        self.register_buffer("sources", wiring.sources(), persistent=False)
        self.register_buffer("spread", torch.ones(len(self.types)))
        self.register_buffer("calibrated", torch.tensor(False))
        self.register_buffer("effects", torch.zeros(self.effect_rows[-1].stop, 1 + most_causes))

    def forward(self, x: Tensor, context: Tensor) -> Encoded:
        """Encode rows ``(n, d)``, or the columns of their first sections, with their contexts."""
        return self.encode(self.levels(x, context), x)

    def encode(self, levels: Levels, x: Tensor) -> Encoded:
        """Encode rows ``(n, d)`` from their levels."""
        inputs, predictions = self.describe(levels, x)
        points, anchors, log_sizes = [], [], []
        for stages, column, restriction, positions in levels.runs:
            prefix = self.prefix(stages, predictions[stages], inputs, restriction)
            run_points, run_log_sizes = column.points(positions, prefix)
            points.append(run_points)
            log_sizes.append(run_log_sizes)
            anchors.append(column.anchors(prefix))
        total_log_sizes = levels.log_slopes + cat_padded(log_sizes)
        return Encoded(inputs, cat_padded(points), cat_padded(anchors), total_log_sizes)

    def levels(self, x: Tensor, context: Tensor) -> Levels:
        """Send rows ``(n, d)`` and contexts ``(n, c)`` through their margins."""
        values = x.T.contiguous()
        order = self.order[: len(values)]
        bent, log_slopes = (result.index_select(0, order) for result in self.margins(values))
        runs = []
        for stages in _leading(self.stage_runs, len(values)):
            column = self.columns[stages.start]
            restriction = column.restriction(values)
            runs.append(Run(stages, column, restriction, column.locate(bent[stages], restriction)))
        levels = [self.context_levels(context), *(run.positions.level for run in runs)]
        return Levels(torch.cat(levels), bent, log_slopes, runs)

    def context_levels(self, context: Tensor) -> Tensor:
        """Give the levels ``(c, n)`` of contexts ``(n, c)``."""
        return self.context_margins(context.T)[0] if self.context else context.T

    def bounded(self, levels: Tensor) -> Tensor:
        """Limit the levels ``(places, n)`` of leading places, each as its type does."""
        runs = _leading(self.place_runs, len(levels))
        return cat_padded([self.types[run.start].bounded(levels[run]) for run in runs])

    def predict(self, bounded: Tensor) -> Tensor:
        """Predict the levels ``(places, n)`` of leading places from their parents' bounded ones."""
        count = len(bounded)
        stages = count - self.context
        section = next(section for section in self.wiring.sections if section.stop >= stages)
        if section.dense or not stages:
            weights = self.regression[:count, :count].to(bounded.dtype).contiguous()
            return modes.exact_product(weights, bounded)
        return self.predict_places(slice(count), bounded, section.slots)

    def predict_places(self, places: slice, bounded: Tensor, slots: int) -> Tensor:
        """Predict the levels of these places from their first ``slots`` parents."""
        weights = self.regression[places, :slots].to(bounded.dtype)
        if self.sources is not None:
            parents = bounded[self.sources[places, :slots]]
            return modes.exact_product(weights[:, None].contiguous(), parents).squeeze(1)
        parents = bounded[:slots]
        # The sweep later writes to `bounded` in place, so autograd needs its own copy.
        return modes.exact_product(weights, parents.clone() if torch.is_grad_enabled() else parents)

    def describe(self, levels: Levels, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give the features of rows ``x`` ``(n, d)``, and the stages' predictions ``(d, n)``."""
        context = self.context
        bounded = self.bounded(levels.levels)
        predictions = self.predict(bounded)
        errors = levels.levels - predictions
        features = [self._context_features(bounded[:context], errors[:context])] if context else []
        for run in levels.runs:
            places = slice(context + run.stages.start, context + run.stages.stop)
            of_run = self.features(
                places, run.positions.values, bounded[places], errors[places], x.T
            )
            features.append(of_run.flatten(0, 1))
        return cat_padded(features), predictions[context:]

    def features(
        self, places: slice, values: Tensor, bounded: Tensor, errors: Tensor, x: Tensor
    ) -> Tensor:
        """Give the features ``(k, width, n)`` of k places that are handled together.

        ``values``, ``bounded`` and ``errors`` are ``(k, n)``: their located values, their bounded
        levels, and their levels minus the predictions. ``x`` is ``(d, n)``.
        """
        column = self.types[places.start]
        residuals = errors / self.spread[places, None]
        features = column.describe(values, bounded, residuals, self.frequencies)
        extra = column.extra_features(x)
        return features if extra is None else torch.cat([features, extra[None]], dim=1)

    def of_context(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Give the bounded levels ``(c, n)`` and the features of contexts ``(n, c)``."""
        levels = self.context_levels(context)
        if not self.context:
            return levels, levels
        bounded = self.bounded(levels)
        return bounded, self._context_features(bounded, levels - self.predict(bounded))

    def prefix(
        self, stages: slice, prediction: Tensor, inputs: Tensor, restriction: Restriction | None
    ) -> Prefix:
        """Gather the inputs of these stages' laws that need no network. They share a batch key."""
        return Prefix(
            prediction=prediction,
            spread=self.spread[self.context :][stages, None].to(prediction.dtype),
            effects=self._effects_at(stages.start, inputs, prediction),
            restriction=restriction,
            stretch=self.margins.stretch,
            columns=self.order[stages],
        )

    def effects_of(self, stage: int) -> Tensor:
        """Give a stage's block of ``effects``, as a view. It has no rows without outcomes."""
        return self.effects[self.effect_rows[stage], : 1 + len(self.causes[stage])]

    def causes_of(self, stage: int, inputs: Tensor) -> Tensor:
        """Pick the features ``(causes, n)`` that a stage's effects read from all ``inputs``."""
        return inputs.index_select(0, modes.constant(self.causes[stage], inputs, torch.int64))

    def locations(self, levels: Levels, x: Tensor) -> Tensor:
        """Give the levels ``(d, n)`` that the regression and the effects predict together."""
        if not len(self.effects):  # Only effects need the features, which take much memory.
            return self.predict(self.bounded(levels.levels))[self.context :]
        inputs, locations = self.describe(levels, x)
        for stage, spread in enumerate(self.spread[self.context :]):
            # The shift is the first row. A stage without effects has no rows, so the sum is zero.
            body_shift = self._effects_at(stage, inputs, locations)[:1].sum(0)
            locations[stage] += spread * body_shift
        return locations

    def leave_context_unscaled(self) -> None:
        """Reset all that calibration has fitted to a context of zeros, which stood in for one."""
        unfitted = Margins(self.context_margins.types)
        self.context_margins.load_state_dict(unfitted.state_dict())
        self.regression[:, : self.context] = 0
        self.spread[: self.context] = 1

    def in_data_order(self, values: Tensor, start: int = 0) -> Tensor:
        """Reorder ``(k, n)``, with a row for each stage from ``start`` on, by column index."""
        return values.index_select(0, self.order[start : start + len(values)].argsort())

    def _context_features(self, bounded: Tensor, errors: Tensor) -> Tensor:
        """Give the features ``(width, n)`` of contexts' bounded levels and errors ``(c, n)``."""
        residuals = errors / self.spread[: self.context, None]
        if not self.indicators:
            return describe(bounded, residuals, self.frequencies).flatten(0, 1)
        features = []
        for places, frequencies in ((self.context_numbers, self.frequencies), (self.indicators, 0)):
            at = modes.constant(places, bounded, torch.int64)
            features.append(describe(bounded[at], residuals[at], frequencies).flatten(0, 1))
        order = modes.constant(self._feature_order, bounded, torch.int64)
        return torch.cat(features).index_select(0, order)

    def _effects_at(self, stage: int, inputs: Tensor, like: Tensor) -> Tensor:
        """Apply a stage's effects to its causes. The result has the dtype and width of ``like``."""
        effects = self.effects_of(stage).to(like.dtype)
        if not len(effects):
            return like[:0]
        constants, weights = effects.tensor_split([1], dim=1)
        return weights.contiguous() @ self.causes_of(stage, inputs).to(like.dtype) + constants

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # A new module is float32. Copying into it would forget that the data were float64.
        is_double = state.get(prefix + "spread", self.spread).dtype == torch.float64
        if is_double and not self.spread.is_mps:  # Apple's GPUs have no float64.
            self.double()
        upgrade_margins(state, prefix, self.state_dict())
        super()._load_from_state_dict(state, prefix, *arguments)


def _runs_of(columns: Sequence[ColumnType]) -> list[slice]:
    """Cut columns into runs of neighbours that have the same ``batch_key``."""
    runs = itertools.groupby(column.batch_key for column in columns)
    return _slices(len([*run]) for _, run in runs)


def _slices(lengths: Iterable[int]) -> list[slice]:
    """Give slices of these lengths, each starting where the one before it stops."""
    ends = itertools.accumulate(lengths, initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def _leading(runs: list[slice], count: int) -> list[slice]:
    """Cut the runs off at index ``count``."""
    return [slice(run.start, min(run.stop, count)) for run in runs if run.start < count]
