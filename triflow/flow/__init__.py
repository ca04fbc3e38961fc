"""The triangular flow.

Read ``module.py`` first, for what users call. ``coordinates.py`` is the fixed half of a flow, and
``layers.py`` the trained half. ``scoring.py`` runs both on complete rows. ``sweep.py`` builds rows
column by column, in torch (``stepping.py``) or in the kernels (``fused.py``). Nothing here
knows what type a column has: it uses only the protocol in ``columns/protocol.py``.
"""

from triflow.flow.cycle import Cycle
from triflow.flow.module import TriangularFlow
from triflow.inference.conditional import Conditional
from triflow.inference.sampler import ConditioningError

__all__ = ["Conditional", "ConditioningError", "Cycle", "TriangularFlow"]
