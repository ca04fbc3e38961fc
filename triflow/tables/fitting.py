"""Drive the one training loop with a table's rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks
from triflow.flow.coordinates import Encoded
from triflow.flow.history import History
from triflow.flow.rows import Rows, RowSource
from triflow.tables.design import start_of
from triflow.tables.flow import TableFlow
from triflow.tables.schema import Schema
from triflow.training.feed import Feed
from triflow.training.run import Run, Settings
from triflow.training.schedules import Stages, phases_of
from triflow.training.split import split


class TableFeed(Feed):
    """Rows are the table's parts."""

    def __init__(self, flow: TableFlow, training: RowSource, validation: RowSource) -> None:
        self.flow = flow
        super().__init__(flow, training, validation, flow.layers.features, flow.chunk)

    def starting_quantiles(self, stages: Tensor) -> Tensor:
        return start_of(self.flow, self.training.sample().x.numpy().T)[:, stages]

    def _encode(self, rows: Rows, generator: torch.Generator) -> tuple[Rows, Encoded]:
        inputs, values, log_sizes = self.flow.encode(rows.x.numpy().T.copy())
        return rows, Encoded(inputs, values, log_sizes.float())


def train_flow(
    flow: TableFlow,
    schema: Schema,
    values: np.ndarray,
    groups: np.ndarray | None,
    validation: float | int | None,
    settings: Settings,
    generator: torch.Generator,
    first: int = 0,
) -> History:
    """Train the stages from ``first`` on. ``validation`` is a share, or a count of last rows.

    The rows of a group stay on one side of a random split.
    """
    phases = []
    for phase in phases_of(settings.schedule):
        if not isinstance(phase, Stages) or phase.prefixes != "real" or settings.penalty:
            raise ValueError(
                "a table's draws have no gradient, which a joint game, generated prefixes and a "
                "penalty need"
            )
        labels = flow.order[first:]
        if phase.columns is not None:
            names = [c for c in phase.columns if c not in labels or c in schema.columns]
            parts = {p for name in schema.check_names(names, "Stages") for p in schema.parts[name]}
            labels = tuple(
                s.label for s in flow.stages[first:] if s.part in parts or s.label in phase.columns
            )
        phases.append(replace(phase, columns=labels))
    table = np.ascontiguousarray(values.T)
    rows = RowSource(table, table[:, :0], None, torch.arange(len(table)), "frame")
    if isinstance(validation, int):
        last = np.arange(len(table)) >= len(table) - validation
        training, held_out = rows.subset(~last), rows.subset(last)
    else:
        training, held_out = split(rows, validation, generator, groups)
    settings, seed = replace(settings, schedule=phases), checks.draw_seed(generator)
    return Run(flow, lambda: TableFeed(flow, training, held_out), settings, seed).complete()


def with_validation(
    frame: pd.DataFrame, validation: Any
) -> tuple[pd.DataFrame, float | int | None]:
    """All rows in one frame, since the supports must hold them all, and which of them validate."""
    if not isinstance(validation, pd.DataFrame):
        return frame, None if validation is None else float(validation)
    if set(validation.columns) != set(frame.columns) or validation.empty:
        raise ValueError("validation must have rows, and the same columns as frame")
    return pd.concat([frame, validation]), len(validation)
