"""Invertible linear maps that split an item into a coarser one and details, level by level.

An *item* is one signal or image. Level 0 is the item itself, and ``shapes[level]`` is its shape
after that many splits. A wavelet's details come in *bands*: one for a signal, three for an image.

Both bases have the same methods. Their ``log_determinant`` is that of the map from an item to all
its coefficients, and ``MultiscaleFlow`` adds it to the coefficients' log density.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import pywt
import torch
from torch import Tensor, nn

from triflow import checks, memory
from triflow.checks import Data

# By default, splits stop at this side, where the window around a position covers most of the item.
_COARSEST_SIDE = 4
# One flow models all of the coarsest item, so by default it has no more values than this.
_MOST_COARSE_VALUES = 256

_ROOT_TWO = math.sqrt(2)


class Wavelet(nn.Module):
    """An orthogonal, periodic wavelet basis, with PyWavelets' filters.

    A coarse item has the units of the pixels: for Haar it holds the means of blocks.

    Args:
        shape: ``(length,)``, ``(height, width)`` or ``(channels, height, width)``.
        name: ``"haar"``, ``"db2"``, ``"db4"``, or any other orthogonal wavelet of PyWavelets.
        levels: How often the sides are halved. By default, as often as leaves them 4 or longer.

    Examples:
        >>> basis = Wavelet((4,), "haar", levels=1)
        >>> coarse, details = basis.split(torch.tensor([[1.0, 3.0, 6.0, 6.0]]), 0)
        >>> coarse.round(), details.shape
        (tensor([[2., 6.]]), torch.Size([1, 1, 2]))
    """

    def __init__(self, shape: Sequence[int], name: str = "haar", levels: int | None = None) -> None:
        super().__init__()
        self.shape = _check_shape(shape)
        if not 1 <= len(self.shape) <= 3:
            raise ValueError(
                "an item must have shape (length,), (height, width) or (channels, height, width), "
                f"not {self.shape}"
            )
        self.name = name
        self.taps = _taps(name)
        self.channels = self.shape[:-2]
        self.sides = self.shape[-2:]
        self.axes = len(self.sides)
        self.bands = 2**self.axes - 1
        self.levels = self._count_levels(levels)
        self.shapes = [
            (*self.channels, *(side >> level for side in self.sides))
            for level in range(self.levels + 1)
        ]
        # Each split divides the orthogonal coefficients by sqrt(2) for each axis.
        split_values = sum(map(math.prod, self.shapes[:-1]))
        self.log_determinant = -0.5 * math.log(2) * self.axes * split_values

    def _count_levels(self, levels: int | None) -> int:
        """The number of splits that was asked for, or the default, if the sides allow as many."""
        # By default, take enough splits to bring the coarsest item down to _MOST_COARSE_VALUES.
        needed = 1 if levels is None else checks.check_count(levels, "levels", 1, 30)
        while levels is None and math.prod(self.sides) >> needed * self.axes > _MOST_COARSE_VALUES:
            needed += 1
        common_divisor = math.gcd(*self.sides)
        possible = (common_divisor & -common_divisor).bit_length() - 1  # its number of factors 2
        if needed > possible:
            plural = "s" if needed > 1 else ""
            hint = "; channels come before the sides" if self.channels else ""
            raise ValueError(
                f"a wavelet basis of {needed} level{plural} needs sides that are multiples of "
                f"{2**needed}, not {' x '.join(map(str, self.sides))}; crop or pad the items{hint}"
            )
        preferred = (min(self.sides) // _COARSEST_SIDE).bit_length() - 1
        return needed if levels else max(needed, min(preferred, possible))

    def enter(self, x: Tensor) -> Tensor:
        """Map items ``(n, *shape)`` to level 0, which for a wavelet changes nothing."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        """The inverse of ``enter``."""
        return x

    def split(self, x: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """The next level's items ``(n, *shape)``, and their details ``(n, bands, *shape)``."""
        bands = x[:, None]
        for axis in range(-self.axes, 0):  # Each axis doubles the bands and halves its side.
            terms = []
            for shift, (low, high) in self.taps:
                evens = bands.roll(-shift, axis).unflatten(axis, (-1, 2)).select(axis, 0)
                terms.append(torch.cat([low * evens, high * evens], dim=1))
            bands = functools.reduce(torch.add, terms) / _ROOT_TWO
        return bands[:, 0], bands[:, 1:]

    def merge(self, coarse: Tensor, details: Tensor, level: int) -> Tensor:
        """The inverse of ``split``."""
        bands = torch.cat([coarse[:, None], details], dim=1)
        for axis in reversed(range(-self.axes, 0)):
            # An orthogonal map's inverse is its transpose: space the values out, and filter.
            spaced = torch.stack([bands, torch.zeros_like(bands)], dim=axis).flatten(axis - 1, axis)
            smooth, rough = spaced.chunk(2, dim=1)
            terms = [
                (low * smooth + high * rough).roll(shift, axis) for shift, (low, high) in self.taps
            ]
            bands = functools.reduce(torch.add, terms) * _ROOT_TWO
        return bands[:, 0]

    def detail_shape(self, level: int) -> tuple[int, ...]:
        """The shape of one item's details between this level and the next."""
        return (self.bands, *self.shapes[level + 1])

    def to_config(self) -> dict[str, Any]:
        return {"kind": "Wavelet", "shape": self.shape, "name": self.name, "levels": self.levels}

    def extra_repr(self) -> str:
        return f"{self.shape}, {self.name!r}, levels={self.levels}"


