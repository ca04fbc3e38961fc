"""TRANSITIONAL: import from ``triflow.conditioners.dependence``."""

from triflow.conditioners.dependence import Dependence, is_auto  # noqa: F401
