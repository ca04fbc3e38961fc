"""The numbers of the training recipe, each with its reason. They were chosen on validation rows.

The rest of ``training`` reads them from here. The constants of the optimiser and of its prior are
in ``adversarial/learners.py``. A stage's *budget* is the most steps that it may take.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

# --- The budget

# A flow with at most this many stages is cheap, so it gets more steps, critics and patience.
FEW_STAGES = 2
_FEW_CONTEXT_COLUMNS = 20
# From this many rows on, a run is limited by its steps more than by its rows.
MANY_ROWS = 5000
_STEPS_AT_MANY_ROWS = 2475
# Beyond this many rows, a run reads each only a few times, and its steps grow faster again.
_VERY_MANY_ROWS = 50_000
_FEWEST_STEPS = 300
_MOST_STEPS = 11_500
# The shares of those steps that are taken before a last phase, and in it. A lone critic learns more
# slowly than likelihood does. A committee's members peak early, and know much that the generator
# has yet to learn.
_SHARES_WITH_ONE_CRITIC = (1.3, 0.2)
_SHARES_WITH_A_COMMITTEE = (0.85, 0.5)
_SHARES_BESIDE_MANY_PROCESSES = (0.65, 0.35)  # These leave time for a Gaussian process a stage.
# So many rows for each stage can fill hidden layers of these widths.
_WIDTHS = {500: (64, 32, 32), 5000: (64, 48, 48), 25_000: (96, 64, 64)}

# The learning rate is high, as the networks are small and their moving average is what is kept.
LEARNING_RATE = 0.02
# The rate rises over these first steps, while Adam learns the gradients' sizes and they are large.
WARM_UP_STEPS = 45
# Matching the tails after training takes this many draws for each row in the budget's batches.
TAIL_DRAWS_A_ROW = 0.125
# The most steps in a long round of ``fit_density``.
LONG_STEPS = 1000


def is_cheap(stages: int, context: int) -> bool:
    """Tell whether a flow is so small that wider networks and larger batches cost little time."""
    return stages <= FEW_STAGES and context <= _FEW_CONTEXT_COLUMNS


def default_steps(rows: int) -> int:
    """Give the budget. More rows resolve finer detail, so it grows as a power of their number."""
    exponent = 0.5 if rows < MANY_ROWS else 0.3
    steps = _STEPS_AT_MANY_ROWS * (rows / MANY_ROWS) ** exponent
    steps *= max(rows / _VERY_MANY_ROWS, 1) ** 0.1
    return min(max(round(steps), _FEWEST_STEPS), _MOST_STEPS)


def budget(steps: int | None, rows: int, stages: int, critics: int) -> tuple[int, int]:
    """Give the steps before a last phase, and those in it. Together they keep to any ``steps``.

    ``critics`` is the size of a stage's committee, or 0 if there is no last phase.
    """
    first, last = _SHARES_WITH_ONE_CRITIC if critics else (1.0, 0.0)
    if critics > 1:
        has_processes = stages > FEW_STAGES and rows <= PROCESS_GUEST.most_rows
        first, last = _SHARES_BESIDE_MANY_PROCESSES if has_processes else _SHARES_WITH_A_COMMITTEE
    steps = steps or round((first + last) * default_steps(rows))
    last_steps = int(last / (first + last) * steps)
    return steps - last_steps, last_steps


def default_batch_size(rows: int) -> int:
    """Give 256 to 512 rows. Smaller batches save little time, and long tables need less noise."""
    return min(max(rows // 400, 256), 512)


def widths(present: Sequence[int], rows: int, stages: int, context: int) -> list[int]:
    """Widen the hidden layers as far as these rows can fill them.

    That slows training and sampling. So a flow that is costly already widens only on very many
    rows, where the gain is large.
    """
    if not is_cheap(stages, context) and rows < _VERY_MANY_ROWS:
        return list(present)
    filled = [widths for fewest, widths in _WIDTHS.items() if rows >= fewest * stages]
    return [max(choices) for choices in zip(present, *filled, strict=True)]


# --- The split

# This many validation rows are always enough to choose a state by.
_MOST_VALIDATION_ROWS = 20_000
# A row that is seen more often than this is a common value, and not copies of one record.
MOST_COPIES = 10
# No row is held out from a tight cluster of up to this many values. That makes the cluster a little
# commoner among the training rows, but by less than its sampling error.
SMALL_CLUSTER = 15


def default_validation_share(rows: int) -> float:
    """Give the share of the rows to hold out. It is larger for few rows, to leave enough."""
    return min(0.15 if rows < MANY_ROWS else 0.1, _MOST_VALIDATION_ROWS / rows)


# --- Regularisation, which follows how scarce the rows are

_SCARCE_ROWS_A_COLUMN = 300
_ROWS_AT_FULL_RATE = 20_000


def scarcity(rows: float, columns: int) -> float:
    """Give 1 where rows are scarce, and less in inverse proportion to the rows beyond that."""
    return min(_SCARCE_ROWS_A_COLUMN * columns / rows, 1)


def dropout(scarcity: float) -> float:
    """Give the standard deviation of the random factors that multiply the hidden units.

    This noise blurs sharp laws, so it falls quickly as rows become plentiful.
    """
    return 0.35 * scarcity**2


def step_length(scarcity: float) -> float:
    """Give the length of orthogonalised steps. Long ones fit more detail, and more noise."""
    return 2 - 1.2 * scarcity


def rate_factor(scarcity: float) -> float:
    """Give the factor on the learning rate.

    On scarce rows a stage is at its best early, before the rate has decayed, so it starts lower.
    """
    return 1 - 0.4 * scarcity**2


def rate_for_many(rows: float) -> float:
    """Give a further factor on it. On many rows, it is the steps' noise that limits a fit."""
    return min((_ROWS_AT_FULL_RATE / rows) ** (1 / 3), 1)


