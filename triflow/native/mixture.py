"""The log density of mixtures and its gradient, which is most of a training step."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from triflow.native.library import Limits, call, library

_MOST_PARAMETERS = 3000  # they are on a thread's stack


def mixture_applies(parameters: Tensor) -> bool:
    """Whether ``mixture_log_density`` can take these parameters."""
    plain = parameters.is_cpu and parameters.dtype == torch.float32 and parameters.stride(2) == 1
    return plain and len(parameters) <= _MOST_PARAMETERS and library() is not None


def mixture_log_density(y: Tensor, parameters: Tensor, limits: Limits) -> Tensor:
    """For y ``(values, stages, n)`` and parameters ``(size, stages, n)``; differentiable once."""
    return _LogDensity.apply(y, parameters, limits)


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, y: Tensor, parameters: Tensor, limits: Limits) -> Tensor:
        context.save_for_backward(y, parameters)
        context.limits = limits
        return _run(y, parameters, limits, 0, 0)

    @staticmethod
    @once_differentiable
    def backward(context: Any, pulls: Tensor) -> tuple[Tensor, Tensor, None]:
        y, parameters = context.saved_tensors
        slopes = y.new_empty(y.shape[1], len(parameters), y.shape[2])
        by_y = _run(y, parameters, context.limits, pulls.contiguous(), slopes)
        return by_y, slopes.transpose(0, 1), None


def _run(y: Tensor, parameters: Tensor, limits: Limits, pulls: Any, slopes: Any) -> Tensor:
    if y.shape[1:] != parameters.shape[1:] or y.dtype != parameters.dtype:
        raise ValueError(f"values {y.shape} do not match parameters {parameters.shape}")
    out, sizes = y.new_empty(y.shape), (torch.get_num_threads(), *y.shape, len(parameters) // 3)
    laws = limits.tensor(), parameters, parameters.stride(0), parameters.stride(1)
    call("run_mixture", *sizes, *laws, y.contiguous(), pulls, out, slopes)
    return out
