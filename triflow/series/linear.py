"""The linear forecast of a series' numbers, which the shared layer then corrects.

Each number is predicted from its own smoothers, from the latest values of all channels, and from
the errors of the earlier numbers at the same time. The inputs are differences, so a forecast moves
with the series, also to levels that training never saw. It starts from the best plain rule, such as
"no change", and keeps only the inputs that clearly add to that. Along a path, the chance weights
of needless inputs would add up.
"""

from typing import NamedTuple

import numpy as np

from triflow.series.lags import LAST, LEVEL, SECOND_LAST

# An input must lower the squared errors by about this multiple of their variance, as with the BIC.
_PENALTY = 12.0
_ROUNDS = 40
# A row counts less beyond so many typical sizes, so that an absurd value moves nothing.
_OUTLYING = 8.0
_MOST_ROWS = 50_000


class Linear(NamedTuple):
    """The weights for d numbers among c channels, which have k smoothers.

    Attributes:
        past: ``(k + 2, d)``: on the result of ``past_inputs``.
        others: ``(3 c, d)``: on the result of ``shared_inputs``.
        errors: ``(d, d)``: row i has those on the error of number i. Only later numbers have any.
        means: ``(d,)``: the numbers' means.
    """

    past: np.ndarray
    others: np.ndarray
    errors: np.ndarray
    means: np.ndarray

    @classmethod
    def fitted(
        cls,
        recalled: np.ndarray,
        present: np.ndarray,
        means: np.ndarray,
        sizes: np.ndarray,
    ) -> "Linear":
        """Fit the weights to n rows.

        Args:
            recalled: The smoothers ``(n, k, c)``. The numbers are the first channels.
            present: The rows' channels ``(n, c)``. NaN is a hole.
            means: The numbers' means ``(d,)``.
            sizes: ``(n, d)``: about how large each change is. Rows are weighted by its inverse.
        """
        chosen = np.random.default_rng(0).permutation(len(present))[:_MOST_ROWS]
        recalled, present, sizes = recalled[chosen], present[chosen], sizes[chosen]
        count = len(means)
        past, shared = past_inputs(recalled, means), shared_inputs(recalled, present, count)
        targets = present[:, :count] - recalled[:, LEVEL, :count]
        errors = np.zeros_like(targets)
        weights = [np.zeros((a.shape[1], count)) for a in (past, shared, errors)]
        for column, target in enumerate(targets.T):
            groups = past[..., column], shared, errors[:, :column]
            inputs, seen = np.hstack(groups), ~np.isnan(target)
            size = sizes[seen, column]
            scaled = inputs[seen] / size[:, None], target[seen] / size
            found = _sparse_weights(*scaled, past.shape[1])
            errors[seen, column] = target[seen] - inputs[seen] @ found
            pieces = np.split(found, np.cumsum([group.shape[1] for group in groups[:-1]]))
            for matrix, piece in zip(weights, pieces, strict=True):
                matrix[: len(piece), column] = piece
        return cls._make([*weights, means])

    def forecast(self, recalled: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Give the numbers' forecasts ``(n, d)`` before any of them is known at this time."""
        count = len(self.means)
        from_past = np.einsum("nkd,kd->nd", past_inputs(recalled, self.means), self.past)
        from_others = shared_inputs(recalled, present, count) @ self.others
        return recalled[:, LEVEL, :count] + from_past + from_others

    def errors_of(self, recalled: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Give the errors ``(n, d)`` in known rows. That of a hole is NaN."""
        errors = present[:, : len(self.means)] - self.forecast(recalled, present)
        for column in range(1, len(self.means)):
            errors[:, column] -= np.nan_to_num(errors[:, :column]) @ self.errors[:column, column]
        return errors


def past_inputs(recalled: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Give ``(n, k + 2, d)``: each number's smoothers and its mean, less its level, and a 1."""
    numbers = recalled[..., : len(means)]
    level = numbers[:, LEVEL, None]
    return np.concatenate([numbers - level, means - level, np.ones_like(level)], 1)


def shared_inputs(recalled: np.ndarray, present: np.ndarray, numbers: int) -> np.ndarray:
    """Give ``(n, 3 c)``: each channel's last two values and its present one, less its level.

    The present values of the numbers themselves are not known yet, and count as 0.
    """
    level = recalled[:, LEVEL]
    now = np.nan_to_num(present - level)
    now[:, :numbers] = 0
    return np.hstack([recalled[:, LAST] - level, recalled[:, SECOND_LAST] - level, now])


def _sparse_weights(inputs: np.ndarray, target: np.ndarray, past: int) -> np.ndarray:
    """Give the weights of inputs ``(n, m)``, of which the first are ``past_inputs``.

    It is the adaptive ridge of Frommlet and Nuel (2016), which tends to a penalty on their count.
    """
    # The plain rules predict one smoother, or the mean.
    misses = abs(inputs[:, : past - 1] - target[:, None]).mean(0)
    start = np.eye(inputs.shape[1])[misses.argmin()]
    table = np.c_[inputs, target - inputs @ start]
    typical = np.maximum(abs(table).mean(0), 1e-300)
    table = table / typical
    # An indicator of a rare event is always far out, so a row is judged by its own past alone.
    farthest = np.maximum(abs(table[:, : past - 2]).max(1), abs(table[:, -1]))
    table /= np.maximum(farthest / _OUTLYING, 1)[:, None]

    products = table.T @ table
    gram, moments, total = products[:-1, :-1], products[:-1, -1], products[-1, -1]
    sizes = np.ones(len(gram))  # They are the prior's standard deviations.
    variance = total / len(table)
    for _ in range(_ROUNDS):
        penalty = (_PENALTY / 4 * variance + 1e-9) * np.eye(len(gram))
        weights = sizes * np.linalg.solve(sizes[:, None] * gram * sizes + penalty, sizes * moments)
        sizes = abs(weights)
        variance = abs(total - 2 * weights @ moments + weights @ gram @ weights) / len(table)
    return start + weights * typical[-1] / typical[:-1]
