"""Move state between a flow and one with more, or fewer, columns."""

from torch import Tensor, nn


def leading_block(tensor: Tensor, like: Tensor) -> Tensor:
    """The view of ``tensor`` that starts at its first entry and has the shape of ``like``."""
    return tensor[tuple(slice(size) for size in like.shape)]


def copy_leading(small: nn.Module, large: nn.Module) -> None:
    """Write each tensor of ``small`` into the leading block of its namesake in ``large``."""
    targets = large.state_dict()
    for name, tensor in small.state_dict().items():
        leading_block(targets[name], tensor).copy_(tensor)
