"""Series and panels: one layer for all times, which sees a summary of the earlier ones.

A *course* is the rows of one series or person, in time order (``courses``, ``clock``). A ``Memory``
summarises a course by lags and moving means, which ``lags`` chooses. A long series' *numbers* are
modelled relative to a linear forecast (``numbers``, ``linear``). All other columns, and all of a
panel's, are a table with that summary as its context (``cells``). ``paths`` draws from both, and
``outlook`` keeps far forecasts on track. ``fitting`` makes the pieces, and ``model`` joins them.
"""

from triflow.series.api import fit_series
from triflow.series.model import SeriesModel

__all__ = ["SeriesModel", "fit_series"]
