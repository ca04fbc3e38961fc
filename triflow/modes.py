"""Keep torch's global modes, as a caller has set them, from changing a result."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu")


def default_to_cpu() -> AbstractContextManager[object]:
    """Rows are prepared on the CPU, even after ``torch.set_default_device``."""
    # A device context slows every operation, so it is entered only where it changes something.
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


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
    """Full precision, with new tensors on the CPU."""
    with full_precision(), default_to_cpu():
        yield


@contextmanager
def training_mode() -> Iterator[None]:
    """The same with gradients, whatever the caller has switched off."""
    with torch.inference_mode(False), torch.enable_grad(), plain_mode():
        yield


def on_host(tensor: torch.Tensor) -> bool:
    """Whether Python can read it at no cost. On a GPU that would stall, and break a CUDA graph."""
    return tensor.is_cpu


def constant(values: tuple[Any, ...], like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """These numbers on the device of ``like``, to which they are copied only once. Do not write."""
    if on_host(like) or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=like.device)
    return _on_device(values, like.device, dtype)


@functools.lru_cache(maxsize=2**14)
def _on_device(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):  # a later gradient may need it
        return torch.tensor(values, dtype=dtype, device=device)


def is_eager(*tensors: torch.Tensor) -> bool:
    """Whether these are no more than their memory on the CPU: not traced, batched or dual."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return all(
        on_host(own)
        and type(own) in (torch.Tensor, torch.nn.Parameter)
        and torch.func.debug_unwrap(own) is own
        and forward_ad.unpack_dual(own).tangent is None
        for own in tensors
    )
