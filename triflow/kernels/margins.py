"""Apply a column's margin to one block: look up its numbers, and call the margin's own functions.

The arithmetic is that of ``columns/``: ``Bend``, the stretch's spline, and a mixed column's
``Segments``. Only the lookups differ from torch's, as they go lane by lane.
"""

import math

import torch

from triflow.cdfs.rational import Piece
from triflow.columns import Restriction, segments
from triflow.columns.bend import Bend
from triflow.columns.mixed import FARTHEST_LEVEL, cell_growth, only_in_body, outcomes_of, values_of
from triflow.columns.outcomes import BODY, Point
from triflow.columns.segments import Cells, Grids, Segment, cells_in, values_in
from triflow.columns.stretch import KNOTS
from triflow.kernels.draws import find_sorted
from triflow.kernels.simd import (
    LANES,
    Doubles,
    Mask,
    Matrix,
    Pointer,
    Record,
    cast,
    compiled,
    doubles,
    entry,
    formula,
    on_stack,
)

_FIELDS = len(Segment._fields)
_FIRST, _EDGE = Segment._fields.index("first"), Segment._fields.index("edge")
_PIECE_SIZE = len(Piece._fields)
_LARGEST_SINGLE, _LARGEST_DOUBLE = torch.finfo(torch.float32).max, torch.finfo(torch.float64).max

for _with_loops in (segments.bonus_between, segments.value_among_grids, cells_in, values_in):
    compiled(_with_loops)
for _without_loops in (cell_growth, only_in_body, outcomes_of, values_of):
    formula(_without_loops)


class Margins(Record):
    """The buffers of ``columns.Margins`` and of its stretch, with one column for each column.

    ``knots`` and ``images`` have two rows for each knot, that of the mirrored lower tail first.
    """

    centre: Matrix
    knee: Matrix
    gain: Matrix
    shift: Matrix
    knots: Matrix
    images: Matrix


class Column(Record):
    """A place of a flow, which is a context column or a stage.

    Attributes:
        is_bent: Whether its margin has a bend.
        parents: How many places it is regressed on.
        causes: With ``cause_features`` and ``first_effect``, where its effects are.
        categories: It and the rest are a mixed column's ``kernel_fields``.
    """

    first_feature: int
    frequencies: int
    parents: int
    is_bent: bool
    causes: int
    cause_features: Pointer[int]
    first_effect: int
    categories: int
    flags: int
    flagged: Pointer[float]
    flag_sizes: Pointer[float]
    segments: int
    segment_table: Pointer[float]
    grids: int
    grid_steps: Pointer[float]
    grid_origin: float


# The bend.


@compiled
def bend_of(margins: Margins, column: int) -> Bend:
    knee, gain = entry(margins.knee, 0, column), entry(margins.gain, 0, column)
    return Bend(knee, gain, entry(margins.shift, 0, column))


_curve, _inverse = formula(Bend.curve), formula(Bend.inverse)


@compiled
def bend(margins: Margins, column: int, values: Doubles) -> tuple[Doubles, Doubles]:
    """Give the levels of values, and the log-slopes. An infinite value has no density."""
    centred = values - entry(margins.centre, 0, column) - entry(margins.centre, 1, column)
    levels, log_slopes = _curve(bend_of(margins, column), centred)
    return levels, log_slopes.masked_fill(values.abs() == math.inf, -math.inf)


@compiled
def unbend(margins: Margins, column: int, levels: Doubles, itemsize: int) -> Doubles:
    """Give the values at these levels. They are finite in a dtype of so many bytes."""
    centred = _inverse(bend_of(margins, column), levels)
    values = centred + entry(margins.centre, 1, column) + entry(margins.centre, 0, column)
    largest = _LARGEST_SINGLE if itemsize == 4 else _LARGEST_DOUBLE
    return values.clamp(-largest, largest)


# The stretch.


@compiled
def is_outer(margins: Margins, column: int, levels: Doubles) -> Mask:
    """Tell which levels lie beyond a first knot. The stretch leaves the others alone."""
    return (levels < -entry(margins.knots, 0, column)) | (levels > entry(margins.knots, 1, column))


@compiled
def _slope_at(margins: Margins, column: int, row: int) -> float:
    """Give the slope at a knot, as ``Stretch.splines`` does."""
    if row < 2 or row >= 2 * (KNOTS - 1):
        return 1.0
    product = 1.0
    for start in range(row - 2, row + 1, 2):
        product *= entry(margins.images, start + 2, column) - entry(margins.images, start, column)
        product /= entry(margins.knots, start + 2, column) - entry(margins.knots, start, column)
    return math.sqrt(product)


