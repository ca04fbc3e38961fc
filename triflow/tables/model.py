"""The model of a table: a codec for data frames around a flow.

This module has the methods that score, train, grow and save. Those that draw or condition come from
``queries/methods.py``, and ``building.build`` makes the model's pieces. A *part* is one of the
numbers that encode a column. A *carried* part is computed from another, and is not in the flow.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from triflow import checks
from triflow.cdfs import CDF
from triflow.checks import Data, Seed
from triflow.files import FilePath
from triflow.flow import TriangularFlow
from triflow.flow.construction.building import from_config
from triflow.flow.construction.config import DeclaredTails, to_config
from triflow.history import History
from triflow.modes import plain_mode, training_mode
from triflow.rows import RowSource
from triflow.storage import write_model
from triflow.tables import dtypes
from triflow.tables.building import Built, Choices, build
from triflow.tables.codec import Codec
from triflow.tables.consistency import check_table
from triflow.tables.fitting import Table, encode_context, for_second_flow, train_flow
from triflow.tables.io.options import ColumnHint, Spelling
from triflow.tables.kinds import Kind
from triflow.tables.privacy.people import GROUP_KEY, People
from triflow.tables.queries.conditions import check_possible
from triflow.tables.queries.methods import TableQueries
from triflow.tables.rules.applying.saved import COLUMN_KINDS
from triflow.tables.schema.contexts import ContextCodec
from triflow.tables.schema.inexact import Seen, TableRows, frame_of
from triflow.tables.schema.parts import IMPOSSIBLE
from triflow.tables.schema.schema import Schema
from triflow.tables.summary import CARRIED, describe, summarise
from triflow.training import Options, takes_options


class TableModel(TableQueries):
    """A generator of rows with an exact likelihood. ``fit_table`` makes one.

    If it was fitted with a context, each method needs one: a frame with a single row, or with
    one for each row of the data. Its samples carry no formal privacy guarantee.

    Attributes:
        flow: The ``TriangularFlow`` inside. It has a column for each stage, in the model's order.
        spellings: How its columns were written, if they came from ``read_table``. The command line
            reads later files in the same way.

    Examples:
        >>> from triflow import fit_table
        >>> frame = pd.DataFrame({"size": ["S", "M", "L"] * 20, "count": [1, 4, None, 2] * 15})
        >>> model = fit_table(frame, steps=1, progress=False)
        >>> model.log_prob(frame).shape, model.conditional_log_probs(frame).shape
        (torch.Size([60]), (60, 2))
        >>> wider = model.grow(frame.assign(sold=[True, False] * 30), steps=1, progress=False)
        >>> wider.summary.index.tolist()
        ['size', 'count', 'sold']
    """

    def __init__(
        self,
        codec: Codec,
        flow: TriangularFlow,
        context_codec: ContextCodec | None,
        spellings: dict[str, Spelling],
        complete_flow: TriangularFlow | None = None,
    ) -> None:
        self.codec = codec
        self.flow = flow
        self.context_codec = context_codec
        self.spellings = spellings
        self._complete_flow = complete_flow

    def __str__(self) -> str:
        return describe(self.codec, self.flow)

    @property
    def schema(self) -> Schema:
        return self.codec.schema

    @property
    def complete(self) -> "TableModel":
        """The model of complete values, which ``impute`` uses. Its only holes are structural.

        It shares this model's second flow. It is this model itself if the rows had hardly any
        holes, or came as ``Observed``.
        """
        flow = self._second_flow
        if flow is None:
            return self
        return TableModel(self.codec, flow, self.context_codec, self.spellings, flow)

    @property
    def summary(self) -> pd.DataFrame:
        """Each column's kind, support, missing share and rules. ``print(model)`` shows it."""
        return summarise(self.codec, self.flow)

    @property
    def rules(self) -> list[str]:
        """The rules that were found or declared."""
        return [text for _, text in self.codec.rules]

    @property
    def history(self) -> History | None:
        """The record of the last training run."""
        return self.flow.history

    def to(self, device: torch.device | str) -> "TableModel":
        """Move the model, in place."""
        for flow in self.flow, self.complete.flow:
            flow.to(checks.check_device(device))
        return self

    @dtypes.takes_frames
    def log_prob(self, frame: TableRows, context: pd.DataFrame | None = None) -> torch.Tensor:
        """Give the log-probability ``(n,)`` of each row, with a density for continuous cells.

        A row that the model cannot give gets -inf, and a warning that names the cell. Censored
        and noisy cells count as in ``marginal_log_prob``.
        """
        seen = Seen.of(frame, "frame", self.schema)
        if not seen.is_plain:
            return self._model_for(frame)._log_prob_of_inexact(seen, context)
        return torch.from_numpy(self._score(seen.frame, context).to_numpy().sum(1))

    @dtypes.takes_frames
    def conditional_log_probs(
        self, frame: TableRows, context: pd.DataFrame | None = None
    ) -> pd.DataFrame:
        """Give each cell's log-probability given the earlier ones. A row sums to ``log_prob``."""
        seen = Seen.of(frame, "frame", self.schema)
        if not seen.is_plain:
            return self._model_for(frame)._terms_of_inexact(seen, context)
        return self._score(seen.frame, context)

    @torch.no_grad()
    @plain_mode()
    @dtypes.takes_frames
    def rosenblatt(
        self, frame: TableRows, seed: Seed = None, *, context: pd.DataFrame | None = None
    ) -> pd.DataFrame:
        """Give each stage's conditional CDF in each row, as a frame with a column for each stage.

        Where a value has a probability of its own, the result is drawn within the CDF's step, so
        that it is uniform under the model. So is the true value of a censored or noisy cell.
        """
        seen, generator = Seen.of(frame, "frame", self.schema), checks.as_generator(seed)
        parts = self._translator.completed(seen, self._context_rows(context, len(seen)), generator)
        contexts = self._contexts(context, len(seen))
        check_possible(self.codec, self.flow, parts, seen.shown)
        u = self.flow.rosenblatt(self.codec.rows_of(parts), contexts, generator)
        return pd.DataFrame(u.cpu().numpy(), seen.frame.index, pd.Index(self.flow.names))

    @training_mode()
    @takes_options()
    @dtypes.takes_frames
    def train(
        self,
        frame: TableRows,
        validation: Any = None,
        *,
        context: pd.DataFrame | None = None,
        weights: Data | None = None,
        groups: Any = None,
        **options: Any,
    ) -> History:
        """Train further, in place, with ``fit_table``'s arguments. A ``Stages`` lists names."""
        training = Options(**options)
        table = self._table(frame, context, weights, validation, groups, None)
        model = self.complete if table.holes_are_unknown else self
        people = table.people(self.schema.columns)
        encoded = table.encoded(
            self.schema, self.context_codec, people, training, (), model._translator
        )
        values, shown = encoded.sample.values, table.seen.shown
        for checked in model, self.complete:
            is_unknown = table.holes_are_unknown or checked is not model
            check_possible(self.codec, checked.flow, values, shown, is_unknown)

        def train_complete(options: Options) -> History:
            flow = self.complete.flow
            return train_flow(flow, self.codec, encoded.completed(self.codec, flow.types), options)

        if table.holes_are_unknown:
            return train_complete(training)
        history = train_flow(self.flow, self.codec, encoded, training)
        if self._second_flow is not None and not history.interrupted:
            history.interrupted = train_complete(for_second_flow(training)).interrupted
        return history

    @takes_options()
    @dtypes.takes_frames
    def grow(
        self,
        frame: TableRows,
        *,
        context: pd.DataFrame | None = None,
        weights: Data | None = None,
        groups: Any = None,
        kinds: Mapping[Any, Kind | str] | None = None,
        rules: Sequence[str] = (),
        drop_rules: Sequence[str] | str = (),
        tails: DeclaredTails = None,
        validation: Any = None,
        order: Sequence[Any] | str | None = None,
        parents: Mapping[Any, Sequence[Any]] | str | None = None,
        hidden_features: Sequence[int] | None = None,
        **options: Any,
    ) -> "TableModel":
        """Give a new model with the frame's further columns. The arguments are ``fit_table``'s."""
        widths = self.flow.architecture.hidden_features
        if hidden_features is not None and tuple(hidden_features) != widths:
            raise ValueError(f"all layers have one shape, so hidden_features must stay {widths}")
        choices = Choices(kinds or {}, tails, rules, drop_rules, order, parents, self.flow.device)
        table = self._table(frame, context, weights, validation, groups, choices.kinds)
        base = Built(self.codec, self.flow, self.context_codec, self.spellings, self._complete_flow)
        return TableModel(*build(table, choices, Options(**options), base))

    def save(self, path: FilePath) -> None:
        """Write a model file that ``triflow.load`` opens. It holds no training rows."""
        write_model(path, "table", self.to_config(), tensors_of(self))

    def to_config(self) -> dict[str, Any]:
        """Describe it for the header of a model file."""
        config = {
            **self.codec.to_config(),
            "context": self.context_codec and self.context_codec.to_config(),
            "flow": to_config(self.flow),
            "spellings": self.spellings,
        }
        if self._second_flow is not None:
            config["complete_flow"] = to_config(self._second_flow)
        elif self._complete_flow is not None:
            config["is_complete"] = True
        return config

    def column_hints(self) -> dict[Any, ColumnHint]:
        """Say how a later file must be read, for each column of the model and of its context."""
        given = self.context_codec.schema.columns if self.context_codec else {}
        summary = self.summary
        # The summary gives no share of missing cells for a column that follows from another.
        incomplete = summary.index[(summary.missing != "") | (summary.kind == CARRIED)]
        hints = {}
        for name, column in {**given, **self.schema.columns}.items():
            fields = {**self.spellings.get(name, {}), **column.hints}
            hints[name] = ColumnHint(**fields, may_be_missing=name in incomplete)
        return hints

    def check_consistency(self) -> None:
        """Raise if its pieces disagree, as those from a damaged file may."""
        for flow in {self.flow, self.complete.flow}:
            check_table(self.codec, flow, self.context_codec)

    @property
    def _second_flow(self) -> TriangularFlow | None:
        return None if self._complete_flow is self.flow else self._complete_flow

    def _table(
        self, frame: TableRows, context: Any, weights: Any, validation: Any, groups: Any, kinds: Any
    ) -> Table:
        """Check the rows of a further run. To a model of complete values, any hole is unknown."""
        groups = self._groups_in(frame, groups)
        table = Table.checked(frame, context, weights, validation, groups, kinds, self.schema)
        return table.with_unknown_holes() if self._complete_flow is self.flow else table

    @dtypes.takes_frames
    def _held_out(
        self, x: TableRows, context: Any, training: TableRows | None, groups: Any
    ) -> tuple[RowSource, dict[Any, np.ndarray], np.ndarray | None, np.ndarray | None]:
        """Encode the arguments of ``diagnose``, which knows nothing of tables.

        An inexact cell is drawn given its row, which under a true model makes a row of that model.

        Returns:
            The flow's n rows with their contexts; for each column a mask ``(n,)`` of the rows in
            which a carried part of it is wrong; the flow's m training rows ``(m, d)``; and the
            group of each row ``(n + m,)``.
        """
        seen = Seen.of(x, "x", self.schema)
        count = len(seen)
        self.schema.check_covered(seen.frame, "x")
        given = self._context_rows(context, count)
        parts = self._translator.completed(seen, given, checks.as_generator(0))
        contexts = self._contexts(context, count)
        contexts = np.broadcast_to(() if contexts is None else contexts, (count, self.flow.context))
        rows = RowSource(self._scored_rows(parts), contexts, None, torch.arange(count), "x")
        breaks = self.codec.by_column(self.codec.broken(parts))
        broken = {name: counts > 0 for name, counts in breaks.items()}
        training_rows = None
        if training is not None:
            training = Seen.of(training, "training", self.schema).frame
            training_rows = self.codec.rows_of(self.schema.encode(training, "training"))
        return rows, broken, training_rows, people_in(self, seen.frame, training, groups).groups

    def _groups_in(self, frame: TableRows, groups: Any) -> Any:
        """Let ``groups`` default to the column that named the groups when the model was fitted."""
        labels = checks.column_labels(frame_of(frame))
        for name, reason in self.schema.left_out.items():
            if groups is None and reason == GROUP_KEY and name in labels:
                return name
        return groups

    def _contexts(self, context: pd.DataFrame | None, rows: int | None) -> np.ndarray | None:
        """Encode a context of one row, or of ``rows`` rows. With None, any number will do."""
        contexts = encode_context(self.context_codec, context)
        if contexts is not None and rows is not None and len(contexts) not in (1, rows):
            raise ValueError(
                f"context has {len(contexts):,} rows; pass one, or one a row: {rows:,}"
            )
        return contexts

    def _scored_rows(self, parts: np.ndarray) -> np.ndarray:
        """Give the flow's rows ``(n, d)``, with a missing continuous value marked as impossible."""
        x = self.codec.rows_of(parts)
        is_continuous = [column_type.has_density for column_type in self.flow.types]
        return np.where(np.isnan(x) & is_continuous, IMPOSSIBLE, x)

    def _score(self, frame: pd.DataFrame, context: pd.DataFrame | None) -> pd.DataFrame:
        """Give each cell's log-probability. A carried part adds 0, or -inf if it is wrong."""
        parts = self.schema.encode(frame)
        contexts = self._contexts(context, len(frame))
        with plain_mode(), torch.no_grad():
            learned = self.flow.conditional_log_probs(self._scored_rows(parts), contexts)
        of_parts = np.where(self.codec.broken(parts), -np.inf, 0)
        of_parts[self.codec.learned] = learned.cpu().numpy().T

        of_columns = self.codec.by_column(of_parts)
        for name, log_probs in of_columns.items():
            impossible = np.isinf(log_probs)
            if impossible.any():
                example = frame[name].tolist()[impossible.argmax()]
                warnings.warn(
                    f"{impossible.sum():,} of {impossible.size:,} rows have log_prob -inf: column "
                    f"{name!r} holds a value that the model cannot give, such as {example!r}",
                    stacklevel=4,
                )
        return pd.DataFrame(of_columns, frame.index)


