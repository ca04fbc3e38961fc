"""A whole flow as the kernels see it, and the regression and the features of its places.

``sweep.py`` and ``backward.py`` build on it, and ``flow/fused.py`` fills the records. Those point
to the flow's own tensors, so they follow every change that is made in place.
"""

from typing import NamedTuple

from triflow.kernels.features import bound, describe_number
from triflow.kernels.margins import Column, Margins, bend
from triflow.kernels.networks import Dense, Layers
from triflow.kernels.simd import (
    Doubles,
    Floats,
    Matrix,
    Pointer,
    Record,
    Span,
    compiled,
    doubles,
    entry,
    read,
)


class Flow(Record):
    """A flow's ``Coordinates`` and ``Layers``, whose tensors have the same names there.

    ``columns`` has an entry for each place, and ``features`` counts the features of all places.
    """

    layers: Layers
    parameters: Pointer[Dense]
    margins: Margins
    context_margins: Margins
    columns: Pointer[Column]
    context: int
    features: int
    slots: int
    most_causes: int
    most_grids: int
    order: Pointer[int]
    sources: Pointer[int]
    regression: Matrix
    spread: Matrix
    effects: Matrix


class Block(NamedTuple):
    """Some rows, with the features and the bounded levels of the places that are done."""

    span: Span
    features: Pointer[Floats]
    bounded: Pointer[Doubles]


@compiled
def parent_of(flow: Flow, place: int, slot: int) -> int:
    return flow.sources[place * flow.slots + slot] if flow.sources else slot


@compiled
def predict(flow: Flow, place: int, block: Block) -> Doubles:
    """Give the level that the regression predicts."""
    prediction = doubles(0)
    for slot in range(flow.columns[place].parents):
        parent = block.bounded[parent_of(flow, place, slot)]
        prediction += entry(flow.regression, place, slot) * parent
    return prediction


@compiled
def describe_level(
    flow: Flow, place: int, block: Block, level: Doubles, prediction: Doubles
) -> None:
    """Set what later places see of a number on the line."""
    column = flow.columns[place]
    block.bounded[place] = bounded = bound(level)
    residual = (level - prediction).float() / entry(flow.spread, 0, place)
    describe_number(block.features + column.first_feature, column, bounded.float(), residual)


@compiled
def context_level(flow: Flow, place: int, context: Matrix, span: Span) -> Doubles:
    """Read a context column, and send it through its margin, which is only a bend."""
    return bend(flow.context_margins, place, read(context, place, span))[0]
