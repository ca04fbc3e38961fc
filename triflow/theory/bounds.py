"""The constants and bounds of Asatryan et al., as logarithms because d! K^d soon overflows.

``bound`` is the paper's K, and ``features`` its d. The constant ``gamma`` cannot be computed from
the paper, so the bounds on the sampling error give a rate and not a usable certificate.
"""

import math

import numpy as np

from triflow import checks


def log_density_bounds(bound: float, features: int) -> tuple[float, float]:
    """Return the logs of 1 / (d! K^d) and K, which bound a generator's density (equation 3.6).

    Examples:
        >>> np.exp(log_density_bounds(2, features=2)).round(3).tolist()
        [0.125, 2.0]
    """
    log_bound = math.log(checks.check_between(bound, "bound", 1, math.inf))
    features = checks.check_count(features, "features", minimum=1)
    return -math.lgamma(features + 1) - features * log_bound, log_bound


def log_discriminator_bounds(bound: float, features: int) -> tuple[float, float]:
    """Return the logs of B1 = 1 / (1 + d! K^(d+1)) and B2 = 1 - B1, which bound D (Lemma 3.12).

    Examples:
        >>> np.exp(log_discriminator_bounds(2, features=1)).round(3).tolist()
        [0.2, 0.8]
    """
    low, high = log_density_bounds(bound, features)
    return -float(np.logaddexp(0, high - low)), -float(np.logaddexp(0, low - high))


def growing_bound(rows: int, beta: float) -> float:
    """Return K = (log n)^beta, which in the end admits any smooth positive density (Theorem 5.4).

    Examples:
        >>> round(growing_bound(1000, beta=1), 2)
        6.91
    """
    rows = checks.check_count(rows, "rows", minimum=3)  # From 3 rows on, K exceeds 1.
    beta = checks.check_between(beta, "beta", 0, math.inf)
    return math.log(rows) ** beta


def is_smooth_enough(features: int, k: int, alpha: float) -> bool:
    """Tell whether k > 1 - alpha + d/2, which the bounds on the sampling error need.

    Examples:
        >>> is_smooth_enough(features=3, k=2, alpha=1)
        True
    """
    checks.check_smoothness(k, alpha)
    features = checks.check_count(features, "features", minimum=1)
    return k > 1 - alpha + features / 2


def log_expected_sampling_error(
    rows: int, bound: float, features: int, *, k: int, alpha: float, gamma: float
) -> float:
    """Bound the mean sampling error by gamma K^(4(d+1)) / sqrt(n), in logs (Proposition 5.2).

    The sampling error is the largest gap between the empirical and the true loss. Twice that bounds
    the Jensen-Shannon divergence of an exact minimiser (equation 5.5).

    Examples:
        >>> round(log_expected_sampling_error(10**6, 1.1, 1, k=1, alpha=1, gamma=1), 2)
        -6.15
    """
    if not is_smooth_enough(features, k, alpha):
        raise ValueError(
            f"the bound needs k > 1 - alpha + d/2, which fails for k={k}, alpha={alpha} and "
            f"d={features}"
        )
    log_gamma = math.log(checks.check_between(gamma, "gamma", 0, math.inf))
    log_rows = math.log(checks.check_count(rows, "rows", minimum=1))
    _, log_bound = log_density_bounds(bound, features)
    return log_gamma + 4 * (features + 1) * log_bound - log_rows / 2


def log_sampling_error_tail(
    rows: int, bound: float, features: int, *, k: int, alpha: float, gamma: float, delta: float
) -> tuple[float, float]:
    """Return the logs of a sampling error, and of a bound on the probability of reaching it.

    This is Theorem 5.3, and that error is 2 gamma K^(4(d+1)) n^(delta - 1/2).

    Examples:
        >>> tail = log_sampling_error_tail(10**6, 1.1, 1, k=1, alpha=1, gamma=1, delta=0.1)
        >>> np.exp(tail).round(3).tolist()
        [0.017, 0.0]
    """
    log_mean = log_expected_sampling_error(rows, bound, features, k=k, alpha=alpha, gamma=gamma)
    delta = checks.check_between(delta, "delta", 0, math.inf)
    log_rows = math.log(rows)
    log_excess = log_mean + delta * log_rows
    log_least_discriminator, _ = log_discriminator_bounds(bound, features)
    log_range = math.log(-log_least_discriminator)
    with np.errstate(over="ignore"):
        log_probability = -float(np.exp(log_rows + 2 * (log_excess - log_range)))
    return math.log(2) + log_excess, log_probability
