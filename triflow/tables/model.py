"""The model of a table, and ``fit_table``."""

import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from triflow import checks
from triflow.cdfs import CDF
from triflow.diagnostics.diagnosis import MOST_ROWS, Evidence, aligned
from triflow.files import FilePath
from triflow.flow.history import History
from triflow.flow.model_file import write_model
from triflow.flow.rows import FEWEST_ROWS
from triflow.modes import plain_mode, training_mode
from triflow.tables import dtypes
from triflow.tables.conditions import check_possible, encode_given, holes_of
from triflow.tables.design import design, order_rare_categories
from triflow.tables.fitting import train_flow, with_validation
from triflow.tables.flow import TableFlow
from triflow.tables.inference import check_frame, infer
from triflow.tables.kinds import IGNORE, Kind, how_to_declare
from triflow.tables.people import People, find_people
from triflow.tables.schema import Schema
from triflow.tables.summary import as_rows, summarise
from triflow.training.run import Settings

Seed = int | torch.Generator | None


class TableModel:
    """A generator of rows with an exact likelihood. ``fit_table`` makes one.

    Its samples carry no formal privacy guarantee.
    """

    def __init__(self, schema: Schema, flow: TableFlow) -> None:
        self.schema, self.flow = schema, flow

    @property
    def summary(self) -> pd.DataFrame:
        """The kind, support and missing share of each column. ``print(model)`` shows it."""
        return summarise(self.schema, self.flow)

    @property
    def history(self) -> History | None:
        """The record of the last training run."""
        return self.flow.history

    @torch.no_grad()
    def sample(
        self, n: int, given: Mapping[Any, Any] | None = None, seed: Seed = None
    ) -> pd.DataFrame:
        """``n`` new rows, with the training frame's names, order, dtypes and rounding.

        Args:
            n: The number of rows.
            given: ``{column: value}``, with one value or one for each row. None means missing.
            seed: Makes the draws repeatable.
        """
        n = checks.check_count(n, "n")
        with plain_mode():
            values = encode_given(self.schema, self.flow, {} if given is None else given, n)
            conditions = torch.arange(values.shape[1]).expand(n)
            return self.schema.decode(self.flow.draw(values, conditions, checks.as_generator(seed)))

    @torch.no_grad()
    def impute(
        self, frame: pd.DataFrame, columns: Sequence[Any] | None = None, seed: Seed = None
    ) -> pd.DataFrame:
        """A copy with each missing cell drawn given the row's others, as if it had been observed.

        A cell that the model cannot give, such as an unseen category, stays, and is not used.

        Args:
            frame: Rows with the model's columns.
            columns: The columns to fill. By default all that had a value in training.
            seed: Makes the draws repeatable.
        """
        names = self.schema.check_names(
            self.schema.columns if columns is None else columns, "columns"
        )
        values, rows = holes_of(self.schema, self.flow, frame, names)
        with plain_mode():
            parts = self.flow.draw(values, torch.arange(len(rows)), checks.as_generator(seed))
        drawn, filled = self.schema.decode(parts).set_axis(rows), frame.reset_index(drop=True)
        for name in names:
            holes = drawn[name][filled[name].isna().to_numpy()[rows]].dropna()
            if len(holes):
                filled[name] = dtypes.with_filled(filled[name], holes)
        return filled.set_axis(frame.index)

    def log_prob(self, frame: pd.DataFrame) -> torch.Tensor:
        """The log-probability ``(n,)`` of each row, with a density for continuous cells.

        A row that the model cannot give gets -inf, and a warning that names the cell.
        """
        return torch.tensor(self._score(frame).to_numpy().sum(1), device="cpu")

    def conditional_log_probs(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Each cell's log-probability given the earlier ones. A row sums to ``log_prob``."""
        return self._score(frame)

    @torch.no_grad()
    def rosenblatt(self, frame: pd.DataFrame, seed: Seed = None) -> pd.DataFrame:
        """Each stage's conditional CDF, randomised within its step, so that it is uniform."""
        values = self.schema.encode(frame)
        check_possible(self.schema, self.flow, values, frame, "frame")
        with plain_mode():
            u, _ = self.flow.residuals(values, checks.as_generator(seed))
        return pd.DataFrame(u.T, frame.index, list(self.flow.order))

    @training_mode()
    @checks.takes_options_of(Settings)
    def train(self, frame: pd.DataFrame, validation: Any = None, **options: Any) -> History:
        """Train on, in place. The options are ``triflow.train``'s, with names in a ``Stages``."""
        settings, (frame, validation) = Settings(**options), with_validation(frame, validation)
        values = self.schema.encode(frame)
        check_possible(self.schema, self.flow, values, frame, "frame")
        generator = checks.as_generator(settings.seed)
        groups = _people_in(frame, self.schema.columns).groups
        return train_flow(self.flow, self.schema, values, groups, validation, settings, generator)

    @checks.takes_options_of(Settings)
    def grow(
        self,
        frame: pd.DataFrame,
        *,
        kinds: Mapping[Any, Kind | str] | None = None,
        validation: float | pd.DataFrame | None = None,
        order: Sequence[Any] | str | None = None,
        parents: Mapping[Any, Sequence[Any]] | str | None = None,
        hidden_features: Sequence[int] | None = None,
        **options: Any,
    ) -> "TableModel":
        """A new model with the frame's further columns. The options are ``fit_table``'s."""
        return _fit(frame, self, kinds, validation, order, parents, hidden_features, **options)

    def save(self, path: FilePath) -> None:
        """Write a model file that ``triflow.load`` opens. It holds no training rows."""
        write_model(path, "table", self.schema.to_config() | self.flow.to_config(), self.flow)

    @classmethod
    def from_config(cls, config: dict[str, Any], cdf: CDF | None) -> "TableModel":
        """An untrained model of a saved shape."""
        return cls(Schema.from_config(config), TableFlow.from_config(config))

    def load_state_dict(self, state: dict[str, torch.Tensor], assign: bool = False) -> None:
        self.flow.load_state_dict(state, assign=assign)

    def evidence(
        self, frame: pd.DataFrame, training: pd.DataFrame | None, generator: torch.Generator
    ) -> Evidence:
        """What ``triflow.diagnose`` examines."""
        check_frame(frame, "x")
        frame = frame.iloc[torch.randperm(len(frame), generator=generator)[:MOST_ROWS].numpy()]
        values = self.schema.encode(frame)
        impossible = np.isinf(pd.DataFrame(self._cell_scores(values)))
        possible = ~impossible.to_numpy().any(1)
        frame = frame[possible]
        u, surprises = self.flow.residuals(values[:, possible], generator)
        order = [stage.part for stage in self.flow.stages]

        def numbers(rows: pd.DataFrame) -> np.ndarray:
            return np.nan_to_num(self.schema.encode(rows)[order].T, nan=-np.inf)

        return Evidence(
            list(self.flow.order),
            numbers(frame),
            numbers(self.sample(len(frame), seed=generator)),
            u.T,
            surprises.T,
            None if training is None else numbers(training),
            impossible.sum().to_dict(),
        )

    def _cell_scores(self, values: np.ndarray) -> dict[Any, np.ndarray]:
        with plain_mode(), torch.no_grad():
            scores = self.flow.log_probs(values)
        return {name: scores[parts].sum(0) for name, parts in self.schema.parts.items()}

    def _score(self, frame: pd.DataFrame) -> pd.DataFrame:
        sums = self._cell_scores(self.schema.encode(frame))
        for name, own in sums.items():
            if len(bad := np.flatnonzero(np.isinf(own))):
                warnings.warn(
                    f"{len(bad):,} of {len(own):,} rows have log_prob -inf: column {name!r} holds "
                    f"a value that the model cannot give, such as {frame[name].tolist()[bad[0]]!r}",
                    stacklevel=3,
                )
        return pd.DataFrame(sums, frame.index)

    def __str__(self) -> str:
        return aligned(as_rows(self.summary))


@checks.takes_options_of(Settings)
def fit_table(
    frame: pd.DataFrame,
    seed: Seed = 0,
    progress: bool = True,
    *,
    kinds: Mapping[Any, Kind | str] | None = None,
    validation: float | pd.DataFrame | None = None,
    order: Sequence[Any] | str | None = None,
    parents: Mapping[Any, Sequence[Any]] | str | None = None,
    hidden_features: Sequence[int] | None = None,
    **options: Any,
) -> TableModel:
    """Fit a data frame of numbers, categories, times and missing cells.

    Columns that identify people are left out, and text categories with fewer than five rows are
    pooled, unless ``kinds`` declares them.

    Args:
        frame: At least 10 rows. Its index is not modelled.
        seed: Makes the run repeatable.
        progress: Whether to show what was inferred, and a progress bar, on standard error.
        kinds: ``{column: kind}``, in place of what is inferred: a ``Number``, a ``Category`` or a
            ``Time``, or "number", "integer", "continuous", "category", "time" or "ignore".
        validation: The share of the rows to hold out, or held-out rows.
        order: The names of the columns to model first, or "auto".
        parents: ``{column: its parents}``, or "auto", which is the default above 60 columns.
        hidden_features: The widths of each stage's network.
        **options: Those of ``triflow.train``, such as ``objective``, ``schedule``, ``checkpoint``.

    Examples:
        >>> frame = pd.DataFrame({"size": ["S", "M", "L"] * 20, "count": [1, 4, None, 2] * 15})
        >>> fit_table(frame, steps=10, progress=False).sample(5).shape
        (5, 2)
    """
    return _fit(
        frame,
        None,
        kinds,
        validation,
        order,
        parents,
        hidden_features,
        seed=seed,
        progress=progress,
        **options,
    )


@training_mode()
def _fit(
    frame: pd.DataFrame,
    kept: TableModel | None,
    kinds: Mapping[Any, Kind | str] | None = None,
    validation: Any = None,
    order: Any = None,
    parents: Any = None,
    hidden_features: Sequence[int] | None = None,
    **options: Any,
) -> TableModel:
    settings = Settings(**options)
    check_frame(frame, "frame")
    checks.check_count(len(frame), "the number of rows", FEWEST_ROWS)
    frame, validation = with_validation(frame, validation)
    old, kinds = kept.schema if kept else Schema([], {}, {}), {} if kinds is None else kinds
    people = _people_in(frame, {*old.columns, *(name for name in kinds if kinds[name] != IGNORE)})
    columns, parts, left_out = infer(
        frame.drop(columns=[*old.columns, *old.left_out], errors="ignore"), kinds, people
    )
    for name, reason in left_out.items():
        if name not in kinds:
            keep = how_to_declare(name, "number" if frame[name].dtype.kind in "iuf" else "category")
            warnings.warn(
                f"column {name!r} looks like {reason}, and is left out; to keep it, pass {keep}",
                stacklevel=5,
            )
    stored = {column.name: dtypes.arrow_type_of(frame[column.name]) for column in columns}
    arrow_types = old.arrow_types | {name: own for name, own in stored.items() if own}
    schema = Schema([*old.columns.values(), *columns], old.left_out | left_out, arrow_types)
    values, generator = schema.encode(frame), checks.as_generator(settings.seed)
    if kept:
        check_possible(old, kept.flow, values[: old.size], frame, "frame")
    order_rare_categories(schema, values, old.size)
    flow = design(
        schema,
        parts,
        values,
        people,
        order,
        parents,
        hidden_features,
        generator,
        kept.flow if kept else None,
    )
    model, first = TableModel(schema, flow), len(kept.flow.stages) if kept else 0
    if settings.progress:
        print(model, file=sys.stderr)
    if len(flow.stages) > first:
        train_flow(flow, schema, values, people.groups, validation, settings, generator, first)
    return model


def _people_in(frame: pd.DataFrame, kept: Collection[Any]) -> People:
    columns = {name: dtypes.plain(cells) for name, cells in frame.reset_index(drop=True).items()}
    flat = {name: cells for name, cells in columns.items() if dtypes.is_flat(cells)}
    return find_people(pd.DataFrame(flat), kept)
