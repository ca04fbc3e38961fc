"""Fit the flow's column type, with its margin, for each part of a table that the flow learns.

``column_types.py`` is the way in. It asks ``grids.py`` which values are possible, ``precisions.py``
or ``seasons.py`` which of them are preferred, and ``cutting.py`` for the margin's segments.

Counts here are of persons. A threshold that protects them is always ``FEWEST_PERSONS``: it applies
wherever a value of the data would be stored. Thresholds that only guard against chance have names
of their own.
"""
