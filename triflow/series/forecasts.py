"""Draw a forecast, and write drawn rows as tensors, frames and quantiles."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from triflow.series import paths
from triflow.series.courses import unused_name
from triflow.series.design import Design, first_rows
from triflow.series.layers import Layers
from triflow.series.outlook import FEWEST_PATHS, Outlook, moved
from triflow.series.paths import Rows
from triflow.series.reading import Read


class Quantiles(NamedTuple):
    """The quantiles ``(courses, q, steps)`` of each numeric column, at these ``chances``."""

    forecast: "Forecast"
    chances: np.ndarray
    by_name: dict[Any, np.ndarray]

    def as_tensor(self) -> torch.Tensor:
        return self.forecast.stacked(self.by_name)

    def as_frame(self) -> pd.DataFrame:
        forecast, design = self.forecast, self.forecast.design
        frame = pd.DataFrame({name: values.ravel() for name, values in self.by_name.items()})
        if design.clock:  # Where the times are drawn too, each step has its median time.
            ticks = np.quantile(forecast.rows.ticks, 0.5, axis=1, method="lower", keepdims=True)
            frame.insert(
                0, design.clock.name, design.clock.cells(ticks.repeat(len(self.chances), 1).ravel())
            )
        return forecast.labelled(frame, "quantile", self.chances)


class Forecast(NamedTuple):
    """Paths as arrays ``(courses, n, steps, ...)``, and the history that they follow."""

    design: Design
    history: Read
    rows: Rows

    def amounts(self, rows: Rows | None = None) -> dict[Any, np.ndarray]:
        """Give the values of each numeric column that changes, in the units of its cells."""
        design, (ticks, numbers, cells) = self.design, rows or self.rows
        found: dict[Any, np.ndarray] = {}
        if design.numbers:
            values = np.moveaxis(design.numbers.from_line(numbers), -1, 0)
            found |= dict(zip(design.numbers.schema.columns, values, strict=True))
        if design.cells:
            schema, parts = (
                design.cells.schema,
                design.cells.parts_of(cells.reshape(ticks.size, -1)),
            )
            for name, column in schema.columns.items():
                if column.kind == "number":
                    found[name] = parts[schema.parts[name].start].reshape(ticks.shape) / column.unit
        return {name: found[name] for name in design.columns if name in found}

    def quantiles(self, chances: np.ndarray) -> Quantiles:
        """Give quantiles that are drawn values. A panel's missing cells do not count."""

        def of_paths(values: np.ndarray) -> np.ndarray:
            # Sorting puts NaN last.
            counts = (~np.isnan(values)).sum(1, keepdims=True)
            places = (np.ceil(chances[:, None] * counts) - 1).clip(0).astype(int)
            return np.take_along_axis(np.sort(values, 1), places, 1)

        amounts = self.amounts()
        if not amounts:
            raise ValueError("the model has no numbers that change, so there are no quantiles")
        return Quantiles(self, chances, {name: of_paths(a) for name, a in amounts.items()})

    def as_tensor(self) -> torch.Tensor:
        return self.stacked(self.amounts())

    def stacked(self, by_name: dict[Any, np.ndarray]) -> torch.Tensor:
        """Join one course's columns ``(1, k, steps)``, in the history's floating dtype."""
        frame, columns = self.history.frame, []
        like = next(iter(by_name.values()))[0]
        for name in (name for name in self.design.columns if name != self.design.key):
            columns.append(
                by_name[name][0] if name in by_name else np.full_like(like, frame[name].iloc[0])
            )
        is_single = all(frame[name].dtype == "float32" for name in by_name)
        return torch.from_numpy(np.stack(columns, -1)).to(
            torch.float32 if is_single else torch.float64
        )

    def as_frame(self) -> pd.DataFrame:
        courses, count, steps = self.rows.ticks.shape
        flat = Rows(*(a.reshape(courses * count * steps, *a.shape[3:]) for a in self.rows))
        firsts = first_rows(self.history.frame, self.history.rows)
        frame = rows_as_frame(
            self.design, flat, firsts.iloc[np.arange(courses).repeat(count * steps)]
        )
        names = [name for name in self.design.columns if name != self.design.key]
        return self.labelled(frame[names], "path", np.arange(count))

    def labelled(self, frame: pd.DataFrame, title: str, labels: np.ndarray) -> pd.DataFrame:
        """Put the key, these labels and the step before rows ``(courses * labels * steps)``."""
        courses, _, steps = self.rows.ticks.shape
        course, label, step = np.indices((courses, len(labels), steps)).reshape(3, -1)
        frame.insert(0, unused_name("step", frame), step + 1)
        frame.insert(0, unused_name(title, frame), labels[label])
        if (key := self.history.key) is not None:
            frame.insert(0, key, self.history.rows.keys.iloc[course].array, allow_duplicates=True)
        return frame


@torch.no_grad()
def forecast(
    layers: Layers, outlook: Outlook | None, history: Read, count: int, generator: torch.Generator
) -> Forecast:
    """Draw so many paths of each course."""
    record, known = history.record, history.ahead
    is_moved = outlook is not None and known.shape[1] > 1
    rows = paths.futures(layers, record, known, max(count, FEWEST_PATHS * is_moved), generator)
    if outlook and is_moved:
        distances = outlook.distances(layers, record, known, rows.numbers, generator)
        numbers = moved(rows.numbers, distances)
        rows = rows._replace(
            numbers=numbers.clip(*paths.bounds_after(layers, record)[:, :, None, None])
        )
    return Forecast(layers.design, history, Rows(*(array[:, :count] for array in rows)))


def rows_as_frame(design: Design, rows: Rows, firsts: pd.DataFrame) -> pd.DataFrame:
    """Decode n rows. All other columns come from ``firsts``, which has a row for each."""
    columns = dict(firsts.reset_index(drop=True).items())
    if design.numbers:
        columns |= design.numbers.decode(rows.numbers).items()
    if design.cells:
        columns |= design.cells.schema.decode(design.cells.parts_of(rows.cells)).items()
    if design.clock:
        columns[design.clock.name] = design.clock.cells(rows.ticks)
    return pd.DataFrame(columns)