def point_mass_factors(scarcity: float) -> tuple[float, float]:
    """Give further factors on the lasso and on the learning rate, for a flow with point masses.

    Its many indicators each have a small true effect, and its sharp laws need a steadier game. On
    many rows this hardly changes the likelihood, but makes samples harder to tell from real rows.
    """
    return max(scarcity**2, 0.24), max(scarcity**2, 0.5)


# --- The stage game

# A lone critic keeps moving, so its generator follows it with shorter orthogonalised steps.
GENERATOR_STEP_LENGTH = 1.0
# The weight of a critic's loss. Near D = 1/2 that loss has only half the likelihood's gradient, so
# at a weight of 1 the prior would pull too hard.
CRITIC_GAIN = 2.5
# The weight of the game beside the likelihood. Near the optimum, the Jensen-Shannon divergence is a
# quarter of Kullback-Leibler's.
HYBRID_GAME = 4

# --- The committee

# A committee helps less with more rows, and costs more with more rows and more columns.
_MOST_ROWS_SQUARED_TIMES_COLUMNS = 1.2e8
_MOST_COMMITTEE_COLUMNS = 100
# Even a small committee has this many folds, so that each member still has most of the rows.
FEWEST_FOLDS = 5
# The members' lasso strengths are multiplied by factors across this range. No one strength suits
# all stages, and averaging gains more when the members differ.
CRITIC_LASSOS = (0.5, 3.0)
# The noise that members fit is averaged away, so they can take long steps with less dropout.
COMMITTEE_STEP_LENGTH = 2.0
COMMITTEE_DROPOUT = 0.25
# The generator's factor on the learning rate. Its steps are as long as the members'.
FOLLOWER_RATE = 0.4
# While the members learn, the generator plays on this share of their rows.
OPPONENT_ROWS = 0.25
# A member is scored as a mixture of its current law and, with this weight, its starting law. That
# caps the cost of a row that it misses, as the other members will in the committee's mean. So it
# can train on to sharper laws than it could alone.
START_WEIGHT = 0.15


def default_critics(rows: int, columns: int) -> int:
    """Give the size of each stage's committee, or 1 where one is not worth its cost."""
    has_few_rows = rows < MANY_ROWS
    most_columns = _MOST_COMMITTEE_COLUMNS if has_few_rows else 1
    if rows**2 * columns > _MOST_ROWS_SQUARED_TIMES_COLUMNS or columns > most_columns:
        return 1
    return 8 if columns <= FEW_STAGES and has_few_rows else 5


# --- The last phase

