"""Encode a series for ``diagnose``. Under a true model, the rows' residuals are independent."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from triflow.diagnostics.diagnosing import LayerRows
from triflow.series.courses import as_frame
from triflow.series.layers import Layers, Replay
from triflow.series.reading import read


def layers_to_check(
    layers: Layers, x: Any, context: Any, training: Any, groups: Any
) -> Iterator[LayerRows]:
    """Yield the rows of each table and of each number.

    A series' ``training`` rows are the history of ``x``. A panel's serve the check for copying.
    """
    design, frame = layers.design, as_frame(x, "x")
    labels, earlier, trained = frame.index, 0, None
    if training is not None and design.is_panel:
        if design.known:
            raise ValueError("the check for copying needs a model without a context")
        trained = read(design, as_frame(training, "training"), None, groups, "training").record
    elif training is not None:
        history = as_frame(training, "training")
        frame, earlier = pd.concat([history, frame]), len(history)
        labels = frame.index
    given = read(design, frame, context, groups, "x")
    courses, replay = given.record.courses, Replay(design, given.record, layers.numbers)
    is_checked = np.arange(len(frame)) >= earlier

    for table, (rows, width) in layers.tables(courses.ages[courses.slots]):
        is_first, rows = table is layers.first_table, rows & is_checked
        cells = design.cell_rows(given.frame[rows], [*table.schema.columns])
        source, breaks_rule, *_ = table._held_out(
            cells, replay.cell_contexts[rows, width], None, False
        )
        names = [f"{name} (first row)" if is_first else name for name in table.flow.names or ()]
        training_rows = trained and trained.cells[(trained.courses.ages == 0) == is_first]
        yield LayerRows(table.flow, source, labels[rows], names, breaks_rule, training_rows)

    if design.numbers and layers.flow:
        rng = np.random.default_rng(0)
        values = design.numbers.jittered(given.record.numbers, rng)[courses.slots]
        names = [*design.numbers.schema.columns]
        for name, column, view in zip(names, values.T, replay.number_views(), strict=True):
            rows = is_checked & ~np.isnan(column)
            view = view.take(courses.slots[rows])
            errors = view.to_rows(torch.from_numpy(column[rows, None]))
            yield LayerRows.of(layers.flow, errors, view.context, labels[rows], [name])
