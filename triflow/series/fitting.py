"""Fit the layers of a series, one after another, once ``designing`` has planned them."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from triflow import checks
from triflow.flow import TriangularFlow
from triflow.positions import View
from triflow.rows import FEWEST_ROWS, RowSource
from triflow.series import outlook, paths
from triflow.series.cells import CellChannels, StepTable
from triflow.series.courses import column_of, unused_name
from triflow.series.design import Record, first_rows
from triflow.series.designing import Plan, kinds_for
from triflow.series.layers import Layers, Replay
from triflow.series.numbers import Numbers
from triflow.series.outlook import Outlook
from triflow.series.starts import Starts
from triflow.tables import Number, Time, fit_table
from triflow.tables.building import Choices, Fit, prepare
from triflow.tables.fitting import Table
from triflow.tables.kinds import Kind
from triflow.tables.privacy.made_up import Likeness
from triflow.tables.privacy.people import GROUP_KEY
from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.training import Options, fit, recipe
from triflow.training.sequence import RunSequence

# The outlook looks ahead by up to a twelfth of a course, as the latest rows must judge it.
_LONGEST_HORIZON, _SHORTEST_HORIZON, _HORIZONS_IN_A_COURSE = 192, 8, 12
_FEWEST_OUTLOOK_SLOTS = 1000
# It trains on so many pairs of an origin and a lead for each slot, but on no more than this.
_OUTLOOK_ROWS_A_SLOT, _MOST_OUTLOOK_ROWS = 4, 400_000
_OUTLOOK_STEPS = 1500  # Those pairs overlap, and are worth far fewer rows than they seem.
# Its share is chosen from about so many drawn numbers, within these bounds on their origins.
_TRIAL_DRAWS, _FEWEST_ORIGINS, _MOST_ORIGINS = 3_000_000, 12, 64
_TRIAL_HISTORY = 3000
# The game's last phase also plays on about so many rows, from paths of up to so many steps.
_GENERATED_ROWS, _GENERATED_STEPS = 50_000, 96


class Wishes(NamedTuple):
    """The arguments of ``fit_series`` that shape its layers."""

    kinds: Mapping[Any, Kind | str]
    rules: Sequence[str]
    drop_rules: Sequence[str] | str
    validation: float | None
    hidden_features: Sequence[int] | None
    device: torch.device


class Fitter:
    """Fits the pieces of one model. Each method is one step of ``fit_series``."""

    def __init__(self, plan: Plan, wishes: Wishes, runs: RunSequence) -> None:
        self.plan = plan
        self.wishes = wishes
        self.runs = runs
        courses = plan.courses
        share = wishes.validation or recipe.default_validation_share(len(courses.ticks))
        self.is_held_out = courses.slots_left < np.ceil(share * courses.lengths)[courses.numbers]
        if not plan.design.is_panel:
            left = int((~self.is_held_out).sum())
            checks.check_count(left, "the number of rows that validation leaves", FEWEST_ROWS)

    def layers(self, context: Any) -> tuple[Layers, Record]:
        """Fit the law of a row given the earlier ones. Also give the training rows as arrays."""
        design, frame, rows, courses, cells, _ = self.plan
        if cells:
            table_fit, order = self._prepare_table()
            design = dataclasses.replace(
                design, cells=table_fit.codec, channels=CellChannels((*table_fit.design.types,))
            )
        record = design.record(frame, rows, courses, context, "x")
        present = design.present(record.numbers, record.cells, record.known)
        means = np.nansum(present, 0) / (~np.isnan(present)).sum(0).clip(1)
        design = dataclasses.replace(design, means=means.tolist())

        layers, replay = Layers(design), Replay(design, record)
        if cells:
            layers = self._with_tables(layers, table_fit, replay, order)
        if design.count:
            arrays = replay.present, replay.channels, design.count
            layers = self._with_numbers(
                layers, Numbers.fitted(courses, design.lags, *arrays), record
            )
        return layers, record

    def outlook(self, layers: Layers, record: Record) -> Outlook | None:
        """Fit the outlook, and keep it if it improves the forecasts of the latest rows."""
        courses, design = record.courses, layers.design
        horizon = min(int(np.median(courses.lengths)) // _HORIZONS_IN_A_COURSE, _LONGEST_HORIZON)
        origins = np.flatnonzero(self.is_held_out & (courses.slots_left >= horizon - 1))
        is_long = horizon >= _SHORTEST_HORIZON and len(courses.ticks) >= _FEWEST_OUTLOOK_SLOTS
        if (
            not (layers.numbers and design.step and is_long and len(origins))
            or self.runs.is_interrupted
        ):
            return None
        replay = Replay(design, record, layers.numbers)
        rng = np.random.default_rng(checks.draw_seed(self.runs.generator))

        def rows_among(targets: np.ndarray, count: int) -> tuple[torch.Tensor, torch.Tensor]:
            slots = rng.choice(np.flatnonzero(targets & (courses.ages > 0)), count // design.count)
            # Near leads differ most from each other, so they get more rows.
            leads = (courses.ages[slots].clip(max=horizon) * rng.random(len(slots)) ** 2).astype(
                int
            )
            view = outlook.view_ahead(replay, slots - leads, leads)
            return _seen_rows(view, torch.from_numpy(record.numbers[slots, :, None]))

        count = min(_OUTLOOK_ROWS_A_SLOT * record.numbers.size, _MOST_OUTLOOK_ROWS)
        training = rows_among(~self.is_held_out, count)
        validation = rows_among(self.is_held_out, count // 16)
        fitted = Outlook(
            self._fit_layer("outlook", RowSource.checked(*training), validation, _OUTLOOK_STEPS),
            horizon,
        )

        wanted = _TRIAL_DRAWS // (outlook.FEWEST_PATHS * horizon * design.count)
        count = min(max(wanted, _FEWEST_ORIGINS), _MOST_ORIGINS)
        history, ahead = _trials(record, self.is_held_out, horizon, count)
        known, generator = record.known[ahead], self.runs.generator
        with torch.no_grad():
            drawn = paths.futures(layers, history, known, outlook.FEWEST_PATHS, generator).numbers
            distances = fitted.distances(layers, history, known, drawn, generator)
        return fitted.tuned(drawn, distances, record.numbers[ahead])

    def starts(self) -> Starts | None:
        """Fit how courses begin, if there are enough of them."""
        design, frame, rows, courses, _, _ = self.plan
        if len(courses.lengths) < FEWEST_ROWS:
            return None
        firsts = first_rows(frame, rows)
        table = firsts[[*design.constants.schema.columns] if design.constants else []].copy()
        kinds = kinds_for(table, self.wishes.kinds)
        if clock := design.clock:
            table[clock.name] = column_of(firsts, clock.name, "time", "x").array
            kinds[clock.name] = self.wishes.kinds.get(
                clock.name, Time() if clock.column else Number()
            )
        length = None if design.is_panel else unused_name("(rows)", frame)
        if length:
            table[length], kinds[length] = courses.lengths, Number(step=1)
        model = None
        if table.columns.size:
            options = self.runs.options_for("starts")
            model = fit_table(
                table, kinds=kinds, groups=False, device=self.wishes.device, **options
            )
            self.runs.note(model.flow)
        # Like any bound of a table, these lengths are ones that five persons reach.
        shortest, longest = np.sort(courses.lengths)[[FEWEST_PERSONS - 1, -FEWEST_PERSONS]].tolist()
        likeness = Likeness.of(design.key, rows.keys.rename(design.key).to_frame(), GROUP_KEY)
        return Starts(likeness, model, length, shortest, longest)

    def _prepare_table(self) -> tuple[Fit, np.ndarray]:
        """Design the cells' table. Also give the position of each of its rows among the user's."""
        design, frame, _, courses, cells, persons = self.plan
        kinds = kinds_for(frame[cells], self.wishes.kinds)
        if design.gap:
            kinds[design.gap] = Number()
        order, validation = np.arange(len(frame)), self.wishes.validation
        if design.is_panel:  # Whole persons are held out.
            table = Table.checked(frame[cells], None, None, validation, persons, kinds)
        else:
            order = np.flatnonzero(frame[cells].notna().any(axis=1))
            is_held_out = self.is_held_out[courses.slots[order]]
            order = np.r_[order[~is_held_out], order[is_held_out]]
            rows = design.cell_rows(frame.iloc[order], cells)
            table = Table.checked(rows, None, None, None, persons[order], kinds)
            table = dataclasses.replace(table, held_out=int(is_held_out.sum()))
        _, rules, drop_rules, _, hidden_features, device = self.wishes
        choices = Choices(kinds, None, rules, drop_rules, None, None, device, None, hidden_features)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "by the found rules")  # It is about ``impute``.
            table_fit, _ = prepare(table, choices, Options(**self.runs.options_for("cells")))
        return table_fit._replace(has_plain_context=True), order

    def _with_tables(
        self, layers: Layers, table_fit: Fit, replay: Replay, order: np.ndarray
    ) -> Layers:
        design, courses = layers.design, self.plan.courses

        def trained(name: str, rows: np.ndarray, width: int | None = None) -> StepTable:
            contexts, split = replay.cell_contexts[order, :width], table_fit.encoded.split
            sources = [dataclasses.replace(source, context=contexts) for source in split.sources]
            encoded = table_fit.encoded._replace(split=split.with_sources(sources).keeping(rows))
            run = table_fit._replace(
                encoded=encoded, options=Options(**self.runs.options_for(name))
            )
            flow = run.trained(None) if design.is_panel else run.of_complete_values(None)
            self.runs.note(flow)
            return StepTable(run.codec, flow, None, {}, None if design.is_panel else flow)

        if not design.is_panel:
            return dataclasses.replace(layers, table=trained("cells", np.full(len(order), True)))
        is_first = courses.ages[courses.slots] == 0
        first_table = trained("first", is_first, replay.outside.shape[1] + 1)
        return dataclasses.replace(
            layers, first_table=first_table, table=trained("cells", ~is_first)
        )

    def _with_numbers(self, layers: Layers, numbers: Numbers, record: Record) -> Layers:
        codec = layers.design.numbers
        assert codec
        rng = np.random.default_rng(checks.draw_seed(self.runs.generator))
        values = codec.jittered(record.numbers, rng)
        views = [*Replay(layers.design, record, numbers).number_views()]

        def rows_in(slots: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
            targets = torch.from_numpy(np.where(slots, values.T, np.nan))[..., None]
            errors, contexts = zip(*map(_seen_rows, views, targets), strict=True)
            return torch.cat(errors), torch.cat(contexts)

        training, validation = rows_in(~self.is_held_out), rows_in(self.is_held_out)

        def on_generated_histories(
            flow: TriangularFlow, generator: torch.Generator
        ) -> torch.Tensor:
            steps = min(_GENERATED_STEPS, int(np.median(record.courses.lengths)) // 3)
            history, ahead = _trials(record, ~self.is_held_out, steps, _MOST_ORIGINS)
            count = _GENERATED_ROWS // (ahead.size * len(numbers)) + 1
            drawing = dataclasses.replace(layers, numbers=numbers, flow=flow)
            return paths.generated_contexts(drawing, history, record.known[ahead], count, generator)

        rows = dataclasses.replace(
            RowSource.checked(*training), generate_contexts=on_generated_histories
        )
        flow = self._fit_layer("numbers", rows, validation)
        return dataclasses.replace(layers, numbers=numbers, flow=flow)

    def _fit_layer(
        self, name: str, training: RowSource, validation: Any, most_steps: int | None = None
    ) -> TriangularFlow:
        options = self.runs.options_for(name)
        if most_steps:
            options["steps"] = min(options.get("steps") or most_steps, most_steps)
        flow = fit(
            training,
            None,
            validation if len(validation[0]) else None,
            hidden_features=self.wishes.hidden_features,
            frequencies=0,
            device=self.wishes.device,
            **options,
        )
        self.runs.note(flow)
        return flow


def _trials(record: Record, slots: np.ndarray, steps: int, count: int) -> tuple[Record, np.ndarray]:
    """Give histories that end among some slots, and the slots ``(count, steps)`` after each."""
    courses = record.courses
    origins = np.flatnonzero(slots & (courses.ages > 0) & (courses.slots_left >= steps - 1))
    origins = np.unique(origins[np.linspace(0, len(origins) - 1, count + 1)[1:].astype(int)])
    history = record.windows(origins - courses.ages[origins].clip(max=_TRIAL_HISTORY), origins)
    return history, origins[:, None] + np.arange(steps)


def _seen_rows(view: View, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Give a layer's rows ``(n, 1)`` and contexts ``(n, c)``, for the values that are no holes."""
    is_seen = ~values[..., 0].isnan()
    return view.to_rows(values)[is_seen].float(), view.context[is_seen]