# Where rows are few, this share of the prefixes are new: the flow's draws, and blended contexts.
NEW_PREFIXES = 0.5
# A new context lies on the way from a real one to a near neighbour, or a little beyond either.
NEIGHBOURS = 10
BLEND_RANGE = (-0.5, 1.5)
# This share of the prefixes have their levels multiplied by a factor in this range, which takes
# some of them to where one row in a million lies.
WIDE_PREFIXES = 0.2
WIDENING_RANGE = (1.3, 2.8)
# In this share of the rows, the log-odds of the players' draws are multiplied by this factor.
FAR_DRAWS = 0.15
FAR_DRAW_FACTOR = 3.0
# A critic that is no copula is fully trusted at a prefix if so many rows are as extreme.
TRUSTED_ROWS = 20
# Right joint tails are worth this many nats of a stage's held-out score. If a copula is no further
# behind the best mixture, it sits alone, but for a small share that keeps an outlier's density.
TAILS_MAY_COST = 0.004
BESIDE_A_COPULA = 0.003
# The critics must lead the generator by so many nats on validation rows, or its stage sits out.
LEAST_LEAD = 0.003
# Stopping at their best states gains a committee's members so many nats on all folds, by luck.
LUCK_OF_STOPPING = 5.0
# The layer critics are credited with explaining so many held-out rows, so that they always sit.
MEMBERS_PRIOR_ROWS = 1.0
MOST_GUEST_ROWS = 4000  # The guests have few parameters, so more rows would only cost time.
FEWEST_GUEST_FOLDS = 3
# A guest is judged on all rows, so its column must have a plain number in this share of them.
LEAST_SHARE_OF_CASES = 0.25
# Tabulating a prefix costs as much as several steps on it, so each serves this often.
_USES_OF_A_PREFIX = 10
_MOST_NUMBERS_A_POOL = 2**23


class GuestTerms(NamedTuple):
    """When a kind of guest is fitted, and when it sits.

    Attributes:
        prior_rows: It is credited with explaining so many held-out rows, or charged them.
        least_weight: With less, it is not worth its time.
        most_rows: Beyond so many training rows, or ``most_inputs``, it costs too much.
        rows_a_number: It needs so many rows for each number that tunes it, one for each input and
            a few more. With fewer, held-out rows cannot judge it.
    """

    prior_rows: float
    least_weight: float
    most_rows: float = math.inf
    most_inputs: float = math.inf
    rows_a_number: int = 0

    def suit(self, training_rows: int, cases: int, inputs: int) -> bool:
        """Tell whether they suit a stage that has a number in so many ``cases``."""
        is_affordable = training_rows <= self.most_rows and inputs <= self.most_inputs
        has_inputs_to_tune = inputs > 0 and cases >= self.rows_a_number * (inputs + 2)
        return is_affordable and (has_inputs_to_tune or not self.rows_a_number)


# On very few rows no held-out score is reliable, and the linear model's spread is the safest. Even
# a small share of it covers the rows that sharp layers miss.
LINEAR_GUEST = GuestTerms(prior_rows=3.0, least_weight=0.01, most_inputs=150)
PROCESS_GUEST = GuestTerms(-1.0, 0.15, most_rows=1500, most_inputs=40, rows_a_number=6)
COPULA_GUEST = GuestTerms(prior_rows=0.0, least_weight=0.04)


def last_batch_size(batch_size: int, critics: int, stages: int, context: int) -> int:
    """Give half a batch against a costly committee, as its gradient has little noise."""
    return batch_size if critics == 1 or is_cheap(stages, context) else math.ceil(batch_size / 2)


def pool_plan(steps: int, batch_size: int, row_size: int) -> tuple[int, int]:
    """Give the rows in a pool of prefixes, and the steps that it serves."""
    batches = min(steps / _USES_OF_A_PREFIX, _MOST_NUMBERS_A_POOL / (row_size * batch_size))
    return math.ceil(batches) * batch_size, math.ceil(batches) * _USES_OF_A_PREFIX


# --- A layer that serves many positions

_SHARED_WIDTHS = {0: (96, 64, 48), 2_000_000: (192, 128, 96)}  # They are for so many rows or more.


def for_shared_layer(rows: int) -> dict[str, Any]:
    """Give the defaults of ``fit`` for a layer whose rows are the positions of signals or pictures.

    Its context is wide, and its steps are too few for its rows. So it keeps the full learning rate.
    """
    filled = [widths for fewest, widths in _SHARED_WIDTHS.items() if rows >= fewest]
    return {"hidden_features": filled[-1], "learning_rate": LEARNING_RATE / rate_for_many(rows)}


# --- An embedding

# The embedding's factor on the learning rate is small, as it is deeper than a layer's network.
EMBEDDING_RATE = 0.2
# The default batch is small, as the cost of an embedding's step is in proportion to its rows.
EMBEDDING_BATCH = 128
# The lasso is weakened by this factor, or it would switch an output off before it is learned.
EMBEDDING_LASSO = 0.1

