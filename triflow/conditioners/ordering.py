"""The order of the columns of a graph."""

import graphlib
import heapq
from collections.abc import Sequence
from typing import Any

from triflow.checks import check_order


def order_of_graph(
    parents: list[list[int]], order: Sequence[int] | None, names: Sequence[Any] = ()
) -> list[int]:
    """An order in which parents come first: the given one, or the nearest to the data's."""
    sorter = graphlib.TopologicalSorter(dict(enumerate(parents)))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(str(names[column] if names else column) for column in error.args[1])
        raise ValueError(f"parents has a cycle, {cycle}; remove one of these edges") from None
    if order is None:
        columns: list[int] = []
        ready: list[int] = []
        while sorter.is_active():
            for column in sorter.get_ready():
                heapq.heappush(ready, column)
            columns.append(heapq.heappop(ready))
            sorter.done(columns[-1])
        return columns
    columns = check_order(order, len(parents))
    place = {column: index for index, column in enumerate(columns)}
    for column, own in enumerate(parents):
        for parent in own:
            if place[parent] > place[column]:
                raise ValueError(
                    f"order puts column {column} before its parent {parent}; change it, or leave "
                    "order out"
                )
    return columns
