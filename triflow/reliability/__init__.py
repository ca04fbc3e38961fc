"""Environmental contours and small failure probabilities, worked out in normal scores."""

from triflow.reliability.contours import contour
from triflow.reliability.failure import failure_probability

__all__ = ["contour", "failure_probability"]
