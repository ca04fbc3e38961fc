"""An invertible map between two unpaired data sets, made of a flow of each.

It uses only the flows' public maps to and from normal scores.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from triflow import checks
from triflow.checks import Data, Name
from triflow.flow.inputs import all_names, as_context, as_rows
from triflow.flow.module import TriangularFlow


class Cycle(nn.Module):
    """One flow's Rosenblatt map, then the other's inverse. It maps source rows to target rows.

    Each column keeps its rank given the earlier ones, so the two flows need the same order. The
    map passes through normal scores, which stay accurate in the tails.

    Args:
        source: The flow of the rows that ``forward`` takes.
        target: The flow of the rows that it gives.

    Examples:
        >>> cycle = Cycle(TriangularFlow(2), TriangularFlow(2))
        >>> x = cycle.source.sample(5)
        >>> cycle.inverse(cycle(x)).allclose(x, atol=1e-4)
        True
    """

    def __init__(self, source: TriangularFlow, target: TriangularFlow) -> None:
        super().__init__()
        if not (isinstance(source, TriangularFlow) and isinstance(target, TriangularFlow)):
            raise TypeError("source and target must be flows; fit one to each data set")
        for name in ("features", "context", "order"):
            first, second = getattr(source, name), getattr(target, name)
            if first != second:
                raise ValueError(
                    f"source and target must have the same {name}, not {first} and {second}"
                )
        for source_names, target_names in zip(all_names(source), all_names(target), strict=True):
            if source_names and target_names:
                _check_same_positions(source_names, target_names)
        self.source = source
        self.target = target

    def forward(self, x: Data, context: Data | None = None) -> Tensor:
        """Map rows ``(..., d)`` that follow the source to rows that follow the target."""
        return _transport(self.source, self.target, x, context)

    def inverse(self, x: Data, context: Data | None = None) -> Tensor:
        """Map rows ``(..., d)`` that follow the target to rows that follow the source."""
        return _transport(self.target, self.source, x, context)


def _check_same_positions(source: Sequence[Name], target: Sequence[Name]) -> None:
    """The flows may name their columns differently, but a name that both use must not move."""
    if any(name != other and name in target for name, other in zip(source, target, strict=True)):
        raise ValueError(
            f"source has the columns {[*source]}, and target has {[*target]}; fit both with "
            "their columns in the same order"
        )


def _transport(start: TriangularFlow, end: TriangularFlow, x: Data, context: Data | None) -> Tensor:
    rows = as_rows(start, x)
    if context is not None and not (start.embedding or end.embedding):
        context = as_context(start, context)  # Both flows take it in the start's column order.
    scores = start.to_normal(rows, context)
    cure = "that is not strictly inside the column's support, so it has no image"
    checks.refuse_cells(scores.isinf().cpu(), rows.cpu().expand(scores.shape), "x", cure)
    return end.from_normal(scores, context)
