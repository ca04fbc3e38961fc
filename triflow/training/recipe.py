"""The numbers of the training recipe, each with its reason. They were chosen on validation rows."""

from typing import NamedTuple

# --- Budget


FEW_STAGES = 2  # so few cost little, and get more steps, more critics and more patience
MANY_ROWS = 5000


def default_steps(rows: int, stages: int) -> int:
    """More rows resolve finer detail, which takes longer to learn, but not in proportion."""
    growth = 0.5 if rows < MANY_ROWS else 0.6 if stages <= FEW_STAGES else 0.3
    return min(max(round(2475 * (rows / MANY_ROWS) ** growth), 300), 10_000)


def default_batch_size(rows: int) -> int:
    """Below 256 rows a step costs little less. Long tables gain from less noise."""
    return min(max(rows // 400, 256), 512)


def default_validation_share(rows: int) -> float:
    """Few rows need a larger share to choose a state by, and 20,000 are always enough."""
    return min(0.15 if rows < MANY_ROWS else 0.1, 20_000 / rows)


# A row seen more often than this is taken for a common value, not for copies of one record.
MOST_COPIES = 10
# Up to this size a cluster's rows all train. Its share then grows by less than its sampling error.
SMALL_CLUSTER = 15
# Draws that match the tails, for each row that training may read. They cost a few per cent of it.
TAIL_DRAWS_A_ROW = 0.125

# --- The optimiser

LEARNING_RATE = 0.02  # high, as the networks are small and their average is what is kept
WARM_UP_STEPS = 45  # until Adam knows the gradients' sizes, and the first steep fall is over
BETAS = (0.9, 0.99)  # a short memory of those sizes, since runs are short
LARGEST_GRADIENT = 2.0  # of one stage, so that a batch with an outlier cannot throw it
SLOWEST_AVERAGING = 0.01  # the kept weights are a mean over about 100 steps

# --- The prior, which is weighed against the number of rows

FIRST_PRECISION = 2.0  # the first weights decide how rough a layer can be, so they are held most
LATER_PRECISION = 0.1
LASSO = 0.25  # on all weights of one feature together, to switch off those that are not needed
LASSO_SMOOTHING = 0.02  # keeps its pull finite at zero


def scarcity(rows: float, columns: int) -> float:
    """1 up to 300 rows a column. Beyond, it falls."""
    return min(300 * columns / rows, 1)


def dropout(scarcity: float) -> float:
    """The standard deviation of the factors on hidden units. It blurs sharp laws, so it fades."""
    return 0.35 * scarcity**2


def stride(scarcity: float) -> float:
    """The length of orthogonalised steps, in Adam's. Long ones fit more detail, and more noise."""
    return 2 - 1.2 * scarcity


def pace(scarcity: float) -> float:
    """A factor on the learning rate. On scarce rows a stage peaks before that rate has fallen."""
    return 1 - 0.4 * scarcity**2


def table_factors(scarcity: float) -> tuple[float, float]:
    """On the lasso and on the pace, with mixed columns.

    Their many flags each have a small true effect, and sharp laws need a steadier game.
    """
    return max(scarcity**2, 0.24), max(scarcity**2, 0.5)


# --- The stage game

CRITIC_GAIN = 2.5  # near D = 1/2 a critic has half the likelihood's gradient; the prior expects all
GENERATOR_PACE = 0.8  # of its critic's; its gradient has less noise, so its steps go further
GENERATOR_STRIDE = 1.0  # at most, against one critic, which keeps moving
# A generator has no prior. Its weights move at half pace on a feature whose weights in the critic
# have this length, or they would fill with noise.
HALF_PACE_LENGTH = 0.2

# --- The committee


def default_critics(rows: int, columns: int) -> int:
    """A committee's gain falls with the rows, and its cost grows with them and with the columns."""
    if rows**2 * columns > 1.2e8 or columns > (100 if rows < MANY_ROWS else 1):
        return 1
    return 8 if columns <= FEW_STAGES and rows < MANY_ROWS else 5


FEWEST_FOLDS = 5  # so that each critic of a small committee still has most of the rows
CRITIC_LASSOS = (
    0.5,
    3.0,
)  # factors; stages differ in what suits them, and unlike critics gain more
# Where rows are scarce, the lasso would lose weak inputs. Contexts, which were chosen as relevant,
# then get this share of it.
CONTEXT_LASSO = 0.36
# The noise that its critics fit is averaged away, so they can take long steps with less dropout.
COMMITTEE_STRIDE, COMMITTEE_DROPOUT = 2.0, 0.25
COMMITTEE_PACE = 0.4  # the generator's, whose steps are as long as the critics'
CRITICS_BUDGET = 0.85  # of the steps; the generator needs the rest to catch up
# A critic is judged as a mixture with this share of its start. The other critics cover a row that
# it misses, so it can go on to sharper laws than it could alone. Mixed columns gain from more.
COVER, TABLE_COVER = 0.15, 0.5
FALL = 0.5  # nats below its best; a critic that overshoots so far goes back, or it would stall
REAL_PREFIXES = 0.4  # the rest are generated
POOL_BATCHES, POOL_STEPS = 16, 60  # drawing prefixes costs as much as a step, so each is used again
NEIGHBOURS = 10  # a new context is a blend of a real one and one of these

# --- Fitting a log density

FIRST_DRAWS, FIRST_SCALE, SEARCHES = 4096, 3.0, 8  # each search can move about 100 times as far
# Short rounds find the target's extent, which grows a little with each. Long ones refine the fit.
SHORT_ROUNDS, SHORT_DRAWS, SHORT_STEPS = (5, 16), 2**14, 200
LONG_ROUNDS, LONG_DRAWS, LONG_STEPS = 2, 2**16, 1000
FRESH_ROUNDS = (1, 3)  # margins that were set on the first, rough draws would hold a flow back
DENSITY_RATE, DENSITY_BATCH = 0.008, 384  # the draws have no noise, so precision is what counts
GOOD_SHARE = 0.97  # effective; there is little to gain beyond
# In each draw about one normal score is this much wider, and its weight undoes only a part of that.
# The flow then learns the ends of a funnel, where one poor draw can outweigh thousands.
WIDENING, UNDONE = 2.0, 0.8
CAPPED, LEAST_SHARE = 8, 0.05  # the largest weights are cut to one size; the rest are evened out

# --- An embedding

EMBEDDING_PACE = 0.2  # of the learning rate; a user's network is deeper than a layer's
EMBEDDING_BATCH = 128  # its steps cost in proportion to their rows
EMBEDDING_LASSO = 0.1  # a factor; the lasso must not switch a feature off before it is learned

# --- Stopping

# Between checks, training reads this many times the validation rows, so checks cost little.
ROWS_BETWEEN_CHECKS = 8
FEWEST_CHECKS = 10
FEWEST_STEPS_BETWEEN_CHECKS = 10


class StoppingRule(NamedTuple):
    """When a stage leaves its start, and when it ends.

    Attributes:
        evidence: The nats that it must gain on all validation rows together to leave its start. On
            a few rows, one of many overfitted states would otherwise win by luck.
        patience: If it has not improved for this share of its budget, it has stalled.
        hurry: It then runs through the rest this much faster, as a falling rate gains a little.
    """

    evidence: float
    patience: float
    hurry: float


LEAST_PATIENCE = 36  # steps; the moving averages lag by about as many


def rule_alone(scarcity: float) -> StoppingRule:
    """Without a committee. On scarce rows a stall means overfitting, which does not pass."""
    return StoppingRule(3.0, 0.1, 10.0) if scarcity < 1 else StoppingRule(3.0, 0.06, 25.0)


def committee_rules(scarcity: float, stages: int) -> tuple[StoppingRule, StoppingRule]:
    """That of a critic, whose luck is averaged away, and that of the generator."""
    if scarcity < 1 or stages <= FEW_STAGES:
        return StoppingRule(1.0, 0.1, 7.0), StoppingRule(3.0, 0.1, 4.0)
    return StoppingRule(1.0, 0.07, 25.0), StoppingRule(3.0, 0.05, 9.0)
