"""One stage's network and its gradient: the twin of ``conditioners.StageNetworks``.

A *block* is the ``LANES`` rows that one vector holds, and unit i of a block is its vector i. So a
block goes through a whole network while it is in the first cache. Each network serves a *group* of
blocks in turn, so that its weights are fetched once for all of them.

A network skips the inputs that its stage does not see, those that are zero in a whole block (such
as the flags of other categories), and the outputs that its law does not read.
"""

from typing import NamedTuple

from triflow.cdfs import circular
from triflow.columns.laws import LOCATION_AND_SCALE, Kind
from triflow.conditioners.networks import BYPASS
from triflow.kernels import GROUP
from triflow.kernels.products import Terms, Weights, add_outer_products, multiply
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

BLOCKS = GROUP // LANES
LINE, MIXED, DISCRETE, CIRCLE, TRUNCATED = map(int, Kind)
_BUMPS = circular.COMPONENTS


class Layers(Record):
    """``flow.layers.Layers`` without its parameters. Its tensors have the same names there.

    ``sizes`` counts the inputs, the units of each of the ``depth`` - 1 hidden layers, and the
    outputs.
    """

    depth: int
    sizes: Pointer[int]
    components: int
    most_outcomes: int
    most_segments: int
    kinds: Pointer[int]
    mask: Pointer[Single]
    sources: Pointer[int]
    log_shares: Pointer[Single]
    spike_levels: Pointer[Single]
    starts: Pointer[Single]
    widths: Pointer[Single]


class Dense(Record):
    """The parameters at one depth of several networks. A stride leads to the next network's."""

    weights: Pointer[Single]
    biases: Pointer[Single]
    weight_stride: int
    bias_stride: int


class Network(NamedTuple):
    """The parameters of one network, or their gradient: those with this index in each ``Dense``."""

    depths: Pointer[Dense]
    number: int


class Stage(Record):
    """The shape of the network that is at work, and of its law. ``select_stage`` moves it on.

    Attributes:
        kind: The law's ``Kind``, in which a truncated law counts as mixed.
        starts: Where the units of each depth start among a block's. The last entry is their count.
        first_output: With ``outputs``, the range of the outputs that the law reads.
        inputs: How many inputs it uses.
        slots: The column of each of those in the first weights.
        features: The flow's feature behind each.
        positions: The vector that holds each, among a block's inputs.
    """

    layers: Pointer[Layers]
    number: int
    kind: int
    is_truncated: bool
    components: int
    outcomes: int
    starts: Pointer[int]
    first_output: int
    outputs: int
    inputs: int
    slots: Pointer[int]
    features: Pointer[int]
    positions: Pointer[int]
    # The rest is scratch memory, and two constants: 0, 1, 2 and so on, and zeros.
    active_slots: Pointer[int]
    active_positions: Pointer[int]
    norms: Pointer[Single]
    spare: Pointer[Floats]
    counting: Pointer[int]
    zeros: Pointer[Single]


class Dropout(NamedTuple):
    """A block's standard normal noise, with ``BLOCKS`` vectors for each hidden unit."""

    noise: Pointer[Floats]
    strength: float


@compiled
def new_stage(heap: Heap, layers: Layers) -> Stage:
    """Make room for any stage of these layers. A block's inputs are taken to be all features."""
    stage = allocate(heap, Stage, 1)[0]
    stage.layers = cast(layers, Layers)
    stage.starts = allocate(heap, int, layers.depth + 1)
    stage.starts[0] = 0
    for depth in range(layers.depth):
        stage.starts[depth + 1] = stage.starts[depth] + layers.sizes[depth + 1]
    inputs = layers.sizes[0]
    stage.slots = allocate(heap, int, inputs)
    stage.positions = stage.features = allocate(heap, int, inputs)
    stage.active_slots = allocate(heap, int, inputs)
    stage.active_positions = allocate(heap, int, inputs)
    stage.norms = allocate(heap, Single, inputs)

    longest = inputs + stage.starts[layers.depth]
    stage.spare = allocate(heap, Floats, longest)
    stage.counting = allocate(heap, int, longest)
    stage.zeros = allocate(heap, Single, longest)
    for index in range(longest):
        stage.counting[index] = index
        stage.zeros[index] = 0
    return stage


@compiled
def select_stage(stage: Stage, number: int) -> None:
    """Move on to the layer with this index."""
    layers = stage.layers[0]
    kind = layers.kinds[2 * number]
    stage.number = number
    stage.is_truncated = kind == TRUNCATED
    stage.kind = MIXED if kind == TRUNCATED else kind
    stage.outcomes = layers.kinds[2 * number + 1]
    stage.components = _BUMPS if kind == CIRCLE else layers.components
    body = LOCATION_AND_SCALE + 3 * stage.components
    stage.first_output = body if kind == DISCRETE else 0
    stage.outputs = body + stage.outcomes

    width = layers.sizes[0]
    stage.inputs = 0
    for slot in range(width):
        if layers.mask[number * width + slot] != 0:
            stage.slots[stage.inputs] = slot
            feature = layers.sources[number * width + slot] if layers.sources else slot
            stage.features[stage.inputs] = feature
            stage.inputs += 1


