"""``fit``, ``train`` and ``grow``: from a user's arrays to a run.

Each checks its rows, splits them, builds a flow if it needs one, and hands over to ``train_on``.
The options that they share are declared in ``options.py``.
"""

import copy
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from triflow import checks
from triflow.cdfs import CDF
from triflow.checks import Data
from triflow.conditioners import Architecture, Features, count_weights
from triflow.conditioners.dependence import Dependence, is_auto
from triflow.flow import TriangularFlow
from triflow.flow.construction.building import widened
from triflow.flow.construction.config import (
    DeclaredTails,
    Supports,
    resolve_cdf,
    resolve_tails,
    resolve_types,
)
from triflow.flow.embedding import Embedding
from triflow.flow.inputs import all_names, as_context
from triflow.history import History
from triflow.modes import training_mode
from triflow.observed import Observed
from triflow.rows import RowSource
from triflow.supports import Real
from triflow.training.embedding import as_items, embedded, with_embedding_phase, with_items
from triflow.training.incomplete.completions import with_first_guess
from triflow.training.options import Options, plan, takes_options
from triflow.training.process import Observe, check_process_options, fit_process
from triflow.training.run import check_memory, train_on
from triflow.training.split import split_rows


@training_mode()
@takes_options("objective", "seed", "progress")
def fit(
    x: Data | Observed,
    context: Data | None = None,
    validation: Data | Observed | None = None,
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
    embedding: nn.Module | None = None,
    observe: Observe | None = None,
    features: int | None = None,
    **options: Any,
) -> TriangularFlow:
    """Build a flow for the rows ``x`` and train it. The record of the run is ``flow.history``.

    ``supports``, ``cdf``, ``bound``, ``hidden_features`` and ``frequencies`` are as for
    ``TriangularFlow``, and ``validation``, ``weights`` and ``groups`` as for ``train``.

    Args:
        x: Rows ``(n, d)``, or ``(n,)`` for one column. The flow keeps a data frame's column names.
            Rows with holes, censored values or errors come as ``Observed``.
        context: One context ``(n, c)`` for each row, or for an ``embedding`` an item of any shape.
        tails: ``{column: Tail}`` for its upper tail, or ``{column: (lower, upper)}``.
        order: The columns in the order in which they are modelled, or ``"auto"`` to find one.
        parents: As for ``TriangularFlow``, or ``"auto"`` to find them from the training rows.
        device: Where the flow lives. By default that of ``x``, or the CPU.
        embedding: A network of your own that turns a batch of items, such as images, into
            ``(n, c)``. It is trained in place, and the flow's methods then take such items.
        observe: A measuring process, which maps a tensor ``(n, features)`` of true rows to any
            number of observed ones. ``x`` then has real observations, and the flow learns the law
            of the true rows. ``steps`` counts 100 for each round, and there can be no context.
        features: With ``observe``, the number of true columns. By default as many as ``x`` has.
        **options: The training options, which ``triflow.training.Options`` declares.

    Examples:
        >>> flow = fit(torch.randn(500, 2), steps=20, progress=False)
        >>> flow.sample(1000).shape
        torch.Size([1000, 2])
    """
    settings = Options(**options)
    device = checks.check_device(device or (x.device if isinstance(x, torch.Tensor) else "cpu"))
    generator = checks.as_generator(settings.seed)

    x, validation, groups = _take_groups(x, validation, groups)
    if observe is not None:
        check_process_options(observe, settings, context, embedding, order, parents)
        seen = RowSource.checked(x, None, weights).grouped(groups)
        width = seen.widths[0] if features is None else features

        def new_flow() -> TriangularFlow:
            return TriangularFlow(
                width,
                0,
                supports,
                order,
                parents,
                cdf=cdf,
                bound=bound,
                hidden_features=hidden_features,
                frequencies=frequencies or 0,  # Waves would fit the noise of the simulations.
                seed=generator,
            ).to(device)

        return fit_process(seen, validation, observe, new_flow, tails, settings, generator)
    if features is not None:
        raise ValueError("features goes with observe; without it, the flow has the columns of x")

    rows = RowSource.checked(x, context if embedding is None else None, weights).grouped(groups)
    network = None
    if embedding is not None:
        network, rows, validation = _attach_items(embedding, rows, context, validation, device)
        frequencies = frequencies or 0  # With an embedding, the default is no sine features.
    features, context_width = rows.widths
    names, _ = rows.names
    settings = _with_column_indices(settings, names)
    if parents is None:
        _check_dense_flow_memory(rows, settings, hidden_features, frequencies, device)

    rows.check_learnable()
    split = split_rows(rows, validation, settings, generator)
    if network and any(parameter.requires_grad for parameter in network.parameters()):
        settings = with_embedding_phase(settings, features)
    elif network:  # A frozen network is run once, and its outputs become ordinary contexts.
        split = embedded(split, network)

    if supports is None and isinstance(x, Observed):
        supports = x.supports
    if isinstance(supports, Mapping):
        supports = checks.keyed(supports, "supports", names)
    types = resolve_types(supports, features, resolve_cdf(cdf, bound, features))
    split = with_first_guess(split, [column.support for column in types], generator)
    flow = TriangularFlow(
        features,
        context_width,
        supports,
        *_order_and_parents(split.training, order, parents),
        cdf=cdf,
        bound=bound,
        hidden_features=hidden_features,
        frequencies=frequencies,
        seed=generator,
    ).to(device)
    flow.embedding = network
    train_on(flow, split, settings, generator, resolve_tails(tails, features, names))
    return flow


