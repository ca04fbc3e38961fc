"""The backward pass of a sweep, for flows whose columns are all numbers on the line.

From the levels that the sweep left, it sets all features again, and then goes through the stages in
reverse. A drawn value is a quantile, so its gradient is that of an implicit function: with F(y)
held fixed, dy = -dF / f (Figurnov et al. 2018). A name that starts with ``by`` is a derivative of
the loss.
"""

import math
from typing import NamedTuple

import torch

from triflow.cdfs.rational import Piece
from triflow.columns.bend import Bend
from triflow.conditioners.features import LIMIT
from triflow.kernels import GROUP
from triflow.kernels.draws import log_mass_below, mass_below
from triflow.kernels.features import PLAIN_FEATURES
from triflow.kernels.flows import Block, Flow, context_level, describe_level, parent_of, predict
from triflow.kernels.gradients import LawGradient, add_terms, clear, new_gradient, output_gradient
from triflow.kernels.laws import Law, mixture_log_density_with_slopes, new_laws, point_at, set_law
from triflow.kernels.margins import Margins, bend_of, is_outer, pieces_around, stretch
from triflow.kernels.networks import (
    BLOCKS,
    Dropout,
    Group,
    Network,
    Stage,
    add_input_gradient,
    add_parameter_gradient,
    backward,
    forward_for_gradient,
    new_stage,
    outputs_among,
    select_stage,
    unflatten,
    unit_count,
)
from triflow.kernels.simd import (
    LANES,
    Doubles,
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
    doubles,
    entry,
    floats,
    formula,
    on_stack,
    read,
    write,
)

# The density can underflow in a valley between modes, and gradients must stay finite.
_LEAST_SLOPE = torch.finfo(torch.float32).eps ** 2


class Backward(Record):
    """A sweep's results and the loss's gradient in them. Matrices are as in ``sweep.Sweep``.

    Attributes:
        is_drawn: Whether all cells were quantiles. Otherwise all were given.
        by_values: With ``by_log_probs``, the gradient that is given. Each is optional.
        by_inputs: The result for the given values, or for the quantiles' log-odds. It is optional,
            as is ``by_context``.
        by_parameters: Zeros ``(jobs, all_stages, parameters)``, to which each job adds its part.
    """

    flow: Pointer[Flow]
    rows: int
    rows_a_job: int
    stages: int
    all_stages: int
    bends: bool
    is_drawn: bool
    context: Matrix
    lines: Matrix
    log_probs: Matrix
    by_values: Matrix
    by_log_probs: Matrix
    by_inputs: Matrix
    by_context: Matrix
    by_parameters: Pointer[Single]


class Work(NamedTuple):
    """A job's scratch memory, for one group of rows."""

    stage: Stage
    law: Law
    gradient: LawGradient
    units: Pointer[Floats]
    slopes: Pointer[Floats]
    features: Pointer[Floats]
    bounded: Pointer[Doubles]
    by_features: Pointer[Floats]
    by_bounded: Pointer[Doubles]


