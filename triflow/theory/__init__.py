"""The framework of Asatryan et al. (2021): its constants, its norm, and laws to try it on.

Training needs none of it. It lets a user check the paper's results: ``bounds`` has its formulas,
``holder`` its norm, ``smoothing`` its noise, and ``laws`` densities whose truth is known.
"""

from triflow.theory.bounds import (
    growing_bound,
    is_smooth_enough,
    log_density_bounds,
    log_discriminator_bounds,
    log_expected_sampling_error,
    log_sampling_error_tail,
)
from triflow.theory.holder import HolderPenalty, holder_norm
from triflow.theory.laws import Kink, Logistic, ReferenceLaw, TwoModes, Waves
from triflow.theory.smoothing import add_wrapped_noise, log_wrapped_density_floor

__all__ = [
    "HolderPenalty",
    "Kink",
    "Logistic",
    "ReferenceLaw",
    "TwoModes",
    "Waves",
    "add_wrapped_noise",
    "growing_bound",
    "holder_norm",
    "is_smooth_enough",
    "log_density_bounds",
    "log_discriminator_bounds",
    "log_expected_sampling_error",
    "log_sampling_error_tail",
    "log_wrapped_density_floor",
]
