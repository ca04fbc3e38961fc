"""How many rows go through a flow at a time.

On the CPU a chunk's tensors should stay in the cache. On a GPU a chunk is large, since each
operation has a fixed launch cost. ``triflow.chunks.map_rows`` cuts the rows up.
"""

from typing import NamedTuple

from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.kernels import GROUP

_FEWEST_ROWS = 1024
_SPARSE_FACTOR = 8


class _Limits(NamedTuple):
    """The most rows in a chunk, and the most numbers in its largest tensor."""

    rows: int
    numbers: int


_SCORING_ON_CPU, _SCORING_ELSEWHERE = _Limits(2**13, 2**21), _Limits(2**20, 2**25)
_SAMPLING_ON_CPU, _SAMPLING_ELSEWHERE = _Limits(2**15, 2**22), _Limits(2**20, 2**27)


def scoring_chunk(layers: Layers, stages: int) -> int:
    """Give the rows in a chunk for scoring, which runs the first ``stages`` layers at once."""
    networks = layers.networks
    units = stages * networks.shape[1]  # A row takes one number for each of these.
    rows, numbers = _SCORING_ON_CPU if networks.mask.is_cpu else _SCORING_ELSEWHERE
    return min(max(numbers // units, _FEWEST_ROWS), rows)


def sampling_chunk(coordinates: Coordinates) -> int:
    """Give the rows in a chunk for sampling, which stores the features of all columns."""
    rows, numbers = _SAMPLING_ON_CPU if coordinates.spread.is_cpu else _SAMPLING_ELSEWHERE
    if not coordinates.wiring.dense:
        # A sparse layer reads few features, so the features need not fit in the cache. But many
        # sparse layers run at once, and their hidden units take more memory for each row.
        rows //= _SPARSE_FACTOR
        numbers *= _SPARSE_FACTOR
    features = coordinates.wiring.starts[-1]
    groups = numbers // features // GROUP
    return min(max(groups * GROUP, _FEWEST_ROWS), rows)
