"""Error bars that include the fit: refit on resampled rows."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from triflow import checks
from triflow.checks import Data, Seed
from triflow.modes import plain_mode
from triflow.rows import FEWEST_ROWS
from triflow.tables import dtypes, fit_table
from triflow.training import fit as fit_flow


@dtypes.takes_frames
def bootstrap(
    statistic: Callable[[Any], Any],
    x: Any,
    refits: int = 20,
    *,
    groups: Any = None,
    block: int | None = None,
    fit: Callable[..., Any] | None = None,
    weights: Data | None = None,
    seed: Seed = 0,
    progress: bool = True,
    **options: Any,
) -> Any:
    """``statistic(model)`` for models that are fitted anew, margins and tails included.

    Each refit weighs a row by the number of times that it was drawn, with replacement.

    Args:
        statistic: A function of a fitted model.
        x: The rows.
        refits: How many models to fit.
        groups: A label for each row. Whole groups are drawn, as for repeated measurements.
        block: For rows in the order of time: draw runs of this many.
        fit: ``triflow.fit`` or ``triflow.fit_table``. By default the second, if x is a frame with
            holes or with other cells than numbers.
        weights: The rows' own weights.
        seed: Makes the refits repeatable.
        progress: Whether to show a progress bar on standard error.
        **options: Those of ``fit``, such as ``context`` and ``tails``.

    Returns:
        A float64 tensor ``(refits, ...)`` if the results are numbers or arrays, and else a list.

    Examples:
        >>> def median(flow):
        ...     return flow.conditional(0).quantile(0.5)
        >>> bootstrap(median, torch.randn(100), refits=3, steps=5, progress=False).shape
        torch.Size([3, 1])
    """
    if not callable(statistic):
        raise TypeError(
            f"statistic must be a function of a model, and x comes second: {type(statistic)}"
        )
    if options.get("checkpoint") is not None:
        raise ValueError("the refits cannot share a checkpoint")
    checks.check_count(refits, "refits", minimum=1)
    rng = np.random.default_rng(checks.draw_seed(checks.as_generator(seed)))
    fit, counts = fit or _fit_for(x), _resampler(len(x), groups, block, rng)
    with plain_mode():
        own = np.ones(len(x)) if weights is None else checks.as_weights(weights, len(x)).numpy()

    def refit(weights: np.ndarray, seed: int) -> Any:
        given = options | {
            name: copy.deepcopy(options[name]) for name in {"embedding"} & {*options}
        }
        model = fit(x, weights=weights, seed=seed, progress=False, **{"distributed": False} | given)
        if model.history.interrupted:
            raise KeyboardInterrupt
        return model

    tasks = ((own * counts(), int(rng.integers(2**62))) for _ in range(refits))
    models = (refit(*task) for task in tasks)
    return _stacked(
        [statistic(own) for own in tqdm(models, "bootstrap", refits, disable=not progress)]
    )


def _fit_for(x: Any) -> Callable[..., Any]:
    if isinstance(x, pd.DataFrame) and (
        any(own.kind not in "iuf" for own in x.dtypes) or x.isna().any(axis=None)
    ):
        return fit_table
    return fit_flow


def _resampler(
    rows: int, groups: Any, block: int | None, rng: np.random.Generator
) -> Callable[[], np.ndarray]:
    """A function that gives how often each row is drawn."""
    checks.check_count(rows, "the number of rows", 2 * FEWEST_ROWS)
    if groups is not None and block is not None:
        raise ValueError("pass groups or block, not both")
    labels = np.arange(rows) if groups is None else pd.factorize(np.asarray(groups).ravel())[0]
    if len(labels) != rows or labels.min() < 0 or not labels.max():
        raise ValueError(
            f"groups needs a label for each of the {rows:,} rows, and two or more kinds"
        )
    length = 1 if block is None else checks.check_count(block, "block", 1, rows // 2)
    units = labels.max() + 1

    def counts() -> np.ndarray:
        # Blocks wrap around, so that every row is as likely (Politis and Romano 1992).
        starts = rng.integers(units, size=(math.ceil(units / length), 1))
        drawn = (starts + np.arange(length)).ravel()[:units] % units
        return np.bincount(drawn, minlength=units)[labels]

    return counts


def _stacked(results: list[Any]) -> Any:
    if not all(
        isinstance(own, int | float | np.number | np.ndarray | torch.Tensor) for own in results
    ):
        return results
    return torch.stack(
        [checks.as_tensor(own, "statistic").detach().cpu().double() for own in results]
    )
