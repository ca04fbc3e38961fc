"""Turn one level into rows for a flow: the details at a position, and what lies near them."""

import itertools
import math

import torch
from torch import Tensor, nn

from triflow.multiscale.bases import Basis, Wavelet

# Squared distances up to which a position sees the coarse item, and the earlier details.
_COARSE_REACH = {1: 9, 2: 5}
_DETAIL_REACH = {1: 9, 2: 4}


class Whole(nn.Module):
    """All details in one row, given all of the coarser item."""

    positions = 1

    def __init__(self, details: int, coarse: int) -> None:
        super().__init__()
        self.features, self.context = details, coarse
        self.waves = [[0]]

    def calibrate(self, details: Tensor) -> None:
        """There is nothing to set."""

    def arrange(self, values: Tensor) -> Tensor:
        """Details as ``(n, positions, features)``."""
        return values.reshape(len(values), 1, self.features)

    def restore(self, rows: Tensor) -> Tensor:
        """The inverse of ``arrange``, up to a reshape."""
        return rows

    def describe(self, coarse: Tensor, rows: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        """The contexts ``(n, 1, context)``, and the size ``(n, 1, 1)`` that divides the details."""
        return coarse.reshape(len(rows), 1, self.context), rows.new_ones(len(rows), 1, 1)


class Local(nn.Module):
    """Each position's details in a row of their own, so that one flow serves all positions.

    A position sees the coarse item around it, and nearby details that come before it in reading
    order. Those values and its own are divided by their typical size there, which lets faint and
    strong texture teach the same weights.
    """

    around: Tensor
    before: Tensor
    edges: Tensor
    floor: Tensor

    def __init__(self, basis: Wavelet, level: int) -> None:
        super().__init__()
        shape = basis.shapes[level + 1]
        sides = torch.tensor(shape[-basis.axes :])
        self.positions, self.channels = int(sides.prod()), math.prod(shape[: -basis.axes])
        self.features = (2**basis.axes - 1) * self.channels
        places = torch.tensor(list(itertools.product(*map(range, sides.tolist()))))
        strides = torch.tensor([int(sides[-1]), 1][-basis.axes :])

        around = places[:, None] + _offsets(basis.axes, _COARSE_REACH[basis.axes])
        # Longer filters wrap around the edges, and Haar's does not.
        around = around % sides if len(basis.taps) > 2 else around.clamp(min=0).minimum(sides - 1)
        offsets = _offsets(basis.axes, _DETAIL_REACH[basis.axes])
        before = places[:, None] + offsets[[o < [0] * basis.axes for o in offsets.tolist()]]
        inside = ((before >= 0) & (before < sides)).all(-1)
        before = (before * strides).sum(-1).where(inside, self.positions)  # a row of zeros
        edges = (places == sides - 1).float() - (places == 0).float()
        buffers = {"around": (around * strides).sum(-1), "before": before, "edges": edges}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)
        self.register_buffer("floor", torch.ones(()))
        self.context = around.shape[1] * self.channels + before.shape[1] * self.features
        self.context += basis.axes + 1

        # Positions on a slanted line do not see each other.
        fronts = (places * torch.tensor([2, 1][-basis.axes :])).sum(-1)
        self.waves = [(fronts == front).nonzero()[:, 0].tolist() for front in fronts.unique()]

    def calibrate(self, details: Tensor) -> None:
        """Set the least typical size, for where all neighbours are equal."""
        self.floor = (0.1 * details.abs().mean()).clamp(min=1e-30).to(self.floor.device)

    def arrange(self, values: Tensor) -> Tensor:
        """Details as ``(n, positions, features)``."""
        return values.reshape(len(values), self.features, self.positions).mT

    def restore(self, rows: Tensor) -> Tensor:
        """The inverse of ``arrange``, up to a reshape."""
        return rows.mT

    def describe(self, coarse: Tensor, rows: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        """The contexts ``(n, at, context)``, and the details' divisor ``(n, at, 1)``."""
        around = coarse.reshape(len(rows), self.channels, self.positions).mT[:, self.around[at]]
        centre, contrasts = around[:, :, 0], (around[:, :, 1:] - around[:, :, :1]).flatten(2)
        before = nn.functional.pad(rows, (0, 0, 0, 1))[:, self.before[at]].flatten(2)
        size = self.floor + 0.1 * contrasts.abs().mean(-1, True) + before.abs().mean(-1, True)
        edges = self.edges[at].to(rows.dtype).expand(len(rows), -1, -1)
        return torch.cat([size.log(), centre, edges, contrasts / size, before / size], -1), size


Neighbours = Whole | Local


def neighbours_of(basis: Basis) -> list[Neighbours]:
    """One for the details of each level, and one for the coarsest item."""
    sizes = [math.prod(shape) for shape in basis.shapes]
    details: list[Neighbours] = [
        Local(basis, level)
        if isinstance(basis, Wavelet)
        else Whole(sizes[level] - sizes[level + 1], sizes[level + 1])
        for level in range(basis.levels)
    ]
    return [*details, Whole(sizes[-1], 0)]


def _offsets(axes: int, reach: int) -> Tensor:
    """The offsets within this squared distance, nearest first."""
    grid = torch.tensor(list(itertools.product(range(-3, 4), repeat=axes)))
    distances, order = grid.square().sum(-1).sort(stable=True)
    return grid[order[distances <= reach]]
