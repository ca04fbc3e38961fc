"""From a data frame to the rows, the types and the run of a flow."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from triflow import checks
from triflow.flow import TriangularFlow
from triflow.rows import FEWEST_ROWS, RowSource
from triflow.tables import dtypes
from triflow.tables.codec import Codec
from triflow.tables.kinds import Kind, how_to_declare
from triflow.tables.margins.column_types import Sample
from triflow.tables.privacy.made_up import Likeness
from triflow.tables.privacy.people import GROUP_KEY, People, find_people
from triflow.tables.privacy.pools import hide_in_parts
from triflow.tables.schema.contexts import as_frame
from triflow.tables.schema.guessing import IGNORED, check_frame, infer
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import Schema
from triflow.training.run import Settings
from triflow.training.schedules import Stages, phases_of
from triflow.training.split import Split


@dataclass(frozen=True)
class Table:
    """The rows of a run, validation rows included, since the supports must hold them all.

    ``validation`` is the share to hold out, unless the last ``held_out`` rows were passed for that.
    ``groups`` has a code for each row's person, if the user has said whose the rows are, and
    ``key`` is the column in which they said it.
    """

    frame: pd.DataFrame
    context: pd.DataFrame | None
    weights: np.ndarray
    validation: float | None
    held_out: int
    groups: np.ndarray | None = None
    key: Any = None

    @classmethod
    def checked(
        cls, frame: pd.DataFrame, context: Any, weights: Any, validation: Any, groups: Any = None
    ) -> "Table":
        """Without the rows of weight zero."""
        check_frame(frame, "frame")
        contexts = None if context is None else _as_context(context, frame, "context")
        key = groups if checks.is_column_name(groups) else None
        labels = checks.take_groups(frame, groups, "frame")[1]
        labels = np.arange(len(frame)) if labels is False else labels
        codes = None if labels is None else checks.as_group_codes(labels, len(frame))
        row_weights = np.ones(len(frame))
        if weights is not None:
            row_weights = checks.as_weights(weights, len(frame)).numpy()
            used = row_weights > 0
            frame, row_weights = frame[used], row_weights[used]
            contexts = None if contexts is None else contexts[used]
            if codes is not None:  # numbered again, without the labels that are gone
                codes = pd.factorize(np.where(codes < 0, np.nan, codes)[used])[0]
        checks.check_count(len(frame), "the number of rows", FEWEST_ROWS)
        table = cls(frame, contexts, row_weights, None, 0, codes, key)
        rows, their_context = validation if isinstance(validation, tuple) else (validation, None)
        if isinstance(rows, pd.DataFrame):
            return table._with_held_out(rows, their_context)
        return replace(table, validation=None if rows is None else float(rows))

    def _with_held_out(self, rows: pd.DataFrame, context: Any) -> "Table":
        if set(rows.columns) != set(self.frame.columns) or rows.empty:
            raise ValueError("validation must have rows, and the same columns as frame")
        name, contexts, groups = "the context in validation=(rows, context)", self.context, None
        checks.check_context_expected(context, 0 if contexts is None else contexts.shape[1], name)
        if contexts is not None:
            contexts = pd.concat([contexts, _as_context(context, rows, name)[contexts.columns]])
        frame = pd.concat([self.frame, rows])
        if self.key is not None:
            groups = checks.as_group_codes(frame[self.key], len(frame))
        elif self.groups is not None:
            groups = np.r_[self.groups, self.groups.max() + 1 + np.arange(len(rows))]
        weights = np.r_[self.weights, np.full(len(rows), self.weights.mean())]
        return Table(frame, contexts, weights, None, len(rows), groups, self.key)

    def people(self, kept: Collection[Any]) -> People:
        """Among the frame's columns and the context's. ``kept`` ones are modelled in any case."""
        frames = [self.frame] if self.context is None else [self.context, self.frame]
        columns = {
            name: dtypes.plain(cells)
            for frame in frames
            for name, cells in frame.reset_index(drop=True).items()
        }
        flat = pd.DataFrame({k: v for k, v in columns.items() if dtypes.is_flat(v)})
        people = find_people(flat, kept, self.groups)
        if self.key is None:
            return people
        return replace(people, reasons=people.reasons | {self.key: GROUP_KEY})

    def split(
        self,
        values: np.ndarray,
        contexts: np.ndarray | None,
        people: People,
        settings: Settings,
        generator: torch.Generator,
    ) -> tuple[Sample, Split]:
        """The parts ``(parts, n)``, and the rows that train. A person's rows stay on one side."""
        places = np.arange(len(self.frame))
        contexts = values.T[:, :0] if contexts is None else contexts  # copies share those too
        index = torch.from_numpy(places)
        rows = RowSource(values.T, contexts, None, index, "frame", groups=people.groups)
        passed = places >= len(places) - self.held_out
        validation = rows.subset(passed) if self.held_out else self.validation
        split = settings.split(rows.subset(~passed), validation, generator)
        training = np.isin(places, split.training.index)
        return Sample(values, training, self.weights, people.persons), split


