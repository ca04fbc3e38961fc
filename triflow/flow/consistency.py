"""Check that the pieces of a loaded flow fit together."""

import torch
from torch import Tensor

from triflow.flow.inputs import without_embedding
from triflow.flow.module import TriangularFlow

_TRIAL_ROWS = 2


def check_flow(flow: TriangularFlow) -> Tensor:
    """Raise if the flow's pieces disagree, and otherwise give a few of its draws ``(n, d)``."""
    flow = without_embedding(flow)
    order = flow.order
    for stage, column in flow.coordinates.mixed.items():
        require(column.column == order[stage], "a column's index")
        if relations := column.relations:
            require(relations.sources <= {*order[:stage]}, "the columns of a rule")
            for cases in relations.cases:
                require(len(cases.cases) == len(cases.edges) + 2, "the cases of a rule")
    contexts = torch.zeros(_TRIAL_ROWS, flow.context) if flow.context else None
    with torch.enable_grad():  # which keeps the pass out of the kernels
        flow.log_prob(torch.zeros(_TRIAL_ROWS, flow.features), contexts)
    return flow.sample(() if flow.context else _TRIAL_ROWS, contexts, generator=torch.Generator())


def require(holds: bool, what: str) -> None:
    """Raise unless a model's pieces agree on ``what``."""
    if not holds:
        raise ValueError(f"the pieces disagree on {what}")
