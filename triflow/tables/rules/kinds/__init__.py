"""The kinds of rule. Each is a class that finds, prints, checks and applies itself.

``rule.py`` has what they share. The kinds are in ``formula.py``, ``lookup.py``, ``near.py``,
``order.py`` and ``pairs.py``, and each builds only on those before it. ``copies.py`` finds parts
that need no rule, since they are carried along. The other modules hold the statistics of one kind.
"""
