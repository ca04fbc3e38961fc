"""What each column of a frame is, and how its cells become numbers.

``guessing.infer_schema`` fits a ``schema.Schema``, which has one ``columns.Column`` for each
modelled column. A ``Column`` encodes each cell as one or more numbers, its *parts* (``parts.py``),
and decodes them again. ``contexts`` encodes the columns that are given and not modelled.
"""
