"""The constants and bounds of Asatryan et al., as logarithms because d! K^d soon overflows.

``bound`` is the paper's K, and ``features`` its d. The constant ``gamma`` cannot be computed from
the paper, so the bounds on the sampling error give a rate and not a usable certificate.
"""

import math

import numpy as np

from triflow import checks


def log_density_bounds(bound: float, features: int) -> tuple[float, float]:
    """The logs of 1 / (d! K^d) and K, between which a generator's density lies (equation 3.6)."""
    log_bound = math.log(checks.check_between(bound, "bound", 1, math.inf))
    features = checks.check_count(features, "features", minimum=1)
    return -math.lgamma(features + 1) - features * log_bound, log_bound


def log_discriminator_bounds(bound: float, features: int) -> tuple[float, float]:
    """The logs of B1 = 1 / (1 + d! K^(d+1)) and B2 = 1 - B1, between which D lies (Lemma 3.12)."""
    low, high = log_density_bounds(bound, features)
    return -float(np.logaddexp(0, high - low)), -float(np.logaddexp(0, low - high))


def growing_bound(rows: int, beta: float) -> float:
    """K = (log n)^beta, which in the end admits any smooth positive density (Theorem 5.4)."""
    rows = checks.check_count(rows, "rows", minimum=3)  # from here on K > 1
    return math.pow(math.log(rows), checks.check_between(beta, "beta", 0, math.inf))


def is_smooth_enough(features: int, k: int, alpha: float) -> bool:
    """Whether k > 1 - alpha + d/2, which the bounds on the sampling error need."""
    checks.check_smoothness(k, alpha)
    return k > 1 - alpha + checks.check_count(features, "features", minimum=1) / 2


def log_expected_sampling_error(
    rows: int, bound: float, features: int, *, k: int, alpha: float, gamma: float
) -> float:
    """The log of gamma K^(4(d+1)) / sqrt(n), a bound on the mean sampling error (Proposition 5.2).

    The sampling error is the largest gap between the empirical and the true loss. Twice that bounds
    the Jensen-Shannon divergence of an exact minimiser (equation 5.5).
    """
    if not is_smooth_enough(features, k, alpha):
        raise ValueError(
            f"the bound needs k > 1 - alpha + d/2, which fails for k={k}, alpha={alpha} and "
            f"d={features}"
        )
    log_gamma = math.log(checks.check_between(gamma, "gamma", 0, math.inf))
    log_rows = math.log(checks.check_count(rows, "rows", minimum=1))
    return log_gamma + 4 * (features + 1) * log_density_bounds(bound, features)[1] - log_rows / 2


def log_sampling_error_tail(
    rows: int, bound: float, features: int, *, k: int, alpha: float, gamma: float, delta: float
) -> tuple[float, float]:
    """Theorem 5.3, as the logs of a threshold and of a bound on the probability of reaching it.

    The threshold is 2 gamma K^(4(d+1)) n^(delta - 1/2).
    """
    log_mean = log_expected_sampling_error(rows, bound, features, k=k, alpha=alpha, gamma=gamma)
    log_excess = log_mean + checks.check_between(delta, "delta", 0, math.inf) * math.log(rows)
    log_range = math.log(-log_discriminator_bounds(bound, features)[0])
    with np.errstate(over="ignore"):
        log_probability = -float(np.exp(math.log(rows) + 2 * (log_excess - log_range)))
    return math.log(2) + log_excess, log_probability