@compiled
def _backward(task: Backward, job: int, heap: Heap) -> None:
    flow = task.flow[0]
    work = _new_work(heap, task)
    stage, places = work.stage, flow.context + task.stages
    gradients = unflatten(heap, flow.layers, task.by_parameters)
    needs_inputs = task.is_drawn or task.by_inputs.address != 0 or task.by_context.address != 0
    last_row = min((job + 1) * task.rows_a_job, task.rows)
    for first in range(job * task.rows_a_job, last_row, GROUP):
        blocks = min(BLOCKS, (last_row - first - 1) // LANES + 1)
        for index in range(blocks):
            _describe(task, work, _block(task, work, first, index), index)
        for place in range(places - 1, flow.context - 1, -1):
            select_stage(stage, place - flow.context)
            for index in range(blocks):
                _stage_backward(task, work, _block(task, work, first, index), index, needs_inputs)
            group = Group(blocks, work.features, flow.features, work.units, work.slopes)
            add_parameter_gradient(
                stage, Network(gradients, job * task.all_stages + stage.number), group
            )
        if task.by_context.address:
            for index in range(blocks):
                _context_backward(task, work, _block(task, work, first, index), index)


@compiled
def _new_work(heap: Heap, task: Backward) -> Work:
    flow = task.flow[0]
    stage = new_stage(heap, flow.layers)
    blocks = min(BLOCKS, task.rows // LANES + 1)
    places = flow.context + task.stages
    return Work(
        stage,
        new_laws(heap, flow.layers, 1)[0],
        new_gradient(heap, flow.layers),
        allocate(heap, Floats, blocks * unit_count(stage)),
        allocate(heap, Floats, blocks * unit_count(stage)),
        allocate(heap, Floats, blocks * flow.features),
        allocate(heap, Doubles, blocks * places),
        allocate(heap, Floats, blocks * flow.features),
        allocate(heap, Doubles, blocks * places),
    )


@compiled
def _block(task: Backward, work: Work, first: int, index: int) -> Block:
    flow = task.flow[0]
    start = first + index * LANES
    features = work.features + index * flow.features
    bounded = work.bounded + index * (flow.context + task.stages)
    return Block(Span(start, min(LANES, task.rows - start)), features, bounded)


@compiled
def _gradient_block(task: Backward, work: Work, block: Block, index: int) -> Block:
    """Give the gradient in a block's features and bounded levels."""
    flow = task.flow[0]
    by_bounded = work.by_bounded + index * (flow.context + task.stages)
    return Block(block.span, work.by_features + index * flow.features, by_bounded)


@compiled
def _level(task: Backward, place: int, span: Span) -> Doubles:
    flow = task.flow[0]
    if place < flow.context:
        return context_level(flow, place, task.context, span)
    return read(task.lines, place - flow.context, span)


@compiled
def _describe(task: Backward, work: Work, block: Block, index: int) -> None:
    """Set a block's features as the sweep did, and clear the gradient in them."""
    flow, gradient = task.flow[0], _gradient_block(task, work, block, index)
    for place in range(flow.context + task.stages):
        level = _level(task, place, block.span)
        describe_level(flow, place, block, level, predict(flow, place, block))
        gradient.bounded[place] = doubles(0)
    for feature in range(flow.features):
        gradient.features[feature] = floats(0)


@formula
def _bound_slope(bounded: Floats) -> Floats:
    """Give the slope of ``bound`` from its value b, which is (1 - (b / LIMIT)^8)^(9/8)."""
    rest = (1 - (bounded / LIMIT).square().square().square()).maximum(0)
    return rest * rest.sqrt().sqrt().sqrt()


@compiled
def _through_features(
    flow: Flow, place: int, block: Block, gradient: Block
) -> tuple[Doubles, Doubles]:
    """Give what later places add to the gradient in a place's level, and in its prediction."""
    column = flow.columns[place]
    x, by_x = block.features + column.first_feature, gradient.features + column.first_feature
    by_bounded = by_x[0]
    for octave in range(column.frequencies):
        sine = PLAIN_FEATURES + octave
        cosine = sine + column.frequencies
        by_bounded += (1 << octave) * (by_x[sine] * x[cosine] - by_x[cosine] * x[sine])
    by_error = (by_x[1] * _bound_slope(x[1])).double() / entry(flow.spread, 0, place)
    by_level = (by_bounded.double() + gradient.bounded[place]) * _bound_slope(x[0])
    return by_level + by_error, -by_error


@compiled
def _through_prediction(flow: Flow, place: int, gradient: Block, by_prediction: Doubles) -> None:
    for slot in range(flow.columns[place].parents):
        weight = entry(flow.regression, place, slot)
        gradient.bounded[parent_of(flow, place, slot)] += weight * by_prediction


@compiled
def _given_gradient(matrix: Matrix, column: int, span: Span) -> Doubles:
    """Read a gradient that may be absent. The lanes after a short span get none."""
    if not matrix.address:
        return doubles(0)
    lanes = on_stack(float, LANES)
    cast(lanes, Doubles)[0] = read(matrix, column, span)
    for lane in range(span.length, LANES):
        lanes[lane] = 0
    return cast(lanes, Doubles)[0]


_bend_slopes, _log_slope_derivative = formula(Bend.slopes), formula(Piece.log_slope_derivative)


@compiled
def _stretch_curvature(margins: Margins, column: int, level: Doubles) -> Doubles:
    """Give the derivative of the stretch's log-slope."""
    outer = is_outer(margins, column, level)
    if not outer.any():
        return doubles(0)
    derivative = _log_slope_derivative(
        pieces_around(margins, column, level, margins.knots), level.abs()
    )
    return derivative.where(level > 0, -derivative).where(outer, 0)


@compiled
def _stage_backward(
    task: Backward, work: Work, block: Block, index: int, needs_inputs: bool
) -> None:
    flow, stage, law, span = task.flow[0], work.stage, work.law, block.span
    place, column = flow.context + stage.number, flow.order[stage.number]
    network = Network(flow.parameters, stage.number)
    units, slopes = work.units + index * unit_count(stage), work.slopes + index * unit_count(stage)
    outputs = forward_for_gradient(
        stage, network, block.features, units, slopes, Dropout(units, 0.0)
    )
    set_law(law, stage, outputs, outputs)

    # The log-probability is that of y = (stretched level - prediction) / spread, plus log-slopes.
    level, spread = _level(task, place, span), entry(flow.spread, 0, place)
    stretched, stretch_slope = stretch(flow.margins, column, level)
    y = ((stretched - predict(flow, place, block)) / spread).float()
    by_log_prob = _given_gradient(task.by_log_probs, column, span)
    if task.by_log_probs.address:
        by_log_prob = by_log_prob.masked_fill(read(task.log_probs, column, span) == -math.inf, 0)
    clear(work.gradient, law)
    mixture_log_density_with_slopes(law, point_at(y))
    add_terms(work.gradient, law, by_log_prob.float())

    gradient = _gradient_block(task, work, block, index)
    if needs_inputs:
        by_y = floats(0)
        for k in range(law.components):
            by_y -= work.gradient.centres[k]
        bend_slope, bend_curvature = doubles(1), doubles(0)
        if task.bends:
            bend_slope, bend_curvature = _bend_slopes(bend_of(flow.margins, column), level)
        by_level, by_prediction = _through_features(flow, place, block, gradient)
        by_level += by_log_prob * (bend_curvature + _stretch_curvature(flow.margins, column, level))
        if task.is_drawn:
            by_level += _given_gradient(task.by_values, column, span) / bend_slope
            by_prediction += by_level / stretch_slope
            by_y += (by_level / stretch_slope * spread).float()
            by_log_odds = _add_quantile(work.gradient, law, y, by_y)
            write(task.by_inputs, stage.number, span, by_log_odds.double())
        else:
            by_prediction -= by_y.double() / spread
            by_level += by_y.double() / spread * stretch_slope
            write(task.by_inputs, column, span, by_level * bend_slope)
        _through_prediction(flow, place, gradient, by_prediction)

    output_gradient(outputs_among(stage, slopes), work.gradient, law, stage, outputs)
    backward(stage, network, slopes)
    if needs_inputs:
        add_input_gradient(stage, network, slopes, gradient.features)


@compiled
def _add_quantile(gradient: LawGradient, law: Law, y: Floats, by_y: Floats) -> Floats:
    """Add the gradient that passes through the quantile y, and give that in its log-odds.

    The law is mirrored where y lies in its upper half, since a small probability is precise.
    """
    sign = floats(1).masked_fill(mass_below(law, y, floats(1))[0] > law.total / 2, -1)
    log_mass, slope = log_mass_below(law, sign * y, sign)
    by_log_mass = by_y / slope.maximum(_LEAST_SLOPE)
    for k in range(law.components):
        distance, by_term = y - law.centres[k], by_log_mass * law.terms[k]
        by_centre = by_term * (-sign * distance * law.rates[k]).sigmoid() * law.rates[k]
        gradient.logits[k] -= sign * by_term
        gradient.centres[k] += by_centre
        gradient.log_scales[k] += by_centre * distance
    return by_log_mass * (1 - log_mass.exp() / law.total)


@compiled
def _context_backward(task: Backward, work: Work, block: Block, index: int) -> None:
    flow, gradient = task.flow[0], _gradient_block(task, work, block, index)
    for place in range(flow.context - 1, -1, -1):
        by_level, by_prediction = _through_features(flow, place, block, gradient)
        _through_prediction(flow, place, gradient, by_prediction)
        level = _level(task, place, block.span)
        slope, _ = _bend_slopes(bend_of(flow.context_margins, place), level)
        write(task.by_context, place, block.span, by_level * slope)


backward_pass = Kernel(_backward, Backward, "gradients")
