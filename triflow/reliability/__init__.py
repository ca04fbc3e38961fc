"""Environmental contours and small failure probabilities, worked out in normal scores.

A fitted flow maps independent normal scores to rows, which is the Rosenblatt transformation that
structural reliability starts from. ``contours`` maps a sphere through it, and ``failure`` samples
around the places that ``regions`` finds.
"""

from triflow.reliability.contours import contour
from triflow.reliability.failure import failure_probability

__all__ = ["contour", "failure_probability"]
