"""Typed calls of the kernels, on as many threads as torch has."""

import ctypes
import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor

from triflow.native import library

Record = ctypes.Structure

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_JOBS_A_CALL = 64  # for each thread; Ctrl-C is seen between calls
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


def run(task: Record, jobs: int, threaded: bool = True) -> None:
    """Do a task's jobs. They are independent, so the thread count changes no result."""
    kernel = _kernel(f"run_{type(task).__name__}_{_kernels().vectors}")
    threads = min(torch.get_num_threads(), jobs) if threaded else 1
    shared: Any = record("Jobs")
    shared.task, address = ctypes.addressof(task), ctypes.addressof(shared)
    kernel(address)  # without scratch memory, it only says how much it needs
    scratch = torch.empty(threads, shared.scratch_size, dtype=torch.int8, device="cpu")
    shared.scratch, size = scratch.data_ptr(), _JOBS_A_CALL * max(threads, 1)
    for start in range(0, jobs, size):
        shared.start, shared.stop = start, min(start + size, jobs)
        shared.taken = shared.threads = 0
        if threads == 1:
            kernel(address)
        elif parallel := _openmp():
            parallel(kernel, address, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                pool.map(kernel, [address] * threads)


@functools.cache
def _openmp() -> Any:
    """The start of a parallel region in the OpenMP that is loaded already, if there is one.

    Torch's threads spin between its operations, so other threads beside them would crawl.
    """
    if os.name != "posix" or not hasattr(process := ctypes.CDLL(None), "GOMP_parallel"):
        return None
    prototype = ctypes.CFUNCTYPE(None, _KERNEL, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return prototype(("GOMP_parallel", process))


def _kernels() -> library.Kernels:
    return cast(library.Kernels, library.find_kernels())


@functools.cache
def _kernel(name: str) -> Any:
    return _KERNEL((name, _kernels().library))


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
