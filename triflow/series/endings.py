"""Make a panel's new courses as long on average as the real ones.

Whether a course ends is learned row by row, after real histories. Small errors in that chance
multiply along a drawn course. So one constant is added to its log-odds, which drawn courses set.
"""

import math

import numpy as np
import torch

from triflow.columns.outcomes import MISSING
from triflow.series import paths
from triflow.series.layers import Layers
from triflow.series.starts import Starts

_DRAWS_A_COURSE, _MOST_DRAWS = 50, 40_000
_LARGEST_SHIFT = 0.3


@torch.no_grad()
def match_lengths(
    layers: Layers, starts: Starts, lengths: np.ndarray, generator: torch.Generator
) -> None:
    """Shift the tables' chance of a missing gap, in place, given the real courses' lengths."""
    design = layers.design
    assert design.cells
    columns = design.cells.columns_behind(design.gap)
    if design.known or len(columns) != 1:
        return
    count = min(_DRAWS_A_COURSE * len(lengths), _MOST_DRAWS)
    _, courses, _ = paths.new_courses(layers, starts, count, generator)
    # A course's length is about in inverse proportion to the chance that a row is its last.
    ratio = len(courses) / count / lengths.clip(starts.shortest, starts.longest).mean()
    shift = min(max(math.log(ratio), -_LARGEST_SHIFT), _LARGEST_SHIFT)
    for table in filter(None, (layers.first_table, layers.table)):
        # After the row of the body's location come those of the outcomes, each with its constant.
        effects = table.flow.coordinates.effects_of(table.flow.order.index(columns[0]))
        effects[1 + MISSING : 2 + MISSING, 0] += shift
