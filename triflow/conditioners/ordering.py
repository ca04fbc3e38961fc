"""Order the columns of a graph so that parents come first.

A flow calls this when it is given ``parents``, and so does a table for the order of its columns.
"""

import graphlib
import heapq
from collections.abc import Sequence
from typing import Any

from triflow.checks import check_order


def order_of_graph(
    parents: list[list[int]], order: Sequence[int] | None, names: Sequence[Any] = ()
) -> list[int]:
    """Check that ``order`` has parents first, or if it is None, find such an order.

    Among the columns whose parents are placed, the lowest index comes next. ``parents`` lists the
    parents of each column, and ``names`` are for the error about a cycle.

    Examples:
        >>> order_of_graph([[2], [], []], None)
        [1, 2, 0]
    """
    sorter = graphlib.TopologicalSorter(dict(enumerate(parents)))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        _, loop = error.args
        cycle = " -> ".join(str(names[column] if names else column) for column in loop)
        raise ValueError(f"parents has a cycle, {cycle}; remove one of these edges") from None
    if order is not None:
        return _checked(check_order(order, len(parents)), parents)

    columns = []
    ready: list[int] = []
    while sorter.is_active():
        for column in sorter.get_ready():
            heapq.heappush(ready, column)
        first_ready = heapq.heappop(ready)
        columns.append(first_ready)
        sorter.done(first_ready)
    return columns


def _checked(order: list[int], parents: list[list[int]]) -> list[int]:
    later = set(order)
    for column in order:
        later.remove(column)
        if late_parents := later.intersection(parents[column]):
            raise ValueError(
                f"order puts column {column} before its parent {min(late_parents)}; change it, or "
                "leave order out"
            )
    return order