# --- Incomplete rows

# A chain takes so many moves under a new flow, and so many when its flow has only trained on.
SETTLING_MOVES = 16
RENEWING_MOVES = 6
_RENEWALS = 24  # The averaged weights lag, so that more renewals would add little.
STEPS_BEFORE_RENEWALS = 100  # Until then, a flow knows less than the first draws do.
_READS_A_COPY = 4  # Between two renewals, training reads each copy of a row about this often.
_MOST_COPIES_OF_A_ROW = 6
_NOISY_COPIES = 8
_MIXTURE_COPIES, _SHARE_OF_STEPS_ON_MIXTURES = 4, 0.6
# On few rows with categories, so many short fits improve the rows before the run's own begins.
# Together they take no more steps than the run may.
PILOTS = 3
PILOT_STEPS = 150


def completion_plan(
    rows: int, ranges: int, steps: int, batch_size: int, is_noisy: bool
) -> tuple[int, int]:
    """Give the number of copies of each incomplete row, and the steps between their renewals.

    Several copies keep a layer from learning the noise of one. A renewal costs about as much as
    reading each copy four times, so a long table gets one copy and few renewals. Each of the
    ``ranges`` that must be drawn costs about as much as a row. Noisy rows get several copies
    even in a long table, because each copy is drawn from a different fitted mixture.
    """
    steps_a_copy = _READS_A_COPY * (rows + ranges) / batch_size
    interval = max(steps / _RENEWALS, steps_a_copy, FEWEST_STEPS_BETWEEN_CHECKS)
    copies = min(int(interval / steps_a_copy), _MOST_COPIES_OF_A_ROW)
    if is_noisy:  # But they get no more copies than training can read.
        copies = max(copies, min(_NOISY_COPIES, int(steps / steps_a_copy)))
    return copies, round(max(interval, copies * steps_a_copy))


def plan_for_many_holes(rows: int, steps: int, batch_size: int) -> tuple[int, int]:
    """Act as ``completion_plan``, where each copy comes from a Gibbs-sampled mixture.

    Their mean is better than any one. A flow takes most of its steps to learn what they know, and
    an earlier renewal would only blur them. A table that is read less than once gets one copy.
    """
    copies = min(_MIXTURE_COPIES, steps * batch_size // rows + 1)
    cost_in_steps = copies * _READS_A_COPY * rows / batch_size
    return copies, round(max(_SHARE_OF_STEPS_ON_MIXTURES * steps, cost_in_steps))


# --- Stopping

# Between checks, training reads this many times the validation rows, so that checks cost little.
ROWS_BETWEEN_CHECKS = 8
FEWEST_STEPS_BETWEEN_CHECKS = 10
# Even a short run has this many states to choose from.
FEWEST_CHECKS = 10
# The moving averages lag by about this many steps, so even a short run waits as long for a gain.
LEAST_PATIENCE = 36


class StoppingRule(NamedTuple):
    """When a trained state may replace a stage's starting state, and when the stage ends.

    Attributes:
        least_gain: The nats, summed over the held-out rows, by which a state must beat the starting
            one. On a few rows, one of many overfitted states would otherwise win by luck.
        patience: A stage that has not improved for this share of its budget has stalled.
        speed_up: A stalled stage's learning rate decays this many times faster. It does not stop
            at once, as the last steps at a low rate still gain a little.
    """

    least_gain: float
    patience: float
    speed_up: float


NEVER_STALLS = StoppingRule(0.0, math.inf, 1.0)


def rule_without_committee(scarcity: float) -> StoppingRule:
    """Give the stopping rule. On scarce rows a stall means overfitting, so it ends sooner."""
    return StoppingRule(3.0, 0.1, 10.0) if scarcity < 1 else StoppingRule(3.0, 0.06, 25.0)


def committee_rules(scarcity: float, stages: int) -> tuple[StoppingRule, StoppingRule]:
    """Give the stopping rules of a member and of the generator.

    A member needs a smaller gain, since a state that won by luck is averaged with the others.
    """
    if scarcity < 1 or stages <= FEW_STAGES:
        return StoppingRule(1.0, 0.1, 7.0), StoppingRule(3.0, 0.1, 4.0)
    return StoppingRule(1.0, 0.07, 25.0), StoppingRule(3.0, 0.05, 9.0)
