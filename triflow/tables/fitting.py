"""The rows of a training run on a table, from the user's arguments to the flow's training loop.

A ``Table`` holds the checked arguments. ``Table.encoded`` turns its columns into *parts*, the
numbers that encode them, and splits the rows into those that train and those that validate.
``train_flow`` hands them to ``triflow.training``. ``building.build`` and ``TableModel.train`` both
take these steps; between them, ``build`` also designs the flow.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from triflow import checks
from triflow.columns import ColumnType
from triflow.columns.tails import Tails
from triflow.flow import TriangularFlow
from triflow.history import History
from triflow.observed import Readings
from triflow.rows import FEWEST_ROWS, RowSource
from triflow.tables.codec import Codec
from triflow.tables.guesses import with_guesses
from triflow.tables.holes import find_holes, first_completion
from triflow.tables.kinds import Kind
from triflow.tables.margins.column_types import Sample
from triflow.tables.privacy.people import GROUP_KEY, People, find_people
from triflow.tables.privacy.persons import Persons
from triflow.tables.queries.conditions import Translator
from triflow.tables.rules.applying.wrapper import relations_of
from triflow.tables.schema.contexts import ContextCodec, as_frame
from triflow.tables.schema.inexact import Seen, TableRows, with_inexact
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import NO_COLUMNS, Schema, check_frame
from triflow.training import Options, Split, split_rows, train_on
from triflow.training.checkpoints import as_checkpoint

_VALIDATION_CONTEXT = "the context in validation=(rows, context)"


class Encoded(NamedTuple):
    """A table's n rows as numbers.

    Attributes:
        sample: Their parts, weights and persons, and which of them train.
        split: Which rows train and which validate, with their contexts ``(n, c)``.
        generator: The run's source of randomness, from which the split was drawn.
        holes: For a flow of complete values, its cells ``(n, d)`` of which the sample has a guess.
    """

    sample: Sample
    split: Split
    generator: torch.Generator
    holes: np.ndarray | None = None

    def completed(self, codec: Codec, types: Sequence[ColumnType]) -> "Encoded":
        """Give the rows for a flow of complete values, whose columns have these types."""
        holes = find_holes(codec, types, self.sample.values)
        sample, contexts = self.sample, self.split.training.context
        if holes.any():
            sample = first_completion(codec, types, sample, holes, contexts, self.generator)
        return self._replace(sample=sample, holes=holes)


@dataclass(frozen=True)
class Table:
    """The n rows of a run. Validation rows are among them, since the supports must hold them too.

    Attributes:
        seen: The columns to model.
        context: The given columns, if there are any.
        weights: The rows' weights ``(n,)``, all positive.
        groups: The user's code ``(n,)`` for each row's person, or -1 where that is unknown. It is
            None if the user passed no groups.
        key: The name of the column that holds the groups, if the user named one.
        validation: The share of the rows to hold out, or None for the default.
        held_out: How many of the last rows the user passed to be held out, in place of a share.
    """

    seen: Seen
    context: pd.DataFrame | None
    weights: np.ndarray
    groups: np.ndarray | None
    key: Any
    validation: float | None = None
    held_out: int = 0

    @classmethod
    def checked(
        cls,
        rows: TableRows,
        context: Any,
        weights: Any,
        validation: Any,
        groups: Any = None,
        kinds: Mapping[Any, Kind | str] | None = None,
        schema: Schema = NO_COLUMNS,
    ) -> "Table":
        """Check these arguments of ``fit_table``, and drop the rows of weight zero.

        The ``schema`` has the columns that are fitted already.
        """
        seen = Seen.of(rows, "frame", schema, kinds)
        frame, count = seen.frame, len(seen)
        context = None if context is None else _as_context(context, count, "context")
        _, labels = checks.take_groups(frame, groups, "frame")
        if labels is False:  # No two rows are the same person's.
            labels = np.arange(count)
        codes = None if labels is None else checks.as_group_codes(labels, count)
        key = groups if checks.is_column_name(groups) else None

        table = cls(seen, context, np.ones(count), codes, key)
        if weights is not None:
            table = table._weighted(checks.as_weights(weights, count).numpy())
        checks.check_count(len(table.frame), "the number of rows", FEWEST_ROWS)

        held_out, its_context = validation if isinstance(validation, tuple) else (validation, None)
        if isinstance(held_out, TableRows):
            further = Seen.of(held_out, "validation", schema, seen.kinds_like_these(kinds or {}))
            table = table._with_held_out(further, its_context)
        elif held_out is not None:
            table = replace(table, validation=float(held_out))
        return replace(table, seen=table.seen.keeping_signs(schema, kinds or {}))

    @property
    def frame(self) -> pd.DataFrame:
        """The exact cells. A censored or noisy one is missing here."""
        return self.seen.frame

    @property
    def holes_are_unknown(self) -> bool:
        """Whether the rows came as ``Observed``, so that their holes are not to be modelled."""
        return self.seen.holes_are_unknown

    def with_unknown_holes(self) -> "Table":
        """Give the same rows, as if they had come as ``Observed``."""
        return replace(self, seen=replace(self.seen, holes_are_unknown=True))

    def people(self, declared: Collection[Any]) -> People:
        """Find the people in the frame and the context. No ``declared`` column is left out."""
        given = {} if self.context is None else self.context
        people = find_people({**given, **self.frame}, declared, self.groups)
        if self.key is None:
            return people
        return replace(people, reasons={**people.reasons, self.key: GROUP_KEY})

    def encoded(
        self,
        schema: Schema,
        context_codec: ContextCodec | None,
        people: People,
        options: Options,
        described: Sequence[Part] = (),
        fitted: Translator | None = None,
    ) -> Encoded:
        """Encode the rows and split them. All rows of a person train, or all validate.

        Censored and noisy cells get a guess: from the ``fitted`` model in its own columns, and
        otherwise within the bounds and on the grids of the ``described`` parts.
        """
        parts = schema.encode(self.frame)
        inexact = schema.encode_readings(self.seen.inexact)
        row_numbers = np.arange(len(self.frame))
        contexts = encode_context(context_codec, self.context, people.persons)
        if contexts is None:
            contexts = parts.T[:, :0]
        index = torch.from_numpy(row_numbers)
        # The split is given all parts, so that it can keep duplicate rows together.
        known = parts.copy() if inexact else parts
        for part, cells in inexact.items():  # There, an inexact cell goes by a finite end.
            end = cells.high.where(cells.high.isfinite(), cells.low)
            known[part] = np.where(cells.is_hole, parts[part], end)
        rows = RowSource(known.T, contexts, None, index, "frame", groups=people.groups)

        is_held_out = row_numbers >= row_numbers.size - self.held_out
        validation = rows.subset(is_held_out) if self.held_out else self.validation
        generator = checks.as_generator(options.seed)
        split = split_rows(rows.subset(~is_held_out), validation, options, generator)
        trains = np.isin(row_numbers, split.training.index)
        sample = Sample(parts, trains, self.weights, people.persons, options.tail_rng, inexact)
        if inexact:
            sample = with_guesses(sample, self.seen, described, fitted, contexts, generator)
        return Encoded(sample, split, generator)

    def _weighted(self, weights: np.ndarray) -> "Table":
        """Attach weights ``(n,)``, and drop the rows whose weight is zero."""
        used = weights > 0
        context = None if self.context is None else self.context[used]
        groups = None if self.groups is None else self.groups[used]
        return Table(self.seen.take(used), context, weights[used], groups, self.key)

    def _with_held_out(self, rows: Seen, held_out_context: Any) -> "Table":
        """Append validation rows. With groups but no key column, each is a new person's."""
        if {*rows.frame.columns} != {*self.frame.columns} or rows.frame.empty:
            raise ValueError("validation must have rows, and the same columns as frame")
        context, groups, count = self.context, self.groups, len(rows)
        width = 0 if context is None else context.columns.size
        checks.check_context_expected(held_out_context, width, _VALIDATION_CONTEXT)
        if context is not None:
            further = _as_context(held_out_context, count, _VALIDATION_CONTEXT)
            context = pd.concat([context, further[context.columns]])
        seen = self.seen.followed_by(rows)
        if self.key is not None:
            groups = checks.as_group_codes(seen.frame[self.key], len(seen))
        elif groups is not None:
            groups = np.append(groups, groups.max() + 1 + np.arange(count))
        weights = np.pad(self.weights, (0, count), "mean")
        return Table(seen, context, weights, groups, self.key, held_out=count)


