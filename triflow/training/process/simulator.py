"""Call a user's measuring process: with checked results, and with seeded global generators."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data

Observe = Callable[[Tensor], Data]

LARGEST_GROUP = 100  # A process may combine at most this many rows into one output.
# A prime above ``LARGEST_GROUP``: a count of this many groups is divisible by no other group size.
_TRIAL_GROUPS = 101


class ProcessError(ValueError):
    """The user's process has raised an error."""


@dataclass(frozen=True)
class Simulator:
    """A process, with the rows that it takes and the outputs that it must give.

    Attributes:
        observe: The user's function.
        width: The number of columns of the real observations.
        dtype: That of the rows which it gets.
        device: Where it gets them.
    """

    observe: Observe
    width: int
    dtype: torch.dtype
    device: torch.device

    def __call__(self, x: Tensor) -> Tensor:
        """Give the outputs ``(m, width)`` of rows ``(n, d)``, in float64 on the CPU."""
        outputs, _ = self.each(x[None])
        return outputs

    @torch.no_grad()
    def each(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Make a call on each group of rows ``(calls, n, d)``. Also give each output's call."""
        copies = groups.to(self.device, self.dtype, copy=True)  # The process may change its rows.
        results = [self._call(rows) for rows in copies]
        outputs = torch.cat(results).to("cpu", torch.float64)
        if not outputs.isfinite().all():
            raise ValueError(
                f"observe returned {float(outputs[~outputs.isfinite()][0])}. It must give finite "
                "values for any rows within the supports, so declare those, or let it drop the row"
            )
        return outputs, torch.repeat_interleave(torch.tensor([len(rows) for rows in results]))

    def row_multiple(self, x: Tensor) -> int:
        """Find the number that a count of rows must be a multiple of, by calls on copies of ``x``.

        It is 2 for a process that reshapes its rows into pairs, and 1 for most.
        """
        for multiple in range(1, LARGEST_GROUP + 1):
            with suppress(ProcessError):
                self(x[torch.arange(multiple * _TRIAL_GROUPS) % len(x)])
                return multiple
        self(x)  # This raises the process's error.
        raise ValueError(f"observe must take any number of groups of up to {LARGEST_GROUP} rows")

    def _call(self, rows: Tensor) -> Tensor:
        try:
            result = self.observe(rows)
        except Exception as error:
            raise ProcessError(
                f"observe raised {error!r} on a {rows.dtype} tensor of shape {tuple(rows.shape)}. "
                "It must take any number of rows of `features` columns, within the supports"
            ) from error
        outputs = checks.as_tensor(result, "the result of observe")
        if outputs.ndim == 1 and (self.width == 1 or not len(outputs)):
            outputs = outputs.reshape(-1, self.width)
        if outputs.shape[1:] != (self.width,):
            raise ValueError(
                f"observe must return shape (m, {self.width}), like the real observations, but it "
                f"turned {tuple(rows.shape)} into {tuple(outputs.shape)}"
            )
        # A process may write each result into the same memory.
        return outputs.detach().clone()


@contextmanager
def seeded_globals(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, numpy and Python, and afterwards put them back."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        np.random.seed(np.random.SeedSequence(seed).generate_state(2))
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
