"""Turn a caller's frames and mappings into evidence, and the answers back into frames.

The questions themselves are in ``inference/``. ``methods`` has a table model's public methods.
``frames``, ``given`` and ``ranges`` build evidence on the table's *parts*: the numbers that encode
its columns, such as a time's week, day and clock. ``conditions`` translates that into evidence on
the flow. ``laws`` and ``time_laws`` give a column's law in the column's own terms.
"""
