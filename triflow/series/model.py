"""The model of a series or a panel. Its methods turn frames into records, and paths into frames."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks, memory, positions
from triflow.checks import Seed
from triflow.files import FilePath
from triflow.flow import TriangularFlow
from triflow.inference.arguments import generator_of, query
from triflow.series import paths, saving
from triflow.series.courses import as_frame
from triflow.series.forecasts import Forecast, forecast, rows_as_frame
from triflow.series.layers import Layers, Replay
from triflow.series.outlook import Outlook
from triflow.series.reading import read
from triflow.series.starts import Starts
from triflow.series.summary import describe
from triflow.storage import write_model
from triflow.tables import dtypes
from triflow.tables.io.options import ColumnHint, Spelling
from triflow.tables.privacy.made_up import Maker
from triflow.tables.schema.inexact import frame_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BYTES_A_DRAWN_VALUE = 32.0  # A forecast holds about four copies of its values.


class SeriesModel:
    """The law of each row of a series, given the earlier ones. ``fit_series`` makes one.

    Its methods take rows in the form that it was fitted to, in any order. Rows without the column
    of the groups are one series, unless ``groups`` has a label for each. ``print(model)`` shows
    what it has chosen.

    Examples:
        >>> from triflow import fit_series
        >>> days = pd.date_range("2024-01-01", periods=60)
        >>> frame = pd.DataFrame({"day": days, "sold": np.random.default_rng(0).poisson(3, 60)})
        >>> model = fit_series(frame, time="day", steps=5, progress=False)
        >>> model.forecast(frame, steps=2, quantiles=[0.5]).day.dt.day.tolist()
        [1, 2]
        >>> model.log_prob(frame).shape
        torch.Size([60])
    """

    def __init__(
        self,
        layers: Layers,
        outlook: Outlook | None,
        starts: Starts | None,
        spellings: dict[str, Spelling],
    ) -> None:
        self.layers = layers
        self.outlook = outlook
        self.starts = starts
        self.spellings = spellings

    def __str__(self) -> str:
        return describe(self.layers, self.outlook)

    @property
    def flows(self) -> dict[str, TriangularFlow]:
        """The flows inside, by what each models. Each has the ``history`` of its training."""
        layers = self.layers
        flows = {
            "first": layers.first_table and layers.first_table.flow,
            "cells": layers.table and layers.table.flow,
            "numbers": layers.flow,
            "outlook": self.outlook and self.outlook.flow,
            "starts": self.starts and self.starts.table and self.starts.table.flow,
        }
        return {name: flow for name, flow in flows.items() if flow}

    def to(self, device: torch.device | str) -> "SeriesModel":
        """Move the flows, in place. Results stay on the CPU."""
        saving.tensors_of(self).to(checks.check_device(device))
        return self

    @query
    @dtypes.takes_frames
    def forecast(
        self,
        history: Any,
        steps: int,
        n: int = 1000,
        *,
        context: Any = None,
        groups: Any = None,
        quantiles: Sequence[float] | None = None,
        chart: FilePath | None = None,
        seed: Seed = None,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Draw ``n`` joint paths of the next ``steps`` rows, for each series in the history.

        Args:
            history: The rows so far. More of them, up to a few thousand, give a better forecast.
            steps: How many rows to look ahead. A panel's courses are taken to go on that long.
            n: The number of paths.
            context: Its rows for the history, followed by ``steps`` more. With several series,
                those come series by series, in the order in which the series first appear.
            groups: A label for each row, if the history has no column of them.
            quantiles: Probabilities, whose quantiles are then given in place of the paths.
            chart: A file, such as "fan.png", that gets the fan chart of these paths.
            seed: Makes the draws repeatable.
            generator: In place of the seed.

        Returns:
            For an array, a tensor ``(n, steps, d)`` or ``(quantiles, steps, d)``. For a frame, a
            frame with the further columns ``path`` or ``quantile``, and ``step``. Only numbers have
            quantiles.
        """
        if quantiles is not None:
            chances = checks.as_tensor(quantiles, "quantiles").double().flatten()
            checks.check_range(chances, "quantiles", 0, 1, "each must lie in [0, 1]")
        drawn = self._forecast(history, steps, n, context, groups, generator_of(seed, generator))
        if chart is not None:
            from triflow.series.chart import save_chart  # matplotlib is slow to import.

            save_chart(drawn, chart)
        result = drawn if quantiles is None else drawn.quantiles(chances.numpy())
        is_frame = isinstance(frame_of(history), pd.DataFrame | pd.Series)
        return result.as_frame() if is_frame or groups is not None else result.as_tensor()

    @query
    @dtypes.takes_frames
    def fan_chart(
        self,
        history: Any,
        steps: int,
        n: int = 1000,
        *,
        context: Any = None,
        groups: Any = None,
        seed: Seed = None,
    ) -> "Figure":
        """Forecast, and give a figure of the median, the 50% and 90% bands, and two paths."""
        from triflow.series.chart import fan_chart  # matplotlib is slow to import.

        return fan_chart(
            self._forecast(history, steps, n, context, groups, checks.as_generator(seed))
        )

    @query
    def sample(
        self, n: int, seed: Seed = None, *, generator: torch.Generator | None = None
    ) -> pd.DataFrame:
        """Draw ``n`` new groups with made-up keys, as a frame like the one that was fitted."""
        n, design = checks.check_count(n, "n"), self.layers.design
        if self.starts is None:
            raise ValueError(
                "new groups need a model of at least 10 groups; use forecast for paths"
            )
        if design.known:
            raise ValueError("new groups would have no context; fit it as further columns of x")
        generator = generator_of(seed, generator)
        firsts, courses, rows = paths.new_courses(self.layers, self.starts, max(n, 1), generator)
        firsts = Maker([self.starts.likeness], checks.draw_seed(generator)).added_to(firsts)
        frame = rows_as_frame(design, rows, firsts.iloc[courses])[design.columns]
        return frame if n else frame[:0]

    @query
    @dtypes.takes_frames
    def log_prob(self, x: Any, context: Any = None, *, groups: Any = None) -> Tensor:
        """Give the log-likelihood ``(T,)`` of each row given the earlier ones, in the rows' order.

        A long series' numbers count by their density, and its holes not at all. Where times are
        irregular, a row's term includes the gap to the next one, or in a panel that there is none.
        A group's constants and its first time are taken as given.
        """
        given = read(self.layers.design, as_frame(x, "x"), context, groups, "x")
        layers, design, courses = self.layers, self.layers.design, given.record.courses
        replay = Replay(design, given.record, layers.numbers)
        totals = torch.zeros(len(given.frame), dtype=torch.float64)
        for table, at in layers.tables(courses.ages[courses.slots]):
            cells = design.cell_rows(given.frame[at[0]], [*table.schema.columns])
            totals[at[0]] = table.log_prob(cells, replay.cell_contexts[at])
        if design.numbers and layers.flow:
            line, log_slopes = design.numbers.to_line(design.numbers.values(given.frame, "x"))
            for column, view in enumerate(replay.number_views()):
                is_seen = ~np.isnan(line[:, column])
                values = torch.from_numpy(line[is_seen, column, None])
                terms = positions.log_probs(layers.flow, view.take(courses.slots[is_seen]), values)
                totals[is_seen] += terms.cpu() + torch.from_numpy(log_slopes[is_seen, column])
        return totals

    def save(self, path: FilePath) -> None:
        """Write a model file that ``triflow.load`` opens. It holds no rows, and so no history."""
        write_model(path, "series", saving.to_config(self), saving.tensors_of(self))

    def column_hints(self) -> dict[Any, ColumnHint]:
        """Say how a later file must be read, for each column that the model takes."""
        design = self.layers.design
        fields: dict[Any, Any] = {design.key: {"content": "text"}}
        codecs: list[Any] = [design.known, design.constants, design.numbers, design.cells]
        for codec in filter(None, codecs):
            fields |= {name: column.hints for name, column in codec.schema.columns.items()}
        if design.clock:
            fields[design.clock.name] = design.clock.hints
        return {
            name: ColumnHint(**self.spellings.get(name, {}) | hints, may_be_missing=True)
            for name, hints in fields.items()
            if name not in (None, design.gap)
        }

    def _forecast(
        self,
        history: Any,
        steps: int,
        n: int,
        context: Any,
        groups: Any,
        generator: torch.Generator,
    ) -> Forecast:
        steps, n = checks.check_count(steps, "steps", 1), checks.check_count(n, "n", 1)
        design, frame = self.layers.design, as_frame(history, "history")
        given = read(design, frame, context, groups, "history", steps)
        size = _BYTES_A_DRAWN_VALUE * len(given.rows.keys) * n * steps * len(design.columns)
        memory.check_memory(size, "a forecast of so many paths and steps", torch.device("cpu"))
        return forecast(self.layers, self.outlook, given, n, generator)

    def _layers_to_check(self, x: Any, context: Any, training: Any, groups: Any) -> Any:
        """Encode the arguments of ``diagnose``, which knows nothing of series."""
        from triflow.series.checking import layers_to_check

        return layers_to_check(self.layers, x, context, training, groups)
