"""Fit the two shared layers of a long series' numbers: that of the next step, and the outlook."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.positions import View
from triflow.rows import RowSource
from triflow.series import paths
from triflow.series.design import Record
from triflow.series.fitting.job import Job
from triflow.series.layers import Layers, Replay
from triflow.series.numbers import Numbers
from triflow.series.outlook import FEWEST_PATHS, Outlook, is_harmful, view_ahead
from triflow.training import fit

# The game's last phase also plays on about so many rows, from paths of up to so many steps.
_GENERATED_ROWS, _GENERATED_STEPS = 50_000, 96
# The outlook looks ahead by up to a twelfth of a course, as the latest rows must judge it.
_LONGEST_HORIZON, _SHORTEST_HORIZON, _HORIZONS_IN_A_COURSE = 192, 8, 12
_FEWEST_OUTLOOK_SLOTS = 1000
# It trains on so many pairs of an origin and a lead for each value, but on no more than this.
_OUTLOOK_ROWS_A_VALUE, _MOST_OUTLOOK_ROWS = 4, 400_000
# Those pairs overlap, and are worth far fewer rows than they seem. So it is trained as for few.
_OUTLOOK_STEPS, _OUTLOOK_CRITICS = 1200, 4
# It is judged on about so many drawn numbers, within these bounds on their origins.
_TRIAL_DRAWS, _FEWEST_ORIGINS, _MOST_ORIGINS = 3_000_000, 12, 64
_TRIAL_HISTORY = 3000
# The future of a series that wanders differs from its past, even where the latest rows do not.
_LEAST_WIDENING, _LEAST_WIDENING_IF_ANCHORED, _MOST_WIDENING = 1.15, 1.05, 1.4
_WIDENING_ROWS = 20_000
_NORMAL_90 = 1.645

Pair = tuple[Tensor, Tensor]  # A layer's rows ``(n, 1)`` and their contexts ``(n, c)``.


def fit_numbers(job: Job, layers: Layers, replay: Replay) -> Layers:
    """Fit the numbers' linear forecast, their scales, and then their layer."""
    design, record = layers.design, replay.record
    assert design.numbers
    grids = np.nanmedian(design.numbers.grids(record.numbers), 0)
    numbers = Numbers.fitted(record.courses, design.lags, replay.present, replay.channels, grids)
    layers = dataclasses.replace(layers, numbers=numbers)
    values = design.numbers.jittered(record.numbers, job.new_rng())
    views = [*Replay(design, record, numbers).number_views()]

    def rows_in(slots: np.ndarray) -> Pair:
        targets = torch.from_numpy(np.where(slots, values.T, np.nan))[..., None]
        errors, contexts = zip(*map(_seen_rows, views, targets), strict=True)
        return torch.cat(errors), torch.cat(contexts)

    generate = partial(_generated_contexts, layers, record, ~job.is_held_out)
    training = dataclasses.replace(
        RowSource.checked(*rows_in(~job.is_held_out)), generate_contexts=generate
    )
    flow = _fit_layer(job, job.runs.options_for("numbers"), training, rows_in(job.is_held_out))
    return dataclasses.replace(layers, flow=flow)


