"""How many rows go through a flow at a time."""

from triflow.chunks import map_rows as map_rows  # TRANSITIONAL
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers


def scoring_chunk(layers: Layers, stages: int) -> int:
    """Rows at a time for a pass through leading layers: cache-sized on the CPU, large elsewhere."""
    units = layers.networks.biases[0][:stages]
    rows, numbers = (8192, 2**21) if units.is_cpu else (2**20, 2**25)
    return min(max(numbers // units.numel(), 1024), rows)


def sampling_chunk(coordinates: Coordinates) -> int:
    """Rows at a time for one layer after another, where each row keeps all its features."""
    rows, numbers = (32_768, 2**22) if coordinates.spread.is_cpu else (2**20, 2**27)
    if not coordinates.wiring.dense:  # a sparse layer reads few of them, so they need not be cached
        rows, numbers = rows // 8, 8 * numbers
    return min(max(numbers // coordinates.wiring.starts[-1] // 256, 4) * 256, rows)
