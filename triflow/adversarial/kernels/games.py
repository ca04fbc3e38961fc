"""Steps of the stage games, and scores of held-out rows: the twin of ``stage_game.py``.

A job is one stage. The losses' derivatives in the log densities, their *pulls*, are that module's
own functions. ``training/fused.py`` fills the records.
"""

from typing import NamedTuple

from triflow.adversarial.kernels.optimiser import Learner, Player, learner_of, new_squares, update
from triflow.adversarial.stage_game import (
    CRITIC_FOR_GENERATOR,
    CRITIC_FOR_ITSELF,
    DROPOUT_ROWS,
    GENERATOR_FOR_ITSELF,
    PAIRS,
    divergence,
    pull_of_critics_draw,
    pull_of_real,
    pull_on_generator,
)
from triflow.columns.ranges import lies_within
from triflow.kernels import GROUP
from triflow.kernels.draws import as_fake, draw
from triflow.kernels.gradients import LawGradient, add_point, clear, new_gradient, output_gradient
from triflow.kernels.laws import LOGITS, Law, Point, log_density, new_laws, set_law
from triflow.kernels.networks import (
    BLOCKS,
    Dense,
    Dropout,
    Group,
    Layers,
    Network,
    Stage,
    add_parameter_gradient,
    backward,
    forward,
    forward_for_gradient,
    new_stage,
    outputs_among,
    parameter_count,
    select_stage,
    unflatten,
    unit_count,
)
from triflow.kernels.simd import (
    LANES,
    Floats,
    Heap,
    Kernel,
    Matrix,
    Pointer,
    Record,
    Single,
    Span,
    allocate,
    cast,
    compiled,
    floats,
    flush_subnormals,
    formula,
    on_stack,
    prefetch,
    read,
    restore_subnormals,
    write,
)

assert DROPOUT_ROWS == GROUP  # Each group takes the same noise.
_POINT_SIZE = len(Point._fields)
_ROWS_AHEAD = 8  # A batch's rows lie far apart, so each is fetched this many rows before its turn.
_NUMBERS_A_LINE = 16  # A cache line holds so many.

for _shared in (
    divergence,
    lies_within,
    pull_of_critics_draw,
    pull_of_real,
    pull_on_generator,
):
    formula(_shared)


class Encoded(Record):
    """``flow.coordinates.Encoded``, with each row's features side by side.

    ``stages`` says which of all stages each layer is.
    """

    rows: int
    features: int
    point_size: int
    anchor_size: int
    inputs: Pointer[Single]
    points: Pointer[Single]
    anchors: Pointer[Single]
    stages: Pointer[int]


class Game(Record):
    """Some steps of each stage's game. With ``scores``, it only scores the generator's average.

    Attributes:
        committee: The number of critics, which may be 0.
        networks: How many of those are layers. The rest are guests.
        is_guided: Whether the first critic guides the generator's steps.
        seats: ``(stages, committee)``: each critic's law, or -1 for one that does not play.
        first_guest: The number of the first law that is no network's, but is ``tabulated``.
        tabulated: With ``weights``, the ``Tabulation`` of the encoded rows, if they have one.
        places: ``(steps, batch_size)``: the encoded rows of each batch.
        folds: For each encoded row, the critic that leaves it out.
        noise: ``(steps * PAIRS * 2, batch_size)``: the picks and the log-odds of each pair of
            draws.
        dropout: ``(hidden units, GROUP)``.
        losses: ``(stages,)``: the generator's, summed over the steps.
        scores: ``(stages, rows)``.
    """

    layers: Layers
    encoded: Encoded
    generator: Player
    critics: Player
    steps: int
    batch_size: int
    committee: int
    networks: int
    is_guided: bool
    seats: Pointer[int]
    first_guest: int
    tabulated: Pointer[Single]
    weights: Pointer[Single]
    places: Pointer[int]
    folds: Pointer[int]
    noise: Matrix
    dropout: Pointer[Floats]
    losses: Pointer[Single]
    scores: Matrix


