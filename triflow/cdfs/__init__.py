"""Families of one-dimensional distributions, from which the layers of a flow are made.

``CDF`` is the interface. ``Mixture`` is the default, ``Spline`` has a closed-form inverse,
``Bernstein`` serves the unit cube, and ``circular`` the periodic columns. The other modules hold
the numerics that these share with the rest of the package.
"""

from triflow.cdfs.base import CDF
from triflow.cdfs.bernstein import Bernstein
from triflow.cdfs.mixture import Mixture
from triflow.cdfs.spline import Spline

__all__ = ["CDF", "Bernstein", "Mixture", "Spline"]
