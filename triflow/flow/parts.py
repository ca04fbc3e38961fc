"""Move state between a flow and one with more, or fewer, columns."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


def leading_block(tensor: Tensor, like: Tensor) -> Tensor:
    """The view of ``tensor`` that starts at its first entry and has the shape of ``like``."""
    return tensor[tuple(slice(size) for size in like.shape)]


def copy_leading(small: nn.Module, large: nn.Module) -> None:
    """Write each tensor of ``small`` into the leading block of its namesake in ``large``."""
    targets = large.state_dict()
    for name, tensor in small.state_dict().items():
        leading_block(targets[name], tensor).copy_(tensor)


def leading_arguments(arguments: dict[str, Any], order: Sequence[int]) -> dict[str, Any]:
    """A flow's arguments, for only these leading columns of its order."""
    columns, names, parents = sorted(order), arguments["names"], arguments["parents"]
    place = {column: index for index, column in enumerate(columns)}
    return arguments | {
        "features": len(order),
        "names": names and [names[column] for column in columns],
        "supports": [arguments["supports"][column] for column in columns],
        "order": [place[column] for column in order],
        "parents": parents and [[place[parent] for parent in parents[c]] for c in columns],
        "grown_from": [count for count in arguments["grown_from"] if count < len(order)],
    }


def leading_state(large: nn.Module, small: nn.Module, columns: list[int]) -> dict[str, Tensor]:
    """A copy of the large flow's state for the small one, which has these of its columns."""
    state, targets = {}, small.state_dict()
    for name, ours in large.state_dict().items():
        if name.startswith("coordinates.margins."):
            state[name] = ours[..., columns]
        elif name == "coordinates.order":
            state[name] = targets[name].to(ours.device)
        else:  # all else is in the order of the layers, so the marginal is a leading block
            block, state[name] = (
                leading_block(ours, targets[name]),
                ours.new_zeros(targets[name].shape),
            )
            leading_block(state[name], block).copy_(block)
    return state
