"""The two matrix products in which the kernels spend most of their time.

Each keeps a *tile* of sums in the CPU's registers while it runs along the shared axis, as BLAS
libraries do (Goto and van de Geijn 2008). A call of BLAS itself would cost more than such a
product.
"""

from typing import Any, NamedTuple

import torch

from triflow.kernels.simd import (
    REGISTERS,
    Floats,
    Pointer,
    Register,
    Single,
    cast,
    compiled,
    floats,
    formula,
    on_stack,
)
from triflow.kernels.simd.formulas import VectorType
from triflow.kernels.simd.machine import REGISTER_LANES

# A vector fills two registers, and the operands need a few too.
_TILE = 8 if REGISTERS == 32 else 6
_OUTER_ROWS = _TILE // 2
_OUTER_COLUMNS = 4
_OUTER_TILE = _OUTER_ROWS * _OUTER_COLUMNS
_Four = VectorType(torch.float32, _OUTER_COLUMNS)


class Weights(NamedTuple):
    """A matrix, in which entry (i, j) is ``values[i * row_stride + j * column_stride]``."""

    values: Pointer[Single]
    height: int
    row_stride: int
    column_stride: int


class Terms(NamedTuple):
    """The terms of a product: for each, a column of the matrix and a vector of the other factor."""

    size: int
    columns: Pointer[int]
    rows: Pointer[int]


@compiled
def multiply(
    y: Pointer[Floats],
    y_stride: int,
    weights: Weights,
    biases: Pointer[Single],
    x: Pointer[Floats],
    terms: Terms,
) -> None:
    """Set y to the weights times x, plus the biases."""
    sums, units = on_stack(Floats, _TILE), on_stack(int, _TILE)
    for first in range(0, weights.height, _TILE):
        for u in range(_TILE):
            units[u] = min(first + u, weights.height - 1)  # The last tile repeats a row.
            sums[u] = floats(biases[units[u]])
        for term in range(terms.size):
            column = weights.values + terms.columns[term] * weights.column_stride
            vector = x[terms.rows[term]]
            for u in range(_TILE):
                sums[u] += column[units[u] * weights.row_stride] * vector
        for u in range(_TILE):
            y[units[u] * y_stride] = sums[u]


@formula
def _register(number: Any) -> Register:
    return number.float().expand(REGISTER_LANES)


@formula
def _totals(*registers: Register) -> Any:
    return registers[0].totals(registers)


@compiled
def add_outer_products(
    result: Weights,
    left: Pointer[Floats],
    left_stride: int,
    right: Pointer[Floats],
    right_stride: int,
    terms: Terms,
    blocks: int,
) -> None:
    """Add to entry (i, j) the sum of left[i] * right[j] over all lanes of some blocks.

    ``terms`` pairs the result's columns with the vectors of ``right``. A stride is one block's
    size.
    """
    sums = on_stack(Register, _OUTER_TILE)
    rows, columns = on_stack(int, _OUTER_ROWS), on_stack(int, _OUTER_COLUMNS)
    totals = on_stack(Single, _OUTER_COLUMNS)
    for first_term in range(0, terms.size, _OUTER_COLUMNS):
        width = min(_OUTER_COLUMNS, terms.size - first_term)
        for j in range(_OUTER_COLUMNS):
            columns[j] = terms.rows[first_term + min(j, width - 1)]
        for first_row in range(0, result.height, _OUTER_ROWS):
            for i in range(_OUTER_ROWS):
                rows[i] = min(first_row + i, result.height - 1)
            for index in range(_OUTER_TILE):
                sums[index] = _register(0)
            for block in range(blocks):
                lefts = cast(left + block * left_stride, Register)
                rights = cast(right + block * right_stride, Register)
                for half in range(2):
                    for j in range(_OUTER_COLUMNS):
                        factor = rights[2 * columns[j] + half]
                        for i in range(_OUTER_ROWS):
                            sums[i * _OUTER_COLUMNS + j] += lefts[2 * rows[i] + half] * factor
            for i in range(_OUTER_ROWS):
                four = sums + i * _OUTER_COLUMNS
                cast(totals, _Four)[0] = _totals(four[0], four[1], four[2], four[3])
                if first_row + i < result.height:
                    row = result.values + (first_row + i) * result.row_stride
                    for j in range(width):
                        row[terms.columns[first_term + j]] += totals[j]
