"""The kernels' sweeps as operators with a backward pass, for a user's own training loop.

Gradients reach the parameters, the rows and the context. The backward kernel gives the first
derivatives of draws and densities of numbers on the line. For all else, such as second derivatives,
the backward pass computes the result again by its *reference*: the same function in torch's
operations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triflow import modes
from triflow.flow.fused import Fused


class Outcome(NamedTuple):
    """A sweep's results. Tensors are ``(k, n)``, and the first two in the data's units and order.

    Attributes:
        values: The draws, or None if the values were given.
        scores: The conditional log densities or log-odds, or None if they were not asked for.
        levels: The values after their margins, by stage. Without them there is no backward kernel.
    """

    values: Tensor | None
    scores: Tensor | None
    levels: Tensor | None


# It takes cells ``(k, n)``, which are values to score or log-odds to invert, and contexts ``(n,
# c)``.
Computation = Callable[[Tensor, Tensor], Outcome]


def differentiable(
    fused: Fused, by_kernels: Computation, reference: Computation, cells: Tensor, context: Tensor
) -> Outcome:
    """Compute by the kernels, and attach a backward pass to the results."""
    values, log_probs = _Sweep.apply(
        fused, by_kernels, reference, cells, context, *fused.parameters
    )
    return Outcome(values, log_probs, None)


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fused: Fused, by_kernels: Computation, reference: Computation, *inputs: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        cells, context, *_ = inputs
        values, log_probs, ctx.levels = by_kernels(cells, context)
        ctx.fused, ctx.reference, ctx.bends = fused, reference, fused.bends(len(cells))
        ctx.is_drawn = values is not None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(log_probs, *inputs)
        return values, log_probs

    @staticmethod
    def backward(ctx: Any, by_values: Tensor | None, by_log_probs: Tensor | None) -> Any:
        log_probs, *inputs = ctx.saved_tensors
        given = [gradient for gradient in (by_values, by_log_probs) if gradient is not None]
        needed = ctx.needs_input_grad[-len(inputs) :]
        is_plain = modes.is_eager(*given) and not modes.is_intercepted()
        if torch.is_grad_enabled() or not (
            is_plain and ctx.fused.is_on_line and ctx.levels is not None
        ):
            gradients = _by_reference(ctx, inputs, needed, by_values, by_log_probs)
        else:
            gradients = _by_kernel(ctx, inputs, needed, log_probs, by_values, by_log_probs)
        return None, None, None, *gradients


def _by_kernel(
    ctx: Any,
    inputs: list[Tensor],
    needed: tuple[bool, ...],
    log_probs: Tensor | None,
    by_values: Tensor | None,
    by_log_probs: Tensor | None,
) -> list[Tensor | None]:
    """Run the backward kernel. Margins that are more than bends are differentiated by autograd."""
    fused: Fused = ctx.fused
    cells, context, *_ = inputs
    needs_cells, needs_context, *_ = needed
    margins = fused.coordinates.margins
    if ctx.is_drawn and not ctx.bends:

        def to_data(levels: Tensor) -> tuple[Tensor, Tensor]:
            values = margins.inverse(levels)
            return values, margins(values)[1]

        levels = fused.coordinates.in_data_order(ctx.levels).to(context.dtype)
        by_values = _pull_back(to_data, levels, by_values, by_log_probs)

    by_cells = torch.empty_like(cells) if needs_cells else None
    by_context = context.new_empty(context.shape).T if needs_context else None
    by_parameters = fused.backward(
        context.T,
        ctx.levels,
        bends=ctx.bends,
        is_drawn=ctx.is_drawn,
        log_probs=log_probs,
        by_values=by_values,
        by_log_probs=by_log_probs,
        by_inputs=by_cells,
        by_context=by_context,
    )

    if needs_cells and not (ctx.bends or ctx.is_drawn):
        assert by_log_probs is not None
        assert log_probs is not None
        by_log_slopes = by_log_probs.masked_fill(log_probs == -torch.inf, 0)
        by_cells = _pull_back(margins, cells, by_cells, by_log_slopes)
    return [by_cells, None if by_context is None else by_context.T, *by_parameters]


def _pull_back(function: Callable[[Tensor], Any], point: Tensor, *by_results: Tensor | None) -> Any:
    """Give the gradient in a function's argument, from that in its results."""
    with torch.enable_grad():
        point = point.detach().requires_grad_()
        return _gradients(function(point), by_results, [point])[0]


def _by_reference(
    ctx: Any, inputs: list[Tensor], needed: tuple[bool, ...], *by_results: Tensor | None
) -> list[Tensor | None]:
    """Compute the results again in torch's operations, and let autograd differentiate those."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), modes.full_precision():
        # One input may have been computed from another. Through fresh views, each gets only its
        # direct part of the gradient.
        views = [tensor.view_as(tensor) for tensor in inputs]
        cells, context, *parameters = views
        with ctx.fused.as_described(parameters):
            results = ctx.reference(cells, context)[:2]
        wanted = [view for view, is_needed in zip(views, needed, strict=True) if is_needed]
        gradients = iter(_gradients(results, by_results, wanted, keeps_graph))
    return [next(gradients) if is_needed else None for is_needed in needed]


def _gradients(
    results: Any, by_results: Any, inputs: list[Tensor], keeps_graph: bool = False
) -> Any:
    pairs = [
        (result, gradient.to(result.dtype))
        for result, gradient in zip(results, by_results, strict=True)
        if gradient is not None and result.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    outputs, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(
        outputs, inputs, gradients, create_graph=keeps_graph, allow_unused=True
    )
