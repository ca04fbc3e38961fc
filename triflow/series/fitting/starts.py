"""Fit how new courses begin, and make them as long on average as the real ones."""

import math

import numpy as np
import torch

from triflow.columns.outcomes import MISSING
from triflow.rows import FEWEST_ROWS
from triflow.series import paths
from triflow.series.courses import column_of, unused_name
from triflow.series.design import first_rows
from triflow.series.designing import kinds_for
from triflow.series.fitting.job import Job
from triflow.series.layers import Layers
from triflow.series.starts import Starts
from triflow.tables import Number, Time, fit_table
from triflow.tables.privacy.made_up import Likeness
from triflow.tables.privacy.people import GROUP_KEY
from triflow.tables.privacy.persons import FEWEST_PERSONS

_DRAWS_A_COURSE, _MOST_DRAWS = 50, 40_000
_ROUNDS, _LARGEST_SHIFT = 2, 0.3
# The log of the mean length falls by about this much for each unit of the log-odds of an end.
_ELASTICITY = 0.7


def fit_starts(job: Job, layers: Layers) -> Starts | None:
    """Fit a table with one row a course, if there are enough courses."""
    design, frame, rows, courses, _, _ = job.plan
    if len(courses.lengths) < FEWEST_ROWS:
        return None
    firsts = first_rows(frame, rows)
    table = firsts[[*design.constants.schema.columns] if design.constants else []].copy()
    kinds = kinds_for(table, job.kinds)
    if clock := design.clock:
        table[clock.name] = column_of(firsts, clock.name, "time", "x").array
        kinds[clock.name] = job.kinds.get(clock.name, Time() if clock.column else Number())
    length = None if design.is_panel else unused_name("(rows)", frame)
    if length:
        table[length] = courses.lengths
        kinds[length] = Number(step=1)
    model = None
    if table.columns.size:
        options = job.runs.options_for("starts")
        options["progress"] = False  # Its summary would list columns that the user never had.
        model = fit_table(table, kinds=kinds, groups=False, device=job.device, **options)
        job.runs.note(model.flow)

    # Like any bound of a table, these are values that five persons reach.
    shortest, longest = np.sort(courses.lengths)[[FEWEST_PERSONS - 1, -FEWEST_PERSONS]].tolist()
    latest = np.sort(courses.ticks[courses.slots_left == 0])[-FEWEST_PERSONS].item()
    likeness = Likeness.of(design.key, rows.keys.rename(design.key).to_frame(), GROUP_KEY)
    starts = Starts(likeness, model, length, shortest, longest, latest)
    if design.is_panel and not design.known:
        for _ in range(_ROUNDS):
            _match_lengths(layers, starts, courses.lengths, job.runs.generator)
    return starts


@torch.no_grad()
def _match_lengths(
    layers: Layers, starts: Starts, lengths: np.ndarray, generator: torch.Generator
) -> None:
    """Add a constant to the log-odds that a row is its course's last, in place.

    That chance is learned after real histories, and its small errors multiply along a drawn course.
    """
    design = layers.design
    assert design.cells
    (gap,) = design.cells.schema.parts[design.gap]
    if gap not in design.cells.learned:  # Another column says when a course ends.
        return
    count = min(_DRAWS_A_COURSE * len(lengths), _MOST_DRAWS)
    _, courses, _ = paths.new_courses(layers, starts, count, generator)
    ratio = len(courses) / count / lengths.clip(starts.shortest, starts.longest).mean()
    shift = min(max(math.log(ratio) / _ELASTICITY, -_LARGEST_SHIFT), _LARGEST_SHIFT)
    for table in filter(None, (layers.first_table, layers.table)):
        # After the row of the body's location come those of the outcomes, each with its constant.
        effects = table.flow.coordinates.effects_of(design.cells.learned.index(gap))
        effects[1 + MISSING, 0] += shift
