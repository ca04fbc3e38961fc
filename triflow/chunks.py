"""Run a function of rows over any batch shape, a bounded number of rows at a time.

The flow's methods and the queries use it, so that their memory does not grow with the batch.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow.modes import full_precision


@full_precision()
def map_rows(
    function: Callable[..., Tensor], batch: tuple[int, ...], inputs: tuple[Tensor, ...], chunk: int
) -> Tensor:
    """Apply ``function`` to chunks ``(n, width)`` of inputs that broadcast to ``(*batch, width)``.

    The function gives ``(n, ...)``, and the result is ``(*batch, ...)``.

    Examples:
        >>> map_rows(torch.add, (2, 3), (torch.ones(2, 1, 4), torch.ones(3, 4)), chunk=5).shape
        torch.Size([2, 3, 4])
    """
    total = math.prod(batch)
    inputs = tuple(tensor.expand(*batch, -1) for tensor in inputs)
    if torch.compiler.is_compiling() or total <= chunk:
        result = function(*(tensor.reshape(total, tensor.shape[-1]) for tensor in inputs))
        return result.contiguous().view((*batch, *result.shape[1:]))

    pieces = (
        function(*(_rows(tensor, start, min(start + chunk, total)) for tensor in inputs))
        for start in range(0, total, chunk)
    )
    first = next(pieces)
    if first.requires_grad:
        result = torch.cat([first, *pieces])
    else:  # Copying each piece at once needs half the memory of joining them all at the end.
        result = first.new_empty(total, *first.shape[1:])
        all_pieces = itertools.chain([first], pieces)
        for target, piece in zip(result.split(chunk), all_pieces, strict=True):
            target.copy_(piece)
    return result.view((*batch, *result.shape[1:]))


def _rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Give rows of the flattened batch, without copying the whole of a broadcast tensor."""
    if tensor.ndim == 2 or tensor.numel() == 0 or tensor.is_contiguous():
        return tensor.flatten(0, -2)[start:stop]
    flat = torch.arange(start, stop, device=tensor.device)
    return tensor[torch.unravel_index(flat, tensor.shape[:-1])]
