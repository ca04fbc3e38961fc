"""Move state between a flow and one with more, or fewer, columns.

The first k stages of a flow are a flow themselves, and their state is the leading block of each
tensor. ``TriangularFlow.marginal`` cuts such a block out, and growing a flow copies one in.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


def leading_block(tensor: Tensor, like: Tensor) -> Tensor:
    """Give the view of ``tensor`` that starts at its first entry and has the shape of ``like``."""
    return tensor[tuple(map(slice, like.shape))]


def copy_leading(small: nn.Module, large: nn.Module) -> None:
    """Write each tensor of ``small`` into the leading block of the same tensor in ``large``."""
    targets = large.state_dict()
    for name, tensor in small.state_dict().items():
        leading_block(targets[name], tensor).copy_(tensor)


def leading_arguments(arguments: dict[str, Any], order: Sequence[int]) -> dict[str, Any]:
    """Cut a flow's arguments down to its first stages, whose columns ``order`` lists."""
    columns = sorted(order)
    new_index = {column: index for index, column in enumerate(columns)}
    names, supports, parents = arguments["names"], arguments["supports"], arguments["parents"]
    return arguments | {
        "features": len(order),
        "names": names and [names[column] for column in columns],
        "supports": [supports[column] for column in columns],
        "order": [new_index[column] for column in order],
        "parents": parents and [[*map(new_index.get, parents[column])] for column in columns],
        "grown_from": [count for count in arguments["grown_from"] if count < len(order)],
    }


def leading_state(large: nn.Module, small: nn.Module, columns: list[int]) -> dict[str, Tensor]:
    """Copy the state of a large flow for a small one, which has these of its columns."""
    state = small.state_dict()
    for name, tensor in large.state_dict().items():
        if name.startswith("coordinates.margins."):  # These are in the data's order.
            state[name] = tensor[..., columns]
        elif name.startswith("tilts."):  # A new flow has none, and so gives no shape.
            state[name] = tensor[: len(columns)].clone()
        elif name != "coordinates.order":  # The small flow numbers its columns anew.
            # A small dense flow can have more slots than the large sparse one. Those stay zero.
            block = leading_block(tensor, state[name])
            state[name] = tensor.new_zeros(state[name].shape)
            leading_block(state[name], block).copy_(block)
    return state
