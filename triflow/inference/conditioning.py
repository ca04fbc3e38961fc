"""TRANSITIONAL."""

from triflow.inference.sampler import sobol_scores as sobol_scores
