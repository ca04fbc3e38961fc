"""Describe a flow to the native kernels, which do its work where no gradient is needed."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from triflow import modes, native
from triflow.cdfs import Mixture
from triflow.cdfs.functions import Noise
from triflow.columns import Mixed
from triflow.columns.mixed import with_missing
from triflow.columns.relations import Form, Relations
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers

FREE, FIXED, PRESENT, SCORED = range(4)  # what is known of a cell; the last is free, and scored
_DEEPEST, _MOST_COMPONENTS, _MOST_OUTCOMES = 16, 64, 128  # as in the kernels
_CELLS_A_JOB = 2**13  # about a millisecond's work, which is worth a thread
_MANY_CELLS = 2**16
_columns: WeakKeyDictionary[Coordinates, list[native.Record]] = WeakKeyDictionary()


def knows(layers: Layers) -> bool:
    """Whether the kernels, if they are there, can compute these layers."""
    networks, cdf = layers.networks, layers.cdf
    return (
        type(cdf) is Mixture
        and cdf.components <= _MOST_COMPONENTS
        and layers.log_shares.shape[1] <= _MOST_OUTCOMES
        and len(networks.weights) <= _DEEPEST
        and modes.on_host(networks.mask)
        and layers.dtype == networks.mask.dtype == torch.float32
    )


def applies(layers: Layers, cells: Tensor, *others: Tensor) -> bool:
    """Whether a pass through the layers, with these tensors, can go through the kernel."""
    if torch.is_grad_enabled() or not modes.is_eager(cells, *others):
        return False
    if not (knows(layers) and modes.is_eager(*layers.parameters())):
        return False
    if cells.numel() >= _MANY_CELLS:
        native.mention_slow_path()
    return native.applies()


def describe_layers(layers: Layers, own: slice = slice(None)) -> native.Record:
    """All that the kernels need of some layers but their parameters."""
    networks = layers.networks
    return native.record(
        "Layers",
        depth=len(networks.shape) - 1,
        components=layers.cdf.size // 3,
        most_outcomes=layers.log_shares.shape[1],
        most_segments=layers.starts.shape[1],
        sizes=torch.tensor(networks.shape, device="cpu"),
        kinds=layers.kinds[own],
        mask=networks.mask[own],
        sources=None if networks.sources is None else networks.sources[own],
        log_shares=layers.log_shares[own],
        starts=layers.starts[own],
        widths=layers.widths[own],
        places=layers.places[own],
    )


def complete(
    coordinates: Coordinates,
    layers: Layers,
    context: Tensor,
    values: Tensor,
    noise: Noise | None = None,
    inverted: Sequence[bool] = (),
    states: Tensor | None = None,
    lines: Tensor | None = None,
) -> Tensor | None:
    """Fill the free cells of leading stages, and give the log-probabilities of the known ones.

    Args:
        coordinates: Those of the flow.
        layers: Its layers.
        context: ``(n, c)``.
        values: float64 ``(stages, n)``: levels, or a mixed column's values.
        noise: Without it, all cells are fixed.
        inverted: For each stage, whether its draws are the quantiles at their log-odds.
        states: What is known of each cell; by default nothing.
        lines: Like ``values``. A mixed stage's row gets the draws of its body, or NaN.
    """
    (stages, rows), wiring = values.shape, coordinates.wiring
    stretch, networks = coordinates.margins.stretch, layers.networks
    scores = torch.empty_like(values) if noise is None or states is not None else None
    if coordinates not in _columns:
        _columns[coordinates] = [
            _describe_column(coordinates, p) for p in range(len(wiring.features))
        ]
    levels = coordinates.context_margins(context.T)[0] if wiring.context else None
    stretches = torch.stack([stretch.knots, stretch.images]).permute(3, 2, 0, 1)[coordinates.order]
    size = 256 * math.ceil(_CELLS_A_JOB / stages / 256)
    task = native.record(
        "Pass",
        layers=describe_layers(layers),
        columns=_columns[coordinates],
        parameters=torch.cat([p.flatten(1) for p in (*networks.weights, *networks.biases)], 1),
        rows=rows,
        rows_a_job=size,
        context=wiring.context,
        stages=stages,
        features=wiring.starts[-1],
        slots=wiring.slots,
        effect_size=coordinates.effects.shape[1],
        regression=_dense(coordinates.regression, torch.float64),
        sources=coordinates.sources,
        spread=_dense(coordinates.spread, torch.float64),
        stretches=_dense(stretches, torch.float64),
        effects=_dense(coordinates.effects, torch.float32),
        context_levels=_dense(levels, torch.float64),
        picks=noise and _dense(noise.picks, torch.float32),
        log_odds=noise and _dense(noise.log_odds, torch.float32),
        inverted=noise and torch.tensor(inverted, dtype=torch.int64, device="cpu"),
        states=_dense(states, torch.int8),
        values=values,
        lines=lines,
        scores=scores,
    )
    native.run(task, math.ceil(rows / size))
    return scores


def score(coordinates: Coordinates, layers: Layers, x: Tensor, context: Tensor) -> Tensor:
    """The conditional log densities ``(stages, n)`` of leading columns."""
    order = coordinates.order[: x.shape[1]]
    levels, log_slopes = (part[order] for part in coordinates.margins(x.T.contiguous()))
    return log_slopes.add_(complete(coordinates, layers, context, levels.double()))


def _dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype).contiguous()


def _describe_column(coordinates: Coordinates, place: int) -> native.Record:
    wiring, own = coordinates.wiring, coordinates.types[place]
    stage = place - wiring.context
    fields: dict[str, Any] = {
        "first_feature": wiring.starts[place],
        "frequencies": coordinates.frequencies,
        "parents": place if stage < 0 else wiring.context + len(wiring.of(stage)),
    }
    if not isinstance(own, Mixed):
        return native.record("Column", **fields)
    # The kernel reads the columns that this one names, so a later one must be an error.
    stage_of = coordinates.order[: stage + 1].tolist().index
    row, causes, effects = coordinates.blocks[stage]
    numbers = {
        "shares": own.shares,
        "heaps": own.heaps,
        "flagged": [value for value, _ in own.flags],
        "flag_sizes": [size for _, size in own.flags],
        "clock_days": [days for _, days in own.timeline],
        "period_days": own.periods,
    }
    like = coordinates.spread.new_empty(0, dtype=torch.float64)
    fields |= {name: with_missing(listed, like) for name, listed in numbers.items()}
    fields |= {
        "frequencies": own.frequencies,
        "segments": own.segments and len(own.segments.first),
        "segment_table": own.segments and own.segments.table,
        "grids": own.segments and len(own.segments.grids),
        "grid_steps": own.segments and torch.from_numpy(own.segments.grids),
        "grid_origin": own.segments and own.segments.origin,
        "categories": own.categories,
        "flags": len(own.flags),
        "relations": own.relations and _describe_relations(own.relations, stage_of),
        "clocks": len(own.timeline),
        "clock_stages": coordinates.order.new_tensor([stage_of(c) for c, _ in own.timeline]),
        "periods": len(own.periods),
        "causes": causes,
        "cause_features": coordinates.causes[row],
        "first_effect": effects.start,
    }
    return native.record("Column", **fields)


def _describe_relations(own: Relations, stage_of: Callable[[int], int]) -> native.Record:
    def form(form: Form) -> native.Record:
        stages = [stage_of(column) for column in form.columns]
        return native.record(
            "Form",
            terms=len(stages),
            stages=torch.tensor(stages, dtype=torch.int64, device="cpu"),
            factors=torch.tensor(form.factors, dtype=torch.float64, device="cpu"),
            constant=form.constant,
            divisor=form.divisor,
            step=form.step,
            skip_missing=form.skip_missing,
        )

    cases = [
        native.record(
            "Cases",
            key=form(cases.key),
            count=len(cases.starts),
            width=cases.table.shape[1],
            starts=cases.starts,
            table=cases.table,
        )
        for cases in own.cases
    ]
    return native.record(
        "Relations",
        lows=len(own.lows),
        highs=len(own.highs),
        keys=len(cases),
        slack=own.slack,
        bounds=[*map(form, own.lows + own.highs)],
        formula=own.formula and form(own.formula),
        base=own.base and form(own.base),
        cases=cases,
    )
