"""The law of one column, given evidence on any others.

``law`` has the object that a caller gets. For each row it asks one of the four ``methods``, which
``choice`` picks. One of the methods uses ``quadrature``.
"""

from triflow.inference.conditional.law import Conditional

__all__ = ["Conditional"]
