"""Families of one-dimensional distributions, from which the layers of a flow are made."""

from triflow.cdfs.base import CDF
from triflow.cdfs.bernstein import Bernstein
from triflow.cdfs.mixture import Mixture
from triflow.cdfs.spline import Spline

__all__ = ["CDF", "Bernstein", "Mixture", "Spline"]