def encode_context(
    codec: ContextCodec | None, context: Any, persons: Persons | None = None
) -> np.ndarray | None:
    """Give the flow's context ``(n, c)``, or None for a model that has and gets no context."""
    if codec is None:
        if context is not None:
            raise ValueError("context is not expected")
        return None
    if context is None:
        raise ValueError(f"context is missing: this model needs {[*codec.schema.columns]}")
    return codec.encode(context, persons)


def train_flow(
    flow: TriangularFlow,
    codec: Codec,
    encoded: Encoded,
    options: Options,
    tails: Mapping[int, Tails] | None = None,
    frozen: TriangularFlow | None = None,
) -> History:
    """Train a table's flow in place. ``tails`` and ``frozen`` are as for ``train_on``."""
    labels = flow.names or ()
    options = options.map_columns(lambda names: _labels_of(names, codec, labels))
    split = _as_flow_rows(encoded, codec, flow)
    return train_on(flow, split, options, encoded.generator, tails, frozen, labels)


def for_second_flow(options: Options) -> Options:
    """Give the options of a run that follows another in one call, and so needs its own file."""
    checkpoint = as_checkpoint(options.checkpoint)
    return replace(options, checkpoint=checkpoint and checkpoint.with_suffix("complete"))


def _as_flow_rows(encoded: Encoded, codec: Codec, flow: TriangularFlow) -> Split:
    """Fill the split with the flow's rows and their weights, as training may see them.

    Where very few persons have a category, it is disguised: replaced by that of a random other row
    (see ``privacy/pools.py``).
    """
    sample, split, _, holes = encoded
    real = codec.rows_of(sample.values)
    x = codec.rows_of(codec.schema.disguised(sample.values, sample.persons))
    weights = torch.from_numpy(sample.weights) if np.ptp(sample.weights) else None
    content: dict[str, Any] = {"x": x, "weights": weights, "names": (flow.names, None)}
    inexact = {k: sample.inexact[p] for k, p in enumerate(codec.learned) if p in sample.inexact}
    holes = np.zeros(x.shape, dtype=bool) if holes is None else holes
    if inexact or holes.any():
        readings = Readings.exact(torch.from_numpy(x)).with_holes(torch.from_numpy(holes))
        content["readings"] = with_inexact(readings, inexact)
    validation = split.validation and replace(split.validation, **content)
    split = Split(replace(split.training, **content), validation, split.folds)

    # A disguised cell could break a rule on its column, so a row with such a cell is dropped.
    ruled_columns: set[int] = set()
    for column, column_type in enumerate(flow.types):
        if relations := relations_of(column_type):
            ruled_columns.update([column], relations.sources)
    is_disguised = (x != real) & ~np.isnan(real)
    return split.keeping(~is_disguised[:, [*ruled_columns]].any(1))


def _labels_of(listed: Sequence[Any], codec: Codec, labels: Sequence[Any]) -> list[Any]:
    """Translate the names that a ``Stages`` lists into names of the flow's columns, its ``labels``.

    A table's column, such as "sold", stands for all its learned parts. A label, such as
    "sold (day)", stands for itself.
    """
    schema = codec.schema
    names = [name for name in listed if name not in labels or name in schema.columns]
    schema.check_names(names, "Stages")
    return [
        label
        for part, label in zip(codec.learned, labels, strict=True)
        if label in listed or schema.owners[part] in names
    ]


def _as_context(context: Any, rows: int, argument: str) -> pd.DataFrame:
    """Convert a context to a frame, and require exactly so many rows of it."""
    frame = as_frame(context)
    check_frame(frame, argument)
    if len(frame) != rows:
        raise ValueError(f"{argument} has {len(frame):,} rows, and needs {rows:,}, one a row")
    return frame
