"""Typed calls of the kernels, on as many threads as torch has."""

import ctypes
import functools
import re
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor

from triflow.native import library

Record = ctypes.Structure

_NUMBERS = {"Count": ctypes.c_int64, "double": ctypes.c_double}
_DTYPES = {
    "Count": torch.int64,
    "int8_t": torch.int8,
    "float": torch.float32,
    "double": torch.float64,
}


def applies() -> bool:
    """Whether there are kernels."""
    return not isinstance(library.find_kernels(), str)


def record(name: str, **fields: Any) -> Record:
    """One of the records in ``c/records.h``. Fields that are left out, or None, are zero.

    A pointer takes a tensor, a record or a list of records, which then live as long as the result.
    """
    structure, targets = _structure(name)
    result: Any = structure()
    result.held = []
    for field, value in fields.items():
        if value is None:
            continue
        if target := targets[field]:
            result.held.append(value)
            if isinstance(value, Tensor):
                if value.dtype != _DTYPES[target] or not (value.is_cpu and value.is_contiguous()):
                    raise TypeError(f"{name}.{field} needs contiguous {target} values on the CPU")
                value = value.data_ptr()
            else:
                listed = value if isinstance(value, list) else [value]
                result.held.append((_structure(target)[0] * len(listed))(*listed))
                value = ctypes.addressof(result.held[-1])
        setattr(result, field, value)
    return result


def run(name: str, task: Record, jobs: range, threaded: bool = True) -> None:
    """Do a kernel's jobs, which are independent, so that the thread count changes no result."""
    kernel, waiting = _kernel(name, _kernels().vectors, type(task)), deque(jobs)
    size = kernel(task, 0, None)

    def work() -> None:
        scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
        try:
            while True:
                kernel(task, waiting.popleft(), scratch.data_ptr())
        except IndexError:
            return
        finally:
            waiting.clear()  # after Ctrl-C the other threads begin no more jobs

    helpers = min(torch.get_num_threads(), len(jobs)) - 1
    if helpers < 1 or not threaded:
        return work()
    # A pool that outlived the call would have no threads after a fork.
    with ThreadPoolExecutor(helpers) as pool:
        started = [pool.submit(work) for _ in range(helpers)]
        work()
    for future in started:
        future.result()


def _kernels() -> library.Kernels:
    return cast(library.Kernels, library.find_kernels())


@functools.cache
def _kernel(name: str, vectors: str, task: type[Record]) -> Any:
    prototype = ctypes.CFUNCTYPE(
        ctypes.c_int64, ctypes.POINTER(task), ctypes.c_int64, ctypes.c_void_p
    )
    return prototype((f"{name}_{vectors}", _kernels().library))


@functools.cache
def _structure(name: str) -> tuple[type[Record], dict[str, str | None]]:
    """A record as the library declares it, and the type that each pointer field points to."""
    text = ctypes.c_char_p.in_dll(_kernels().library, f"fields_of_{name}").value or b""
    fields = [
        (field, kind, star)
        for kind, listed in re.findall(r"(?:const )?(\w+) ([^;]+);", text.decode())
        for star, field in re.findall(r"(\*?)(\w+)", listed)
    ]
    layout = [(field, ctypes.c_void_p if star else _NUMBERS[kind]) for field, kind, star in fields]
    structure = type(name, (Record,), {"_fields_": layout})
    return structure, {field: kind if star else None for field, kind, star in fields}
