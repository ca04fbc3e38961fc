"""Rules among a table's columns, such as ``end >= start`` or ``total == fare + tip``.

Each kind of rule is a class in ``kinds/``. ``search.py`` reads a table through a ``Survey``, takes
the rules that the user has declared, and asks each kind to find more. Rules are written in columns,
but the flow models *parts*: a number or a category is one part, and a time has several. In
``relating.py`` each rule restricts whichever of its parts comes last in the flow. A fitted model
holds only those restrictions: ``applying/`` enforces them in each row, and ``solving/`` samples
rows whose total is given.
"""
