"""The ranges that columns can have."""

from triflow.supports.ranges import Interval, Positive, Real, Support

__all__ = ["Interval", "Positive", "Real", "Support"]
