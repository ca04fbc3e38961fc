"""Whose each row is, and what must not be learned of them.

``people.find_people`` is the way in. It takes the columns that identify people from ``keys`` (with
``identifiers``, ``names`` and ``headings``), and the persons without a key from ``keyless`` (with
``combinations``). The later rooms count with its ``persons.Persons``. ``pools`` protects rare
categories, and ``made_up`` invents values for the columns that were left out.
"""