@training_mode()
@takes_options("objective", "seed", "progress")
def train(
    flow: TriangularFlow,
    x: Data | Observed,
    context: Data | None = None,
    validation: Data | Observed | None = None,
    weights: Data | None = None,
    *,
    groups: Any = None,
    **options: Any,
) -> History:
    """Train a flow in place, and leave each layer at its best state on the validation rows.

    A new flow is first calibrated on the data; a trained one keeps its margins and trains on.
    Ctrl-C ends the run with a warning, and keeps the best states so far.

    Args:
        flow: The module to train. Any embedding stays as it is.
        x: Rows ``(n, d)``, or ``(n,)`` for one column. A memory-mapped array is read in pieces.
        context: One context ``(n, c)`` for each row, if the flow takes one.
        validation: The share of ``x`` to hold out, or held-out rows, or a tuple
            ``(rows, context)``. By default none with a committee, and else 15% of ``x``, or 10%
            from 5,000 rows on.
        weights: Row weights ``(n,)``. Only their ratios matter.
        groups: A label for each row, or the name of the column of ``x`` that has them and is then
            not modelled. Rows with one label, such as a patient's visits, are held out together.
        **options: The training options, which ``triflow.training.Options`` declares.

    Examples:
        >>> history = train(TriangularFlow(2), torch.randn(500, 2), steps=20, progress=False)
        >>> [stage.column for stage in history.stages]
        [0, 1]
    """
    _check_flow(flow)
    settings = Options(**options)
    generator = checks.as_generator(settings.seed)
    x, validation, groups = _take_groups(x, validation, groups)
    context, validation = _embed_contexts(flow, context, validation)
    widths = flow.features, flow.context
    rows = RowSource.checked(x, context, weights, widths, all_names(flow)).grouped(groups)

    rows.check_learnable()
    split = split_rows(rows, validation, settings, generator)
    split = with_first_guess(split, flow.supports, generator)
    return train_on(flow, split, _with_column_indices(settings, rows.names[0]), generator)


@training_mode()
@takes_options()
def grow(
    flow: TriangularFlow,
    x: Data | Observed,
    context: Data | None = None,
    validation: Data | Observed | None = None,
    weights: Data | None = None,
    *,
    groups: Any = None,
    supports: Supports = None,
    tails: DeclaredTails = None,
    parents: checks.Parents = None,
    **options: Any,
) -> TriangularFlow:
    """Build a new flow with the further columns of ``x``. The old conditionals are bit-identical.

    ``context``, ``validation``, ``weights`` and ``groups`` are as for ``train``.

    Args:
        flow: A trained flow, which is left as it is.
        x: Rows with the flow's columns first, and then the new ones. A frame is matched by name.
        supports: The supports of the new columns.
        tails: Their declared tails, as for ``fit``.
        parents: ``{new column: its parents}``, or ``"auto"``. By default all earlier columns.
        **options: The training options. A phase that lists no columns trains the new ones.

    Examples:
        >>> x = torch.randn(500, 3)
        >>> flow = fit(x[:, :2], steps=20, progress=False)
        >>> grow(flow, x, steps=20, progress=False).features
        3
    """
    _check_flow(flow)
    settings = Options(**options)
    generator = checks.as_generator(settings.seed)
    x, validation, groups = _take_groups(x, validation, groups)
    names = checks.names_of(x.x if isinstance(x, Observed) else x, "x")
    names = tuple(dict.fromkeys(flow.names + names)) if names and flow.names else None
    context, validation = _embed_contexts(flow, context, validation)
    rows = RowSource.checked(x, context, weights, (None, flow.context), (names, flow.context_names))

    features, _ = rows.widths
    new_columns = range(flow.features, features)
    if not new_columns:
        raise ValueError(
            f"x must have the flow's {flow.features} columns and then new ones, but it has "
            f"{features}"
        )
    names, context_names = rows.names
    if flow.names and not names:  # An array's new columns are named by their indices.
        names = checks.check_names([*flow.names, *new_columns], "x", features)
    rows = replace(rows.grouped(groups), names=(names, context_names))
    rows.check_learnable()
    split = split_rows(rows, validation, settings, generator)

    parents = checks.with_indices(parents, "parents", names)
    if is_auto(parents):
        roughly = with_first_guess(split, [Real()] * features, generator)
        graph = Dependence(roughly.training.sample()).parents([*flow.order, *new_columns])
        parents = {column: graph[column] for column in new_columns}
    if supports is None and isinstance(x, Observed):
        supports = x.supports
    grown = widened(flow, len(new_columns), names, supports, parents, generator)
    grown.embedding = copy.deepcopy(flow.embedding)
    declared = resolve_tails(tails, features, names)
    split = with_first_guess(split, grown.supports, generator)
    train_on(grown, split, _with_column_indices(settings, names), generator, declared, frozen=flow)
    return grown


