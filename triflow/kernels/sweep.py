"""The sweep over a flow's columns, which draws and scores: the twin of ``flow/stepping.py``.

A job is a run of rows. Each group of those goes through all stages, one block at a time.
"""

import math
from typing import NamedTuple

from triflow.columns import Restriction
from triflow.columns.laws import NEVER
from triflow.columns.outcomes import BODY, MISSING, Point
from triflow.columns.protocol import State
from triflow.columns.segments import Cells, Segment
from triflow.kernels import GROUP
from triflow.kernels.draws import draw, draw_on_line, log_odds_at, quantile
from triflow.kernels.features import (
    PLAIN_FEATURES,
    bound,
    describe_angle,
    describe_flags,
    describe_number,
)
from triflow.kernels.flows import Block, Flow, context_level, describe_level, predict
from triflow.kernels.laws import (
    FREE,
    LOCATION,
    LOGITS,
    LOWER,
    SPREAD,
    UPPER,
    WIDTH,
    Law,
    log_density,
    new_laws,
    point_at,
    relative_weight,
    set_law,
)
from triflow.kernels.margins import (
    add_base,
    bend,
    locate,
    narrow,
    stretch,
    stretch_cells,
    unbend,
    unstretch,
    values_at,
)
from triflow.kernels.networks import (
    BLOCKS,
    CIRCLE,
    LINE,
    Network,
    Stage,
    active_terms,
    drop_unused_inputs,
    forward,
    new_stage,
    outputs_among,
    select_stage,
    unit_count,
)
from triflow.kernels.products import Terms, Weights, multiply
from triflow.kernels.simd import (
    LANES,
    Doubles,
    Floats,
    Heap,
    Kernel,
    Mask,
    Matrix,
    Pointer,
    Record,
    Single,
    Span,
    allocate,
    compiled,
    doubles,
    entry,
    floats,
    formula,
    prefetch_span,
    read,
    write,
)

_FREE, _FIXED, _PRESENT, _SCORED = map(int, State)
_SEGMENT_FIELDS = len(Segment._fields)


class Sweep(Record):
    """The stages from ``start`` to ``stop`` of a sweep. Matrices have one column for each row.

    Attributes:
        stages: How many leading stages the whole sweep has.
        bends: Whether the values are in the data's units. Otherwise they have
            been through their margins.
        context: With ``picks``, ``log_odds``, ``given`` and ``states``, as in ``stepping.Draft``.
        state: The state of all cells, if there are no ``states``.
        inverted: One entry for each stage.
        values: With ``log_probs`` and ``lines``, the results, as in ``Completed``. Each is
            optional.
        cdfs: If given, it gets the log-odds of the CDFs of laws on the line, in place of
            ``log_probs``.
        allowed: With ``limits`` and ``slack``, the ``Restriction`` of the stage ``start``, if it
            has one. ``limits`` has a row for each of the fields between those two.
        extras: The last features of the stage before it.
        features: With ``bounded``, room for all blocks, in a sweep that takes several calls.
    """

    flow: Pointer[Flow]
    rows: int
    rows_a_job: int
    stages: int
    start: int
    stop: int
    bends: bool
    state: int
    inverted: Pointer[bool]
    context: Matrix
    picks: Matrix
    log_odds: Matrix
    given: Matrix
    states: Matrix
    values: Matrix
    log_probs: Matrix
    lines: Matrix
    cdfs: Matrix
    is_restricted: bool
    allowed: Matrix
    limits: Matrix
    slack: float
    extra_count: int
    extras: Matrix
    features: Pointer[Floats]
    bounded: Pointer[Doubles]


class Work(NamedTuple):
    """A job's scratch memory. ``effects`` holds the stage's, after their ``constants``."""

    stage: Stage
    law: Law
    units: Pointer[Floats]
    anchors: Pointer[Floats]
    constants: Pointer[Single]
    effects: Pointer[Single]
    segments: Pointer[Doubles]


class Cell(NamedTuple):
    """One stage of one block, before its step.

    Attributes:
        column: Its index in the data.
        draws: Whether any cell is drawn.
        scores: Whether any has something to score.
    """

    place: int
    column: int
    spread: float
    draws: bool
    scores: bool
    states: Doubles
    prediction: Doubles


