"""``fit_table``, the entry point of the table model.

It only groups its arguments into the rows (``Table``), the choices that shape the model
(``Choices``) and the options of training. ``building.build`` does the work.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from triflow import checks
from triflow.cdfs import CDF
from triflow.checks import Data
from triflow.flow.construction.config import DeclaredTails
from triflow.observed import Observed
from triflow.tables import dtypes
from triflow.tables.building import Choices, build
from triflow.tables.fitting import Table
from triflow.tables.kinds import Kind
from triflow.tables.model import TableModel
from triflow.training import Options, takes_options


@takes_options("seed", "progress")
@dtypes.takes_frames
def fit_table(
    frame: pd.DataFrame | Observed,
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
    cdf: CDF | None = None,
    hidden_features: Sequence[int] | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> TableModel:
    """Fit a data frame of numbers, categories, times and missing values.

    Columns that identify people are left out, and categories of fewer than five persons are
    pooled, unless ``kinds`` declares them.

    Args:
        frame: At least 10 rows, in a pandas, Polars or Arrow frame. An index is not modelled.
            Among measurements, text such as "<0.5" is a censored value. ``Observed`` of a frame
            states limits and errors, and its missing cells are unknown values.
        context: A frame with a row for each of ``frame``'s, by position. It is given, not modelled.
        weights: Row weights. Only their ratios matter.
        groups: Whose each row is: the name of a column, which is left out, or a label for each row.
            False says that no two rows are one person's. By default, keys and repeated
            combinations of values decide.
        kinds: ``{column: kind}``, in place of what is inferred: a ``Number``, a ``Category`` or a
            ``Time``, or "number", "integer", "continuous", "category", "time" or "ignore".
        rules: What must hold besides the rules that are found, such as "end >= start" or
            "total == fare + tip".
        drop_rules: Found rules that need not hold, written as the summary lists them, or "all".
        tails: ``{column: Tail}`` for its upper tail, or ``{column: (lower, upper)}``.
        validation: The share of the rows to hold out, held-out rows, or ``(rows, context)``.
        order: The names of the columns to model first, or "auto".
        parents: ``{column: its parents}``, or "auto", which is the default above 60 columns.
        cdf: The family of the numbers' laws. ``Mixture()`` by default.
        hidden_features: The widths of each layer's network.
        device: Where the flow lives and trains. The CPU by default.
        **options: The training options below. ``progress`` also shows what was inferred.

    Examples:
        >>> frame = pd.DataFrame({"size": ["S", "M", "L"] * 20, "count": [1, 4, None, 2] * 15})
        >>> fit_table(frame, steps=10, progress=False).sample(5).shape
        (5, 2)
    """
    training = Options(**options)
    device = checks.check_device(device or "cpu")
    choices = Choices(
        kinds or {}, tails, rules, drop_rules, order, parents, device, cdf, hidden_features
    )
    table = Table.checked(frame, context, weights, validation, groups, choices.kinds)
    return TableModel(*build(table, choices, training))
