"""Invertible linear maps that split an item into a coarser one and details, level by level.

Level 0 is the item itself. ``shapes[level]`` is its shape after that many splits.
"""

import math
from collections.abc import Sequence
from typing import Any

import pywt
import torch
from torch import Tensor, nn

from triflow import checks
from triflow.checks import Data

_COARSEST_SIDE = 4
_MOST_COARSE_VALUES = 256


class Wavelet(nn.Module):
    """An orthogonal, periodic wavelet basis, with PyWavelets' filters.

    A coarse item has the units of the pixels: for Haar it holds the means of blocks.

    Args:
        shape: ``(length,)``, ``(height, width)`` or ``(channels, height, width)``.
        name: ``"haar"``, ``"db2"``, ``"db4"``, or any other orthogonal wavelet of PyWavelets.
        levels: How often the sides are halved. By default, as often as leaves them 4 or longer.
    """

    def __init__(self, shape: Sequence[int], name: str = "haar", levels: int | None = None) -> None:
        super().__init__()
        shape = tuple(checks.check_count(side, "each side of an item", 1) for side in shape)
        if not 1 <= len(shape) <= 3:
            raise ValueError(
                "an item must have shape (length,), (height, width) or (channels, height, width), "
                f"not {shape}"
            )
        # The discrete Meyer filter is listed as orthogonal, but it is only nearly so.
        if name == "dmey" or name not in pywt.wavelist(kind="discrete") or not _bank(name):
            raise ValueError(f"basis must be an orthogonal wavelet, such as 'db2', not {name!r}")
        self.name, self.shape = name, shape
        # Each tap's shift, as in PyWavelets' periodization, with its low and high weights.
        self.taps = list(enumerate(_bank(name), start=1 - len(_bank(name)) // 2))
        self.axes = min(len(shape), 2)
        channels, sides = shape[: -self.axes], shape[-self.axes :]
        self.levels = _count_levels(shape, sides, levels)
        self.shapes = [
            (*channels, *(side >> level for side in sides)) for level in range(self.levels + 1)
        ]
        # Each split divides the orthogonal coefficients by sqrt(2) for each axis.
        sizes = sum(math.prod(shape) for shape in self.shapes[:-1])
        self.log_determinant = -0.5 * math.log(2) * self.axes * sizes

    def enter(self, x: Tensor) -> Tensor:
        """Items ``(n, *shape)`` as level 0 has them."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        """The inverse of ``enter``."""
        return x

    def split(self, x: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """The next level's items, and details ``(n, bands, *their shape)``."""
        bands = x[:, None]
        for axis in range(-self.axes, 0):
            parts = []
            for shift, (low, high) in self.taps:
                evens = bands.roll(-shift, axis).unflatten(axis, (-1, 2)).select(axis, 0)
                parts.append(torch.cat([low * evens, high * evens], dim=1))
            bands = sum(parts[1:], parts[0]) / math.sqrt(2)
        return bands[:, 0], bands[:, 1:]

    def merge(self, coarse: Tensor, details: Tensor, level: int) -> Tensor:
        """The inverse of ``split``."""
        bands = torch.cat([coarse[:, None], details], dim=1)
        for axis in reversed(range(-self.axes, 0)):
            spaced = torch.stack([bands, torch.zeros_like(bands)], dim=axis).flatten(axis - 1, axis)
            smooth, rough = spaced.chunk(2, dim=1)
            parts = [
                (low * smooth + high * rough).roll(shift, axis) for shift, (low, high) in self.taps
            ]
            bands = sum(parts[1:], parts[0]) * math.sqrt(2)
        return bands[:, 0]

    def detail_shape(self, level: int) -> tuple[int, ...]:
        """The shape of one item's details between this level and the next."""
        return (2**self.axes - 1, *self.shapes[level + 1])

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
    """

    matrix: Tensor

    def __init__(self, shape: Sequence[int], matrix: Data, scales: Sequence[int] = ()) -> None:
        super().__init__()
        self.shape = tuple(checks.check_count(side, "each side of an item", 1) for side in shape)
        size = math.prod(self.shape)
        table = checks.as_table(matrix, "the basis, as a matrix,", size, size).double()
        if torch.linalg.matrix_rank(table / table.norm(dim=1, keepdim=True).clamp(1e-300)) < size:
            raise ValueError("the basis must be invertible, but its matrix is singular")
        self.register_buffer("matrix", table.clone())
        counts = {checks.check_count(count, "each of scales", 1, size - 1) for count in scales}
        self.shapes = [(count,) for count in sorted({size, *counts}, reverse=True)]
        self.levels = len(self.shapes) - 1

    @property
    def log_determinant(self) -> Tensor:
        return torch.linalg.slogdet(self.matrix)[1]

    def enter(self, x: Tensor) -> Tensor:
        """Items ``(n, *shape)`` as level 0 has them: all coefficients."""
        return (x.flatten(1).to(self.matrix) @ self.matrix.T).to(x.dtype)

    def leave(self, x: Tensor) -> Tensor:
        """The inverse of ``enter``."""
        items = torch.linalg.solve(self.matrix, x.T.to(self.matrix)).T
        return items.to(x.dtype).reshape(len(x), *self.shape)

    def split(self, x: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """The next level's coefficients, and the rest."""
        (count,) = self.shapes[level + 1]
        return x[:, :count], x[:, count:]

    def merge(self, coarse: Tensor, details: Tensor, level: int) -> Tensor:
        """The inverse of ``split``."""
        return torch.cat([coarse, details], dim=1)

    def detail_shape(self, level: int) -> tuple[int, ...]:
        """The shape of one item's details between this level and the next."""
        return (self.shapes[level][0] - self.shapes[level + 1][0],)

    def to_config(self) -> dict[str, Any]:
        return {"kind": "Linear", "shape": self.shape, "scales": [s[0] for s in self.shapes[1:]]}


Basis = Wavelet | Linear


def basis_from_config(config: dict[str, Any]) -> Basis:
    """A basis of the saved shape. A matrix comes later, with the tensors."""
    if config["kind"] == "Wavelet":
        return Wavelet(config["shape"], config["name"], config["levels"])
    return Linear(config["shape"], torch.eye(math.prod(config["shape"])), config["scales"])


def _bank(name: str) -> list[tuple[float, float]]:
    wavelet = pywt.Wavelet(name)
    return list(zip(wavelet.rec_lo, wavelet.rec_hi, strict=True)) if wavelet.orthogonal else []


def _count_levels(shape: tuple[int, ...], sides: tuple[int, ...], levels: int | None) -> int:
    possible = min((side & -side).bit_length() - 1 for side in sides)
    needed = 1 if levels is None else checks.check_count(levels, "levels", 1, 30)
    while levels is None and math.prod(sides) >> needed * len(sides) > _MOST_COARSE_VALUES:
        needed += 1
    if needed > possible:
        hint = "; channels come before the sides" if len(shape) == 3 else ""
        raise ValueError(
            f"a wavelet basis of {needed} level{'s' * (needed > 1)} needs sides that are multiples "
            f"of {2**needed}, not {' x '.join(map(str, sides))}; crop or pad the items{hint}"
        )
    wanted = (min(sides) // _COARSEST_SIDE).bit_length() - 1
    return needed if levels else max(needed, min(wanted, possible))
