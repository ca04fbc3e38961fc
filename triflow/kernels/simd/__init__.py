"""The small language in which the kernels are written: Numba, with vectors and pointers.

LLVM does not find the register tiles and the inlined exponentials that the kernels need in plain
loops. So a kernel's unit of data is a *vector*, which holds one number for each of ``LANES`` rows,
and has the operators and the methods of a one-dimensional tensor. Nothing here knows of flows.

- A ``@formula`` is straight-line arithmetic. It is plain Python, so one function can serve tensors
  and vectors alike. ``lanes.py`` has the operations, and ``formulas.py`` shows them to Numba.
- A ``@compiled`` function has the loops, the branches and the memory accesses.
- ``memory.py`` has pointers and scratch memory, and ``records.py`` the structures that Python
  fills.
- A ``Kernel`` is a compiled function that Python calls; see ``running.py``.
"""

from triflow.kernels.simd.formulas import (
    Doubles,
    Floats,
    Mask,
    compiled,
    doubles,
    floats,
    formula,
    inlined,
)
from triflow.kernels.simd.machine import LANES, REGISTERS, flush_subnormals, restore_subnormals
from triflow.kernels.simd.memory import (
    Heap,
    Pointer,
    Register,
    Single,
    allocate,
    cast,
    on_stack,
    prefetch,
)
from triflow.kernels.simd.records import Matrix, Record, Span, entry, prefetch_span, read, write
from triflow.kernels.simd.running import Kernel

__all__ = [
    "LANES",
    "REGISTERS",
    "Doubles",
    "Floats",
    "Heap",
    "Kernel",
    "Mask",
    "Matrix",
    "Pointer",
    "Record",
    "Register",
    "Single",
    "Span",
    "allocate",
    "cast",
    "compiled",
    "doubles",
    "entry",
    "floats",
    "flush_subnormals",
    "formula",
    "inlined",
    "on_stack",
    "prefetch",
    "prefetch_span",
    "read",
    "restore_subnormals",
    "write",
]
