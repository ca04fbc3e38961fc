"""The sampler: it draws normal noise in proportion to a weight, and estimates the mean weight.

A row of a flow is a function of normal noise, so conditioning, small failure probabilities and
fitting a log density all come down to this one task. The sampler knows nothing of flows.

It solves a batch of independent problems at once. Each is called a *condition*, and has its own
weight function, such as that of one row's known cells. ``draw_noise`` is the entry. It tries
``importance`` sampling, which is cheap, and then ``tempering``, which copes with harder weights.
"""

from triflow.inference.sampler.attempts import (
    DISTINCT,
    FOR_STATISTICS,
    LENIENT,
    QUICK,
    ROUGH,
    ConditioningError,
    Effort,
    draw_noise,
)
from triflow.inference.sampler.sobol import sobol_scores
from triflow.inference.sampler.weights import Sample, Weigh, Weights

__all__ = [
    "DISTINCT",
    "FOR_STATISTICS",
    "LENIENT",
    "QUICK",
    "ROUGH",
    "ConditioningError",
    "Effort",
    "Sample",
    "Weigh",
    "Weights",
    "draw_noise",
    "sobol_scores",
]
