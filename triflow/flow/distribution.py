"""A flow behind the interfaces of ``torch.distributions``.

``TriangularFlow.distribution`` and ``.transform`` build these. Both hold the flow itself, so they
share its parameters and their gradients. Their ``contexts`` are ``(*batch, c)``, also for c = 0.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints

from triflow import checks
from triflow.cdfs.normal import normal_log_density
from triflow.supports import Support

if TYPE_CHECKING:
    from triflow.flow.module import TriangularFlow


class FlowDistribution(Distribution):
    """A batch of a flow's conditional laws, one for each context."""

    has_rsample = True

    def __init__(self, flow: "TriangularFlow", contexts: Tensor) -> None:
        self.flow = flow
        self.contexts = contexts
        self.context = contexts if flow.context else None  # The flow refuses one of width 0.
        # torch need not validate: the flow gives -inf outside the support, and checks the rest.
        super().__init__(contexts.shape[:-1], torch.Size([flow.features]), validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {}

    @property
    def support(self) -> constraints.Constraint:
        return _support_of(self.flow)

    @property
    def mean(self) -> Tensor:
        """The mean of a flow with one column, without gradients."""
        return self._moment("mean")

    @property
    def variance(self) -> Tensor:
        """The variance of a flow with one column, without gradients."""
        return self._moment("std").square()

    def cdf(self, value: Tensor) -> Tensor:
        """The CDF of a flow with one column. Values may leave out the last axis, of length 1."""
        return self._apply_to_column(self.flow.rosenblatt, value)

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of ``cdf``."""
        return self._apply_to_column(self.flow.inverse_rosenblatt, value)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "FlowDistribution":
        return type(self)(self.flow, self.contexts.expand(*batch_shape, -1))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.flow.sample(self._shape_to_draw(sample_shape), self.context)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.flow.rsample(self._shape_to_draw(sample_shape), self.context)

    def log_prob(self, value: Tensor) -> Tensor:
        densities = self.flow.log_prob(value, self.context)
        return densities.expand(torch.broadcast_shapes(densities.shape, self.batch_shape))

    def _shape_to_draw(self, sample_shape: Sequence[int]) -> Sequence[int]:
        """A flow adds the batch's axes itself only if it is given contexts."""
        return sample_shape if self.flow.context else (*sample_shape, *self.batch_shape)

    def _check_one_column(self) -> None:
        if self.flow.features != 1:
            raise NotImplementedError(
                "this needs a flow with one column; for one of several, use flow.conditional"
            )

    def _apply_to_column(self, function: Callable[..., Tensor], value: Tensor) -> Tensor:
        self._check_one_column()
        value = checks.as_tensor(value, "value")
        has_column_axis = value.shape[-1:] == (1,)
        result = function(value if has_column_axis else value[..., None], self.context)
        result = result.expand(torch.broadcast_shapes(result.shape, (*self.batch_shape, 1)))
        return result if has_column_axis else result[..., 0]

    def _moment(self, name: str) -> Tensor:
        self._check_one_column()
        flow = self.flow
        contexts = self.contexts.reshape(-1, flow.context) if flow.context else None
        moments = getattr(flow.conditional(0, context=contexts), name)()
        by_law = moments.expand(self.batch_shape.numel())  # Without a context, there is one law.
        return by_law.view(*self.batch_shape, 1).to(flow.device, flow.dtype)


class FlowTransform(Transform):
    """The map from normal scores to a flow's rows."""

    bijective = True
    domain = constraints.real_vector

    def __init__(self, flow: "TriangularFlow", contexts: Tensor, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.flow = flow
        self.contexts = contexts
        self.context = contexts if flow.context else None
        self.codomain = _support_of(flow)

    def with_cache(self, cache_size: int = 1) -> "FlowTransform":
        return FlowTransform(self.flow, self.contexts, cache_size)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """By the change of variables, it is the normal log density of x less the flow's of y."""
        log_normal = normal_log_density(x).sum(-1)
        return log_normal - self.flow.log_prob(y, self.context)

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.broadcast_shapes(shape, (*self.contexts.shape[:-1], 1))

    inverse_shape = forward_shape

    def _call(self, x: Tensor) -> Tensor:
        return self.flow.from_normal(x, self.context)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.flow.to_normal(y, self.context)


def distribution_class() -> type[FlowDistribution]:
    """Give ``FlowDistribution``; once Pyro is imported, a subclass that ``pyro.sample`` takes."""
    return _pyro_class() if "pyro" in sys.modules else FlowDistribution


@functools.cache
def _pyro_class() -> type[FlowDistribution]:
    mixin = sys.modules["pyro"].distributions.torch_distribution.TorchDistributionMixin
    return type("PyroFlowDistribution", (FlowDistribution, mixin), {"__reduce__": _reduce})


def _reduce(law: FlowDistribution) -> tuple[Any, ...]:
    """Pickle cannot find a class that was made at run time, so it is told how to rebuild one."""
    return _rebuild, (law.flow, law.contexts)


def _rebuild(flow: "TriangularFlow", contexts: Tensor) -> FlowDistribution:
    return distribution_class()(flow, contexts)


def _support_of(flow: "TriangularFlow") -> constraints.Constraint:
    by_column = [_constraint(support) for support in flow.supports]
    are_alike = len(set(flow.supports)) == 1
    joined = by_column[0] if are_alike else constraints.cat(by_column, dim=-1)
    return constraints.independent(joined, 1)


def _constraint(support: Support) -> constraints.Constraint:
    if math.isinf(support.low):
        return constraints.real if math.isinf(support.high) else constraints.less_than(support.high)
    if math.isinf(support.high):
        return constraints.greater_than(support.low)
    return constraints.interval(support.low, support.high)
