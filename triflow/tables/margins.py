"""The fixed map of a part's values to a line on which they are about standard normal.

A value with a probability of its own gets a cell of that line. So a point mass, or a heap at a
round value, is a wide cell, and a smooth law on the line gives it its share.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

# The width that stands for a point. The mean density over so narrow a cell is the density.
POINT = 1e-10


class Cells(NamedTuple):
    """Values on the line. Adding ``log_size`` to a mean log density there gives their log_prob."""

    lower: np.ndarray
    upper: np.ndarray
    width: np.ndarray
    log_size: np.ndarray
    level: np.ndarray


class Margin:
    """Ascending segments, each of which is mapped linearly.

    Args:
        first: Each segment's first value.
        last: Its last.
        cells: How many equally spaced values it has; 0 if it has all between.
        edges: The ends of the segments on the line.
    """

    def __init__(self, first: Any, last: Any, cells: Any, edges: Any) -> None:
        self.first, self.last, self.cells, self.edges = (
            np.array(values, dtype=float) for values in (first, last, cells, edges)
        )
        lengths, extents, self.discrete = (
            self.last - self.first,
            np.diff(self.edges),
            self.cells > 0,
        )
        # A continuous segment is like one cell, in which a value's place is a fraction.
        self.steps = np.where(self.discrete, lengths / np.maximum(self.cells - 1, 1), lengths)
        self.steps[self.steps == 0] = 1
        self.widths = extents / np.maximum(self.cells, 1)
        self.log_sizes = np.log(self.widths) - np.where(self.discrete, 0, np.log(self.steps))
        self.medians = ndtri((ndtr(self.edges[:-1]) + ndtr(self.edges[1:])) / 2)

    def encode(self, x: np.ndarray) -> Cells:
        """``log_size`` is -inf for a value outside the support."""
        segment = (np.searchsorted(self.first, x, "right") - 1).clip(0)
        first, last, discrete = self.first[segment], self.last[segment], self.discrete[segment]
        place = (x.clip(first, last) - first) / self.steps[segment]
        possible = (x >= first) & (x <= last) & (~discrete | (place == place.round()))
        lower = self.edges[segment] + place * self.widths[segment]
        width = self.widths[segment] * discrete
        level = np.where(self.cells[segment] == 1, self.medians[segment], lower + width / 2)
        log_size = np.where(possible, self.log_sizes[segment], -np.inf)
        return Cells(
            lower, lower + width, np.where(discrete, width, POINT), log_size, level.clip(-6, 6)
        )

    def decode(self, z: np.ndarray) -> np.ndarray:
        """The generalised inverse."""
        segment = np.searchsorted(self.edges[1:-1], z, "right")
        place = (z - self.edges[segment]) / self.widths[segment]
        place = np.where(self.discrete[segment], np.floor(place), place)
        first = self.first[segment]
        return (first + place * self.steps[segment]).clip(first, self.last[segment])

    def to_config(self) -> dict[str, list[float]]:
        return {name: getattr(self, name).tolist() for name in ("first", "last", "cells", "edges")}