@compiled
def _sweep(task: Sweep, job: int, heap: Heap) -> None:
    flow = task.flow[0]
    work = _new_work(heap, flow)
    places = flow.context + task.stages
    blocks = min(BLOCKS, task.rows // LANES + 1)
    features = task.features if task.features else allocate(heap, Floats, blocks * flow.features)
    bounded = task.bounded if task.bounded else allocate(heap, Doubles, blocks * places)

    last_row = min((job + 1) * task.rows_a_job, task.rows)
    first_place = flow.context + task.start if task.start else 0
    for group in range(job * task.rows_a_job, last_row, GROUP):
        for place in range(first_place, flow.context + task.stop):
            if place >= flow.context:
                _begin_stage(flow, work, place)
            for start in range(group, min(group + GROUP, last_row), LANES):
                index = (start if task.features else start - group) // LANES
                span = Span(start, min(LANES, last_row - start))
                block = Block(span, features + index * flow.features, bounded + index * places)
                if place >= flow.context:
                    _step(task, work, place, block, start == group)
                else:
                    level = context_level(flow, place, task.context, span)
                    describe_level(flow, place, block, level, predict(flow, place, block))


@compiled
def _new_work(heap: Heap, flow: Flow) -> Work:
    layers = flow.layers
    stage = new_stage(heap, layers)
    effect_rows = 1 + layers.most_outcomes
    return Work(
        stage,
        new_laws(heap, layers, 1)[0],
        allocate(heap, Floats, unit_count(stage)),
        allocate(heap, Floats, LOGITS + layers.most_outcomes),
        allocate(heap, Single, effect_rows),
        allocate(heap, Single, effect_rows * flow.most_causes),
        allocate(heap, Doubles, _SEGMENT_FIELDS + flow.most_grids),
    )


@compiled
def _begin_stage(flow: Flow, work: Work, place: int) -> None:
    stage, column = work.stage, flow.columns[place]
    select_stage(stage, place - flow.context)
    drop_unused_inputs(stage, Network(flow.parameters, stage.number))
    for row in range(1 + stage.outcomes if stage.outcomes else 0):
        work.constants[row] = entry(flow.effects, column.first_effect + row, 0)
        for cause in range(column.causes):
            effect = entry(flow.effects, column.first_effect + row, 1 + cause)
            work.effects[row * column.causes + cause] = effect


@compiled
def _step(task: Sweep, work: Work, place: int, block: Block, is_first_block: bool) -> None:
    flow, stage = task.flow[0], work.stage
    if stage.number == task.start:
        extras = block.features + (flow.columns[place].first_feature - task.extra_count)
        for index in range(task.extra_count):
            extras[index] = read(task.extras, index, block.span).float()
    prefetch_span(task.picks, stage.number, block.span)
    prefetch_span(task.log_odds, stage.number, block.span)
    if stage.inputs or is_first_block:  # A network that sees nothing has one output for all rows.
        forward(stage, Network(flow.parameters, stage.number), block.features, work.units)

    column = flow.order[stage.number]
    states = read(task.states, column, block.span) if task.states.address else doubles(task.state)
    draws, scores = (states != _FIXED).any(), (states != _FREE).any()
    spread = entry(flow.spread, 0, place)
    cell = Cell(place, column, spread, draws, scores, states, predict(flow, place, block))
    if stage.outcomes:
        _complete_mixed(task, work, cell, block)
    else:
        _complete_smooth(task, work, cell, block)


@formula
def _is_scored(states: Doubles) -> Mask:
    return (states == _FIXED) | (states == _SCORED)


@compiled
def _choose(task: Sweep, work: Work, span: Span) -> Point:
    """Draw from the law, or take its quantile, with the stage's noise."""
    number = work.stage.number
    log_odds = read(task.log_odds, number, span).float()
    if task.inverted[number]:
        return quantile(work.law, log_odds)
    return draw(work.law, read(task.picks, number, span).float(), log_odds)


@compiled
def _complete_smooth(task: Sweep, work: Work, cell: Cell, block: Block) -> None:
    """Draw and score the cells of a column with a density."""
    flow, stage, span = task.flow[0], work.stage, block.span
    outputs = outputs_among(stage, work.units)
    bends = task.bends and flow.columns[cell.place].is_bent
    needs_law = cell.scores or stage.kind != LINE or task.inverted[stage.number]
    if needs_law:
        set_law(work.law, stage, outputs, work.anchors)

    values = level = log_slope = doubles(0)
    drawn = floats(0)
    if cell.draws:
        if needs_law:
            drawn = _choose(task, work, span).lower
        else:
            pick = read(task.picks, stage.number, span).float()
            log_odds = read(task.log_odds, stage.number, span).float()
            drawn = draw_on_line(work.law, stage.components, outputs, pick, log_odds)
        values = level = unstretch(
            flow.margins, cell.column, cell.prediction + cell.spread * drawn.double()
        )
        if bends:
            values = unbend(flow.margins, cell.column, level, task.values.itemsize)

    if cell.scores:
        is_fixed = cell.states == _FIXED
        if task.given.address:
            values = read(task.given, cell.column, span).where(is_fixed, values)
        given_level = values
        if bends:
            given_level, log_slope = bend(flow.margins, cell.column, values)
        level = given_level.where(is_fixed, level)
        stretched, slope = stretch(flow.margins, cell.column, level)
        residual = ((stretched - cell.prediction) / cell.spread).float().where(is_fixed, drawn)
        if task.cdfs.address:
            write(task.cdfs, cell.column, span, log_odds_at(work.law, residual).double())
        else:
            log_prob = log_density(work.law, point_at(residual), False).double()
            log_prob += log_slope + (slope / cell.spread).log()
            write(task.log_probs, cell.column, span, log_prob.where(_is_scored(cell.states), 0))
    write(task.values, cell.column, span, values)
    write(task.lines, stage.number, span, level)

    if stage.number + 1 == task.stages:
        return
    if stage.kind == CIRCLE:
        column = flow.columns[cell.place]
        block.bounded[cell.place] = bound(level)
        angle = (level - cell.prediction).float() / cell.spread
        describe_angle(block.features + column.first_feature, column, angle)
    else:
        describe_level(flow, cell.place, block, level, cell.prediction)


@compiled
def _complete_mixed(task: Sweep, work: Work, cell: Cell, block: Block) -> None:
    """Draw and score the cells of a mixed column."""
    flow, stage, span = task.flow[0], work.stage, block.span
    column = flow.columns[cell.place]
    is_restricted = stage.number == task.start and task.is_restricted
    restriction = _restriction(task, span, is_restricted)
    _set_anchors(flow, work, cell, block)
    if is_restricted:
        _restrict_anchors(task, work, cell, span, restriction)
    set_law(work.law, stage, outputs_among(stage, work.units), work.anchors)
    log_present = _given_present(work.law, cell.states == _PRESENT) if cell.scores else floats(0)

    values = doubles(0)
    if cell.draws:
        drawn = _choose(task, work, span)
        outcome = drawn.outcome.double()
        line = unstretch(flow.margins, cell.column, drawn.lower.double().where(outcome == BODY, 0))
        values = values_at(column, line, outcome, work.segments)
        line = line.where(outcome == BODY, math.nan)
        if is_restricted:
            values, line = add_base(restriction, values, line)
        write(task.lines, stage.number, span, line)
    if task.given.address:
        values = read(task.given, cell.column, span).where(cell.states == _FIXED, values)
    write(task.values, cell.column, span, values)

    distances = values - restriction.base
    cells, outcome = locate(column, distances, work.segments)
    if cell.scores:
        cells = _without_impossible(stage, cells, outcome)
        if is_restricted:
            is_allowed = _is_allowed(task, stage, span, outcome)
            cells = narrow(restriction, cells, values, outcome == BODY, is_allowed)
        point, growth = stretch_cells(flow.margins, cell.column, cells, outcome)
        log_prob = log_density(work.law, point, False).double() + cells.log_size
        log_prob += growth.log().where(restriction.is_free, 0)
        is_scored = _is_scored(cell.states)
        write(task.log_probs, cell.column, span, log_prob.where(is_scored, log_present.double()))

    if stage.number + 1 == task.stages:
        return
    block.bounded[cell.place] = cells.level
    x = block.features + column.first_feature
    if column.segments:
        residual = (cells.level - cell.prediction).masked_fill(
            distances.isnan(), 0
        ).float() / cell.spread
        describe_number(x, column, cells.level.float(), residual)
        x = x + (PLAIN_FEATURES + 2 * column.frequencies)
    describe_flags(x, column, distances)


@compiled
def _restriction(task: Sweep, span: Span, is_restricted: bool) -> Restriction:
    """Read the stage's restriction but for ``allowed``. Without one, every row is free."""
    zero = doubles(0)
    if not is_restricted:
        return Restriction(zero == 0, zero == 0, zero, zero, zero, zero, zero, 0.0)
    is_free = read(task.limits, 0, span) != 0
    low, high, base = (
        read(task.limits, 1, span),
        read(task.limits, 2, span),
        read(task.limits, 3, span),
    )
    lower, upper = read(task.limits, 4, span), read(task.limits, 5, span)
    return Restriction(is_free, is_free, low, high, base, lower, upper, task.slack)


@compiled
def _set_anchors(flow: Flow, work: Work, cell: Cell, block: Block) -> None:
    """Apply the effects, whose first row shifts the body. The others are the outcomes' logits."""
    stage, column, anchors = work.stage, flow.columns[cell.place], work.anchors
    causes = Terms(column.causes, stage.counting, column.cause_features)
    effects = Weights(work.effects, 1 + stage.outcomes, column.causes, 1)
    results = anchors + (LOGITS - 1)
    terms = active_terms(stage, causes, block.features)
    multiply(results, 1, effects, work.constants, block.features, terms)
    anchors[LOCATION] = (cell.prediction + cell.spread * results[0].double()).float()
    anchors[SPREAD], anchors[FREE] = floats(cell.spread), floats(1)


@formula
def _range_as_cells(restriction: Restriction) -> Cells:
    width = restriction.width
    return Cells(restriction.lower, restriction.upper, width, width, width)


@compiled
def _restrict_anchors(
    task: Sweep, work: Work, cell: Cell, span: Span, restriction: Restriction
) -> None:
    anchors = work.anchors
    anchors[FREE] = restriction.is_free.float()
    for j in range(work.stage.outcomes):
        anchors[LOGITS + j] += floats(NEVER).masked_fill(read(task.allowed, j, span) != 0, 0)
    whole_range, _ = stretch_cells(
        task.flow[0].margins, cell.column, _range_as_cells(restriction), doubles(BODY)
    )
    anchors[LOWER], anchors[UPPER], anchors[WIDTH], _ = whole_range


@compiled
def _is_allowed(task: Sweep, stage: Stage, span: Span, outcome: Doubles) -> Mask:
    is_allowed = outcome < 0
    for j in range(stage.outcomes):
        is_allowed |= (outcome == j) & (read(task.allowed, j, span) != 0)
    return is_allowed


@compiled
def _without_impossible(stage: Stage, cells: Cells, outcome: Doubles) -> Cells:
    """Give no probability to an outcome that no training row had."""
    layers = stage.layers[0]
    lower, upper, width, log_size, level = cells
    for j in range(stage.outcomes):
        if layers.log_shares[stage.number * layers.most_outcomes + j] <= NEVER:
            log_size = log_size.masked_fill(outcome == j, -math.inf)
    return Cells(lower, upper, width, log_size, level)


@compiled
def _given_present(law: Law, rows: Mask) -> Floats:
    """Draw no missing value in these rows, and give the log-probability of that."""
    if not rows.any():
        return floats(0)
    highest = law.log_shares[BODY]
    for j in range(BODY, law.outcomes):
        highest = highest.maximum(law.log_shares[j])
    rows &= highest > NEVER / 2  # A value that can only be missing stays so.
    total = floats(0)
    for j in range(BODY, law.outcomes):
        total += relative_weight(law.log_shares[j] - highest)
    for j in range(BODY, law.outcomes):
        law.shares[j] = (relative_weight(law.log_shares[j] - highest) / total).where(
            rows, law.shares[j]
        )
    law.shares[MISSING] = law.shares[MISSING].masked_fill(rows, 0)
    return (highest + total.log()).where(rows, 0)


sweep = Kernel(_sweep, Sweep, "sampling and densities")
