"""The shape of a flow with more columns."""

from collections.abc import Mapping

import torch

from triflow import checks
from triflow.conditioners.ordering import order_of_graph
from triflow.flow.config import Supports, entry_of, resolve_types
from triflow.flow.module import TriangularFlow


def widened(
    flow: TriangularFlow,
    count: int,
    names: checks.Names,
    supports: Supports,
    parents: checks.Parents,
    generator: torch.Generator,
) -> TriangularFlow:
    """An untrained flow that has ``count`` new columns after those of this one.

    ``names`` are those of all its columns, and ``parents`` has indices.
    """
    arguments = flow.arguments()
    features = flow.features + count
    new = list(range(flow.features, features))
    graph = None
    if isinstance(supports, Mapping):
        listed = checks.keyed(supports, "supports", names)
        if not set(listed) <= set(new):
            raise ValueError(f"supports must map only new columns to their supports: {supports!r}")
        supports = {column - flow.features: support for column, support in listed.items()}
    if parents is not None:
        if not isinstance(parents, Mapping) or not set(parents) <= set(new):
            raise ValueError(
                f"parents must map new columns, of {new}, to their parents: {parents!r}"
            )
        graph = checks.check_parents(dict(enumerate(flow.parents)) | dict(parents), features)
        new = order_of_graph(graph, None)[flow.features :]
    elif arguments["parents"] is not None:
        graph = [*arguments["parents"], *(list(range(column)) for column in new)]
    arguments.update(
        features=features,
        names=names,
        supports=[*arguments["supports"], *map(entry_of, resolve_types(supports, count, flow.cdf))],
        order=[*flow.order, *new],
        parents=graph,
        grown_from=[*arguments["grown_from"], flow.features],
    )
    grown = TriangularFlow.from_arguments(arguments, generator)
    grown.layers.to(flow.layers.dtype)
    return grown.to(flow.device)
