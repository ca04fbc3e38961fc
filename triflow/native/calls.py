"""Typed calls of the kernels, on as many threads as torch has.

A kernel's argument is a *record*: a C structure of numbers and pointers. The library carries each
record's declaration as text, so the same structure is built here, and every tensor is checked
against the type that the C expects.
"""

import ctypes
import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from triflow.native import library

Record = ctypes.Structure

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_JOBS_A_CALL = 64  # Each thread gets so many in one call, as Ctrl-C works only between calls.
_NUMBERS = {"Count": ctypes.c_int64, "double": ctypes.c_double}
_DTYPES = {
    "Count": torch.int64,
    "int8_t": torch.int8,
    "float": torch.float32,
    "double": torch.float64,
}


class _Layout(NamedTuple):
    """A record's structure, and the C type that each of its pointer fields points to."""

    structure: type[Record]
    targets: dict[str, str | None]


def applies() -> bool:
    """Tell whether there are kernels."""
    return not isinstance(library.find_kernels(), str)


def record(name: str, **fields: Any) -> Record:
    """Build one of the records in ``c/records.h``. Fields that are left out are zero."""
    result: Any = _layout(name).structure()
    result.held = {}
    update(result, **fields)
    return result


def update(task: Any, **fields: Any) -> None:
    """Set fields of a record. A pointer takes None, a tensor, a record or a list of records.

    The record holds on to what it points to, so that the memory lives as long as it does.
    """
    name = type(task).__name__
    targets = _layout(name).targets
    for field, value in fields.items():
        target = targets[field]
        if target is None or value is None:
            setattr(task, field, value or 0)
        elif isinstance(value, Tensor):
            if value.dtype != _DTYPES[target] or not (value.is_cpu and value.is_contiguous()):
                raise TypeError(f"{name}.{field} needs contiguous {target} values on the CPU")
            task.held[field] = value
            setattr(task, field, value.data_ptr())
        else:
            records = value if isinstance(value, list) else [value]
            array = (_layout(target).structure * len(records))(*records)
            task.held[field] = records, array
            setattr(task, field, ctypes.addressof(array))


def run(task: Record, jobs: int, threaded: bool = True) -> None:
    """Do a task's jobs. They are independent, so the thread count changes no result."""
    kernel = _kernel(f"run_{type(task).__name__}_{_kernels().vectors}")
    threads = max(min(torch.get_num_threads(), jobs), 1) if threaded else 1
    queue: Any = record("Jobs")
    queue.task = ctypes.addressof(task)
    address = ctypes.addressof(queue)
    kernel(address)  # Without scratch memory, a kernel only says how much it needs.
    scratch = torch.empty(threads, queue.scratch_size, dtype=torch.int8, device="cpu")
    queue.scratch = scratch.data_ptr()
    batch = _JOBS_A_CALL * threads
    for start in range(0, jobs, batch):
        update(queue, start=start, stop=min(start + batch, jobs), taken=0, threads=0)
        if threads == 1:
            kernel(address)
        elif parallel := _openmp():
            parallel(kernel, address, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                pool.map(kernel, [address] * threads)


@functools.cache
def _openmp() -> Any:
    """Give the function that starts a parallel region in torch's own OpenMP, if it has one.

    Torch's threads busy-wait between its operations, so a second pool would compete for the cores.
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
def _layout(name: str) -> _Layout:
    """Read a record's declaration from the library, such as "Count rows; const float *a, *b;"."""
    declaration = ctypes.c_char_p.in_dll(_kernels().library, f"fields_of_{name}").value or b""
    fields: list[tuple[str, Any]] = []
    targets: dict[str, str | None] = {}
    for c_type, listed in re.findall(r"(?:const )?(\w+) ([^;]+);", declaration.decode()):
        for is_pointer, field in re.findall(r"(\*?)(\w+)", listed):
            fields.append((field, ctypes.c_void_p if is_pointer else _NUMBERS[c_type]))
            targets[field] = c_type if is_pointer else None
    return _Layout(type(name, (Record,), {"_fields_": fields}), targets)
