"""Error bars that include the fit: refit on resampled rows."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from triflow import checks
from triflow.checks import Data, Seed
from triflow.modes import plain_mode
from triflow.tables import fit_table
from triflow.tables.schema import dtypes
from triflow.training import fit as fit_flow

_ONE_AT_A_TIME = {"embedding", "callbacks", "penalty"}  # a user's code may not expect threads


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

    Each refit gives the rows random weights, as in the Bayesian bootstrap (Rubin 1981), so no rare
    row or category is ever lost. It also draws each tail from those that the rows allow.

    Args:
        statistic: A function of a fitted model.
        x: The rows.
        refits: How many models to fit.
        groups: A label for each row, as for repeated measurements. A group shares one weight.
        block: For rows in the order of time: runs of this many share one weight.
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
    fit, draw = fit or _fit_for(x), _resampler(len(x), groups, block, rng)
    # A table takes each group for one person, but a bootstrap's groups may be towns or years.
    if groups is not None and fit is fit_flow:
        options["groups"] = groups
    with plain_mode():
        own = np.ones(len(x)) if weights is None else checks.as_weights(weights, len(x)).numpy()

    def refit(weights: np.ndarray, seed: int) -> Any:
        own = {"distributed": False} | options
        own |= {name: copy.deepcopy(own[name]) for name in {"embedding"} & {*own}}
        own["tail_rng"] = np.random.default_rng(seed)
        return fit(x, weights=weights, seed=seed, progress=False, **own)

    def models() -> Iterator[Any]:
        # A fit shares out its stages among threads, so those of few columns go side by side.
        width = np.shape(x)[1] if len(np.shape(x)) > 1 else 1
        workers = 1 if options.keys() & _ONE_AT_A_TIME else max(torch.get_num_threads() // width, 1)
        with ThreadPoolExecutor(workers) as pool:
            for start in range(0, refits, workers):
                count = min(workers, refits - start)
                tasks = [(own * draw(), int(rng.integers(2**62))) for _ in range(count)]
                others = [pool.submit(refit, *task) for task in tasks[1:]]
                first = refit(*tasks[0])
                if first.history.interrupted:
                    raise KeyboardInterrupt
                yield from [first, *(other.result() for other in others)]

    shown = tqdm(models(), "bootstrap", refits, disable=not progress)
    return _stacked([statistic(model) for model in shown])


def _fit_for(x: Any) -> Callable[..., Any]:
    if isinstance(x, pd.DataFrame) and (
        any(own.kind not in "iuf" for own in x.dtypes) or x.isna().any(axis=None)
    ):
        return fit_table
    return fit_flow


def _resampler(
    rows: int, groups: Any, block: int | None, rng: np.random.Generator
) -> Callable[[], np.ndarray]:
    """A function that draws a weight for each row."""
    if groups is not None and block is not None:
        raise ValueError("pass groups or block, not both")
    labels = np.arange(rows) if groups is None else pd.factorize(np.asarray(groups).ravel())[0]
    if len(labels) != rows or labels.min() < 0 or not labels.max():
        raise ValueError(
            f"groups needs a label for each of the {rows:,} rows, and two or more kinds"
        )
    length = 1 if block is None else checks.check_count(block, "block", 1, rows // 2)
    units = labels.max() + 1

    def draw() -> np.ndarray:
        # Blocks start anywhere, and wrap around (Politis and Romano 1992).
        blocks = (labels + rng.integers(units)) % units // length
        return rng.exponential(size=units)[blocks]

    return draw


def _stacked(results: list[Any]) -> Any:
    if not all(
        isinstance(own, int | float | np.number | np.ndarray | torch.Tensor) for own in results
    ):
        return results
    return torch.stack(
        [checks.as_tensor(own, "statistic").detach().cpu().double() for own in results]
    )
