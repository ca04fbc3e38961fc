"""``fit`` and ``train``."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from tqdm.auto import tqdm

from triflow import checks
from triflow.cdfs import CDF
from triflow.checks import Data
from triflow.flow import TriangularFlow
from triflow.flow.calibration import calibrate
from triflow.flow.config import Supports
from triflow.flow.history import History
from triflow.flow.rows import Rows, default_to_cpu
from triflow.training.feed import Feed
from triflow.training.loop import Block
from triflow.training.settings import LEARNING_RATE, Penalty, Schedule, Settings
from triflow.training.split import split

_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


@contextmanager
def _training_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), default_to_cpu():
        yield


@_training_mode()
def fit(
    x: Data,
    context: Data | None = None,
    validation: Data | None = None,
    weights: Data | None = None,
    objective: str = "adversarial",
    seed: int | torch.Generator | None = 0,
    progress: bool = True,
    *,
    supports: Supports = None,
    order: Sequence[int] | None = None,
    cdf: CDF | None = None,
    bound: float | None = None,
    hidden_features: Sequence[int] | None = None,
    frequencies: int | None = None,
    schedule: Schedule = "batched",
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float = LEARNING_RATE,
    penalty: Penalty | None = None,
    device: torch.device | str | None = None,
) -> TriangularFlow:
    """Build a flow for the rows ``x`` and train it; the record of the run is ``flow.history``.

    The options are those of ``TriangularFlow`` and ``train``. The flow lives on ``device``: by
    default that of ``x``, or the CPU.

    Example:
        >>> flow = fit(torch.randn(500, 2), steps=20, progress=False)
        >>> flow.sample(1000).shape
        torch.Size([1000, 2])
    """
    flow = TriangularFlow(
        checks.as_table(x, "x").shape[1],
        0 if context is None else checks.as_table(context, "context").shape[1],
        supports,
        order,
        cdf=cdf,
        bound=bound,
        hidden_features=hidden_features,
        frequencies=frequencies,
        seed=seed,
    )
    if device is None:
        device = x.device if isinstance(x, torch.Tensor) else "cpu"
    train(
        flow.to(device),
        x,
        context,
        validation,
        weights,
        objective,
        seed,
        progress,
        schedule=schedule,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        penalty=penalty,
    )
    return flow


@_training_mode()
def train(
    flow: TriangularFlow,
    x: Data,
    context: Data | None = None,
    validation: Data | None = None,
    weights: Data | None = None,
    objective: str = "adversarial",
    seed: int | torch.Generator | None = 0,
    progress: bool = True,
    *,
    schedule: Schedule = "batched",
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float = LEARNING_RATE,
    penalty: Penalty | None = None,
) -> History:
    """Train a flow in place, and leave each layer at its best state on the validation rows.

    A new flow is first calibrated on the data; a trained one keeps its scaling and goes on.
    Ctrl-C ends the run with a warning, and keeps the best states so far.

    Args:
        flow: The module to train.
        x: Rows ``(n, d)``, or ``(n,)`` for one column.
        context: One context ``(n, c)`` for each row, if the flow takes one.
        validation: The share of ``x`` to hold out, or held-out rows, or a tuple
            ``(rows, context)``. By default 15% of ``x``, or 10% from 5,000 rows on.
        weights: Row weights ``(n,)``. Only their ratios matter.
        objective: ``"adversarial"``, ``"likelihood"``, or ``"hybrid"`` for their sum.
        seed: Makes the run repeatable. None takes a seed from torch's global generator.
        progress: Whether to show a progress bar on standard error.
        schedule: ``"batched"`` trains all stages at once, ``"sequential"`` one after another,
            and ``"joint"`` or a ``Joint`` plays the game on whole rows. A list runs in turn.
        steps: The most steps that a stage takes. By default it grows with the rows.
        batch_size: The rows in a step. By default 256, and more for very long tables.
        learning_rate: Adam's largest step size.
        penalty: A function of the flow and a ``torch.Generator``, added to the generator's loss.
    """
    if not isinstance(flow, TriangularFlow):
        raise TypeError(f"flow must be a TriangularFlow, not {type(flow).__name__}; or call fit(x)")
    generator = checks.as_generator(seed)
    rows = Rows.for_training(x, context, weights, flow.supports, flow.context)
    training, held_out = split(flow, rows, validation, generator)
    settings = Settings.resolve(
        len(training), objective, schedule, steps, batch_size, learning_rate, penalty
    )
    if flow.layers.is_untrained and not flow.coordinates.calibrated:
        calibrate(flow.coordinates, flow.layers, training)
    feed = Feed(flow, training, held_out, generator)

    history = flow.history = History()
    # A little over the number of stages, because the bar refuses a sum that rounds above its total.
    total = flow.features * len(settings.phases) + 1e-6
    bar = tqdm(desc=objective, total=total, bar_format=_BAR, disable=not progress)

    def report(stages_done: float) -> None:
        bar.set_postfix_str(f"validation {history.best_validation:.3f}", refresh=False)
        bar.update(stages_done)

    with bar:
        try:
            for stages, joint in settings.blocks(flow.features):
                Block(flow, stages, joint, feed, settings).run(history, report)
        except KeyboardInterrupt:
            history.interrupted = True
    if history.interrupted:
        warnings.warn(
            "training was interrupted; each stage keeps its best state so far", stacklevel=3
        )
    return history
