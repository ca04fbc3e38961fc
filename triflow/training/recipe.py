"""The numbers of the training recipe, each with its reason. They were chosen on validation rows.

The rest of ``training`` reads them from here. Those of the optimiser and of its prior stand beside
it, in ``adversarial/learners.py``.
"""

from typing import NamedTuple

# --- The budget

# So few stages cost little, and get more steps, more critics and more patience.
FEW_STAGES = 2
# From this many rows on, a run is limited by its steps more than by its rows.
MANY_ROWS = 5000
_STEPS_AT_MANY_ROWS = 2475
_FEWEST_STEPS = 300
_MOST_STEPS = 10_000

# The learning rate is high, as the networks are small and their moving average is what is kept.
LEARNING_RATE = 0.02
# It rises over these steps, until Adam knows the gradients' sizes and the first steep fall is over.
WARM_UP_STEPS = 45
# The tails are matched from this many draws for each row that training may read.
TAIL_DRAWS_A_ROW = 0.125
# The most steps in a long round of ``fit_density``.
LONG_STEPS = 1000


def default_steps(rows: int, stages: int) -> int:
    """More rows resolve finer detail, which takes longer to learn, but not in proportion."""
    exponent = 0.5
    if rows >= MANY_ROWS:
        exponent = 0.6 if stages <= FEW_STAGES else 0.3
    steps = round(_STEPS_AT_MANY_ROWS * (rows / MANY_ROWS) ** exponent)
    return min(max(steps, _FEWEST_STEPS), _MOST_STEPS)


def default_batch_size(rows: int) -> int:
    """Below 256 rows a step costs little less. Long tables gain from less noise."""
    return min(max(rows // 400, 256), 512)


# --- The split

# This many validation rows are always enough to choose a state by.
_MOST_VALIDATION_ROWS = 20_000
# A row that is seen more often than this is a common value, and not copies of one record.
MOST_COPIES = 10
# Up to this size a cluster's rows all train. Its share then grows by less than its sampling error.
SMALL_CLUSTER = 15


def default_validation_share(rows: int) -> float:
    """Few rows need a larger share to choose a state by."""
    return min(0.15 if rows < MANY_ROWS else 0.1, _MOST_VALIDATION_ROWS / rows)


# --- Regularisation, which follows how scarce the rows are

_SCARCE_ROWS_A_COLUMN = 300


def scarcity(rows: float, columns: int) -> float:
    """Give 1 where rows are scarce, and less in inverse proportion to the rows beyond that."""
    return min(_SCARCE_ROWS_A_COLUMN * columns / rows, 1)


def dropout(scarcity: float) -> float:
    """Give the standard deviation of the factors on hidden units. They blur sharp laws, so fade."""
    return 0.35 * scarcity**2


def step_length(scarcity: float) -> float:
    """Give the length of orthogonalised steps. Long ones fit more detail, and more noise."""
    return 2 - 1.2 * scarcity


# --- The stage game

# Near D = 1/2 a critic has half the likelihood's gradient, but its prior is weighed against all.
CRITIC_GAIN = 2.5
# The weight of the game beside the likelihood. Near the optimum, the Jensen-Shannon divergence is a
# quarter of Kullback-Leibler's.
HYBRID_GAME = 4

# --- The committee

# Its gain falls with the rows, and its cost grows with them and with the columns.
_MOST_ROWS_SQUARED_TIMES_COLUMNS = 1.2e8
_MOST_COMMITTEE_COLUMNS = 100
# Even a small committee has this many folds, so that each member still has most of the rows.
FEWEST_FOLDS = 5
# The range of the members' factors on the lasso. Stages differ in what suits them, and unlike
# members gain more from each other.
CRITIC_LASSOS = (0.5, 3.0)
# The noise that members fit is averaged away, so they can take long steps with less dropout.
COMMITTEE_STEP_LENGTH = 2.0
COMMITTEE_DROPOUT = 0.25
# The generator's factor on the learning rate. Its steps are as long as the members'.
COMMITTEE_RATE = 0.4
# The members' share of the steps. The generator needs the rest to catch up, and it saves time.
CRITICS_BUDGET = 0.85
# A member is judged as a mixture with this share of its start. The others cover a row that it
# misses, so it can go on to sharper laws than it could alone.
COVER = 0.15

# This share of the generator's prefixes are real rows.
REAL_PREFIXES = 0.4
# Drawing prefixes costs as much as a step on them, so a pool of batches serves for many steps.
POOL_BATCHES = 16
POOL_STEPS = 60
# A new context lies on the way from a real one to a near neighbour, or a little beyond either.
NEIGHBOURS = 10
BLEND_RANGE = (-0.5, 1.5)


def default_critics(rows: int, columns: int) -> int:
    """Give the size of each stage's committee, or 1 where one is not worth its cost."""
    has_few_rows = rows < MANY_ROWS
    most_columns = _MOST_COMMITTEE_COLUMNS if has_few_rows else 1
    if rows**2 * columns > _MOST_ROWS_SQUARED_TIMES_COLUMNS or columns > most_columns:
        return 1
    return 8 if columns <= FEW_STAGES and has_few_rows else 5


# --- An embedding

# Its share of the learning rate is small, as a user's network is deeper than a layer's.
EMBEDDING_RATE = 0.2
# Its steps cost in proportion to their rows.
EMBEDDING_BATCH = 128
# A factor on the lasso, which must not switch an output off before it is learned.
EMBEDDING_LASSO = 0.1

# --- Stopping

# Between checks, training reads this many times the validation rows, so that checks cost little.
ROWS_BETWEEN_CHECKS = 8
FEWEST_STEPS_BETWEEN_CHECKS = 10
# Even a short run has this many states to choose from.
FEWEST_CHECKS = 10
# The moving averages lag by about this many steps, so even a short run waits as long for a gain.
LEAST_PATIENCE = 36


class StoppingRule(NamedTuple):
    """When a stage leaves its start, and when it ends.

    Attributes:
        least_gain: The nats that it must gain on all held-out rows together to leave its start. On
            a few rows, one of many overfitted states would otherwise win by luck.
        patience: If it has not improved for this share of its budget, it has stalled.
        hurry: It then runs through the rest this much faster, as a falling rate gains a little.
    """

    least_gain: float
    patience: float
    hurry: float


def rule_alone(scarcity: float) -> StoppingRule:
    """Give the rule without a committee. On scarce rows a stall is overfitting, which lasts."""
    return StoppingRule(3.0, 0.1, 10.0) if scarcity < 1 else StoppingRule(3.0, 0.06, 25.0)


def committee_rules(scarcity: float, stages: int) -> tuple[StoppingRule, StoppingRule]:
    """Give the rule of a member, whose luck is averaged away, and that of the generator."""
    if scarcity < 1 or stages <= FEW_STAGES:
        return StoppingRule(1.0, 0.1, 7.0), StoppingRule(3.0, 0.1, 4.0)
    return StoppingRule(1.0, 0.07, 25.0), StoppingRule(3.0, 0.05, 9.0)
