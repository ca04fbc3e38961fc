"""One network's step in training: the twin of ``adversarial.learners.Learner.step``.

A network's parameters are one row of a learner's matrices. Their leading entries are the first
weights, on which the lasso acts.
"""

import math
from typing import Any, NamedTuple

from triflow.adversarial.learners import (
    ADAM_EPSILON,
    BETAS,
    HALF_RATE_NORM,
    LARGEST_GRADIENT,
    LASSO_SMOOTHING,
    LEAST_STEP_NORM,
    NORM_EPSILON,
    SCHULZ_COEFFICIENTS,
    SCHULZ_ROUNDS,
)
from triflow.kernels.networks import (
    Dense,
    Layers,
    Network,
    Stage,
    input_norms,
    parameter_count,
    unflatten,
    visible_slots,
    weights_of,
)
from triflow.kernels.products import Terms, Weights, multiply
from triflow.kernels.simd import (
    LANES,
    Floats,
    Heap,
    Pointer,
    Record,
    Single,
    allocate,
    cast,
    compiled,
    floats,
    formula,
)

_LINEAR, _CUBIC, _QUINTIC = SCHULZ_COEFFICIENTS


class Player(Record):
    """A ``stage_game.Player`` with its ``Learner``. Without step sizes it only lends its average.

    ``rows`` is 0 for no prior, and ``orthogonal_length`` for plain Adam. ``step_sizes`` is
    ``(steps, stages)``, and ``averaging`` has each step's weight in the average.
    """

    stages: int
    rows: float
    orthogonal_length: float
    game: float
    likelihood: float
    dropout: float
    values: Pointer[Single]
    average: Pointer[Single]
    mean: Pointer[Single]
    square: Pointer[Single]
    precisions: Pointer[Single]
    lassos: Pointer[Single]
    step_sizes: Pointer[Single]
    averaging: Pointer[Single]


class Squares(NamedTuple):
    """Room for the matrices of the Newton-Schulz iteration, and for the offsets of their rows."""

    x: Pointer[Floats]
    change: Pointer[Floats]
    gram: Pointer[Floats]
    squared: Pointer[Floats]
    offsets: Pointer[int]


class Learner(NamedTuple):
    """A player with its matrices seen as networks."""

    player: Player
    values: Pointer[Dense]
    average: Pointer[Dense]


@compiled
def learner_of(heap: Heap, layers: Layers, player: Player) -> Learner:
    values, average = (
        unflatten(heap, layers, player.values),
        unflatten(heap, layers, player.average),
    )
    return Learner(player, values, average)


