"""Fit the table of a series' cells. Its contexts are known only once it has been designed."""

import dataclasses
import warnings
from typing import NamedTuple

import numpy as np

from triflow.series.cells import StepTable
from triflow.series.designing import kinds_for
from triflow.series.fitting.job import Job
from triflow.series.layers import Layers, Replay
from triflow.tables import Number
from triflow.tables.building import Choices, Fit, prepare
from triflow.tables.fitting import Table
from triflow.training import Options


class Prepared(NamedTuple):
    """A designed table, and the position ``(n,)`` of each of its rows among the user's."""

    fit: Fit
    order: np.ndarray


def prepare_table(job: Job) -> Prepared:
    """Find the cells' kinds, rules and margins, and hold out persons or the latest rows."""
    design, frame, _, courses, cells, persons = job.plan
    kinds = kinds_for(frame[cells], job.kinds)
    if design.gap:
        kinds[design.gap] = Number()
    if design.is_panel:
        order = np.arange(len(frame))
        table = Table.checked(frame[cells], None, None, job.validation, persons, kinds)
    else:
        seen = np.flatnonzero(frame[cells].notna().any(axis=1))
        is_held_out = job.is_held_out[courses.slots[seen]]
        order = np.r_[seen[~is_held_out], seen[is_held_out]]
        rows = design.cell_rows(frame.iloc[order], cells)
        table = Table.checked(rows, None, None, None, persons[order], kinds)
        table = dataclasses.replace(table, held_out=int(is_held_out.sum()))
    choices = Choices(
        kinds, None, job.rules, job.drop_rules, None, None, job.device, None, job.hidden_features
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "by the found rules")  # It is about ``impute``.
        fit, _ = prepare(table, choices, Options(**job.runs.options_for("cells")))
    return Prepared(fit, order)


def train_tables(job: Job, layers: Layers, prepared: Prepared, replay: Replay) -> Layers:
    """Train the cells' flow, and for a panel that of its first rows."""
    (fit, order), courses = prepared, job.plan.courses
    is_panel, split = layers.design.is_panel, fit.encoded.split

    # Waves of a wide context would be slow. Those of a panel's time let it tell eras apart.
    time_column = replay.outside.shape[1]
    fit = fit._replace(with_waves=[time_column] if is_panel else [])

    def trained(name: str, rows: np.ndarray, width: int | None = None) -> StepTable:
        contexts = replay.cell_contexts[order, :width]
        sources = [dataclasses.replace(source, context=contexts) for source in split.sources]
        encoded = fit.encoded._replace(split=split.with_sources(sources).keeping(rows))
        run = fit._replace(encoded=encoded, options=Options(**job.runs.options_for(name)))
        flow = run.trained(None) if is_panel else run.of_complete_values(None)
        job.runs.note(flow)
        return StepTable(run.codec, flow, None, {}, None if is_panel else flow)

    if not is_panel:
        return dataclasses.replace(layers, table=trained("cells", np.full(len(order), True)))
    is_first = courses.ages[courses.slots] == 0
    first_table = trained("first", is_first, time_column + 1)
    return dataclasses.replace(layers, first_table=first_table, table=trained("cells", ~is_first))
