"""A user's questions to a flow, as conditions on it."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks
from triflow.columns import Mixed
from triflow.inference.conditional import Conditional
from triflow.inference.conditional.law import Units
from triflow.inference.conditional.methods import choose_methods, listed_values
from triflow.inference.conditioning import Conditions, sobol_scores
from triflow.inference.holes import best_rows, fault_log_weights, fault_shares
from triflow.inference.known import Known, split_given
from triflow.inference.particles import FOR_HOLES, ROUGH
from triflow.modes import plain_mode

if TYPE_CHECKING:
    from triflow.flow.module import TriangularFlow

Flow: TypeAlias = "TriangularFlow"


@plain_mode()
def sample(
    flow: Flow,
    shape: tuple[int, ...],
    contexts: Tensor,
    given: Any,
    do: Any,
    qmc: bool,
    generator: torch.Generator,
) -> Tensor:
    """Draws ``(*shape, *batch, d)`` for contexts ``(*batch, c)``."""
    rows = tuple(contexts.shape[:-1])
    conditions, batch = _conditions(
        flow, _parse(flow, given, do, shape + rows), contexts, generator
    )
    which, noise = torch.arange(len(conditions)).view(batch).expand(shape + rows).flatten(), None
    if qmc:  # every context gets the same points
        noise = sobol_scores(math.prod(shape), flow.features, generator).to(conditions.contexts)
        noise = noise.repeat_interleave(math.prod(rows), dim=0)
    return conditions.draw(which, noise=noise).view(*shape, *rows, flow.features)


@plain_mode()
def impute(
    flow: Flow,
    x: Tensor,
    contexts: Tensor,
    shape: tuple[int, ...] | None,
    generator: torch.Generator,
) -> Tensor:
    """Draws of this shape for each row, or without one the best single values."""
    checks.check_supported(x, "x", flow.supports)
    checks.check_broadcast(x, "x", contexts)
    known = replace(Known.of(x), present=x.isnan(), forced=x.isnan())
    conditions, batch = _conditions(flow, known, contexts, generator)
    if shape is None:
        rows = best_rows(conditions).to(flow.device)
    else:
        rows = conditions.draw(torch.arange(len(conditions)).repeat(math.prod(shape)), FOR_HOLES)
    rows = rows.view(*shape or (), *batch, flow.features)
    return rows.where(x.isnan().to(rows.device), x.to(rows))


@plain_mode()
def marginal_log_prob(
    flow: Flow, x: Tensor, contexts: Tensor, generator: torch.Generator
) -> Tensor:
    checks.check_broadcast(x, "x", contexts)
    conditions, batch = _conditions(flow, Known.of(x), contexts, generator)
    return conditions.log_marginals().view(batch).to(flow.device, conditions.contexts.dtype)


@plain_mode()
def blame(flow: Flow, x: Tensor, contexts: Tensor, generator: torch.Generator) -> Tensor:
    checks.check_broadcast(x, "x", contexts)
    whole, batch = _conditions(flow, Known.of(x), contexts, generator)
    x, parts = whole.known.values, []
    if not len(x):
        return x.view(*batch, flow.features)
    for column in range(flow.features):
        others = Known.of(x.index_fill(1, torch.tensor(column), math.nan))
        parts.append(whole.changed(others).log_marginals(replace(ROUGH, attempts=1)))
    log_weights = torch.stack(parts, 1) + fault_log_weights(whole, x)
    outside = torch.logical_or(*flow.coordinates.outside(x.T, closed=True)).T
    shares = fault_shares(log_weights.masked_fill(x.isnan(), -math.inf), outside)
    return shares.view(*batch, -1).to(flow.device, x.dtype)


@plain_mode()
def counterfactual(flow: Flow, x: Tensor, do: Any, contexts: Tensor) -> Tensor:
    checks.check_finite(x, "x")
    checks.check_supported(x, "x", flow.supports)
    checks.check_broadcast(x, "x", contexts)
    known = _parse(flow, None, do, None)
    x = x.expand(*checks.check_broadcast(x, "x, beside do,", known.values), -1)
    known = replace(known, values=known.values.to(x.dtype).expand_as(x))
    conditions, batch = _conditions(flow, known, contexts, checks.as_generator(0))
    rows = x.expand(*batch, -1).reshape(-1, flow.features).cpu()
    return rerun(flow, conditions, rows).view(*batch, flow.features)


def rerun(flow: Flow, conditions: Conditions, x: Tensor) -> Tensor:
    """The rows ``x``, made again from their own noise with the forced values of the conditions."""
    known, context = conditions.known, conditions.contexts if flow.context else None
    x, reached, parents = x.to(known.values), known.forced.clone(), flow.parents
    for column in flow.order:
        reached[:, column] |= reached[:, list(parents[column])].any(1)
    noise = flow.without_embedding().to_normal(x, context, conditions.generator).clamp(-30, 30)
    kept = known.forced | ~reached
    own = Known(known.values.where(known.forced, x), kept, torch.zeros_like(kept), kept)
    return conditions.changed(own).draw(torch.arange(len(x)), noise=noise[:, [*flow.order]].cpu())


@plain_mode()
def conditional(
    flow: Flow, column: Any, given: Any, context: Any, generator: torch.Generator
) -> Conditional:
    (index,) = checks.check_columns(
        [checks.index_of(column, "column", flow.names)], "column", flow.features
    )
    contexts, labels = flow.as_context(context), checks.column_labels(given)
    if labels:
        keys = checks.keyed(dict.fromkeys(labels), "given", flow.names)
        columns = {
            label: given[label] for label, own in zip(labels, keys, strict=True) if own != index
        }
        values = _parse(flow, columns, None, None, holes=True).values
        known = Known.of(values.expand(len(given), -1))
    elif isinstance(given, Tensor | np.ndarray):
        values = flow.as_rows(given, "given").detach().cpu().double()
        known = Known.of(values.index_fill(-1, torch.tensor(index), math.nan))
        checks.check_supported(known.values, "given", flow.supports)
    elif (known := _parse(flow, given, None, None)).fixed[..., index].any():
        raise ValueError(f"given fixes {column!r}, the column whose law is asked for")
    if max(known.values.ndim, contexts.ndim) > 2:
        raise ValueError("given and context must each have one row, or a flat batch of rows")
    checks.check_broadcast(known.values, "given", contexts)
    conditions, _ = _conditions(flow, known, contexts, generator)
    name = flow.names[index] if flow.names else index
    return law_of(conditions, index, name, [given, context])


def law_of(conditions: Conditions, column: int, name: Any, frames: list[Any]) -> Conditional:
    own = conditions.types[column]
    conditions = conditions.changed(conditions.known.with_column(column, None))
    units = Units(grid=own.grid, values=listed_values(own)) if isinstance(own, Mixed) else Units()
    methods = [*choose_methods(conditions, column)] if len(conditions) else []
    return Conditional(methods, row_labels(frames, len(conditions)), name, units)


def row_labels(frames: list[Any], count: int) -> pd.Index:
    """The index of the first that is a pandas frame with this many rows."""
    fitting = (own for own in frames if isinstance(own, pd.DataFrame) and len(own) == count)
    return next((own.index for own in fitting), pd.RangeIndex(count))


def _parse(
    flow: Flow, given: Any, do: Any, shape: tuple[int, ...] | None, holes: bool = False
) -> Known:
    """Its tensors broadcast to ``(*shape, d)``. Without a shape the values set one, in float64."""
    plain, ranges, sets = split_given({} if given is None else given, "given")
    for name in sets:
        raise TypeError(f"given[{name!r}] is a set, but a flow has no categories; use an Interval")
    dtype, settings = torch.float64 if shape is None else flow.dtype, {} if do is None else do
    seen = checks.as_given(plain, "given", flow.features, flow.names, shape, dtype, holes)
    forced = checks.as_given(
        split_given(settings, "do")[0], "do", flow.features, flow.names, shape, dtype, False
    )
    for values, name in ((seen, "given"), (forced, "do")):
        checks.check_supported(values, name, flow.supports)
    limits = checks.as_ranges(ranges, flow.names, flow.supports)
    seen, forced = torch.broadcast_tensors(seen, forced)
    if (~seen.isnan() & ~forced.isnan()).any() or not forced[..., [*limits]].isnan().all():
        raise ValueError("given and do name the same column; it is either observed or set")
    known = Known.of(seen.where(forced.isnan(), forced))
    return replace(known, forced=~forced.isnan(), ranges=limits)


def _conditions(
    flow: Flow, known: Known, contexts: Tensor, generator: torch.Generator
) -> tuple[Conditions, tuple[int, ...]]:
    """One for each row of the batch that the two broadcast to, and the shape of that."""
    dtype = torch.promote_types(flow.dtype, known.values.dtype)
    batch = torch.broadcast_shapes(known.values.shape[:-1], contexts.shape[:-1])
    values, fixed, present, forced, contexts = (
        own.cpu().expand(*batch, -1).reshape(math.prod(batch), own.shape[-1])
        for own in (known.values, known.fixed, known.present, known.forced, contexts)
    )
    flat = Known(values.to(dtype), fixed, present, forced, known.ranges)
    return Conditions(flow.coordinates, flow.layers, flat, contexts.to(dtype), generator), batch
