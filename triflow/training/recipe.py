"""The numbers of the training recipe, each with its reason. They were chosen on validation rows."""

import math

# --- Budget


def default_steps(rows: int) -> int:
    """More rows resolve finer detail, which takes longer to learn, but not in proportion."""
    return min(max(round(35 * math.sqrt(rows)), 300), 10_000)


def default_batch_size(rows: int) -> int:
    """Below 256 rows a step costs little less. Long tables gain from less noise."""
    return min(max(rows // 400, 256), 512)


def default_validation_share(rows: int) -> float:
    """Few rows need a larger share to choose a state by, and 20,000 are always enough."""
    return min(0.15 if rows < 5000 else 0.1, 20_000 / rows)


# A row seen more often than this is taken for a common value, not for copies of one record.
MOST_COPIES = 10
# Up to this size a cluster's rows all train. Its share then grows by less than its sampling error.
SMALL_CLUSTER = 15
# Draws that match the tails, for each row that training may read. They cost a few per cent of it.
TAIL_DRAWS_A_ROW = 0.125

# --- Adam

LEARNING_RATE = 0.02  # high, as the networks are small and their average is what is kept
WARM_UP_STEPS = 30  # until Adam knows the gradients' sizes
BETAS = (0.9, 0.99)  # a short memory of those sizes, since runs are short
LARGEST_GRADIENT = 2.0  # of one stage, so that a batch with an outlier cannot throw it
SLOWEST_AVERAGING = 0.01  # the kept weights are a mean over about 100 steps

# --- The prior, which is weighed against the number of rows

FIRST_PRECISION = 2.0  # the first weights decide how rough a layer can be, so they are held most
LATER_PRECISION = 0.1
LASSO = 0.25  # on all weights of one feature together, to switch off those that are not needed
LASSO_SMOOTHING = 0.02  # keeps its pull finite at zero
DROPOUT = 0.25  # the standard deviation of the factors on hidden units
DROPOUT_ROWS = 300  # dropout blurs sharp laws, so it fades above this many rows a column

# --- The stage game

CRITIC_GAIN = 2.5  # near D = 1/2 its gradient is half the likelihood's, which the prior is set for
GENERATOR_PACE = 0.4  # a generator as fast as its critic overshoots, and loses the tails
# A generator has no prior. Its weights move at half pace on a feature whose weights in the critic
# have this length, or they would fill with noise.
HALF_PACE_LENGTH = 0.2

# --- Stopping

# Between checks, training reads this many times the validation rows, so checks cost little.
ROWS_BETWEEN_CHECKS = 8
FEWEST_CHECKS = 10
FEWEST_STEPS_BETWEEN_CHECKS = 10
PATIENCE = 0.15  # a stage that has not improved for this share of its budget has stalled
HURRY = (
    6.0  # it then runs through the rest this much faster, as a falling rate still gains a little
)
# To leave its start, a stage must gain this many nats on all validation rows together. On a few
# rows, one of many overfitted states would otherwise win by luck.
EVIDENCE = 3.0

# --- The committee

CRITICS = 5
FOLD = 0.2
def default_critics(rows: int, columns: int) -> int:
    return CRITICS if rows**2 * columns < 1.2e8 and columns <= 100 else 1
TAUGHT_PACE = 0.7
GUIDE = False
CRITIC_PACE = 1.0
CRITICS_BUDGET = 0.85
CRITIC_EVIDENCE = 1.0
CRITIC_PATIENCE = 0.09
CRITIC_HURRY = 20.0
TAUGHT_PATIENCE = 0.07
TAUGHT_HURRY = 8.0
FAKES = 1
REAL = 0.25
MIX = 4
NEAR = 25
CRITIC_BATCH = 1.0
MUON = 1
GMUON = 1
NS = 3
MSCALE = 2.0
POOL_STEPS = 60
POOL_BATCHES = 16
GB = .5
TEMP = 1.0
PLAIN = 1.0
SPREAD = (.5, 3)
EPS = .15
AG = 1
AC = 0
CLIP = 0
GB1 = .9
G1 = 1
WD = GP = KL = 0
