"""Error bars that include the fit: refit a model on reweighted rows.

``bootstrap`` sits above both ``fit`` and ``fit_table``, and knows of them only that they take
``weights``, a ``seed`` and a ``tail_rng``.
"""

import copy
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from triflow import checks
from triflow.checks import Data, Seed
from triflow.modes import plain_mode
from triflow.tables import dtypes, fit_table
from triflow.training import fit as fit_flow

# These options bring in a user's code, which may not expect threads.
_OPTIONS_WITH_USER_CODE = {"embedding", "callbacks", "penalty"}
_Numeric = int | float | np.number | np.ndarray | torch.Tensor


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
    """Compute ``statistic(model)`` for models that are fitted anew, margins and tails included.

    Each refit gives the rows random weights, as in the Bayesian bootstrap (Rubin 1981), so no rare
    row or category is ever lost. It also draws each tail from its posterior.

    Args:
        statistic: A function of a fitted model.
        x: The rows.
        refits: How many models to fit.
        groups: A label for each row, as for repeated measurements. A group shares one weight.
        block: For rows in the order of time: runs of this many share one weight.
        fit: ``triflow.fit`` or ``triflow.fit_table``. By default the second, if x is a frame with
            missing values or with other cells than numbers.
        weights: The rows' weights, which the random ones multiply.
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
    rows, *widths = np.shape(x)
    random_weights = _random_weights(rows, groups, block, rng)
    with plain_mode():
        given_weights = 1 if weights is None else checks.as_weights(weights, rows).numpy()

    fit = fit or (fit_table if _needs_a_table(x) else fit_flow)
    options = {"distributed": False, "progress": False} | options
    # ``fit_table`` gets no groups: it would take each for one person, and they may be towns.
    if fit is fit_flow:
        options["groups"] = groups

    def refit(weights: np.ndarray, seed: int) -> Any:
        refit_options: dict[str, Any] = options | {"weights": weights, "seed": seed}
        refit_options["tail_rng"] = np.random.default_rng(seed)
        if "embedding" in options:  # It is trained in place.
            refit_options["embedding"] = copy.deepcopy(options["embedding"])
        model = fit(x, **refit_options)
        checks.check_finished(model.history)
        return model

    jobs = (
        partial(refit, given_weights * factors, int(rng.integers(2**62)))
        for factors in islice(random_weights, refits)
    )
    # A fit can use one thread for each column, so with few columns several fits run at once.
    at_once = torch.get_num_threads() // math.prod(widths)
    if options.keys() & _OPTIONS_WITH_USER_CODE or not at_once:
        at_once = 1
    models = tqdm(_in_parallel(jobs, at_once), "bootstrap", refits, disable=not progress)
    return _stacked([statistic(model) for model in models])


def _needs_a_table(x: Any) -> bool:
    if not isinstance(x, pd.DataFrame):
        return False
    return any(dtype.kind not in "iuf" for dtype in x.dtypes) or x.isna().any(axis=None)


def _random_weights(
    rows: int, groups: Any, block: int | None, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Give endless draws of a weight for each row. A group or a block shares one."""
    if groups is not None and block is not None:
        raise ValueError("pass groups or block, not both")
    labels = np.arange(rows) if groups is None else pd.factorize(np.ravel(groups))[0]
    units = labels.max() + 1
    if len(labels) != rows or labels.min() < 0 or units < 2:
        raise ValueError(
            f"groups needs a label for each of the {rows:,} rows, and two or more kinds"
        )
    block_length = 1 if block is None else checks.check_count(block, "block", 1, rows // 2)

    def draws() -> Iterator[np.ndarray]:
        while True:
            # Blocks start anywhere, and wrap around (Politis and Romano 1992).
            blocks = (labels + rng.integers(units)) % units // block_length
            yield rng.exponential(size=units)[blocks]

    return draws()


def _in_parallel(jobs: Iterator[Callable[[], Any]], at_once: int) -> Iterator[Any]:
    """Yield the jobs' results in order. One always runs in this thread, which alone sees Ctrl-C."""
    with ThreadPoolExecutor(at_once) as pool:
        for job in jobs:
            others = [pool.submit(other) for other in islice(jobs, at_once - 1)]
            yield from [job(), *(other.result() for other in others)]


def _stacked(results: list[Any]) -> Any:
    if not all(isinstance(result, _Numeric) for result in results):
        return results
    tensors = [checks.as_tensor(result, "statistic").to("cpu", torch.float64) for result in results]
    return torch.stack(tensors).detach()
