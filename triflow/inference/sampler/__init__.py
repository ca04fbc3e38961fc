"""The sampler: it draws normal noise in proportion to a weight, and estimates the mean weight.

A row of a flow is a function of normal noise, so conditioning, small failure probabilities and
fitting a log density all come down to this one task. The sampler knows nothing of flows.

``draw_noise`` is the entry for a batch of conditions. It tries ``importance`` sampling, which is
cheap, and then ``tempering``, which copes with harder weights. Both build on ``weights``.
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
