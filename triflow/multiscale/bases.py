"""Invertible linear maps that split an item into a coarser one and details, again and again.

An *item* is one signal or image. Level 0 is the item itself, and ``shapes[split]`` is its shape
after that many splits. A level takes one split, but in ``Pixels`` one for each axis. A wavelet's
details come in *bands*: one for a signal, three for an image.

All bases have the same methods. Their ``log_determinant`` is that of the map from an item to all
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

_MOST_CHANNELS = 16  # More mean that the channels were put last.

_ROOT_TWO = math.sqrt(2)


class Basis(nn.Module):
    """What all bases have.

    Attributes:
        shape: That of an item.
        shapes: That of an item after each number of splits.
        levels: The number of coarser resolutions.
        splits_a_level: The splits from one of them to the next.
    """

    shape: tuple[int, ...]
    shapes: list[tuple[int, ...]]
    levels: int
    splits_a_level = 1
    log_determinant: Any

    @property
    def splits(self) -> int:
        return self.levels * self.splits_a_level

    def enter(self, x: Tensor) -> Tensor:
        """Map items ``(n, *shape)`` to what the first split takes."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        """The inverse of ``enter``."""
        return x

    def split(self, x: Tensor, split: int) -> tuple[Tensor, Tensor]:
        """The coarser items and their details, from items that have had so many splits."""
        raise NotImplementedError

    def merge(self, coarse: Tensor, details: Tensor, split: int) -> Tensor:
        """The inverse of ``split``."""
        raise NotImplementedError

    def detail_shape(self, split: int) -> tuple[int, ...]:
        """The shape of one item's details in this split."""
        raise NotImplementedError

    def blank_details(self, coarse: Tensor, split: int) -> Tensor:
        """The details that add nothing to coarser items."""
        return coarse.new_zeros(len(coarse), *self.detail_shape(split))

    def to_config(self) -> dict[str, Any]:
        raise NotImplementedError


