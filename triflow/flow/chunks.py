"""How many rows go through a flow at a time.

On the CPU a chunk's numbers should stay in the cache. Elsewhere a chunk is large, since each
operation has a cost of its own. ``triflow.chunks.map_rows`` cuts the rows up.
"""

from typing import NamedTuple

from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers

_FEWEST_ROWS = 1024
_ROWS_A_GROUP = 256  # The kernels take rows in groups of so many.
_SPARSE_FACTOR = 8


class _Limits(NamedTuple):
    """The most rows in a chunk, and the most numbers in its largest tensor."""

    rows: int
    numbers: int


_SCORING_ON_CPU, _SCORING_ELSEWHERE = _Limits(2**13, 2**21), _Limits(2**20, 2**25)
_SAMPLING_ON_CPU, _SAMPLING_ELSEWHERE = _Limits(2**15, 2**22), _Limits(2**20, 2**27)


def scoring_chunk(layers: Layers, stages: int) -> int:
    """Give the rows at a time for a pass through so many leading layers at once."""
    units = layers.networks.biases[0][:stages]
    rows, numbers = _SCORING_ON_CPU if units.is_cpu else _SCORING_ELSEWHERE
    return min(max(numbers // units.numel(), _FEWEST_ROWS), rows)


def sampling_chunk(coordinates: Coordinates) -> int:
    """Give the rows at a time for a sweep, in which each row keeps all its features."""
    rows, numbers = _SAMPLING_ON_CPU if coordinates.spread.is_cpu else _SAMPLING_ELSEWHERE
    if not coordinates.wiring.dense:
        # A sparse layer reads few features, so they need not fit in the cache. Many such layers
        # run at once, though, so their units limit the rows.
        rows //= _SPARSE_FACTOR
        numbers *= _SPARSE_FACTOR
    groups = numbers // coordinates.wiring.starts[-1] // _ROWS_A_GROUP
    return min(max(groups * _ROWS_A_GROUP, _FEWEST_ROWS), rows)
