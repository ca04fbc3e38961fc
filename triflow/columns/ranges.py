"""A censored value as a point that a law can score: a cell of the line, as a rounded number is.

Points are ``(stages, n, size)``. A column with a density has points of one number, which become
cells of no width. A mixed column's are cells already.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import pad

from triflow.columns.outcomes import END_OF_LINE, FIRST_CATEGORY, TINY, Point
from triflow.columns.protocol import ColumnType


def scores_ranges(column: ColumnType) -> bool:
    """Tell whether a column's values are numbers on a line, with no point masses and no rules."""
    is_on_a_line = column.regressed and not column.is_restricted
    return is_on_a_line and len(column.outcome_shares) <= FIRST_CATEGORY


def as_cells(points: Tensor, columns: Sequence[ColumnType]) -> Point:
    """Give the points of these stages' columns as cells."""
    cells = Point.unpack(pad(points, [0, len(Point._fields) - points.shape[-1]]))
    has_density = points.new_tensor([[column.has_density] for column in columns]).bool()
    return cells._replace(upper=cells.lower.where(has_density, cells.upper))


def spanning(firsts: Point, lasts: Point) -> Point:
    """Give the cells that reach from these first cells to these last ones."""
    lower = firsts.lower.clamp(-END_OF_LINE, END_OF_LINE)
    upper = lasts.upper.clamp(-END_OF_LINE, END_OF_LINE)
    return Point(lower, upper, (upper - lower).clamp(min=TINY), firsts.outcome)


def lies_within(drawn: Point, cell: Point) -> Tensor:
    """Tell which draws lie within a cell that has a width."""
    centre = drawn.lower + drawn.width / 2
    is_inside = (centre >= cell.lower) & (centre <= cell.upper) & (cell.width > 0)
    return is_inside & (drawn.outcome == cell.outcome)


def censored_alike(points: Tensor) -> Tensor:
    """Of points ``(m, ...)``, replace each that lies within the first one's cell by that cell."""
    if points.shape[-1] == 1:
        return points
    is_inside = lies_within(Point.unpack(points), Point.unpack(points[:1]))
    return points[:1].where(is_inside[..., None], points)
