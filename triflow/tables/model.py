"""The model of a table: a pandas codec around a flow."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from triflow import checks
from triflow.cdfs import CDF
from triflow.checks import Data, Seed
from triflow.files import FilePath
from triflow.flow import TriangularFlow
from triflow.flow.config import DeclaredTails
from triflow.history import History
from triflow.modes import plain_mode, training_mode
from triflow.rows import RowSource
from triflow.storage import write_model
from triflow.tables import dtypes
from triflow.tables.building import Built, Shape, build, encode_context, training_contexts
from triflow.tables.codec import Codec
from triflow.tables.fitting import Table, rows_to_train_on, with_labels
from triflow.tables.io.options import ColumnHint, Spelling, attached_spellings
from triflow.tables.kinds import Kind
from triflow.tables.privacy.people import GROUP_KEY, People
from triflow.tables.queries.conditions import check_possible
from triflow.tables.queries.methods import TableQueries
from triflow.tables.schema.contexts import ContextCodec
from triflow.tables.schema.schema import Schema
from triflow.tables.summary import describe, summarise
from triflow.training.api import train_on
from triflow.training.run import Settings


class TableModel(TableQueries):
    """A generator of rows with an exact likelihood. ``fit_table`` makes one.

    If it was fitted with a context, each method needs one: a frame with one row, or one for each.
    Its samples carry no formal privacy guarantee.

    Attributes:
        flow: The ``TriangularFlow`` inside. It has a column for each stage, in the model's order.
        spellings: How its columns were written, if they came from ``read_table``. The commands read
            later files alike.
    """

    def __init__(
        self, codec: Codec, flow: TriangularFlow, context_codec: ContextCodec | None
    ) -> None:
        self.codec, self.flow, self.context_codec = codec, flow, context_codec
        self.spellings: dict[str, Spelling] = {}

    @property
    def schema(self) -> Schema:
        return self.codec.schema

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
        """Move the flow, in place."""
        self.flow.to(checks.check_device(device))
        return self

    @dtypes.takes_frames
    def log_prob(self, frame: pd.DataFrame, context: pd.DataFrame | None = None) -> torch.Tensor:
        """The log-probability ``(n,)`` of each row, with a density for continuous cells.

        A row that the model cannot give gets -inf, and a warning that names the cell.
        """
        return torch.from_numpy(self._score(frame, context).to_numpy().sum(1))

    @dtypes.takes_frames
    def conditional_log_probs(
        self, frame: pd.DataFrame, context: pd.DataFrame | None = None
    ) -> pd.DataFrame:
        """Each cell's log-probability given the earlier ones. A row sums to ``log_prob``."""
        return self._score(frame, context)

    @torch.no_grad()
    @plain_mode()
    @dtypes.takes_frames
    def rosenblatt(
        self, frame: pd.DataFrame, seed: Seed = None, *, context: pd.DataFrame | None = None
    ) -> pd.DataFrame:
        """Each stage's conditional CDF, randomised within its step, so that it is uniform."""
        values, contexts = self.schema.encode(frame), self._contexts(context, len(frame))
        check_possible(self.codec, self.flow, values, frame)
        u = self.flow.rosenblatt(values[self.codec.learned].T, contexts, checks.as_generator(seed))
        return pd.DataFrame(u.cpu().numpy(), frame.index, list(self.flow.names or ()))

    @training_mode()
    @checks.takes_options_of(Settings)
    @dtypes.takes_frames
    def train(
        self,
        frame: pd.DataFrame,
        validation: Any = None,
        *,
        context: pd.DataFrame | None = None,
        weights: Data | None = None,
        groups: Any = None,
        **options: Any,
    ) -> History:
        """Train on, in place. The options are ``triflow.train``'s, with names in a ``Stages``."""
        table = Table.checked(frame, context, weights, validation, self._groups_in(frame, groups))
        labels = self.flow.names or ()
        settings = with_labels(Settings(**options), self.codec, labels)
        values, generator = self.schema.encode(table.frame), checks.as_generator(settings.seed)
        check_possible(self.codec, self.flow, values, table.frame)
        people = table.people(self.schema.columns)
        contexts = training_contexts(self.context_codec, table, people)
        sample, split = table.split(values, contexts, people, settings, generator)
        rows = rows_to_train_on(split, sample, self.codec, self.flow, contexts, labels)
        return train_on(self.flow, rows, settings, generator, labels=labels)

    @checks.takes_options_of(Settings)
    @dtypes.takes_frames
    def grow(
        self,
        frame: pd.DataFrame,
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
        """A new model with the frame's further columns. The options are ``fit_table``'s."""
        own = self.flow.architecture.hidden_features
        if hidden_features is not None and tuple(hidden_features) != own:
            raise ValueError(f"all layers have one shape, so hidden_features must stay {own}")
        shape = Shape(kinds or {}, tails, order, parents, rules, drop_rules, self.flow.device)
        table = Table.checked(frame, context, weights, validation, self._groups_in(frame, groups))
        kept = Built(self.codec, self.flow, self.context_codec)
        grown = TableModel(*build(table, shape, Settings(**options), kept))
        grown.spellings = self.spellings | attached_spellings([frame])
        return grown

    def column_hints(self) -> dict[Any, ColumnHint]:
        """Say how a later file must be read, for each column of the model and of its context."""
        context = self.context_codec.schema.columns if self.context_codec else {}
        summary = self.summary
        # The summary gives no share of missing cells for a column that follows from another.
        incomplete = summary.index[
            (summary["missing"] != "") | (summary["kind"] == "carried along")
        ]
        return {
            name: ColumnHint(
                **self.spellings.get(name, {}) | column.hints, may_be_missing=name in incomplete
            )
            for name, column in (context | self.schema.columns).items()
        }

    def save(self, path: FilePath) -> None:
        """Write a model file that ``triflow.load`` opens. It holds no training rows."""
        context = self.context_codec and self.context_codec.to_config()
        config = self.codec.to_config() | {"context": context, "flow": self.flow.to_config()}
        config["spellings"] = self.spellings
        write_model(path, "table", config, self.flow)

    @classmethod
    def from_config(cls, config: dict[str, Any], cdf: CDF | None) -> "TableModel":
        """An untrained model of a saved shape."""
        context = ContextCodec.from_config(config["context"]) if config.get("context") else None
        model = cls(
            Codec.from_config(config), TriangularFlow.from_config(config["flow"], cdf), context
        )
        model.spellings = config.get("spellings", {})
        return model

    def load_state_dict(self, state: dict[str, torch.Tensor], assign: bool = False) -> None:
        self.flow.load_state_dict(state, assign=assign)

    @dtypes.takes_frames
    def as_rows(
        self, frame: pd.DataFrame, context: pd.DataFrame | None
    ) -> tuple[RowSource, dict[Any, np.ndarray]]:
        """The flow's rows, and for each column those in which it breaks a rule."""
        values, contexts = self.schema.encode(frame, "x"), self._contexts(context, len(frame))
        x, broken = self._for_flow(values), self.codec.broken(values)
        contexts = (
            x[:, :0] if contexts is None else np.broadcast_to(contexts, (len(x), self.flow.context))
        )
        rows = RowSource(x, contexts, None, torch.arange(len(x)), "x")
        return rows, {name: count > 0 for name, count in self.codec.by_column(broken).items()}

    @dtypes.takes_frames
    def people_in(self, frame: pd.DataFrame, training: pd.DataFrame | None, groups: Any) -> People:
        """Among held-out rows and then any training rows. ``groups`` is as for ``diagnose``."""
        both = pd.concat([frame, training], join="inner")
        if groups is not None and groups is not False and not checks.is_column_name(groups):
            groups = checks.as_joint_groups(groups, len(frame), len(both) - len(frame))
        table = Table.checked(both, None, None, None, self._groups_in(both, groups))
        return table.people(self.schema.columns)

    def _groups_in(self, frame: pd.DataFrame, groups: Any) -> Any:
        """By default, the column that named the groups when the model was fitted."""
        keys = (name for name, reason in self.schema.left_out.items() if reason == GROUP_KEY)
        present = (key for key in keys if key in checks.column_labels(frame))
        return next(present, None) if groups is None else groups

    def _for_flow(self, values: np.ndarray) -> np.ndarray:
        """A hole in a continuous column lies outside its support, as infinity does."""
        x = values[self.codec.learned].T
        return np.where(np.isnan(x) & [not own.stepped for own in self.flow.types], np.inf, x)

    def _contexts(self, context: pd.DataFrame | None, rows: int | None) -> np.ndarray | None:
        contexts = encode_context(self.context_codec, context)
        if contexts is not None and rows is not None and len(contexts) not in (1, rows):
            raise ValueError(
                f"context has {len(contexts):,} rows; pass one, or one a row: {rows:,}"
            )
        return contexts

    def _score(self, frame: pd.DataFrame, context: pd.DataFrame | None) -> pd.DataFrame:
        values, contexts = self.schema.encode(frame), self._contexts(context, len(frame))
        scores = np.where(self.codec.broken(values), -np.inf, 0)
        with plain_mode(), torch.no_grad():
            own = self.flow.conditional_log_probs(self._for_flow(values), contexts)
        scores[self.codec.learned] = own.cpu().numpy().T
        sums = self.codec.by_column(scores)
        for name, cells in sums.items():
            if len(bad := np.flatnonzero(np.isinf(cells))):
                warnings.warn(
                    f"{len(bad):,} of {len(cells):,} rows have log_prob -inf: column {name!r} "
                    "holds a value that the model cannot give, such as "
                    f"{frame[name].tolist()[bad[0]]!r}",
                    stacklevel=3,
                )
        return pd.DataFrame(sums, frame.index)

    def _held_out(self, x: Any, context: Any, training: Any, groups: Any) -> tuple[Any, ...]:
        """Give ``diagnose`` the flow's rows, the broken rules, the training rows and the groups."""
        rows, broken = self.as_rows(x, context)
        learned = None if training is None else self.codec.learned_of(training, "training")
        return rows, broken, learned, self.people_in(x, training, groups).groups

    def __str__(self) -> str:
        return describe(self.codec, self.flow)


table_from_config = TableModel.from_config
people_in = TableModel.people_in
