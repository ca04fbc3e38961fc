"""Typed calls of the kernels, on as many threads as torch has."""

import ctypes
import functools
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor

from triflow.native import library

Record = ctypes.Structure

_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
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
    kernel, waiting = _kernel(name, _kernels().vectors, type(task)), iter(list(jobs))
    size = kernel(task, 0, None)
    errors: list[BaseException] = []

    def work(_: object) -> None:
        try:
            scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
            for job in waiting:
                if errors:  # such as Ctrl-C in another thread
                    return
                kernel(task, job, scratch.data_ptr())
        except BaseException as error:
            errors.append(error)

    _in_threads(work, min(torch.get_num_threads(), len(jobs)) if threaded else 1)
    if errors:
        raise errors[0]


def _in_threads(work: Callable[[object], None], count: int) -> None:
    """Torch's OpenMP threads spin between its operations, so threads beside them would crawl."""
    if count <= 1:
        work(None)
    elif parallel := _openmp():
        parallel(_WORK(work), None, count, 0)
    else:
        with ThreadPoolExecutor(count - 1) as pool:
            pool.map(work, range(count - 1))
            work(None)


@functools.cache
def _openmp() -> Any:
    """The start of a parallel region in the OpenMP that is loaded already, if there is one."""
    if os.name != "posix" or not hasattr(process := ctypes.CDLL(None), "GOMP_parallel"):
        return None
    prototype = ctypes.CFUNCTYPE(None, _WORK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return prototype(("GOMP_parallel", process))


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