def _check_flow(flow: TriangularFlow) -> None:
    if not isinstance(flow, TriangularFlow):
        raise TypeError(
            f"flow must be a TriangularFlow, not {type(flow).__name__}; or call fit(x). A table "
            "model has train and grow as methods"
        )
    checks.check_device(flow.device)


def _with_column_indices(options: Options, names: checks.Names) -> Options:
    """Give the options with an index for each column that the schedule names."""
    return options.map_columns(lambda columns: checks.with_indices(columns, "Stages", names))


def _take_groups(x: Data | Observed, validation: Any, groups: Any) -> tuple[Data, Any, Any]:
    """Give ``x``, ``validation`` and the group label of each row of ``x``.

    If ``groups`` names a column, it is dropped from ``x``, and from validation rows that have it.
    """

    def without_labels(rows: Any) -> Any:
        labels = checks.column_labels(rows.x if isinstance(rows, Observed) else rows)
        has_labels = checks.is_column_name(groups) and groups in labels
        return _without_groups(rows, groups)[0] if has_labels else rows

    if isinstance(validation, tuple):
        validation = (without_labels(validation[0]), *validation[1:])
    x, labels = _without_groups(x, groups)
    return x, without_labels(validation), labels


def _without_groups(x: Data | Observed, groups: Any) -> tuple[Any, Any]:
    if not isinstance(x, Observed):
        return checks.take_groups(x, groups)
    values, labels = checks.take_groups(x.x, groups)
    return replace(x, x=values), labels


def _attach_items(
    module: nn.Module, rows: RowSource, context: Any, validation: Any, device: torch.device
) -> tuple[Embedding, RowSource, Any]:
    """Wrap a user's network, and attach its inputs to the rows and to any validation rows."""
    items = as_items(context, "context", len(rows.x))
    network = Embedding(module, items.shape[1:]).to(device).eval()
    if not isinstance(validation, numbers.Number | None):
        x, context = validation if isinstance(validation, tuple) else (validation, None)
        held_out = RowSource.checked(x, None, None, rows.widths, rows.names, ("validation", ""))
        name = "the context in validation=(rows, context)"
        held_out_items = as_items(context, name, len(held_out), network.shape)
        validation = with_items(held_out, held_out_items.to(items), network)
    return network, with_items(rows, items, network), validation


@torch.no_grad()
def _embed_contexts(flow: TriangularFlow, context: Any, validation: Any) -> tuple[Any, Any]:
    """Pass ``context`` and the validation rows' context through the flow's embedding, if any."""
    if not flow.embedding:
        return context, validation
    if isinstance(validation, tuple):
        x, items = validation
        validation = x, as_context(flow, items).cpu()
    return as_context(flow, context).cpu(), validation


def _check_dense_flow_memory(
    rows: RowSource,
    options: Options,
    hidden_features: Sequence[int] | None,
    frequencies: int | None,
    device: torch.device,
) -> None:
    """Refuse a run that cannot fit in memory, if every layer sees all earlier columns.

    ``train_on`` checks this too, but only after the flow is built, which is slow for a huge one.
    """
    features, context_width = rows.widths
    columns = features + context_width
    architecture = Architecture.for_columns(columns, hidden_features, frequencies)
    inputs = columns * len(Features.smooth(architecture.frequencies).sizes)
    weights = count_weights(inputs, architecture.hidden_features, 0)
    check_memory(plan(options, range(features), len(rows)), features, weights, device)


def _order_and_parents(rows: RowSource, order: Any, parents: Any) -> tuple[Any, Any]:
    """Give the order and the parents by column index. Either is learned if it is ``"auto"``."""
    names, _ = rows.names
    order = checks.with_indices(order, "order", names)
    parents = checks.with_indices(parents, "parents", names)
    if is_auto(parents):
        dependence = Dependence(rows.sample())
        features, _ = rows.widths
        order = dependence.order() if is_auto(order) else order
        order = checks.check_order(range(features) if order is None else order, features)
        parents = dependence.parents(order)
    elif is_auto(order):  # With given parents, None lets the flow sort the columns by that graph.
        order = Dependence(rows.sample()).order() if parents is None else None
    return order, parents
