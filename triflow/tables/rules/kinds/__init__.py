"""The kinds of rule. Each is a class that finds, prints, checks and applies itself.

``rule.py`` has what they share. The kinds are in ``formula.py``, ``lookup.py``, ``near.py``,
``order.py`` and ``pairs.py``, and each builds only on those before it. ``copies.py`` finds
constants and copies, which need no rule. The other modules hold the statistics behind the kinds.
"""