class Linear(nn.Module):
    """Any invertible matrix: the coefficients of an item are ``matrix @ item.flatten()``.

    Args:
        shape: The shape of an item.
        matrix: A square matrix, with the rows that give coarse coefficients first.
        scales: How many leading coefficients each coarser level has, such as ``(16, 4)``.

    Examples:
        >>> Linear((2, 2), torch.ones(4, 4).tril(), scales=(1,)).shapes
        [(4,), (1,)]
    """

    matrix: Tensor

    def __init__(self, shape: Sequence[int], matrix: Data, scales: Sequence[int] = ()) -> None:
        super().__init__()
        self.shape = _check_shape(shape)
        size = math.prod(self.shape)
        matrix = checks.as_table(matrix, "the basis, as a matrix,", size, size).double()
        # The rank is judged on rows of unit length, so that their scales do not matter.
        if torch.linalg.matrix_rank(nn.functional.normalize(matrix, eps=1e-300)) < size:
            raise ValueError("the basis must be invertible, but its matrix is singular")
        self.register_buffer("matrix", matrix.clone())
        counts = {checks.check_count(count, "each of scales", 1, size - 1) for count in scales}
        self.scales = sorted(counts, reverse=True)
        self.shapes = [(count,) for count in (size, *self.scales)]
        self.levels = len(counts)

    @property
    def log_determinant(self) -> Tensor:
        return torch.linalg.slogdet(self.matrix).logabsdet

    def enter(self, x: Tensor) -> Tensor:
        """Map items ``(n, *shape)`` to level 0, which holds all their coefficients."""
        coefficients = x.flatten(1).to(self.matrix) @ self.matrix.T
        return coefficients.to(x.dtype)

    def leave(self, x: Tensor) -> Tensor:
        """The inverse of ``enter``."""
        items = torch.linalg.solve(self.matrix, x.T.to(self.matrix)).T
        return items.to(x.dtype).unflatten(1, self.shape)

    def split(self, x: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """The next level's leading coefficients ``(n, k)``, and the rest as its details."""
        count = self.scales[level]
        return x[:, :count], x[:, count:]

    def merge(self, coarse: Tensor, details: Tensor, level: int) -> Tensor:
        """The inverse of ``split``."""
        return torch.cat([coarse, details], dim=1)

    def detail_shape(self, level: int) -> tuple[int, ...]:
        """The shape of one item's details between this level and the next."""
        return (self.shapes[level][0] - self.scales[level],)

    def to_config(self) -> dict[str, Any]:
        return {"kind": "Linear", "shape": self.shape, "scales": self.scales}


Basis = Wavelet | Linear


def basis_from_config(config: dict[str, Any]) -> Basis:
    """A basis of the saved shape. A matrix comes later, with the file's tensors."""
    shape = config["shape"]
    if config["kind"] == "Wavelet":
        return Wavelet(shape, config["name"], config["levels"])
    size = math.prod(shape)
    memory.check_memory(8.0 * size**2, "a basis", torch.device("cpu"))
    return Linear(shape, torch.eye(size), config["scales"])


def decompose(basis: Basis, items: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each level, what is given and what is modelled: the coarser items and the details.

    In the last pair, what is given is empty, ``(n, 0)``, and the coarsest items are modelled.
    """
    levels = []
    items = basis.enter(items)
    for level in range(basis.levels):
        items, details = basis.split(items, level)
        levels.append((items, details))
    return [*levels, (items[:, :0], items)]


def _check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(checks.check_count(side, "each side of an item", 1) for side in shape)


def _taps(name: str) -> list[tuple[int, tuple[float, float]]]:
    """Each tap of a wavelet: its shift in PyWavelets' periodization, and its two weights."""
    # The discrete Meyer filter is listed as orthogonal, but it is only nearly so.
    is_known = name != "dmey" and name in pywt.wavelist(kind="discrete")
    if not is_known or not (wavelet := pywt.Wavelet(name)).orthogonal:
        raise ValueError(f"basis must be an orthogonal wavelet, such as 'db2', not {name!r}")
    low_and_high = zip(wavelet.rec_lo, wavelet.rec_hi, strict=True)
    return list(enumerate(low_and_high, start=1 - wavelet.rec_len // 2))
