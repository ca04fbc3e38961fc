"""Check that the pieces of a flow from a file fit together.

A checksum shows only that a file is as it was written. So ``triflow.load`` also compares the stored
indices with the configuration, and tries the flow on a few rows. The kernels do not check
indices, so they run only after torch's operations have succeeded.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from triflow.flow.inputs import without_embedding
from triflow.flow.module import TriangularFlow
from triflow.flow.tilts import factors_of

_TRIAL_ROWS = 2


def check_tensors(described: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Raise unless a file's tensors fit those of the model that its configuration describes.

    Floats must be floats, masks must be masks, and integer tensors must be equal.
    """
    for name in described.keys() & stored.keys():
        expected, actual = described[name], stored[name]
        if expected.is_floating_point():
            require(actual.is_floating_point(), name)
        else:
            require(actual.dtype == expected.dtype, name)
            require(actual.dtype == torch.bool or torch.equal(actual, expected), name)


def check_flow(flow: TriangularFlow) -> Tensor:
    """Raise if the flow's pieces disagree, and otherwise give a few of its draws ``(n, d)``."""
    flow = without_embedding(flow)
    earlier: set[int] = set()
    for index, column in zip(flow.order, flow.coordinates.columns, strict=True):
        require(column.is_consistent(index), f"column {index}")
        require(column.reads <= earlier, f"the columns that column {index} reads")
        earlier.add(index)
    contexts = torch.zeros(_TRIAL_ROWS, flow.context) if flow.context else None
    with torch.no_grad():
        rows = torch.zeros(_TRIAL_ROWS, flow.features, dtype=flow.dtype)
        encoded = flow.coordinates(rows, rows.new_zeros(_TRIAL_ROWS, flow.context))
        flow.layers(encoded.inputs, encoded.anchors).log_density(encoded.points)
        if flow.tilts.is_fitted:
            require(len(flow.tilts.terms) == len(flow.tilts.mean) == flow.features, "the tilts")
            factors = factors_of(flow.coordinates, rows, rows.new_zeros(_TRIAL_ROWS, flow.context))
            flow.tilts.log_ratios(flow.tilts.draw(1, torch.Generator()), factors, rows)
    return flow.sample(() if flow.context else _TRIAL_ROWS, contexts, generator=torch.Generator())


def require(holds: bool, what: str) -> None:
    """Raise unless a model's pieces agree on ``what``."""
    if not holds:
        raise ValueError(f"the pieces disagree on {what}")
