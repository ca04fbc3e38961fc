"""Compile a kernel once for a machine, and run its jobs on as many threads as torch has.

Numba keeps the machine code beside the package, or in the user's cache if that is read-only.
"""

import ctypes
import functools
import hashlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types
from numba.core import event

from triflow.kernels.simd.formulas import OPTIONS
from triflow.kernels.simd.memory import Heap, cast, on_stack, release
from triflow.kernels.simd.records import Record

# The kernels hold formulas and constants from these packages. Numba would notice a change only in
# the one file that defines a kernel's entry.
_SOURCES = ("kernels", "adversarial", "cdfs", "columns", "conditioners")
_ADDRESS = types.int64


class Kernel:
    """A compiled function ``(task, job, heap)`` that Python can call, without the GIL.

    Args:
        function: Does one job of a task, with scratch memory from the heap.
        task_type: The record that describes the task.
        purpose: What the message about compiling says that the kernel is for.
    """

    def __init__(
        self, function: Callable[..., None], task_type: type[Record], purpose: str
    ) -> None:
        self.function = function
        self.task_type = task_type
        self.purpose = purpose

    def __call__(self, task: Record, jobs: int, threaded: bool = True) -> None:
        """Do a task's jobs. They are independent, so the thread count changes no result."""
        run_job, address = self.compiled, ctypes.addressof(task)
        threads = torch.get_num_threads() if threaded and jobs > 1 else 1
        if threads == 1:
            for job in range(jobs):
                run_job(address, job)
            return
        # Later stages see more inputs and take longer, so the last jobs go first.
        waiting = list(range(jobs))

        def work() -> None:
            while True:
                try:
                    job = waiting.pop()
                except IndexError:
                    return
                run_job(address, job)

        helpers = [_pool(os.getpid()).submit(work) for _ in range(min(threads, jobs) - 1)]
        try:
            work()
        finally:  # After Ctrl-C too, no thread may outlive the task's memory.
            waiting.clear()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()

    @functools.cached_property
    def compiled(self) -> Callable[[int, int], None]:
        """The machine code, from the cache if it is there."""
        dispatcher = numba.njit(_entry(self.function, self.task_type), nogil=True, **OPTIONS)
        keep_compiled(dispatcher)
        with event.install_listener("numba:compile", _Announcer(dispatcher, self.purpose)):
            return dispatcher.compile((types.int64, types.int64))


def keep_compiled(dispatcher: Any) -> None:
    """Let Numba cache a function's machine code, or warn that it has nowhere to."""
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        logging.getLogger("triflow").warning(
            "triflow has no folder to keep its kernels in; set NUMBA_CACHE_DIR to name one"
        )


def _entry(function: Callable[..., None], task_type: type[Record]) -> Callable[[int, int], None]:
    version = _source_digest()

    def run_job(address: int, job: int) -> None:
        version  # noqa: B018  (Numba's cache is keyed by the values that a function closes over.)
        heap: Heap = on_stack(_ADDRESS, 1)
        heap[0] = 0
        function(cast(address, task_type)[0], job, heap)
        release(heap)

    # Each kernel gets cache files of its own, so that two processes can compile different ones.
    run_job.__qualname__ = function.__name__
    return run_job


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parents[2]
    paths = sorted(path for name in _SOURCES for path in (package / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class _Announcer(event.Listener):
    """Tells the user when a kernel is not in the cache."""

    def __init__(self, dispatcher: Any, purpose: str) -> None:
        self.dispatcher = dispatcher
        self.purpose = purpose

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] is self.dispatcher:
            logging.getLogger("triflow").warning(
                "triflow is compiling its kernel for %s, once for this machine", self.purpose
            )

    def on_end(self, ended: Any) -> None:
        pass


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Give this process's threads. A forked child has none of its parent's."""
    if hasattr(os, "register_at_fork"):
        # That holds for torch's threads too, for which its next large operation would wait forever.
        os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="triflow")
