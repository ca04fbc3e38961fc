"""Describe a flow to the kernels, in records that point to the flow's own tensors.

``fused.py`` keeps a flow's description until one of those tensors is replaced or moved. Importing
this module imports Numba.
"""

from typing import Any

import torch
from torch import Tensor

from triflow.columns import Margins
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.kernels import flows, margins, networks


def describe_flow(coordinates: Coordinates, layers: Layers) -> flows.Flow:
    """Describe a whole flow, with its parameters."""
    wiring = coordinates.wiring
    columns = [_describe_column(coordinates, place) for place in range(len(coordinates.types))]
    parameters = [
        networks.Dense(
            weights=weights.detach()[0],
            biases=biases.detach()[0],
            weight_stride=weights.stride(0),
            bias_stride=biases.stride(0),
        )
        for weights, biases in zip(layers.networks.weights, layers.networks.biases, strict=True)
    ]
    return flows.Flow(
        layers=describe_layers(layers),
        parameters=parameters,
        margins=_describe_margins(coordinates.margins),
        context_margins=_describe_margins(coordinates.context_margins),
        columns=columns,
        context=wiring.context,
        features=wiring.starts[-1],
        slots=wiring.slots,
        most_causes=max(column.causes for column in columns),
        most_grids=max(column.grids for column in columns),
        order=coordinates.order.detach(),
        sources=None if coordinates.sources is None else coordinates.sources.detach(),
        regression=coordinates.regression.detach(),
        spread=coordinates.spread[None],
        effects=coordinates.effects.detach(),
    )


def describe_layers(layers: Layers, stages: slice = slice(None)) -> networks.Layers:
    """Describe these stages' layers, without their parameters."""
    sources = layers.networks.sources
    return networks.Layers(
        depth=len(layers.networks.weights),
        sizes=torch.tensor(layers.networks.shape, device="cpu"),
        components=layers.cdf.size // 3,
        most_outcomes=layers.log_shares.shape[1],
        most_segments=layers.starts.shape[1],
        kinds=layers.kinds[stages],
        mask=layers.networks.mask[stages],
        sources=None if sources is None else sources[stages],
        log_shares=layers.log_shares[stages],
        spike_levels=layers.spike_levels[stages],
        starts=layers.starts[stages],
        widths=layers.widths[stages],
    )


def _describe_margins(module: Margins) -> margins.Margins:
    def as_matrix(tensor: Tensor) -> Tensor:
        return tensor.view(tensor.shape[:-1].numel(), tensor.shape[-1])

    return margins.Margins(
        **{name: as_matrix(getattr(module, name)) for name in ("centre", "knee", "gain", "shift")},
        knots=as_matrix(module.stretch.knots),
        images=as_matrix(module.stretch.images),
    )


def _describe_column(coordinates: Coordinates, place: int) -> margins.Column:
    wiring, context_frequencies = coordinates.wiring, coordinates.context_frequencies
    stage = place - wiring.context
    fields: dict[str, Any] = {
        "first_feature": wiring.starts[place],
        "frequencies": coordinates.frequencies if stage >= 0 else context_frequencies[place],
        "parents": len(wiring.seen[place]),
        "is_bent": coordinates.types[place].fitted,
    }
    if stage >= 0:  # A context column has no law, and so no further fields.
        causes = torch.tensor(coordinates.causes[stage], dtype=torch.int64, device="cpu")
        fields |= {
            **coordinates.columns[stage].kernel_fields(),
            "causes": len(causes),
            "cause_features": causes,
            "first_effect": coordinates.effect_rows[stage].start,
        }
    return margins.Column(**fields)
