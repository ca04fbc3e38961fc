"""Sweep a flow's columns in the kernels, where they apply. The result is that of ``stepping.py``.

The kernels cannot compute a column's ``restriction`` (from a table's rules) or its
``extra_features``. So the sweep pauses at such a column, and torch computes those. ``operators.py``
makes a sweep differentiable.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from triflow import kernels, modes
from triflow.cdfs import Mixture
from triflow.columns.laws import Kind
from triflow.columns.protocol import State
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.flow.stepping import Completed, Draft
from triflow.kernels import GROUP

_CELLS_A_JOB = 2**14  # This is a millisecond's work or more, which is worth a thread.
# Each job of a backward pass sums its own gradient. Their count must not depend on the threads,
# or the rounding would.
_MOST_BACKWARD_JOBS = 8

_fused_flows: "WeakKeyDictionary[Layers, Fused]" = WeakKeyDictionary()


def knows(layers: Layers) -> bool:
    """Tell whether the kernels are switched on, and can compute these layers."""
    mask = layers.networks.mask
    return (
        kernels.applies()
        and type(layers.cdf) is Mixture
        and modes.on_host(mask)
        and layers.dtype == mask.dtype == torch.float32
    )


def fused_flow(coordinates: Coordinates, layers: Layers, *inputs: Tensor) -> "Fused | None":
    """Give a flow as the kernels run it, or None if they cannot run it now on these inputs."""
    if not (modes.is_eager(*inputs) and kernels.applies()) or modes.is_intercepted():
        return None
    holders = _tensor_holders(coordinates, layers)
    tensors = [tensor for holder in holders for tensor in holder.values() if tensor is not None]
    fused = _fused_flows.get(layers)
    if not (fused and fused.points_to(tensors)):
        if not (
            modes.is_eager(*tensors) and knows(layers) and _is_laid_out_plainly(layers, tensors)
        ):
            return None
        fused = _fused_flows[layers] = Fused(coordinates, layers, holders, tensors)
    return fused


def _tensor_holders(coordinates: Coordinates, layers: Layers) -> tuple[dict[str, Any], ...]:
    """Give the dictionaries in which torch keeps the tensors that the kernels read.

    A module's attributes would take ten times as long to read, which one row's call would feel.
    """
    networks: Any = layers._modules["networks"]
    margins: Any = coordinates._modules["margins"]
    context_margins: Any = coordinates._modules["context_margins"]
    return (
        networks._modules["weights"]._parameters,
        networks._modules["biases"]._parameters,
        networks._buffers,
        coordinates._buffers,
        margins._buffers,
        margins._modules["stretch"]._buffers,
        context_margins._buffers,
    )


def _is_laid_out_plainly(layers: Layers, tensors: list[Tensor]) -> bool:
    """Tell whether the weights are stored as they are, and nothing else needs a gradient."""
    parameters = [*layers.networks.weights, *layers.networks.biases]
    buffers = tensors[len(parameters) :]
    return (
        all(listed is stored for listed, stored in zip(parameters, tensors, strict=False))
        and all(
            tensor.dtype == torch.float32 and tensor[0].is_contiguous() for tensor in parameters
        )
        and all(tensor.is_contiguous() and not tensor.requires_grad for tensor in buffers)
        and not any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in buffers)
    )


@functools.cache
def _modules() -> Any:
    """Import the kernels, and so Numba, when they are first needed."""
    from triflow.flow import describing
    from triflow.kernels import backward, sweep

    return describing, sweep, backward


@functools.lru_cache(maxsize=64)
def _as_flags(flags: tuple[bool, ...]) -> Tensor:
    return torch.tensor(flags, device="cpu")


class Fused:
    """A flow as the kernels see it. Matrices have one column for each row, as in a ``Draft``.

    Attributes:
        parameters: The weights of each depth, and then the biases.
        is_on_line: Whether all its columns are numbers on the line. Only then have the kernels its
            CDFs and its backward pass.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        layers: Layers,
        holders: Sequence[dict[str, Any]],
        tensors: list[Tensor],
    ) -> None:
        describing, self._sweep, self._backward = _modules()
        self.coordinates = coordinates
        self._tensors = tensors
        self._places = [
            (holder, name) for holder in holders for name in holder if holder[name] is not None
        ]
        self.parameters = tensors[: 2 * len(layers.networks.weights)]
        self.is_on_line = all(law.kind == Kind.LINE for law in layers.law_builders)
        self._identities = list(map(id, tensors))
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._margins = coordinates.margins
        self._flow = describing.describe_flow(coordinates, layers).as_pointer()

        columns = coordinates.columns
        self._columns = len(columns)
        self._pauses = [
            stage
            for stage, column in enumerate(columns)
            if column.is_restricted or (stage and columns[stage - 1].has_extra_features)
        ]

    def points_to(self, tensors: list[Tensor]) -> bool:
        """Tell whether these are the tensors that it describes, and their memory has not moved."""
        are_same = list(map(id, tensors)) == self._identities
        return are_same and list(map(Tensor.data_ptr, tensors)) == self._addresses

    def needs_gradient(self, *inputs: Tensor) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in (*self.parameters, *inputs))

    def bends(self, leading: float = math.inf) -> bool:
        """Tell whether the margins are only bends, which the kernels apply in place of torch.

        A section asks about its ``leading`` columns, so that later ones never change its rounding.
        """
        others = self._margins.special or self._margins.clustered
        return not others or min((*self._margins.special, *self._margins.clustered)) >= leading

    @contextmanager
    def as_described(self, parameters: list[Tensor]) -> Iterator[None]:
        """Let the flow's modules hold these parameters, and the buffers that were described.

        By the time of a backward pass, ``torch.func.functional_call`` has put others in their
        place.
        """
        current = [holder[name] for holder, name in self._places]
        try:
            self._install([*parameters, *self._tensors[len(parameters) :]])
            yield
        finally:
            self._install(current)

    def _install(self, tensors: list[Tensor]) -> None:
        for (holder, name), tensor in zip(self._places, tensors, strict=True):
            holder[name] = tensor

    def complete(self, draft: Draft) -> Completed:
        """Do as ``stepping.complete`` does. If the flow ``bends``, this is in the data's units."""
        context, noise, inverted, given, states = draft
        columns, rows = self._columns, context.shape[0]
        if self._pauses or len(inverted) < columns:
            values = context.new_zeros(columns, rows, dtype=torch.float64)
        else:  # The rows then need no copy on their way to the caller.
            values = context.new_empty(rows, columns).T
        log_probs = None if states is None else values.new_zeros(columns, rows, dtype=torch.float64)
        lines = (
            values.new_empty(len(inverted), rows, dtype=torch.float64) if all(inverted) else None
        )
        self._run(
            context,
            len(inverted),
            values,
            bends=self.bends(),
            inverted=_as_flags(tuple(inverted)),
            picks=noise.picks,
            log_odds=noise.log_odds,
            given=given,
            states=states,
            values=values,
            log_probs=log_probs,
            lines=lines,
        )
        return Completed(values, log_probs, lines)

    def score(self, x: Tensor, context: Tensor, lines: Tensor | None = None) -> Tensor:
        """Give the conditional log densities of values ``(k, n)``, and their levels in ``lines``.

        If the flow ``bends``, the values are in the data's units. Otherwise they are bent already.
        """
        log_probs = x.new_empty(x.shape)
        self._run_at(x, context, log_probs=log_probs, lines=lines)
        return log_probs

    def log_odds(self, x: Tensor, context: Tensor) -> Tensor:
        """Give the log-odds of the conditional CDFs, for values as ``score`` takes them."""
        log_odds = x.new_empty(x.shape)
        self._run_at(x, context, cdfs=log_odds)
        return log_odds

    def _run_at(self, x: Tensor, context: Tensor, **results: Tensor | None) -> None:
        """Run the stages of the leading columns ``x``, with every cell fixed."""
        stages = x.shape[0]
        bends = self.bends(stages)
        self._run(context, stages, x, bends=bends, state=State.FIXED, given=x, **results)

    def _run(self, context: Tensor, stages: int, known: Tensor, **fields: Any) -> None:
        """Run the leading stages, with these further fields of ``kernels.sweep.Sweep``.

        ``known`` is the one of those that holds the earlier columns' values when a stage begins.
        """
        rows = context.shape[0]
        rows_a_job = GROUP * math.ceil(_CELLS_A_JOB / stages / GROUP)
        jobs = math.ceil(rows / rows_a_job)
        task = self._sweep.Sweep(
            flow=self._flow,
            rows=rows,
            rows_a_job=rows_a_job,
            stages=stages,
            stop=stages,
            context=context.T if context.shape[1] else None,
            **fields,
        )
        if not self._pauses:
            self._sweep.sweep(task, jobs)
            return

        wiring, columns = self.coordinates.wiring, self.coordinates.columns
        padded_rows = rows + GROUP
        task.update(
            features=known.new_empty(padded_rows, wiring.starts[-1], dtype=torch.float32),
            bounded=known.new_empty(padded_rows, wiring.context + stages, dtype=torch.float64),
        )
        known = known.double()
        pauses = (stage for stage in self._pauses if 0 < stage < stages)
        for start, stop in itertools.pairwise([0, *pauses, stages]):
            extras = columns[start - 1].extra_features(known) if start else None
            task.update(
                start=start,
                stop=stop,
                extras=extras,
                extra_count=0 if extras is None else len(extras),
            )
            restriction = columns[start].restriction(known)
            task.update(is_restricted=bool(restriction))
            if restriction:
                allowed, *limits, slack = restriction
                task.update(allowed=allowed, limits=torch.stack(limits), slack=slack)
            self._sweep.sweep(task, jobs)

    def backward(self, context: Tensor, lines: Tensor, **fields: Any) -> list[Tensor]:
        """Give the gradient in the parameters, with these further fields of ``Backward``."""
        stages, rows = lines.shape
        groups = max(math.ceil(rows / GROUP), 1)
        wanted_jobs = min(math.ceil(groups * GROUP * stages / _CELLS_A_JOB), _MOST_BACKWARD_JOBS)
        groups_a_job = math.ceil(groups / wanted_jobs)
        jobs = math.ceil(groups / groups_a_job)

        all_stages = len(self.parameters[0])
        sizes = [parameter.numel() // all_stages for parameter in self.parameters]
        by_job = lines.new_zeros(jobs, all_stages, sum(sizes), dtype=torch.float32)
        task = self._backward.Backward(
            flow=self._flow,
            rows=rows,
            rows_a_job=groups_a_job * GROUP,
            stages=stages,
            all_stages=all_stages,
            context=context,
            lines=lines,
            by_parameters=by_job,
            **fields,
        )
        self._backward.backward_pass(task, jobs)
        blocks = (by_job.sum(0) if jobs > 1 else by_job[0]).split(sizes, dim=1)
        return [block.view(like.shape) for block, like in zip(blocks, self.parameters, strict=True)]
