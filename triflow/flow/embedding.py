"""A user's network, which turns images or sequences into a flow's context.

``inputs.as_context`` calls it on every context that a flow with an embedding is given.
``training/`` trains it together with the layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triflow import checks
from triflow.modes import full_precision

_ITEMS_AT_ONCE = 512  # This bounds the memory that the network's activations take.


class Embedding(nn.Module):
    """``network`` maps a batch of items, each of this ``shape``, to a row of numbers for each.

    Examples:
        >>> Embedding(nn.Flatten(), shape=(2, 3))(torch.zeros(5, 4, 2, 3)).shape
        torch.Size([5, 4, 6])
    """

    def __init__(self, network: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise TypeError(f"embedding must be a torch.nn.Module, not {network!r}")
        self.network = network
        self.shape = tuple(shape)

    @full_precision()
    def forward(self, context: Any) -> Tensor:
        """Map items ``(..., *shape)`` to ``(..., c)``. Integers are tokens, but uint8 is pixels."""
        items = checks.as_raw_items(context, "context", self.shape)
        batch = items.shape[: items.ndim - len(self.shape)]
        weights = next(self.network.parameters(), items)  # These set the device and the dtype.
        are_tokens = not items.is_floating_point() and items.dtype != torch.uint8
        dtype = items.dtype if are_tokens else weights.dtype
        chunks = items.reshape(-1, *self.shape).split(_ITEMS_AT_ONCE)
        rows = torch.cat([self.network(chunk.to(weights.device, dtype)) for chunk in chunks])
        return rows.reshape(*batch, rows.shape[1:].numel())

    def to_config(self) -> dict[str, Any]:
        return {"name": type(self.network).__name__, "shape": self.shape}

    @classmethod
    def from_config(cls, saved: dict[str, Any] | None, network: nn.Module | None) -> "Embedding":
        """Rebuild a saved embedding. A file holds no code, so the network comes from the user."""
        if not saved:
            raise ValueError("it has no embedding; leave that argument out")
        if network is None:
            raise ValueError(
                f"it has an embedding; pass embedding={saved['name']}(...) as when training"
            )
        return cls(network, saved["shape"]).eval()