@compiled
def new_squares(heap: Heap, layers: Layers) -> Squares:
    widest = 0
    for depth in range(layers.depth):
        widest = max(widest, layers.sizes[depth + 1])
    size = widest * (widest // LANES + 1)
    room = allocate(heap, Floats, 4 * size)
    return Squares(room, room + size, room + 2 * size, room + 3 * size, allocate(heap, int, widest))


@compiled
def update(
    stage: Stage,
    learner: Learner,
    number: int,
    step: int,
    gradient: Network,
    guide: Network,
    room: Squares,
) -> None:
    """Move network ``number`` along a gradient, and clear that. Guide number -1 is no guide."""
    layers, player = stage.layers[0], learner.player
    count = parameter_count(layers)
    row = number * count
    work = weights_of(gradient, 0)

    norm = _norm(work, count)
    if not math.isfinite(norm):
        for index in range(count):
            work[index] = 0
    clipping = LARGEST_GRADIENT / norm if norm > LARGEST_GRADIENT else 1.0
    prior = 1 / player.rows if player.rows else 0.0
    for index in range(count):
        value = player.values[row + index] * player.precisions[index]
        work[index] = Single(clipping) * work[index] + Single(prior) * value
    if player.rows:
        _add_lasso(stage, work, Network(learner.values, number), player)

    mean, square = player.mean + row, player.square + row
    for index in range(count):
        mean[index], square[index], work[index] = _adam(mean[index], square[index], work[index])
    if player.orthogonal_length:
        for depth in range(1, layers.depth):
            width = layers.sizes[depth]
            steps = Weights(weights_of(gradient, depth), layers.sizes[depth + 1], width, 1)
            _orthogonalise(stage, steps, width, player.orthogonal_length, room)
    if guide.number >= 0:
        _slow_down_unused(stage, work, guide)

    values, average = player.values + row, player.average + row
    step_size, averaging = player.step_sizes[step * player.stages + number], player.averaging[step]
    for index in range(count):
        values[index] = value = values[index] - step_size * work[index]
        average[index] += averaging * (value - average[index])
        work[index] = 0


@formula
def _adam(mean: Any, square: Any, gradient: Any) -> tuple[Any, Any, Any]:
    """Give Adam's new moments, and its direction."""
    first_beta, second_beta = BETAS
    mean = mean + (1 - first_beta) * (gradient - mean)
    square = square + (1 - second_beta) * (gradient * gradient - square)
    return mean, square, mean / (square + ADAM_EPSILON).sqrt()


@compiled
def _norm(values: Pointer[Single], count: int) -> float:
    squares = floats(0)
    for index in range(count // LANES):
        squares += cast(values, Floats)[index].square()
    total = squares.sum()
    for index in range(count - count % LANES, count):
        total += values[index] * values[index]
    return math.sqrt(total)


@compiled
def _add_lasso(stage: Stage, work: Pointer[Single], network: Network, player: Player) -> None:
    sizes, visible = stage.layers[0].sizes, visible_slots(stage)
    pulls = input_norms(stage, network)
    lassos = player.lassos + network.number * sizes[0]
    for slot in range(visible):
        pulls[slot] = (
            lassos[slot] / math.sqrt(player.rows) / (math.sqrt(pulls[slot]) + LASSO_SMOOTHING)
        )
    for unit in range(sizes[1]):
        weights, row = weights_of(network, 0) + unit * sizes[0], work + unit * sizes[0]
        for slot in range(visible):
            row[slot] += pulls[slot] * weights[slot]


@compiled
def _slow_down_unused(stage: Stage, work: Pointer[Single], guide: Network) -> None:
    sizes, visible = stage.layers[0].sizes, visible_slots(stage)
    factors = input_norms(stage, guide)
    for slot in range(visible):
        norm = math.sqrt(factors[slot])
        factors[slot] = norm / (norm + HALF_RATE_NORM)
    for unit in range(sizes[1]):
        row = work + unit * sizes[0]
        for slot in range(visible):
            row[slot] *= factors[slot]


@compiled
def _orthogonalise(stage: Stage, steps: Weights, width: int, length: float, room: Squares) -> None:
    """Do as ``learners.orthogonalised`` does, on a tall copy whose rows are whole vectors."""
    norm = _norm(steps.values, steps.height * width) + LEAST_STEP_NORM
    if steps.height < width:
        steps, width = Weights(steps.values, width, 1, width), steps.height
    height, vectors = steps.height, (width + LANES - 1) // LANES
    padded = vectors * LANES
    x = cast(room.x, Single)
    for index in range(height * vectors):
        room.x[index] = floats(0)
    for i in range(height):
        room.offsets[i] = i * vectors
        for j in range(width):
            x[i * padded + j] = steps.values[i * steps.row_stride + j * steps.column_stride]
    for index in range(height * vectors):
        room.x[index] *= 1 / norm

    of_height = Terms(height, stage.counting, room.offsets)
    of_width = Terms(width, stage.counting, room.offsets)
    gram = Weights(cast(room.gram, Single), width, padded, 1)
    for _ in range(SCHULZ_ROUNDS):
        _product(room.gram, Weights(x, width, 1, padded), room.x, vectors, of_height, stage)
        _product(room.squared, gram, room.gram, vectors, of_width, stage)
        for index in range(width * vectors):
            room.gram[index] = _CUBIC * room.gram[index] + _QUINTIC * room.squared[index]
        _product(room.change, Weights(x, height, padded, 1), room.gram, vectors, of_width, stage)
        for index in range(height * vectors):
            room.x[index] = _LINEAR * room.x[index] + room.change[index]

    factor = Single(length * norm / (_norm(x, height * padded) + NORM_EPSILON))
    for i in range(height):
        for j in range(width):
            steps.values[i * steps.row_stride + j * steps.column_stride] = (
                factor * x[i * padded + j]
            )


@compiled
def _product(
    result: Pointer[Floats],
    left: Weights,
    right: Pointer[Floats],
    vectors: int,
    terms: Terms,
    stage: Stage,
) -> None:
    """Multiply by a matrix whose rows have so many vectors."""
    for vector in range(vectors):
        multiply(result + vector, vectors, left, stage.zeros, right + vector, terms)
