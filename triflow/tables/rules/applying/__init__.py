"""Rules as they act on a flow's columns.

The flow knows no rule. A column with rules is ``Ruled``: a wrapper that restricts a mixed column in
each row, by its ``Relations`` to the earlier columns. ``Timed`` is the wrapper that gives later
layers sines and cosines of a time as features. ``saved.py`` reads both from a model file.
"""
