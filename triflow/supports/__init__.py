"""The ranges that columns can have."""

from triflow.supports.ranges import Interval, Periodic, Positive, Real, Support

__all__ = ["Interval", "Periodic", "Positive", "Real", "Support"]
