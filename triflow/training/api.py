"""``fit``, ``train`` and ``grow``."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from triflow import checks
from triflow.cdfs import CDF
from triflow.checks import Data
from triflow.columns import Continuous
from triflow.columns.tails import Tails
from triflow.conditioners import Architecture, count_weights
from triflow.flow import TriangularFlow
from triflow.flow.calibration.start import calibrate
from triflow.flow.config import DeclaredTails, Supports, resolve_tails
from triflow.flow.growth import widened
from triflow.flow.parts import copy_leading
from triflow.history import History
from triflow.modes import training_mode
from triflow.rows import RowSource
from triflow.training.embedding import Items, embed
from triflow.training.options import Options, plan, takes_options
from triflow.training.recipe import EMBEDDING_BATCH
from triflow.training.run import Run, check_memory
from triflow.training.split import Split, split_rows
from triflow.training.structure import Dependence, find_structure, is_auto


@training_mode()
@takes_options("objective", "seed", "progress")
def fit(
    x: Data,
    context: Data | None = None,
    validation: Data | None = None,
    weights: Data | None = None,
    *,
    groups: Any = None,
    supports: Supports = None,
    tails: DeclaredTails = None,
    order: Sequence[checks.Name] | str | None = None,
    parents: checks.Parents = None,
    cdf: CDF | None = None,
    bound: float | None = None,
    hidden_features: Sequence[int] | None = None,
    frequencies: int | None = None,
    device: torch.device | str | None = None,
    embedding: torch.nn.Module | None = None,
    **options: Any,
) -> TriangularFlow:
    """Build a flow for the rows ``x`` and train it; the record of the run is ``flow.history``.

    It takes the options of ``TriangularFlow`` and of ``train``. ``order="auto"`` and
    ``parents="auto"`` find those from the training rows. The flow lives on ``device``: by default
    that of ``x``, or the CPU. It keeps the names of a data frame's columns. ``tails`` maps a column
    to its upper ``Tail``, or to a lower and an upper one.

    ``embedding`` is a network of your own that turns a batch of contexts of any shape, such as
    images, into ``(n, c)``. It is trained in place, and the flow's methods then take such contexts.

    Examples:
        >>> flow = fit(torch.randn(500, 2), steps=20, progress=False)
        >>> flow.sample(1000).shape
        torch.Size([1000, 2])
    """
    settings = Options(**options)
    device = checks.check_device(device or (x.device if isinstance(x, torch.Tensor) else "cpu"))
    generator, items = checks.as_generator(settings.seed), None
    x, validation, groups = _take_groups(x, validation, groups)
    rows = RowSource.checked(x, context if embedding is None else None, weights).grouped(groups)
    if embedding is not None:
        rows.check_learnable()
        items = Items(embedding, rows, context, validation, device, generator)
        rows, frequencies = items.split.training, frequencies or 0
    features, slots, names = rows.widths[0], sum(rows.widths), rows.names[0]
    settings = _with_indices(settings, names)
    if isinstance(supports, Mapping):
        supports = checks.keyed(supports, "supports", names)
    order, parents = (
        checks.with_indices(order, "order", names),
        checks.with_indices(parents, "parents", names),
    )
    if parents is None:  # before the weights are drawn, which would take a while
        architecture = Architecture.for_columns(slots, hidden_features, frequencies)
        inputs = slots * len(Continuous().features(architecture.frequencies).sizes)
        check_memory(
            plan(settings, range(features), 1),
            features,
            count_weights(inputs, architecture.hidden_features, 0),
            device,
        )
    sources = items.split if items else _split(rows, validation, settings, generator)
    flow = TriangularFlow(
        *rows.widths,
        supports,
        *find_structure(sources.training, order, parents),
        cdf=cdf,
        bound=bound,
        hidden_features=hidden_features,
        frequencies=frequencies,
        seed=generator,
    ).to(device)
    declared = resolve_tails(tails, features, names)
    if items:
        _train_with(items, flow, settings, generator, declared)
    else:
        train_on(flow, sources, settings, generator, declared)
    return flow


@training_mode()
@takes_options("objective", "seed", "progress")
def train(
    flow: TriangularFlow,
    x: Data,
    context: Data | None = None,
    validation: Data | None = None,
    weights: Data | None = None,
    *,
    groups: Any = None,
    **options: Any,
) -> History:
    """Train a flow in place, and leave each layer at its best state on the validation rows.

    A new flow is first calibrated on the data; a trained one keeps its margins and goes on.
    Ctrl-C ends the run with a warning, and keeps the best states so far.

    Args:
        flow: The module to train.
        x: Rows ``(n, d)``, or ``(n,)`` for one column. A memory-mapped array is read in pieces.
        context: One context ``(n, c)`` for each row, if the flow takes one.
        validation: The share of ``x`` to hold out, or held-out rows, or a tuple
            ``(rows, context)``. By default none with a committee, and else 15% of ``x``, or 10%
            from 5,000 rows on.
        weights: Row weights ``(n,)``. Only their ratios matter.
        groups: A label for each row, or the name of the column of ``x`` that has them and is then
            not modelled. Rows with one label, such as a patient's visits, are held out together.
    """
    _check_flow(flow)
    x, validation, groups = _take_groups(x, validation, groups)
    context, validation = embed(flow, context, validation)
    rows = RowSource.checked(x, context, weights, (flow.features, flow.context), flow.all_names)
    rows = rows.grouped(groups)
    settings = _with_indices(Options(**options), rows.names[0])
    generator = checks.as_generator(settings.seed)
    sources = _split(rows, validation, settings, generator)
    return train_on(flow, sources, settings, generator)


@training_mode()
@takes_options()
def grow(
    flow: TriangularFlow,
    x: Data,
    context: Data | None = None,
    validation: Data | None = None,
    weights: Data | None = None,
    *,
    groups: Any = None,
    supports: Supports = None,
    tails: DeclaredTails = None,
    parents: checks.Parents = None,
    **options: Any,
) -> TriangularFlow:
    """A new flow with the further columns of ``x``. The old conditionals are bit-identical.

    Args:
        flow: A trained flow, which is left as it is.
        x: Rows with the flow's columns first, and then the new ones. A frame is matched by name.
        context: As for ``train``.
        validation: As for ``train``.
        weights: As for ``train``.
        groups: As for ``train``.
        supports: The supports of the new columns.
        tails: Their declared tails, as for ``fit``.
        parents: ``{new column: its parents}``, or ``"auto"``. By default all earlier columns.
        **options: Those of ``train``. A ``Stages`` without columns stands for the new ones.

    Examples:
        >>> x = torch.randn(500, 3)
        >>> flow = fit(x[:, :2], steps=20, progress=False)
        >>> grow(flow, x, steps=20, progress=False).features
        3
    """
    _check_flow(flow)
    x, validation, groups = _take_groups(x, validation, groups)
    x = checks.with_leading(x, "x", flow.names)
    context, validation = embed(flow, context, validation)
    rows = RowSource.checked(x, context, weights, (None, flow.context), (None, flow.context_names))
    rows = rows.grouped(groups)
    new = range(flow.features, rows.widths[0])
    if flow.names and not rows.names[0]:  # an array's new columns are named by their indices
        names = checks.check_names([*flow.names, *new], "x", flow.features + len(new))
        rows = replace(rows, names=(names, rows.names[1]))
    settings = _with_indices(Options(**options), rows.names[0])
    parents = checks.with_indices(parents, "parents", rows.names[0])
    if not new:
        raise ValueError(
            f"x must have the flow's {flow.features} columns and then new ones, but it has "
            f"{rows.widths[0]}"
        )
    generator = checks.as_generator(settings.seed)
    sources = _split(rows, validation, settings, generator)
    if is_auto(parents):
        found = Dependence(sources.training.sample()).parents([*flow.order, *new])
        parents = {column: found[column] for column in new}
    grown = widened(flow, len(new), rows.names[0], supports, parents, generator)
    declared = resolve_tails(tails, new.stop, rows.names[0])
    train_on(grown, sources, settings, generator, declared, frozen=flow)
    grown.embedding = copy.deepcopy(flow.embedding)
    return grown


def for_new_columns(settings: Options, *_: Any) -> Options:  # TRANSITIONAL
    return settings


def _with_indices(options: Options, names: checks.Names) -> Options:
    return options.map_columns(lambda columns: checks.with_indices(columns, "Stages", names))


def train_on(
    flow: TriangularFlow,
    rows: Split,
    options: Options,
    generator: torch.Generator,
    tails: Mapping[int, Tails] | None = None,
    frozen: TriangularFlow | None = None,
    labels: Sequence[Any] | None = None,
) -> History:
    """Calibrate a new flow on the training rows, with ``frozen`` as its first columns; train it."""
    tasks = plan(
        options, labels or flow.order, len(rows.training), frozen.features if frozen else 0
    )
    weights = sum(p[0].numel() for p in flow.layers.parameters())
    check_memory(tasks, flow.features, weights, flow.device, rows.folds.critics)
    for source in filter(None, rows[:2]):
        source.check_within(flow.supports)
    if flow.layers.is_untrained and not flow.coordinates.calibrated:
        calibrate(
            flow.coordinates,
            flow.layers,
            rows.training.sample(),
            tails or {},
            frozen.coordinates if frozen else None,
            rows.training.sample_groups(),
            options.tail_rng,
        )
    if frozen:
        copy_leading(frozen.layers, flow.layers)
    flow.names, flow.context_names = rows.training.names
    return Run(flow, rows, options, tasks, checks.draw_seed(generator), labels).complete()


def _train_with(
    items: Items,
    flow: TriangularFlow,
    settings: Options,
    generator: torch.Generator,
    tails: Mapping[int, Tails],
) -> None:
    """A network with nothing to train only makes the contexts."""
    if not any(own.requires_grad for own in items.embedding.parameters()):
        train_on(flow, items.embedded(), settings, generator, tails)
        flow.embedding = items.embedding
        return
    items.prepare(flow, tails, settings.tail_rng)
    flow.names, seed = items.split.training.names[0], checks.draw_seed(generator)
    settings = replace(settings, batch_size=settings.batch_size or EMBEDDING_BATCH)
    # A user's network may draw from the global generator, as dropout does.
    with torch.random.fork_rng([flow.device] if flow.device.type == "cuda" else []):
        torch.manual_seed(seed)
        tasks = plan(settings, flow.order, len(items.split.training))
        Run(flow, items.split, settings, tasks, seed, items=items).complete()


def _check_flow(flow: TriangularFlow) -> None:
    if not isinstance(flow, TriangularFlow):
        raise TypeError(
            f"flow must be a TriangularFlow, not {type(flow).__name__}; or call fit(x). A table "
            "model has train and grow as methods"
        )
    checks.check_device(flow.device)


def _take_groups(x: Data, validation: Any, groups: Any) -> tuple[Data, Any, Any]:
    """If ``groups`` names a column: the rows and any held-out ones without it, and its labels."""

    def without_labels(rows: Any) -> Any:
        has_labels = checks.is_column_name(groups) and groups in checks.column_labels(rows)
        return checks.take_groups(rows, groups)[0] if has_labels else rows

    if isinstance(validation, tuple):
        validation = (without_labels(validation[0]), *validation[1:])
    x, labels = checks.take_groups(x, groups)
    return x, without_labels(validation), labels


def _split(
    rows: RowSource,
    validation: Data | None,
    settings: Options,
    generator: torch.Generator,
) -> Split:
    rows.check_learnable()
    return split_rows(rows, validation, settings, generator)
