"""A module's parameters as one matrix, with one row a stage."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def to_matrix(module: nn.Module) -> Tensor:
    """A copy of its parameters."""
    return torch.cat([parameter.flatten(1) for parameter in module.parameters()], dim=1)


def from_matrix(matrix: Tensor, module: nn.Module) -> list[tuple[nn.Parameter, Tensor]]:
    """Each of the module's parameters, with the view of the matrix that stands for it."""
    parameters = list(module.parameters())
    blocks = matrix.split([parameter[0].numel() for parameter in parameters], dim=1)
    return [
        (p, block.unflatten(1, p.shape[1:])) for p, block in zip(parameters, blocks, strict=True)
    ]


def bind_to_matrix(module: nn.Module) -> Tensor:
    """Move the module's parameters into one matrix, so that one operation updates them all."""
    matrix = to_matrix(module)
    for parameter, view in from_matrix(matrix, module):
        parameter.data = view
    return matrix
