"""Fit the flow's column type, with its margin, for each part of a table that the flow learns.

A *part* is a data frame's column as numbers; a time has several parts. ``column_types.py`` is the
way in. It asks ``grids.py`` which values are possible, ``precisions.py`` or ``seasons.py`` which of
them are preferred, and ``cutting.py`` for the margin's segments.

A person's repeats of one number count as one row here. The privacy threshold is always
``FEWEST_PERSONS``: it applies wherever a value of the data would be stored in the model. Thresholds
that only guard against chance have other names.
"""