def fit_outlook(job: Job, layers: Layers, record: Record) -> Outlook | None:
    """Fit the outlook of a regular series, and keep it unless it harms the latest forecasts."""
    courses, design = record.courses, layers.design
    if not (layers.numbers and design.step) or job.runs.is_interrupted:
        return None
    horizon = min(int(np.median(courses.lengths)) // _HORIZONS_IN_A_COURSE, _LONGEST_HORIZON)
    can_be_judged = courses.slots_left[job.is_held_out].max() >= horizon - 1
    if (
        horizon < _SHORTEST_HORIZON
        or len(courses.ticks) < _FEWEST_OUTLOOK_SLOTS
        or not can_be_judged
    ):
        return None
    replay, rng = Replay(design, record, layers.numbers), job.new_rng()

    signed = layers.numbers.signed_features

    def rows_in(targets: np.ndarray, count: int) -> RowSource:
        slots = rng.choice(
            np.flatnonzero(targets & (courses.ages > 0)), count // design.number_count
        )
        # Near leads differ most from each other, so they get more rows.
        shares = rng.random(len(slots)) ** 2
        leads = (shares * courses.ages[slots].clip(max=horizon)).astype(int)
        values = torch.from_numpy(record.numbers[slots, :, None])
        rows, contexts = _seen_rows(view_ahead(replay, slots - leads, leads), values)
        # Half of the rows are turned upside down, or the layer would expect the past's drift again.
        signs = torch.from_numpy(rng.choice(np.array([-1, 1], np.float32), (len(rows), 1)))
        rows *= signs
        contexts[:, :signed] *= signs
        # Near rows tell the same story, so a critic leaves out whole stretches of time.
        stretches = np.broadcast_to(slots[:, None] // horizon, values.shape[:2])
        is_seen = ~values[..., 0].isnan().numpy()
        return RowSource(
            rows.numpy(),
            contexts.numpy(),
            None,
            torch.arange(len(rows)),
            "x",
            groups=stretches[is_seen],
        )

    count = min(_OUTLOOK_ROWS_A_VALUE * record.numbers.size, _MOST_OUTLOOK_ROWS)
    training = rows_in(~job.is_held_out, count)
    outlook = Outlook(_fit_outlook_layer(job, "trial", training), horizon)

    affordable = _TRIAL_DRAWS // (FEWEST_PATHS * horizon * design.number_count)
    origins = min(max(affordable, _FEWEST_ORIGINS), _MOST_ORIGINS)
    history, ahead = _trials(record, job.is_held_out, horizon, origins)
    known, generator = record.known[ahead], job.runs.generator
    drawn = paths.futures(layers, history, known, FEWEST_PATHS, generator).numbers
    distances = outlook.distances(layers, history, known, drawn, generator)
    if is_harmful(drawn, distances, record.numbers[ahead]):
        return None
    widening = _widening(outlook.flow, rows_in(job.is_held_out, _WIDENING_ROWS), layers.numbers)
    if job.runs.is_interrupted:
        return outlook._replace(widening=widening)
    # The latest rows are the most like the future, so now it learns from them too.
    all_rows = rows_in(np.full(len(courses.ticks), True), count)
    return Outlook(_fit_outlook_layer(job, "outlook", all_rows), horizon, widening)


@torch.no_grad()
def _widening(flow: TriangularFlow, latest: RowSource, numbers: Numbers) -> float:
    """Give the factor on an outlook's normal scores that covers 90% of the latest rows."""
    least = _LEAST_WIDENING_IF_ANCHORED if numbers.is_anchored.all() else _LEAST_WIDENING
    scores = flow.to_normal(latest.x, latest.context).abs().cpu()
    factor = float(scores.quantile(0.9)) / _NORMAL_90 if len(scores) else least
    return min(max(factor, least), _MOST_WIDENING)


def _fit_outlook_layer(job: Job, name: str, training: RowSource) -> TriangularFlow:
    options = job.runs.options_for(name)
    options["steps"] = min(options.get("steps") or _OUTLOOK_STEPS, _OUTLOOK_STEPS)
    options["critics"] = options.get("critics") or _OUTLOOK_CRITICS
    return _fit_layer(job, options, training, None)


def _fit_layer(
    job: Job, options: dict[str, Any], training: RowSource, validation: Pair | None
) -> TriangularFlow:
    has_validation = validation and len(validation[0])  # The latest rows may all be holes.
    flow = fit(
        training,
        validation=validation if has_validation else None,
        hidden_features=job.hidden_features,
        frequencies=0,
        device=job.device,
        **options,
    )
    job.runs.note(flow)
    return flow


def _generated_contexts(
    layers: Layers,
    record: Record,
    slots: np.ndarray,
    flow: TriangularFlow,
    generator: torch.Generator,
) -> Tensor:
    """Give the contexts that a flow meets along its own paths, which begin among these slots."""
    steps = min(_GENERATED_STEPS, int(np.median(record.courses.lengths)) // 3 + 1)
    history, ahead = _trials(record, slots, steps, _MOST_ORIGINS)
    count = _GENERATED_ROWS // (ahead.size * layers.design.number_count) + 1
    drawing = dataclasses.replace(layers, flow=flow)
    return paths.generated_contexts(drawing, history, record.known[ahead], count, generator)


def _trials(record: Record, slots: np.ndarray, steps: int, count: int) -> tuple[Record, np.ndarray]:
    """Give histories that end among some slots, and the slots ``(count, steps)`` after each."""
    courses = record.courses
    possible = np.flatnonzero(slots & (courses.ages > 0) & (courses.slots_left >= steps - 1))
    origins = np.unique(possible[np.linspace(0, len(possible) - 1, count + 1)[1:].astype(int)])
    history = record.windows(origins - courses.ages[origins].clip(max=_TRIAL_HISTORY), origins)
    return history, origins[:, None] + np.arange(steps)


def _seen_rows(view: View, values: Tensor) -> Pair:
    """Give the rows of the values ``(..., 1)`` that are no holes."""
    is_seen = ~values[..., 0].isnan()
    return view.to_rows(values)[is_seen].float(), view.context[is_seen]
