"""``fit_series``, the entry point for series and panels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from triflow import checks
from triflow.modes import training_mode
from triflow.series.courses import as_frame, is_timed, with_labels
from triflow.series.designing import plan_series
from triflow.series.fitting import Job, fit_layers, fit_outlook, fit_starts
from triflow.series.model import SeriesModel
from triflow.tables import dtypes
from triflow.tables.io.options import attached_spellings
from triflow.tables.kinds import Kind
from triflow.training import Options, takes_options
from triflow.training.sequence import RunSequence


@training_mode()
@takes_options()
@dtypes.takes_frames
def fit_series(
    x: Any,
    context: Any = None,
    *,
    time: Any = None,
    groups: Any = None,
    kinds: Mapping[Any, Kind | str] | None = None,
    rules: Sequence[str] = (),
    drop_rules: Sequence[str] | str = (),
    validation: float | None = None,
    hidden_features: Sequence[int] | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> SeriesModel:
    """Fit one series, many, or a panel. It chooses lags, seasons and local scales from the data.

    Ten or more groups with a median of fewer than 36 rows are a *panel*, such as patients' visits.

    Args:
        x: An array ``(T, d)`` or ``(T,)`` in time order, or a frame with any columns that
            ``fit_table`` takes. NaN is a hole, and so is a time that a regular series skips.
        context: What is known ahead, such as prices or holidays, with a row for each of ``x``.
        time: The name of the column with the times, as dates or as numbers. By default a
            ``DatetimeIndex``, or else the rows are taken to be in order and equally spaced.
        groups: Whose each row is: the name of a column, or a label for each row.
        kinds: As for ``fit_table``.
        rules: As for ``fit_table``, among a panel's columns that change.
        drop_rules: Likewise.
        validation: The share of the latest rows to hold out, or of a panel's groups.
        hidden_features: The widths of each layer's network.
        device: Where the flows live and train. The CPU by default.
        **options: The training options below, for each of the model's flows.

    Examples:
        >>> x = torch.randn(200, 2).cumsum(0)
        >>> fit_series(x, steps=20, progress=False).forecast(x, steps=5, n=100).shape
        torch.Size([100, 5, 2])
    """
    Options(**options)  # This refuses bad options before any work.
    if validation is not None:
        checks.check_between(validation, "validation, as a fraction,", 0, 1)
    frame = as_frame(x, "x")
    if time is None and is_timed(frame):
        time = frame.index.name
    frame, key = with_labels(frame, groups)
    plan = plan_series(frame, context, time, key, kinds or {})

    if rules and not plan.cells:
        raise ValueError(
            "no rule can hold among a long series' numbers; model a difference instead"
        )

    device = checks.check_device(device or "cpu")
    job = Job(
        plan,
        RunSequence(options),
        kinds or {},
        rules,
        drop_rules,
        validation,
        hidden_features,
        device,
    )
    layers, record = fit_layers(job, context)
    outlook = fit_outlook(job, layers, record)
    return SeriesModel(layers, outlook, fit_starts(job, layers), attached_spellings([x]))