class Table(Record):
    """One stage's game on one group of rows. The players are the critics, and then the generator.

    Attributes:
        first: The group's first row in its batch.
        folds: With ``inputs``, ``points`` and ``anchors``, each block's data.
        weights: For each block, the weight of each critic.
        opponents: For each player and block, the units from whose outputs others play against it.
        laws: The opponents' laws, and then that of the player who is learning.
    """

    stage: Pointer[Stage]
    step: int
    first: int
    blocks: int
    folds: Pointer[Floats]
    inputs: Pointer[Floats]
    points: Pointer[Floats]
    anchors: Pointer[Floats]
    weights: Pointer[Floats]
    opponents: Pointer[Floats]
    units: Pointer[Floats]
    slopes: Pointer[Floats]
    laws: Pointer[Law]
    gradient: Pointer[LawGradient]


class Turn(NamedTuple):
    """A player's work on one block: its law, the sum of that law's gradient, and the rows."""

    stage: Stage
    law: Law
    gradient: LawGradient
    span: Span


@compiled
def _new_table(heap: Heap, game: Game, job: int) -> Table:
    layers = game.layers
    stage = new_stage(heap, layers)
    stage.positions = stage.slots
    select_stage(stage, job)
    table = allocate(heap, Table, 1)[0]
    table.stage = cast(stage, Stage)
    table.folds = allocate(heap, Floats, BLOCKS)
    table.inputs = allocate(heap, Floats, BLOCKS * layers.sizes[0])
    table.points = allocate(heap, Floats, BLOCKS * _POINT_SIZE)
    table.anchors = allocate(heap, Floats, BLOCKS * game.encoded.anchor_size)
    table.weights = allocate(heap, Floats, BLOCKS * game.committee)
    for index in range(BLOCKS * game.committee):
        table.weights[index] = floats(1 / game.committee)
    table.opponents = allocate(heap, Floats, (game.committee + 1) * BLOCKS * _output_count(stage))
    table.units = allocate(heap, Floats, BLOCKS * unit_count(stage))
    table.slopes = allocate(heap, Floats, BLOCKS * unit_count(stage))
    table.laws = new_laws(heap, layers, game.committee + 2)
    table.gradient = cast(new_gradient(heap, layers), LawGradient)
    return table


@compiled
def _output_count(stage: Stage) -> int:
    return stage.layers[0].sizes[stage.layers[0].depth]