class Pixels(Basis):
    """A pyramid of the pixels themselves: a coarser item keeps every second row and column.

    No value is changed, so whole numbers keep an exact probability. The sides can be of any length.

    Args:
        shape: ``(length,)``, ``(height, width)`` or ``(channels, height, width)``.
        levels: How often the sides are halved. By default, as often as leaves them 4 or longer.

    Examples:
        >>> Pixels((5,), levels=1).split(torch.tensor([[1, 2, 3, 4, 5]]), 0)
        (tensor([[1, 3, 5]]), tensor([[2, 4]]))
    """

    log_determinant = 0.0

    def __init__(self, shape: Sequence[int], levels: int | None = None) -> None:
        super().__init__()
        self.shape = _check_picture_shape(shape)
        self.channels, sides = self.shape[:-2], list(self.shape[-2:])
        if math.prod(self.channels) > min(_MOST_CHANNELS, math.prod(sides)):
            raise ValueError(
                f"items of shape {self.shape} have {self.channels[0]} channels, which is too many; "
                "channels come before the sides"
            )
        self.axes = self.splits_a_level = len(sides)
        preferred = max((min(sides) // _COARSEST_SIDE).bit_length() - 1, 0)
        possible = (min(sides) - 1).bit_length()
        self.levels = (
            preferred if levels is None else checks.check_count(levels, "levels", 0, possible)
        )
        self.shapes = [self.shape]
        for split in range(self.splits):
            sides[split % self.axes] = math.ceil(sides[split % self.axes] / 2)
            self.shapes.append((*self.channels, *sides))

    def split(self, x: Tensor, split: int) -> tuple[Tensor, Tensor]:
        return x[self._lines(split, 0)], x[self._lines(split, 1)]

    def merge(self, coarse: Tensor, details: Tensor, split: int) -> Tensor:
        x = coarse.new_empty(len(coarse), *self.shapes[split])
        x[self._lines(split, 0)] = coarse
        x[self._lines(split, 1)] = details
        return x

    def detail_shape(self, split: int) -> tuple[int, ...]:
        shape = list(self.shapes[split])
        shape[split % self.axes - self.axes] //= 2
        return tuple(shape)

    def blank_details(self, coarse: Tensor, split: int) -> Tensor:
        """Each coarse line is repeated."""
        index: Any = ..., *map(slice, self.detail_shape(split))
        return coarse[index]

    def _lines(self, split: int, first: int) -> tuple[Any, ...]:
        """The index of every second line, along the axis that this split halves."""
        later_axes = self.axes - 1 - split % self.axes
        return ..., slice(first, None, 2), *[slice(None)] * later_axes

    def to_config(self) -> dict[str, Any]:
        return {"kind": "Pixels", "shape": self.shape, "levels": self.levels}

    def extra_repr(self) -> str:
        return f"{self.shape}, levels={self.levels}"


class Wavelet(Basis):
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
        self.shape = _check_picture_shape(shape)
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

    def split(self, x: Tensor, split: int) -> tuple[Tensor, Tensor]:
        """The next level's items ``(n, *shape)``, and their details ``(n, bands, *shape)``."""
        bands = x[:, None]
        for axis in range(-self.axes, 0):  # Each axis doubles the bands and halves its side.
            terms = []
            for shift, (low, high) in self.taps:
                evens = bands.roll(-shift, axis).unflatten(axis, (-1, 2)).select(axis, 0)
                terms.append(torch.cat([low * evens, high * evens], dim=1))
            bands = functools.reduce(torch.add, terms) / _ROOT_TWO
        return bands[:, 0], bands[:, 1:]

    def merge(self, coarse: Tensor, details: Tensor, split: int) -> Tensor:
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

    def detail_shape(self, split: int) -> tuple[int, ...]:
        return (self.bands, *self.shapes[split + 1])

    def to_config(self) -> dict[str, Any]:
        return {"kind": "Wavelet", "shape": self.shape, "name": self.name, "levels": self.levels}

    def extra_repr(self) -> str:
        return f"{self.shape}, {self.name!r}, levels={self.levels}"


class Linear(Basis):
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
        items = torch.linalg.solve(self.matrix, x.T.to(self.matrix)).T
        return items.to(x.dtype).unflatten(1, self.shape)

    def split(self, x: Tensor, split: int) -> tuple[Tensor, Tensor]:
        """The next level's leading coefficients ``(n, k)``, and the rest as its details."""
        count = self.scales[split]
        return x[:, :count], x[:, count:]

    def merge(self, coarse: Tensor, details: Tensor, split: int) -> Tensor:
        return torch.cat([coarse, details], dim=1)

    def detail_shape(self, split: int) -> tuple[int, ...]:
        return (self.shapes[split][0] - self.scales[split],)

    def to_config(self) -> dict[str, Any]:
        return {"kind": "Linear", "shape": self.shape, "scales": self.scales}


def basis_from_config(config: dict[str, Any]) -> Basis:
    """A basis of the saved shape. A matrix comes later, with the file's tensors."""
    shape = config["shape"]
    if config["kind"] == "Wavelet":
        return Wavelet(shape, config["name"], config["levels"])
    if config["kind"] == "Pixels":
        return Pixels(shape, config["levels"])
    size = math.prod(shape)
    memory.check_memory(8.0 * size**2, "a basis", torch.device("cpu"))
    return Linear(shape, torch.eye(size), config["scales"])


def decompose(basis: Basis, items: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each split, what is given and what is modelled: the coarser items and the details.

    In the last pair, what is given is empty, ``(n, 0)``, and the coarsest items are modelled.
    """
    pairs = []
    items = basis.enter(items)
    for split in range(basis.splits):
        items, details = basis.split(items, split)
        pairs.append((items, details))
    return [*pairs, (items[:, :0], items)]


def _check_picture_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not 1 <= len(shape) <= 3:
        raise ValueError(
            "an item must have shape (length,), (height, width) or (channels, height, width), "
            f"not {tuple(shape)}"
        )
    return _check_shape(shape)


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
