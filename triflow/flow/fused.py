"""Describe a flow to the native kernels, which sweep its columns where no gradient is needed.

The result is that of ``stepping.py``, several times as fast. The kernels know each column by the
plain numbers of its ``kernel_fields``. They cannot compute a column's ``limits`` (from a table's
rules) or its ``extra_features``. So the sweep pauses at such a column, and torch computes those.
"""

import itertools
import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from triflow import modes, native
from triflow.cdfs import Mixture
from triflow.columns import Limits
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.flow.stepping import Completed, Draft

# These are the limits of the kernels, and the number of rows that they take together.
_GREATEST_DEPTH = 16
_MOST_COMPONENTS = 64
_MOST_OUTCOMES = 128
_ROWS_A_GROUP = 256
_CELLS_A_JOB = 2**13  # This is about a millisecond's work, which is worth a thread.
_MANY_CELLS = 2**16  # From here on, a user is told if the kernels are missing.

_column_records: WeakKeyDictionary[Coordinates, list[native.Record]] = WeakKeyDictionary()


def knows(layers: Layers) -> bool:
    """Tell whether the kernels, if they are there, can compute these layers."""
    networks, cdf = layers.networks, layers.cdf
    return (
        type(cdf) is Mixture
        and cdf.components <= _MOST_COMPONENTS
        and layers.log_shares.shape[1] <= _MOST_OUTCOMES
        and len(networks.weights) <= _GREATEST_DEPTH
        and modes.on_host(networks.mask)
        and layers.dtype == networks.mask.dtype == torch.float32
    )


def applies(layers: Layers, cells: Tensor, context: Tensor) -> bool:
    """Tell whether the kernels can sweep these layers now, with these cells and contexts."""
    if torch.is_grad_enabled() or not modes.is_eager(cells, context, *layers.parameters()):
        return False
    if not knows(layers):
        return False
    if cells.numel() >= _MANY_CELLS:
        native.mention_slow_path()
    return native.applies()


def complete(coordinates: Coordinates, layers: Layers, draft: Draft) -> Completed:
    """Draw the free cells of a draft, and score what is known of the others, in float64."""
    context, noise, inverted, given, states = draft
    shape = len(coordinates.columns), len(context)
    values = context.new_zeros(shape, dtype=torch.float64) if given is None else given.double()
    values = values.contiguous()
    fields = {
        "picks": _contiguous(noise.picks, torch.float32),
        "log_odds": _contiguous(noise.log_odds, torch.float32),
        "inverted": torch.tensor(inverted, dtype=torch.int64, device="cpu"),
    }
    log_probs = lines = values[:0]  # These stay empty in plain sampling, which saves time.
    if states is not None:
        fields["states"] = states.contiguous()
        fields["scores"] = log_probs = torch.zeros_like(values)
    if all(inverted):
        fields["lines"] = lines = torch.empty_like(values[: len(inverted)])
    _run(coordinates, layers, context, values, len(inverted), **fields)
    return Completed(values, log_probs, lines)


def score(coordinates: Coordinates, layers: Layers, x: Tensor, context: Tensor) -> Tensor:
    """Give the conditional log densities ``(k, n)`` of rows ``(n, k)`` of leading sections."""
    bent, log_slopes = coordinates.margins(x.T.contiguous())
    values = _contiguous(bent, torch.float64)
    log_probs = torch.empty_like(values)
    _run(coordinates, layers, context, values, stages=len(values), scores=log_probs)
    return log_slopes.add_(log_probs)


def describe_layers(layers: Layers, stages: slice = slice(None)) -> native.Record:
    """Describe these stages' layers to the kernels. The parameters are passed separately."""
    networks = layers.networks
    return native.record(
        "Layers",
        depth=len(networks.weights),
        components=layers.cdf.size // 3,
        most_outcomes=layers.log_shares.shape[1],
        most_segments=layers.starts.shape[1],
        sizes=torch.tensor(networks.shape, device="cpu"),
        kinds=layers.kinds[stages],
        mask=networks.mask[stages],
        sources=None if networks.sources is None else networks.sources[stages],
        log_shares=layers.log_shares[stages],
        starts=layers.starts[stages],
        widths=layers.widths[stages],
        places=layers.spike_levels[stages],
    )