@compiled
def pieces_around(margins: Margins, column: int, levels: Doubles, edges: Matrix) -> Piece:
    """Give the pieces of the spline that hold the outer levels, among the knots or their images."""
    lanes = on_stack(float, LANES)
    cast(lanes, Doubles)[0] = levels.where(is_outer(margins, column, levels), 0)
    fields = on_stack(Doubles, _PIECE_SIZE)
    for index in range(_PIECE_SIZE):
        fields[index] = doubles(1)
    for lane in range(LANES):
        if lanes[lane] == 0:
            continue
        row = int(lanes[lane] > 0)
        while row < 2 * (KNOTS - 2) and abs(lanes[lane]) >= entry(edges, row + 2, column):
            row += 2
        left, bottom = entry(margins.knots, row, column), entry(margins.images, row, column)
        piece = cast(fields, float) + lane
        piece[0], piece[LANES] = left, entry(margins.knots, row + 2, column) - left
        piece[2 * LANES], piece[3 * LANES] = bottom, entry(margins.images, row + 2, column) - bottom
        piece[4 * LANES] = _slope_at(margins, column, row)
        piece[5 * LANES] = _slope_at(margins, column, row + 2)
    return Piece(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5])


_along_piece, _back_along_piece = formula(Piece.curve), formula(Piece.inverse)


@compiled
def stretch(margins: Margins, column: int, levels: Doubles) -> tuple[Doubles, Doubles]:
    """Give the stretched levels, and the slopes there."""
    outer = is_outer(margins, column, levels)
    if not outer.any():
        return levels, doubles(1)
    images, slopes = _along_piece(
        pieces_around(margins, column, levels, margins.knots), levels.abs()
    )
    return images.copysign(levels).where(outer, levels), slopes.where(outer, 1)


@compiled
def unstretch(margins: Margins, column: int, stretched: Doubles) -> Doubles:
    outer = is_outer(margins, column, stretched)
    if not outer.any():
        return stretched
    pieces = pieces_around(margins, column, stretched, margins.images)
    return _back_along_piece(pieces, stretched.abs()).copysign(stretched).where(outer, stretched)


@compiled
def stretch_cells(
    margins: Margins, column: int, cells: Cells, outcome: Doubles
) -> tuple[Point, Doubles]:
    """Give cells as points after the stretch, and the factor by which they have grown."""
    lower, slope = stretch(margins, column, cells.lower)
    upper, _ = stretch(margins, column, cells.upper)
    growth = cell_growth(cells.upper - cells.lower, cells.width, upper - lower, slope)
    point = Point(lower.float(), upper.float(), (cells.width * growth).float(), outcome.float())
    return point, growth


# A mixed column's segments. ``room`` has a vector for each row of its table.


@compiled
def _segments_at(
    column: Column, key: int, values: Doubles, room: Pointer[Doubles]
) -> tuple[Segment, Grids]:
    """Look up the last segment whose field ``key`` is at most each value."""
    found, lanes = on_stack(int, LANES), cast(room, float)
    room[0] = values
    find_sorted(found, column.segment_table + key * column.segments, column.segments, lanes)
    for row in range(_FIELDS + column.grids):
        table_row = column.segment_table + row * column.segments
        for lane in range(LANES):
            lanes[row * LANES + lane] = table_row[found[lane]]
    segment = Segment(room[0], room[1], room[2], room[3], room[4], room[5], room[6], room[7])
    return segment, Grids(column.grids, column.grid_origin, column.grid_steps, room + _FIELDS)


@compiled
def locate(column: Column, values: Doubles, room: Pointer[Doubles]) -> tuple[Cells, Doubles]:
    """Give the cells and the outcomes of values, as ``Mixed.locate`` does."""
    outcome = outcomes_of(values, column.categories)
    in_body = outcome == BODY
    cells = Cells(values, values, values, values, values)
    if column.segments:
        numbers = values.where(in_body, 0)
        segment, grids = _segments_at(column, _FIRST, numbers, room)
        cells = cells_in(numbers, segment, grids)
    lower, upper, width, log_size, level = only_in_body(cells, in_body & (column.segments > 0))
    return Cells(
        lower, upper, width, log_size, level.clamp(-FARTHEST_LEVEL, FARTHEST_LEVEL)
    ), outcome


@compiled
def values_at(column: Column, line: Doubles, outcome: Doubles, room: Pointer[Doubles]) -> Doubles:
    """Give the values with these outcomes, and in the body at these points of the line."""
    values = values_of(outcome)
    if not column.segments:
        return values
    segment, grids = _segments_at(column, _EDGE, line, room)
    return values_in(line, segment, grids).where(outcome == BODY, values)


narrow, add_base = formula(Restriction.narrow), formula(Restriction.add_base)
