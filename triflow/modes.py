"""Keep torch's global modes, as a caller has set them, from changing a result.

A caller may have switched on autocast, TF32, inference mode or another default device. The public
functions enter one of the contexts here, which also work as decorators. The last functions tell
code on a hot path what it may do with a tensor on a GPU, or under ``torch.compile`` or ``vmap``.

Every call of a flow asks these questions. So they use torch's private getters, since the public
ones take several times as long.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_MATMUL_BACKENDS = ("cuda", "mkldnn")
_EXACT_PRECISIONS = ("none", "ieee")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _ExactProducts:
    """Keeps float32 matrix products from being rounded to TF32 or bfloat16.

    All threads share torch's setting. So the first to enter saves it, and the last restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = 0
        self._has_been_entered = False

    def may_be_needed(self) -> bool:
        """Tell whether the caller has asked for rounded products, now or earlier."""
        return (
            torch._C._get_fp32_precision_getter("cuda", "matmul") not in _EXACT_PRECISIONS
            or torch._C._get_fp32_precision_getter("mkldnn", "matmul") not in _EXACT_PRECISIONS
            or self._has_been_entered  # Another thread may be about to restore the setting.
        )

    def __enter__(self) -> None:
        with self._lock:
            self._has_been_entered = True
            if not self._entries:
                self._switch_off()
            self._entries += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entries -= 1
            if not self._entries:
                self._restore()

    def _switch_off(self) -> None:
        # torch has a setting for each backend and an older, overall one. It refuses to tell the
        # older one while a backend rounds more than that allows.
        self._by_backend = {backend: _precision(backend) for backend in _MATMUL_BACKENDS}
        for backend in _MATMUL_BACKENDS:
            _set_precision(backend, "ieee")
        self._overall = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")

    def _restore(self) -> None:
        torch.set_float32_matmul_precision(self._overall)
        for backend, precision in self._by_backend.items():
            # "none" inherits from ``torch.backends.fp32_precision``, which a getter does not show.
            _set_precision(backend, "none")
            if _precision(backend) != precision:
                _set_precision(backend, precision)


def _precision(backend: str) -> str:
    return getattr(torch.backends, backend).matmul.fp32_precision


def _set_precision(backend: str, precision: str) -> None:
    getattr(torch.backends, backend).matmul.fp32_precision = precision


_exact_products = _ExactProducts()


class full_precision:
    """Switch off autocast and TF32, whose 10 bits are too coarse for a CDF and for its inverse."""

    def __enter__(self) -> None:
        self._switches = _switch_off_rounding() if _may_round() else None

    def __exit__(self, *_: object) -> None:
        if self._switches is not None:
            self._switches.close()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def in_full_precision(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            if not _may_round():
                return function(*args, **kwargs)
            # A compiler can follow autocast only in a ``with`` of its own, and not in a stack.
            for device in _AUTOCAST_DEVICES:
                if torch.is_autocast_enabled(device):
                    with torch.autocast(device, enabled=False):
                        return in_full_precision(*args, **kwargs)
            with _switch_off_rounding():
                return function(*args, **kwargs)

        return in_full_precision


def _may_round() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._is_any_autocast_enabled()
        or torch.is_autocast_enabled("mps")  # The getter above leaves this one out.
        or _exact_products.may_be_needed()
    )


def _switch_off_rounding() -> ExitStack:
    """Switch off whatever rounds, until the result is closed."""
    switches = ExitStack()
    for device in _AUTOCAST_DEVICES:
        if torch.is_autocast_enabled(device):
            switches.enter_context(torch.autocast(device, enabled=False))
    # A compiled graph cannot change the setting, which is read only when that graph runs.
    if not torch.compiler.is_compiling() and _exact_products.may_be_needed():
        switches.enter_context(_exact_products)
    return switches


def exact_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """``left @ right`` under ``full_precision``, for a small product whose errors are magnified.

    A compiled graph cannot switch TF32 off. So it multiplies in float64, which is never rounded.
    """
    if torch.compiler.is_compiling() and not right.is_mps:
        return (left.double() @ right.double()).to(right.dtype)
    return left @ right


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
    if on_host(like) or torch.compiler.is_compiling() or is_transformed():
        return torch.tensor(values, dtype=dtype, device=like.device)
    return _on_device(values, like.device, dtype)


@functools.lru_cache(maxsize=2**14)
def _on_device(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):  # A later gradient may need the tensor.
        return torch.tensor(values, dtype=dtype, device=device)


def is_transformed() -> bool:
    """Whether the code runs under ``vmap``, or under another transform of ``torch.func``."""
    return torch._C._are_functorch_transforms_active()


def is_forward_mode() -> bool:
    """Whether tensors may carry forward-mode derivatives, which ``no_grad`` does not stop."""
    return forward_ad._current_level >= 0


def needs_derivatives(*tensors: torch.Tensor) -> bool:
    """Whether a result of these tensors may be differentiated, in reverse or in forward mode."""
    if is_transformed() or is_forward_mode():
        return True
    # An exported program may later get inputs that require gradients.
    is_required = torch.compiler.is_exporting() or any(tensor.requires_grad for tensor in tensors)
    return is_required and torch.is_grad_enabled()


def is_intercepted() -> bool:
    """Whether something watches or rewrites torch's operations, and would miss a kernel."""
    return is_transformed() or torch._C._len_torch_dispatch_stack() > 0


def is_eager(*tensors: torch.Tensor) -> bool:
    """Whether the tensors are plain memory on the CPU, so that code outside torch may read them.

    It is false under tracing, ``torch.compile`` and ``vmap``, and for a forward-mode dual tensor.
    """
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TENSORS or not on_host(tensor):
            return False
    if is_transformed() and any(map(is_functorch_wrapped_tensor, tensors)):
        return False
    return not is_forward_mode() or all(forward_ad.unpack_dual(t).tangent is None for t in tensors)