@compiled
def _gather(table: Table, game: Game, first: int) -> None:
    """Copy a group of the step's batch into blocks. Rows after the last real one repeat it."""
    stage, encoded = table.stage[0], game.encoded
    places = game.places + table.step * game.batch_size
    last = game.batch_size - 1
    table.first = first
    table.blocks = min(BLOCKS, (last - first) // LANES + 1)
    stage_row = encoded.stages[stage.number] * encoded.rows
    width, slots, features = game.layers.sizes[0], stage.slots, stage.features
    for index in range(table.blocks * LANES):
        row, later = (
            places[min(first + index, last)],
            places[min(first + index + _ROWS_AHEAD, last)],
        )
        for i in range(0, stage.inputs, _NUMBERS_A_LINE // 2):
            prefetch(encoded.inputs + (later * encoded.features + features[i]))
        prefetch(encoded.points + (stage_row + later) * encoded.point_size)
        prefetch(encoded.anchors + (stage_row + later) * encoded.anchor_size)

        block, lane = index // LANES, index % LANES
        inputs = cast(table.inputs + block * width, Single) + lane
        source = encoded.inputs + row * encoded.features
        for i in range(stage.inputs):
            inputs[slots[i] * LANES] = source[features[i]]
        points = cast(table.points + block * _POINT_SIZE, Single) + lane
        source = encoded.points + (stage_row + row) * encoded.point_size
        for i in range(_POINT_SIZE):
            points[i * LANES] = source[i] if i < encoded.point_size else 0
        anchors = cast(table.anchors + block * encoded.anchor_size, Single) + lane
        source = encoded.anchors + (stage_row + row) * encoded.anchor_size
        for i in range(LOGITS + stage.outcomes if stage.outcomes else 0):
            anchors[i * LANES] = source[i]
        cast(table.folds, Single)[index] = game.folds[row] if game.folds else -1


@compiled
def _span(table: Table, game: Game, block: int) -> Span:
    start = table.first + block * LANES
    return Span(start, min(LANES, game.batch_size - start))


@compiled
def _real_point(table: Table, block: int) -> Point:
    fields = table.points + block * _POINT_SIZE
    return Point(fields[0], fields[1], fields[2], fields[3])


@compiled
def _outputs_of(table: Table, player: int, block: int) -> Pointer[Floats]:
    return table.opponents + (player * BLOCKS + block) * _output_count(table.stage[0])


@compiled
def _keep_outputs(table: Table, player: int, block: int, outputs: Pointer[Floats]) -> None:
    stage, kept = table.stage[0], _outputs_of(table, player, block)
    for index in range(stage.first_output, stage.outputs):
        kept[index] = outputs[index]


@compiled
def _run_frozen(table: Table, game: Game, player: int, network: Network) -> None:
    """Set a player's outputs for others to play against."""
    for block in range(table.blocks):
        x = table.inputs + block * game.layers.sizes[0]
        _keep_outputs(table, player, block, forward(table.stage[0], network, x, table.units))


@compiled
def _gather_tabulation(table: Table, game: Game) -> None:
    """Copy the critics' weights and the guests' outputs for the group that was gathered last."""
    stage, rows, size = table.stage[0], game.encoded.rows, game.committee
    places = game.places + table.step * game.batch_size
    seats = game.seats + stage.number * size
    for index in range(table.blocks * LANES):
        row = places[min(table.first + index, game.batch_size - 1)]
        block, lane = index // LANES, index % LANES
        weights = cast(table.weights + block * size, Single) + lane
        for critic in range(size):
            weights[critic * LANES] = game.weights[(stage.number * rows + row) * size + critic]
            if critic >= game.networks and seats[critic] >= 0:
                guest = seats[critic] - game.first_guest
                source = game.tabulated + (guest * rows + row) * _output_count(stage)
                outputs = cast(_outputs_of(table, critic, block), Single) + lane
                for i in range(stage.outputs):
                    outputs[i * LANES] = source[i]


@compiled
def _opponent(table: Table, game: Game, player: int, block: int) -> Law:
    anchors = table.anchors + block * game.encoded.anchor_size
    set_law(table.laws[player], table.stage[0], _outputs_of(table, player, block), anchors)
    return table.laws[player]


@compiled
def _noise(table: Table, game: Game, pair: int, span: Span) -> tuple[Floats, Floats]:
    """Give the picks and the log-odds of a pair of draws. The second draw has the opposite odds."""
    row = 2 * (table.step * PAIRS + pair)
    return read(game.noise, row, span).float(), read(game.noise, row + 1, span).float()


@formula
def _as_seen(real: Point, fake: Point) -> Point:
    """Do as ``censored_alike`` does."""
    is_alike = lies_within(fake, real)
    lower, upper = real.lower.where(is_alike, fake.lower), real.upper.where(is_alike, fake.upper)
    return Point(lower, upper, real.width.where(is_alike, fake.width), fake.outcome)


@compiled
def _critics_turn(
    table: Table, game: Game, turn: Turn, critic: int, block: int, weight: Floats
) -> None:
    """Add the gradient of ``discriminator_loss``. D comes from the critic's moving average."""
    averaged = _opponent(table, game, critic, block)
    generator = _opponent(table, game, game.committee, block)
    pick, log_odds = _noise(table, game, CRITIC_FOR_ITSELF, turn.span)
    value = real = _real_point(table, block)
    for index in range(3):
        if index:
            value = _as_seen(real, as_fake(turn.stage, draw(turn.law, pick, log_odds)))
            log_odds = -log_odds
        logit = log_density(averaged, value, False) - log_density(generator, value, False)
        pull = pull_of_critics_draw(logit) / 2 if index else pull_of_real(logit)
        log_density(turn.law, value, True)
        add_point(turn.gradient, turn.law, value, weight * pull)


class Mean(NamedTuple):
    """The critics' mixture in one block. Their ``weights`` add up to ``total``."""

    size: int
    seats: Pointer[int]
    laws: Pointer[Law]
    weights: Pointer[Floats]
    total: Floats


@compiled
def _mean_of_critics(table: Table, game: Game, block: int) -> Mean:
    size = game.committee
    seats, weights = game.seats + table.stage[0].number * size, table.weights + block * size
    total = floats(0)
    for critic in range(size):
        if seats[critic] >= 0:
            _opponent(table, game, critic, block)
            total += weights[critic]
    return Mean(size, seats, table.laws, weights, total)


@compiled
def _draw_from_mean(mean: Mean, pick: Floats, log_odds: Floats) -> Point:
    """Do as ``MeanLaws.sample`` does."""
    position = outcome = floats(0)
    left = pick * mean.total
    for critic in range(mean.size):
        weight = mean.weights[critic]
        if mean.seats[critic] >= 0:
            drawn = draw(mean.laws[critic], left / weight, log_odds)
            is_reached = (left >= 0) & (weight > 0)
            position = drawn.lower.where(is_reached, position)
            outcome = drawn.outcome.where(is_reached, outcome)
            left -= weight
    return Point(position, position, floats(0), outcome)


@compiled
def _log_density_of_mean(mean: Mean, value: Point) -> Floats:
    highest, total = log_density(mean.laws[0], value, False), mean.weights[0]
    for critic in range(1, mean.size):
        if mean.seats[critic] >= 0:
            theirs, weight = log_density(mean.laws[critic], value, False), mean.weights[critic]
            ratio = (-(theirs - highest).abs()).exp()
            total = (total * ratio + weight).where(theirs > highest, total + weight * ratio)
            highest = highest.maximum(theirs)
    return highest + (total / mean.total).log()


@compiled
def _generators_turn(table: Table, game: Game, turn: Turn, block: int, weight: Floats) -> Floats:
    """Add the gradient of ``generator_loss``, and give that loss. It is a mean over four draws."""
    mean = _mean_of_critics(table, game, block)
    weight *= mean.total / 4
    loss = floats(0)
    for pair in range(CRITIC_FOR_GENERATOR, GENERATOR_FOR_ITSELF + 1):
        pick, log_odds = _noise(table, game, pair, turn.span)
        for _ in range(2):
            if pair == GENERATOR_FOR_ITSELF:
                drawn = draw(turn.law, pick, log_odds)
            else:
                drawn = _draw_from_mean(mean, pick, log_odds)
            value = as_fake(turn.stage, drawn)
            logit = _log_density_of_mean(mean, value) - log_density(turn.law, value, True)
            add_point(turn.gradient, turn.law, value, weight * pull_on_generator(logit))
            loss += weight * divergence(logit)
            log_odds = -log_odds
    return loss


@compiled
def _row_weights(table: Table, game: Game, player: int, block: int) -> Floats:
    """Give each row's weight in a player's loss. A member of a committee leaves out its fold."""
    weights = on_stack(Single, LANES)
    length = _span(table, game, block).length
    for lane in range(LANES):
        weights[lane] = (lane < length) / game.batch_size
    has_fold = game.committee > 1 and player < game.committee
    return cast(weights, Floats)[0].masked_fill((table.folds[block] == player) & has_fold, 0)


@compiled
def _learn(table: Table, game: Game, learner: Learner, number: int, gradient: Network) -> float:
    """Add a network's gradient on the group, and give its loss. The gradient's number is
    the player's.
    """
    stage, settings, player = table.stage[0], learner.player, gradient.number
    network = Network(learner.values, number)
    law, width = table.laws[game.committee + 1], game.layers.sizes[0]
    loss = floats(0)
    for block in range(table.blocks):
        units = table.units + block * unit_count(stage)
        slopes = table.slopes + block * unit_count(stage)
        dropout = Dropout(game.dropout + block, settings.dropout)
        outputs = forward_for_gradient(
            stage, network, table.inputs + block * width, units, slopes, dropout
        )
        set_law(law, stage, outputs, table.anchors + block * game.encoded.anchor_size)
        turn = Turn(stage, law, table.gradient[0], _span(table, game, block))
        clear(turn.gradient, law)

        weight = _row_weights(table, game, player, block)
        if settings.likelihood:
            real, pull = _real_point(table, block), -settings.likelihood * weight
            loss += pull * log_density(law, real, True)
            add_point(turn.gradient, law, real, pull)
        if player < game.committee:
            _critics_turn(table, game, turn, player, block, settings.game * weight)
        elif game.committee:
            _keep_outputs(table, player, block, outputs)
            loss += _generators_turn(table, game, turn, block, settings.game * weight)
        output_gradient(outputs_among(stage, slopes), turn.gradient, law, stage, outputs)
        backward(stage, network, slopes)
    group = Group(table.blocks, table.inputs, width, table.units, table.slopes)
    add_parameter_gradient(stage, gradient, group)
    return loss.sum()


@compiled
def _play(game: Game, job: int, heap: Heap) -> None:
    table = _new_table(heap, game, job)
    generator = learner_of(heap, game.layers, game.generator)
    if game.scores.address:
        _score(table, game, Network(generator.average, job))
        return
    critics = learner_of(heap, game.layers, game.critics)
    committee, seats = game.committee, game.seats + job * game.committee
    gradients = _new_gradients(heap, game.layers, committee + 1)
    squares = new_squares(heap, game.layers)
    no_guide = Network(critics.average, -1)
    guide = Network(critics.average, seats[0]) if game.is_guided else no_guide

    mode = flush_subnormals()  # The prior drives unused weights towards them.
    for step in range(game.steps):
        table.step = step
        for first in range(0, game.batch_size, GROUP):
            _gather(table, game, first)
            _learn_from_group(table, game, generator, critics, gradients)
        if game.generator.step_sizes:
            update(
                table.stage[0], generator, job, step, Network(gradients, committee), guide, squares
            )
        for critic in range(committee):
            if game.critics.step_sizes and seats[critic] >= 0:
                gradient = Network(gradients, critic)
                update(table.stage[0], critics, seats[critic], step, gradient, no_guide, squares)
    restore_subnormals(mode)


@compiled
def _new_gradients(heap: Heap, layers: Layers, count: int) -> Pointer[Dense]:
    size = count * parameter_count(layers)
    matrix = allocate(heap, Single, size)
    for index in range(size):
        matrix[index] = 0
    return unflatten(heap, layers, matrix)


@compiled
def _learn_from_group(
    table: Table, game: Game, generator: Learner, critics: Learner, gradients: Pointer[Dense]
) -> None:
    job, committee = table.stage[0].number, game.committee
    seats = game.seats + job * committee
    if game.weights:
        _gather_tabulation(table, game)
    for critic in range(game.networks):
        if seats[critic] >= 0:
            _run_frozen(table, game, critic, Network(critics.average, seats[critic]))
    if game.generator.step_sizes:
        game.losses[job] += _learn(table, game, generator, job, Network(gradients, committee))
    else:
        _run_frozen(table, game, committee, Network(generator.average, job))
    for critic in range(committee):
        if game.critics.step_sizes and seats[critic] >= 0:
            _learn(table, game, critics, seats[critic], Network(gradients, critic))


@compiled
def _score(table: Table, game: Game, network: Network) -> None:
    table.step = 0
    for first in range(0, game.batch_size, GROUP):
        _gather(table, game, first)
        _run_frozen(table, game, game.committee, network)
        for block in range(table.blocks):
            law = _opponent(table, game, game.committee, block)
            scores = log_density(law, _real_point(table, block), False)
            write(game.scores, network.number, _span(table, game, block), scores.double())


play = Kernel(_play, Game, "training")
