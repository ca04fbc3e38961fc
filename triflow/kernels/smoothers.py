"""The recursion of a series' lags and moving means, which ``series/memory.py`` describes."""

import math

import numba
import numpy as np

from triflow.kernels.simd.running import keep_compiled


@numba.njit(nogil=True)
def advance(
    state: np.ndarray,
    ages: np.ndarray,
    smoothers: np.ndarray,
    courses: np.ndarray,
    values: np.ndarray,
    recalled: np.ndarray,
) -> None:
    """For each row in turn, recall its course's past, and then remember its values.

    Args:
        state: ``(slots, courses, channels)``. NaN means that a slot has seen nothing yet.
        ages: ``(courses,)``: the rows that each course has had.
        smoothers: ``(k, 3)``: each one's period, rate and delay.
        courses: ``(n,)``: each row's course.
        values: ``(n, channels)``, of which NaN is skipped. Without rows, nothing is remembered.
        recalled: Gets ``(n, k, channels)``. Without rows, nothing is recalled.
    """
    for row, course in enumerate(courses):
        age, first_slot = ages[course], 0
        for index in range(len(smoothers)):
            period, delay = int(smoothers[index, 0]), int(smoothers[index, 2])
            read, written = first_slot + (age - delay) % period, first_slot + age % period
            # Until a slot has had enough values for its rate, it holds their plain mean.
            rate = max(smoothers[index, 1], 1 / (age // period + 1))
            for channel in range(state.shape[2]):
                if len(recalled):
                    recalled[row, index, channel] = state[read, course, channel]
                if len(values) and not math.isnan(values[row, channel]):
                    old, new = state[written, course, channel], values[row, channel]
                    mean = new if math.isnan(old) else old + rate * (new - old)
                    state[written, course, channel] = mean
            first_slot += period
        if len(values):
            ages[course] += 1


keep_compiled(advance)
