"""Build an untrained flow from a description: its arguments, a model file, or a smaller flow.

Loading, growing and the table model come here. ``config.py`` has the descriptions themselves.
"""

from collections.abc import Mapping
from typing import Any

import torch

from triflow import checks
from triflow.cdfs import CDF
from triflow.conditioners.ordering import order_of_graph
from triflow.flow.construction import config
from triflow.flow.module import TriangularFlow


def from_arguments(arguments: dict[str, Any], seed: int | torch.Generator) -> TriangularFlow:
    """Build a flow from arguments like those of ``config.arguments_of``.

    Examples:
        >>> flow = TriangularFlow(2, order=[1, 0])
        >>> from_arguments(config.arguments_of(flow), seed=0).order
        (1, 0)
    """
    return config.build(TriangularFlow, arguments, seed)


def from_config(
    saved_config: dict[str, Any], cdf: CDF | None, kinds: config.Kinds | None = None
) -> TriangularFlow:
    """Build a flow of the shape that a model file describes.

    Args:
        saved_config: What ``config.to_config`` gave.
        cdf: The family, only if it is a user's own.
        kinds: The constructors of further column types by their saved names, such as "Mixed".
    """
    return from_arguments(config.saved_arguments(saved_config, cdf, kinds or {}), seed=0)


def widened(
    flow: TriangularFlow,
    count: int,
    names: checks.Names,
    supports: config.Supports,
    parents: checks.Parents,
    generator: torch.Generator,
) -> TriangularFlow:
    """Build an untrained flow that has ``count`` new columns after those of this one.

    ``names`` cover the old and the new columns. ``supports`` and ``parents`` cover only the new
    ones, and ``parents`` refers to columns by their indices.
    """
    arguments = config.arguments_of(flow)
    features = flow.features + count
    new = list(range(flow.features, features))

    if isinstance(supports, Mapping):
        listed = checks.keyed(supports, "supports", names)
        if not set(listed).issubset(new):
            raise ValueError(f"supports must map only new columns to their supports: {supports!r}")
        supports = {column - flow.features: support for column, support in listed.items()}
    types = config.resolve_types(supports, count, flow.cdf)

    graph = None
    if parents is not None:
        if not isinstance(parents, Mapping) or not set(parents).issubset(new):
            raise ValueError(
                f"parents must map new columns, of {new}, to their parents: {parents!r}"
            )
        graph = checks.check_parents({**dict(enumerate(flow.parents)), **parents}, features)
        new = order_of_graph(graph, None)[flow.features :]
    elif arguments["parents"] is not None:
        # By default a new column depends on all earlier ones, even if the old graph is sparse.
        graph = [*arguments["parents"], *(list(range(column)) for column in new)]

    arguments.update(
        features=features,
        names=names,
        supports=[*arguments["supports"], *map(config.entry_of, types)],
        order=[*flow.order, *new],
        parents=graph,
        grown_from=[*arguments["grown_from"], flow.features],
    )
    grown = from_arguments(arguments, generator)
    grown.layers.to(flow.layers.dtype)
    return grown.to(flow.device)