@compiled
def unit_count(stage: Stage) -> int:
    """Count a block's hidden units and outputs."""
    return stage.starts[stage.layers[0].depth]


@compiled
def outputs_among(stage: Stage, units: Pointer[Floats]) -> Pointer[Floats]:
    """Give the outputs among a block's units."""
    return units + stage.starts[stage.layers[0].depth - 1]


@compiled
def visible_slots(stage: Stage) -> int:
    """Count the leading columns of the first weights, which hold all that the stage uses."""
    return stage.slots[stage.inputs - 1] + 1 if stage.inputs else 0


@compiled
def parameter_count(layers: Layers) -> int:
    """Count one network's parameters."""
    count = 0
    for depth in range(layers.depth):
        count += (layers.sizes[depth] + 1) * layers.sizes[depth + 1]
    return count


@compiled
def unflatten(heap: Heap, layers: Layers, matrix: Pointer[Single]) -> Pointer[Dense]:
    """View a matrix with one row a network: the weights of each depth, and then the biases."""
    depths = allocate(heap, Dense, layers.depth)
    for depth in range(layers.depth):
        depths[depth].weights = matrix
        depths[depth].weight_stride = depths[depth].bias_stride = parameter_count(layers)
        matrix = matrix + layers.sizes[depth] * layers.sizes[depth + 1]
    for depth in range(layers.depth):
        depths[depth].biases = matrix
        matrix = matrix + layers.sizes[depth + 1]
    return depths


@compiled
def weights_of(network: Network, depth: int) -> Pointer[Single]:
    dense = network.depths[depth]
    return dense.weights + network.number * dense.weight_stride


@compiled
def biases_of(network: Network, depth: int) -> Pointer[Single]:
    dense = network.depths[depth]
    return dense.biases + network.number * dense.bias_stride


@compiled
def input_norms(stage: Stage, network: Network) -> Pointer[Single]:
    """Give the squared norm of the first weights in each visible slot."""
    sizes, norms, visible = stage.layers[0].sizes, stage.norms, visible_slots(stage)
    weights, width = weights_of(network, 0), sizes[0]
    if width < LANES:
        for slot in range(visible):
            norms[slot] = 0
            for unit in range(sizes[1]):
                norms[slot] += weights[unit * width + slot] * weights[unit * width + slot]
        return norms
    for start in range(0, visible, LANES):
        first = min(start, width - LANES)  # The last vector overlaps the one before it.
        squares = floats(0)
        for unit in range(sizes[1]):
            squares += cast(weights + (unit * width + first), Floats)[0].square()
        cast(norms + first, Floats)[0] = squares
    return norms


@compiled
def drop_unused_inputs(stage: Stage, network: Network) -> None:
    """Leave out the inputs whose weights are all zero. That changes no output."""
    norms = input_norms(stage, network)
    used = 0
    for index in range(stage.inputs):
        stage.slots[used] = slot = stage.slots[index]
        stage.features[used] = stage.features[index]
        used += norms[slot] != 0
    stage.inputs = used


@compiled
def active_terms(stage: Stage, terms: Terms, x: Pointer[Floats]) -> Terms:
    """Keep the terms of a product whose input is not zero in the whole block."""
    slots, positions = stage.active_slots, stage.active_positions
    active = 0
    for index in range(terms.size):
        slots[active] = terms.columns[index]
        positions[active] = position = terms.rows[index]
        active += (x[position] != 0).any()
    return Terms(active, slots, positions)


@formula
def _silu(total: Floats) -> Floats:
    return total / (1 + (-total).exp())


@formula
def _silu_and_slope(total: Floats, noise: Floats, strength: float) -> tuple[Floats, Floats]:
    gate = total.sigmoid()
    factor = gate * (1 + strength * noise)
    return total * factor, factor * (1 + total - total * gate)


@compiled
def _apply_depth(
    stage: Stage, network: Network, depth: int, x: Pointer[Floats], units: Pointer[Floats]
) -> None:
    """Set the units at one depth to their sums, before any activation."""
    layers = stage.layers[0]
    width = layers.sizes[depth]
    first, last = 0, layers.sizes[depth + 1]
    if depth == layers.depth - 1:
        first, last = stage.first_output, stage.outputs
    if depth:
        x = units + stage.starts[depth - 1]
        terms = Terms(width, stage.counting, stage.counting)
    else:
        terms = Terms(stage.inputs, stage.slots, stage.positions)
        if layers.most_outcomes:  # Only a column with outcomes has flags.
            terms = active_terms(stage, terms, x)
    weights = Weights(weights_of(network, depth) + first * width, last - first, width, 1)
    sums = units + (stage.starts[depth] + first)
    multiply(sums, 1, weights, biases_of(network, depth) + first, x, terms)