def table_from_config(config: dict[str, Any], cdf: CDF | None, kind: Any = TableModel) -> Any:
    """Build the model that a file's header describes. The caller loads ``tensors_of`` it."""
    context = config.get("context")
    flow = from_config(config["flow"], cdf, COLUMN_KINDS)
    complete_flow = flow if config.get("is_complete") else None
    if "complete_flow" in config:
        complete_flow = from_config(config["complete_flow"], cdf, COLUMN_KINDS)
    return kind(
        Codec.from_config(config),
        flow,
        ContextCodec.from_config(context) if context else None,
        config.get("spellings", {}),
        complete_flow,
    )


def tensors_of(model: TableModel) -> nn.Module:
    """Give a module whose state is that of a model file, with a second flow's under "complete"."""
    if model.complete is model:
        return model.flow
    return nn.ModuleDict({**dict(model.flow.named_children()), "complete": model.complete.flow})


@dtypes.takes_frames
def people_in(
    model: TableModel, held_out: pd.DataFrame, training: pd.DataFrame | None, groups: Any
) -> People:
    """Find the people in the held-out rows, followed by any training rows.

    ``groups`` is as for ``diagnose``, or is this function's earlier result for the same rows, which
    is then returned as it is.
    """
    if isinstance(groups, People):
        return groups
    both = pd.concat([held_out, training], join="inner")
    if groups is not None and groups is not False and not checks.is_column_name(groups):
        groups = checks.as_joint_groups(groups, len(held_out), len(both) - len(held_out))
    table = Table.checked(both, None, None, None, model._groups_in(both, groups))
    return table.people(model.schema.columns)