def _run(
    coordinates: Coordinates,
    layers: Layers,
    context: Tensor,
    values: Tensor,
    stages: int,
    **fields: Tensor,
) -> None:
    """Run a ``Pass`` with these further fields through the leading stages. It fills ``values``."""
    rows, wiring = len(context), coordinates.wiring
    rows_a_job = _ROWS_A_GROUP * math.ceil(_CELLS_A_JOB / stages / _ROWS_A_GROUP)
    task = native.record(
        "Pass",
        **_describe_flow(coordinates, layers, stages, len(values)),
        **fields,
        rows=rows,
        rows_a_job=rows_a_job,
        stages=stages,
        context_levels=_contiguous(coordinates.context_levels(context), torch.float64),
        values=values,
    )

    columns = coordinates.columns
    pauses = [
        stage
        for stage in range(1, stages)
        if columns[stage].is_restricted or columns[stage - 1].has_extra_features
    ]
    if pauses:  # The features and the bounded levels must then be kept from one call to the next.
        padded_rows = rows + _ROWS_A_GROUP
        native.update(
            task,
            lasting_features=values.new_empty(padded_rows, wiring.starts[-1], dtype=torch.float32),
            lasting_bounded=values.new_empty(padded_rows, wiring.context + stages),
        )
    for start, stop in itertools.pairwise([0, *pauses, stages]):
        limits = columns[start].limits(values)
        extras = columns[start - 1].extra_features(values) if start else None
        native.update(
            task,
            start=start,
            stop=stop,
            limits=limits and _describe_limits(limits),
            extra_count=0 if extras is None else len(extras),
            extras=extras,
        )
        native.run(task, math.ceil(rows / rows_a_job))


def _describe_flow(
    coordinates: Coordinates, layers: Layers, stages: int, columns: int
) -> dict[str, Any]:
    """Give the fields of a ``Pass`` for the leading stages, in values with so many columns."""
    wiring, networks, stretch = coordinates.wiring, layers.networks, coordinates.margins.stretch
    if coordinates not in _column_records:
        places = range(len(coordinates.types))
        _column_records[coordinates] = [_describe_column(coordinates, place) for place in places]
    # The kernels do not check `order`. Here index_select raises if an entry is out of range.
    splines = torch.stack([stretch.knots, stretch.images]).permute(3, 2, 0, 1)[:columns]
    stretches = splines.index_select(0, coordinates.order[:stages])
    parameters = [tensor.flatten(1) for tensor in (*networks.weights, *networks.biases)]
    return {
        "layers": describe_layers(layers),
        "columns": _column_records[coordinates],
        "parameters": torch.cat(parameters, dim=1),
        "context": wiring.context,
        "features": wiring.starts[-1],
        "slots": wiring.slots,
        "effect_size": coordinates.effects.shape[1],
        "order": coordinates.order,
        "regression": _contiguous(coordinates.regression, torch.float64),
        "sources": coordinates.sources,
        "spread": _contiguous(coordinates.spread, torch.float64),
        "stretches": _contiguous(stretches, torch.float64),
        "effects": _contiguous(coordinates.effects, torch.float32),
    }


def _describe_column(coordinates: Coordinates, place: int) -> native.Record:
    wiring, context_frequencies = coordinates.wiring, coordinates.context_frequencies
    stage = place - wiring.context
    fields: dict[str, Any] = {
        "first_feature": wiring.starts[place],
        "frequencies": coordinates.frequencies if stage >= 0 else context_frequencies[place],
        "parents": len(wiring.seen[place]),
    }
    if stage >= 0:  # A context column has no law, and so no further fields.
        causes = torch.tensor(coordinates.causes[stage], dtype=torch.int64, device="cpu")
        fields |= {
            **coordinates.columns[stage].kernel_fields(),
            "causes": len(causes),
            "cause_features": causes,
            "first_effect": coordinates.effect_rows[stage].start,
        }
    return native.record("Column", **fields)


def _describe_limits(limits: Limits) -> native.Record:
    as_bytes = limits._replace(barred=limits.barred.view(torch.int8))
    return native.record("Limits", **as_bytes._asdict())


def _contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).contiguous()