def rows_to_train_on(
    split: Split,
    sample: Sample,
    codec: Codec,
    flow: TriangularFlow,
    contexts: np.ndarray | None,
    labels: checks.Names,
) -> Split:
    """The same rows, with the flow's columns, contexts and weights, and small pools hidden."""
    values, usable = hide_in_parts(sample.values, codec, flow, sample.persons)
    x = np.ascontiguousarray(values[codec.learned].T)
    content: dict[str, Any] = {
        "x": x,
        "context": x[:, :0] if contexts is None else contexts,
        "weights": None if np.ptp(sample.weights) == 0 else torch.from_numpy(sample.weights),
        "names": (labels, None),
    }
    validation = split.validation and replace(split.validation, **content)
    return Split(replace(split.training, **content), validation, split.folds).keeping(usable)


def infer_schema(
    frame: pd.DataFrame, kinds: Mapping[Any, Kind | str], people: People, old: Schema
) -> tuple[Schema, list[Part]]:
    """``old`` with the frame's further columns, and their parts."""
    further = frame.drop(columns=[*old.columns, *old.left_out], errors="ignore")
    columns, parts, left_out = infer(further, kinds, people)
    for name, reason in left_out.items():
        if name not in kinds and reason != GROUP_KEY:
            keep = how_to_declare(name, "number" if frame[name].dtype.kind in "iuf" else "category")
            warnings.warn(
                f"column {name!r} looks like {reason}, and is left out; to keep it, pass {keep}",
                stacklevel=6,
            )
    stored = {column.name: dtypes.arrow_type_of(frame[column.name]) for column in columns}
    arrow_types = old.arrow_types | {name: own for name, own in stored.items() if own}
    likenesses = [
        Likeness.of(n, frame, reason) for n, reason in left_out.items() if reason != IGNORED
    ]
    columns, left_out = [*old.columns.values(), *columns], old.left_out | left_out
    return Schema(columns, left_out, arrow_types, old.likenesses + likenesses), parts


def with_labels(settings: Settings, codec: Codec, labels: tuple[Any, ...]) -> Settings:
    """The same, with each column that the schedule names replaced by the labels of its parts."""
    schema, phases = codec.schema, []
    for phase in phases_of(settings.schedule):
        if isinstance(phase, Stages) and phase.columns is not None:
            names = [c for c in phase.columns if c not in labels or c in schema.columns]
            parts = {p for name in schema.check_names(names, "Stages") for p in schema.parts[name]}
            pairs = zip(codec.learned, labels, strict=True)
            phase = replace(
                phase, columns=[own for part, own in pairs if part in parts or own in phase.columns]
            )
        phases.append(phase)
    return replace(settings, schedule=phases)


def _as_context(context: Any, frame: pd.DataFrame, argument: str) -> pd.DataFrame:
    contexts = as_frame(context)
    check_frame(contexts, argument)
    if len(contexts) != len(frame):
        raise ValueError(
            f"{argument} has {len(contexts):,} rows, and needs {len(frame):,}, one a row"
        )
    return contexts
