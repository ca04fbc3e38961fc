"""The kernels that run networks."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triflow.native.library import call, library

# Smaller batches gain too little to wait for the compiler.
_FEWEST_ROWS = 1024
_GROUP = 512  # the most rows that a thread holds at once
_MODES = ("score", "invert", "draw")


class _Networks(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("depth", "widest", "features")),
        *((name, ctypes.c_void_p) for name in ("sizes", "visible", "weights", "biases")),
        ("bypass", ctypes.c_double),
    )


def available(networks: Any, inputs: Tensor) -> bool:
    """Whether the kernels can run ``StageNetworks`` on inputs ``(..., n)``."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if inputs.shape[-1] < _FEWEST_ROWS:
        return False
    # A tensor under vmap or forward differentiation is more than its memory.
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    plain = all(p.is_cpu and p.dtype == torch.float32 for p in networks.parameters())
    return plain and inputs.is_cpu and library() is not None


def run_network(networks: Any, stage: int, inputs: Tensor) -> Tensor:
    """One network's outputs ``(outputs, n)``, from the features ``(seen, n)`` that it sees."""
    if len(inputs) != networks.visible[stage]:
        raise ValueError(f"network {stage} does not see {len(inputs)} features")
    outputs = inputs.new_empty(networks.biases[-1].shape[1], inputs.shape[1], dtype=torch.float32)
    _call("run_network", networks, 0, inputs.shape[1], stage, inputs.float(), outputs)
    return outputs


def run_flow(
    networks: Any,
    features: int,
    mode: str,
    fixed: Sequence[Tensor],
    known_inputs: Tensor,
    *values: Tensor,
) -> Tensor:
    """A float64 ``(stages, n)`` from one pass through the leading dense layers of mixtures.

    Args:
        networks: The layers' networks.
        features: The number of features of each column.
        mode: "score" maps levels to their residuals' log densities, "invert" maps log-odds to
            levels, and "draw" maps log-odds and uniform noise to levels.
        fixed: The ``Limits``, the square regression, the spread, the stages' stretches, and the
            context's bounded levels.
        known_inputs: The context's features.
        *values: What the mode takes, each ``(stages, n)``.
    """
    result = torch.empty(values[0].shape, dtype=torch.float64, device="cpu")
    noise: list[Any] = [] if mode == "score" else [value.float() for value in values]
    if mode == "score":
        result.copy_(values[0])
    sizes = result.shape[1], _MODES.index(mode), len(fixed[-1]), len(result)
    tensors = *(tensor.double() for tensor in fixed), known_inputs.float(), *[*noise, 0, 0][:2]
    _call("run_flow", networks, features, *sizes, *tensors, result)
    return result


def _call(name: str, networks: Any, features: int, *arguments: int | Tensor) -> None:
    """``features`` is the number that each column has, where the kernel is to work them out."""
    weights, biases = ([p.contiguous() for p in own] for own in (networks.weights, networks.biases))
    sizes = [weights[0].shape[2], *(weight.shape[1] for weight in weights)]
    lists = sizes, [w.data_ptr() for w in weights], [b.data_ptr() for b in biases]
    tables = [torch.tensor(values, device="cpu") for values in lists]
    tables.insert(1, networks.visible.contiguous())
    widest, threads = max(sizes[1:]), torch.get_num_threads()
    shape = _Networks(
        len(weights), widest, features, *(t.data_ptr() for t in tables), networks.bypass
    )
    # For each thread: two layers, all features, and the levels in float64.
    each = _GROUP * (2 * widest + sizes[0] + 2 * (features and sizes[0] // features))
    scratch = torch.empty(threads, each, dtype=torch.float32, device="cpu")
    held = [
        a.contiguous() if isinstance(a, Tensor) else a for a in (threads, scratch, each, *arguments)
    ]
    call(name, ctypes.addressof(shape), *held)
