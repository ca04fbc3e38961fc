"""Keep torch's global modes, as a caller has set them, from changing a result.

A caller may have switched on autocast, inference mode or another default device. The public
functions enter one of the contexts here, which also work as decorators. The last functions tell
code on a hot path what it may do with a tensor on a GPU, or under ``torch.compile`` or ``vmap``.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu")


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch autocast off: half precision is too coarse for a CDF, and for its inverse."""
    with ExitStack() as stack:
        for device in _AUTOCAST_DEVICES:
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def plain_mode() -> Iterator[None]:
    """Compute in full precision, and make new tensors on the CPU, where rows are prepared."""
    # A device context slows every operation, so it is entered only where it changes something.
    is_on_cpu = torch.get_default_device().type == "cpu"
    with full_precision(), nullcontext() if is_on_cpu else torch.device("cpu"):
        yield


@contextmanager
def training_mode() -> Iterator[None]:
    """Compute as in ``plain_mode`` and with gradients, whatever the caller has switched off."""
    with torch.inference_mode(False), torch.enable_grad(), plain_mode():
        yield


def on_host(tensor: torch.Tensor) -> bool:
    """Whether Python can read the tensor's values at no cost.

    On a GPU a read would wait for all queued work, and break a CUDA graph.
    """
    return tensor.is_cpu


def constant(values: tuple[Any, ...], like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """These numbers as a tensor on the device of ``like``. Never write to the result.

    They are copied to a GPU only once, and later calls share that tensor.
    """
    if on_host(like) or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=like.device)
    return _on_device(values, like.device, dtype)


@functools.lru_cache(maxsize=2**14)
def _on_device(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):  # A later gradient may need the tensor.
        return torch.tensor(values, dtype=dtype, device=device)


def is_eager(*tensors: torch.Tensor) -> bool:
    """Whether the tensors are plain memory on the CPU, so that code outside torch may read them.

    It is false under tracing, ``torch.compile`` and ``vmap``, and for a forward-mode dual tensor.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return all(
        on_host(tensor)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and torch.func.debug_unwrap(tensor) is tensor
        and forward_ad.unpack_dual(tensor).tangent is None
        for tensor in tensors
    )
