"""A caller's rows and contexts as the tensors that a flow computes with.

These functions serve the flow's own methods, and the packages that take rows on a flow's behalf.
They build on ``checks``, which matches a data frame's columns by name and refuses bad shapes.
"""

import copy
from typing import TYPE_CHECKING

from torch import Tensor

from triflow import checks
from triflow.checks import Data

if TYPE_CHECKING:
    from triflow.flow.module import TriangularFlow


def all_names(flow: "TriangularFlow") -> tuple[checks.Names, checks.Names]:
    """Give the names of the flow's columns, and those of its context's columns."""
    return flow.names, flow.context_names


def as_rows(flow: "TriangularFlow", x: Data, argument: str = "x") -> Tensor:
    """Give rows as a tensor ``(..., d)`` in the flow's column order. Errors name ``argument``."""
    return checks.as_points(x, argument, flow.features, flow.names)


def as_context(flow: "TriangularFlow", context: Data | None) -> Tensor:
    """Give contexts as a tensor ``(..., c)``, after the flow's embedding if it has one.

    A flow without a context gets one of width zero.
    """
    if flow.embedding and context is not None:
        context = flow.embedding(context)
    return checks.as_context(context, flow.context, flow.context_names)


def without_embedding(flow: "TriangularFlow") -> "TriangularFlow":
    """Give a flow that shares all layers with this one, and takes already embedded contexts."""
    if not flow.embedding:
        return flow
    bare = copy.copy(flow)
    bare._modules = flow._modules | {"embedding": None}
    return bare