@compiled
def forward(
    stage: Stage, network: Network, x: Pointer[Floats], units: Pointer[Floats]
) -> Pointer[Floats]:
    """Fill a block's units from its inputs, and give the outputs among them."""
    _apply_depth(stage, network, 0, x, units)
    bypass = BYPASS * units[0]
    for depth in range(1, stage.layers[0].depth):
        for unit in range(stage.starts[depth - 1], stage.starts[depth]):
            units[unit] = _silu(units[unit])
        _apply_depth(stage, network, depth, x, units)
    outputs = outputs_among(stage, units)
    if not stage.first_output:
        outputs[0] += bypass
    return outputs


@compiled
def forward_for_gradient(
    stage: Stage,
    network: Network,
    x: Pointer[Floats],
    units: Pointer[Floats],
    slopes: Pointer[Floats],
    dropout: Dropout,
) -> Pointer[Floats]:
    """Do as ``forward`` does, with dropout, and keep the slopes of the activations."""
    _apply_depth(stage, network, 0, x, units)
    bypass = BYPASS * units[0]
    for depth in range(1, stage.layers[0].depth):
        for unit in range(stage.starts[depth - 1], stage.starts[depth]):
            noise = dropout.noise[unit * BLOCKS] if dropout.strength else floats(0)
            units[unit], slopes[unit] = _silu_and_slope(units[unit], noise, dropout.strength)
        _apply_depth(stage, network, depth, x, units)
    outputs = outputs_among(stage, units)
    if not stage.first_output:
        outputs[0] += bypass
    return outputs


@compiled
def backward(stage: Stage, network: Network, slopes: Pointer[Floats]) -> None:
    """Turn a block's slopes into the gradient in each unit's sum, from that in the outputs."""
    layers = stage.layers[0]
    first, last = stage.first_output, stage.outputs
    for depth in range(layers.depth - 1, 0, -1):
        width = layers.sizes[depth]
        transposed = Weights(weights_of(network, depth), width, 1, width)
        terms = Terms(last - first, stage.counting + first, stage.counting + first)
        multiply(stage.spare, 1, transposed, stage.zeros, slopes + stage.starts[depth], terms)
        earlier = slopes + stage.starts[depth - 1]
        for unit in range(width):
            earlier[unit] *= stage.spare[unit]
        first, last = 0, width
    if not stage.first_output:
        slopes[0] += BYPASS * outputs_among(stage, slopes)[0]


@compiled
def add_input_gradient(
    stage: Stage, network: Network, slopes: Pointer[Floats], gradient: Pointer[Floats]
) -> None:
    """After ``backward``, add to the gradient in a block's inputs."""
    sizes = stage.layers[0].sizes
    transposed = Weights(weights_of(network, 0), visible_slots(stage), 1, sizes[0])
    terms = Terms(sizes[1], stage.counting, stage.counting)
    multiply(stage.spare, 1, transposed, stage.zeros, slopes, terms)
    for index in range(stage.inputs):
        gradient[stage.positions[index]] += stage.spare[stage.slots[index]]


class Group(NamedTuple):
    """Blocks that have been through ``backward``. One block has ``width`` vectors of inputs."""

    blocks: int
    inputs: Pointer[Floats]
    width: int
    units: Pointer[Floats]
    slopes: Pointer[Floats]


@compiled
def add_parameter_gradient(stage: Stage, gradient: Network, group: Group) -> None:
    """Add a group's part to the gradient in the parameters."""
    layers, units = stage.layers[0], unit_count(stage)
    x, x_stride = group.inputs, group.width
    terms = Terms(stage.inputs, stage.slots, stage.positions)
    for depth in range(layers.depth):
        width = layers.sizes[depth]
        first, last = 0, layers.sizes[depth + 1]
        if depth == layers.depth - 1:
            first, last = stage.first_output, stage.outputs
        slopes = group.slopes + stage.starts[depth]
        weights = Weights(weights_of(gradient, depth) + first * width, last - first, width, 1)
        add_outer_products(weights, slopes + first, units, x, x_stride, terms, group.blocks)
        biases = biases_of(gradient, depth)
        for unit in range(first, last):
            total = slopes[unit]
            for block in range(1, group.blocks):
                total += slopes[block * units + unit]
            biases[unit] += total.sum()
        x, x_stride = group.units + stage.starts[depth], units
        terms = Terms(last, stage.counting, stage.counting)
