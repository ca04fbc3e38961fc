"""Score a censored value by the probability of its range, where no later column depends on it.

That is exact, and so better than any draws. A layer's law takes the range as a *cell* of its line,
just as it takes a rounded number. A lifetime given its context is the usual case.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from triflow.columns.ranges import as_cells, scores_ranges, spanning
from triflow.flow import TriangularFlow
from triflow.flow.coordinates import Encoded
from triflow.observed import Readings


def childless_columns(flow: TriangularFlow) -> list[int]:
    """List the columns whose ranges can be scored: numbers on a line that nothing depends on."""
    with_children = {parent for parents in flow.parents for parent in parents}
    childless = (index for index in range(flow.features) if index not in with_children)
    return [index for index in childless if scores_ranges(flow.types[index])]


def are_ranges(readings: Readings, columns: Sequence[int]) -> Tensor:
    """Mark the cells ``(n, d)`` of these columns of which a range is all that is known."""
    is_listed = torch.zeros(readings.low.shape[-1], dtype=torch.bool)
    is_listed[list(columns)] = True
    return (readings.low < readings.high) & (readings.noise == 0) & is_listed


def with_ranges(
    flow: TriangularFlow,
    encode: Callable[[Tensor], Encoded],
    x: Tensor,
    readings: Readings,
    columns: Sequence[int],
) -> Encoded:
    """Encode completed rows ``(n, d)``, with these columns' ranges in place of their draws."""
    encoded, is_range = encode(x), are_ranges(readings, columns)
    if not is_range.any():
        return encoded
    # These hold the least and the greatest value that a column can have within each range.
    firsts, lasts = x.clone(), x.clone()
    for column in is_range.any(0).nonzero()[:, 0].tolist():
        rows = is_range[:, column]
        low, high, _ = readings.take((rows, column))
        firsts[rows, column], lasts[rows, column] = flow.types[column].snap(
            low.contiguous(), high.contiguous()
        )

    exact, first_cells, last_cells = (
        as_cells(rows.points, flow.coordinates.columns)
        for rows in (encoded, encode(firsts), encode(lasts))
    )
    ranges = spanning(first_cells, last_cells)
    by_stage = is_range.T[list(flow.order)].to(flow.device)
    return encoded._replace(
        points=ranges.pack().where(by_stage[..., None], exact.pack()),
        log_sizes=ranges.width.log().where(by_stage, encoded.log_sizes),
    )
