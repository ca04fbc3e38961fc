"""A user's network, which turns images or sequences into a flow's context."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triflow import checks
from triflow.modes import full_precision

_ITEMS_AT_ONCE = 512


class Embedding(nn.Module):
    """``network`` maps a batch of items, each of this ``shape``, to a row of numbers for each."""

    def __init__(self, network: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise TypeError(f"embedding must be a torch.nn.Module, not {network!r}")
        self.network, self.shape = network, tuple(shape)

    @full_precision()
    def forward(self, context: Any) -> Tensor:
        """Items ``(..., *shape)`` as ``(..., c)``. Tokens stay whole, and bytes become floats."""
        items = checks.as_raw_items(context, "context", self.shape)
        batch = items.shape[: items.ndim - len(self.shape)]
        like = next(self.network.parameters(), items)
        dtype = (
            like.dtype if items.is_floating_point() or items.dtype == torch.uint8 else items.dtype
        )
        pieces = items.reshape(-1, *self.shape).split(_ITEMS_AT_ONCE)
        rows = torch.cat([self.network(own.to(like.device, dtype)) for own in pieces])
        return rows.reshape(*batch, rows.shape[1:].numel())

    def to_config(self) -> dict[str, Any]:
        return {"name": type(self.network).__name__, "shape": self.shape}

    @classmethod
    def from_config(cls, saved: dict[str, Any] | None, network: nn.Module | None) -> "Embedding":
        """A file holds no code, so the network comes from the user."""
        if not saved:
            raise ValueError("it has no embedding; leave that argument out")
        if network is None:
            raise ValueError(
                f"it has an embedding; pass embedding={saved['name']}(...) as when training"
            )
        return cls(network, saved["shape"]).eval()
