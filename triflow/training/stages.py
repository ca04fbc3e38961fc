"""Cut and join modules whose parameters and buffers all have one entry a stage on axis 0."""

import copy
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from triflow.flow.history import History

Staged = TypeVar("Staged", bound=nn.Module)


class Trainable(Protocol):
    """What the loop needs of a flow, or of a table's.

    ``layers`` has ``networks`` and ``start_from``. Called on inputs, it gives laws that have
    ``log_densities`` and ``sample``.
    """

    history: History | None

    @property
    def layers(self) -> Any: ...
    @property
    def order(self) -> tuple[Any, ...]: ...
    @property
    def device(self) -> torch.device: ...
    def blueprint(self) -> object: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


def select_stages(module: Staged, stages: Tensor) -> Staged:
    """An independent copy that holds only these stages."""
    parts: dict[int, Tensor] = {id(b): b[stages] for b in module.buffers()}
    parts |= {id(p): nn.Parameter(p.detach()[stages]) for p in module.parameters()}
    return copy.deepcopy(module, parts)


def to_matrix(tensors: list[Tensor]) -> Tensor:
    """Parameters, or their gradients, as one row a stage."""
    return torch.cat([tensor.detach().flatten(1) for tensor in tensors], dim=1)


def from_matrix(matrix: Tensor, module: nn.Module) -> list[tuple[nn.Parameter, Tensor]]:
    """Each of the module's parameters, with the view of the matrix that stands for it."""
    parameters = list(module.parameters())
    blocks = matrix.split([parameter[0].numel() for parameter in parameters], dim=1)
    return [
        (p, block.unflatten(1, p.shape[1:])) for p, block in zip(parameters, blocks, strict=True)
    ]


def bind_to_matrix(module: nn.Module) -> Tensor:
    """Move the module's parameters into one matrix, so that one operation updates them all."""
    matrix = to_matrix(list(module.parameters()))
    for parameter, view in from_matrix(matrix, module):
        parameter.data = view
    return matrix
