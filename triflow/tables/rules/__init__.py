"""Rules among a table's columns, such as ``end >= start`` or ``total == fare + tip``.

Each kind of rule is a class in ``kinds/``. ``search.py`` reads a table through a ``Survey``, takes
the rules that the user has declared, and asks each kind to find more. ``relating.py`` then lets
each rule restrict the last of its parts in the flow's order. A fitted model holds only the result:
``applying/`` keeps it in each row, and ``solving/`` meets conditions on a total.
"""
