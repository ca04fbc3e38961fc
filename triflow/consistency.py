"""Check that the pieces of a loaded model fit together.

A checksum shows only that a file is as it was written. So counts and indices are compared here,
and then the model is tried on a few rows. The kernels trust every index, so they come last.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from triflow.columns import Mixed
from triflow.flow import TriangularFlow
from triflow.multiscale import MultiscaleFlow
from triflow.tables import TableModel
from triflow.tables.margins.column_types import MOST_LOGITS
from triflow.tables.schema.categories import CategoryColumn

_TRIAL_ROWS = 2


def check_tensors(described: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Stored tensors must be of the kinds that the header describes, and hold the same indices."""
    for name in described.keys() & stored.keys():
        expected, found = described[name], stored[name]
        if expected.is_floating_point():
            _require(found.is_floating_point(), name)
        else:
            _require(found.dtype == expected.dtype, name)
            _require(found.dtype == torch.bool or torch.equal(found, expected), name)


def check_model(model: TriangularFlow | MultiscaleFlow | TableModel) -> None:
    """Raise for pieces that disagree, or with the error that a use of the model would meet."""
    if isinstance(model, TableModel):
        _check_table(model)
    elif isinstance(model, MultiscaleFlow):
        _check_multiscale(model)
    else:
        _check_flow(model.without_embedding())


def _check_flow(flow: TriangularFlow) -> Tensor:
    """Gives the rows that it drew."""
    order = flow.order
    for stage, column in flow.coordinates.mixed.items():
        _require(column.column == order[stage], "a column's index")
        if relations := column.relations:
            _require(relations.sources <= {*order[:stage]}, "the columns of a rule")
            for cases in relations.cases:
                _require(len(cases.cases) == len(cases.edges) + 2, "the cases of a rule")
    contexts = torch.zeros(_TRIAL_ROWS, flow.context) if flow.context else None
    with torch.enable_grad():  # which keeps the pass out of the kernels
        flow.log_prob(torch.zeros(_TRIAL_ROWS, flow.features), contexts)
    return flow.sample(() if flow.context else _TRIAL_ROWS, contexts, generator=torch.Generator())


def _check_multiscale(model: MultiscaleFlow) -> None:
    _require(len(model.flows) == len(model.neighbours), "the number of levels")
    for flow in model.flows:
        _check_flow(flow)
    model.log_prob(torch.zeros(model.basis.shape))


def _check_table(model: TableModel) -> None:
    codec, flow, schema = model.codec, model.flow, model.schema
    listed = [*codec.learned, *(copy.part for copy in codec.carried)]
    _require(sorted(listed) == [*range(schema.size)], "the parts of the columns")
    _require(len(codec.learned) == flow.features, "the number of columns")
    _check_context(model)
    parts = codec.parts_of(_check_flow(flow).numpy())
    # A list of names that is too short would fail only at a rare draw of its last code.
    for part, column in zip(codec.learned, flow.types, strict=True):
        owner = schema.columns[schema.owner_of(part)]
        if not isinstance(column, Mixed) or column.missing_share == 1:
            continue
        if column.categories or isinstance(owner, CategoryColumn):
            parts[part, 0] = column.ends[1]
        if column.categories and isinstance(owner, CategoryColumn):
            _check_categories(owner, column.categories)
    for copy in codec.carried:
        parts[copy.part, 0] = max(filter(None, copy.table or ()), default=parts[copy.part, 0])
    schema.encode(schema.decode(parts))
    str(model)


def _check_context(model: TableModel) -> None:
    codec, width = model.context_codec, 0
    if codec:
        _require(len(codec.plans) == len(codec.fillers) == codec.schema.size, "the context's parts")
        for name, column in codec.schema.columns.items():
            if isinstance(column, CategoryColumn):
                _check_categories(column, codec.plans[codec.schema.parts[name][0]][1])
        width = sum(max(indicators, 1) + may_miss for _, indicators, may_miss in codec.plans)
    _require(width == model.flow.context, "the width of the context")


def _check_categories(column: CategoryColumn, logits: int) -> None:
    _require(logits == min(len(column.levels), MOST_LOGITS), f"the categories of {column.name!r}")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"the pieces disagree on {what}")
