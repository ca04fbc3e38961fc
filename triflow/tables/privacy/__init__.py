"""Which person each row is about, and what a model must not learn of that person.

``people.find_people`` is the entry point. ``keys`` finds the columns that identify people (with
``identifiers``, ``names`` and ``headings``), and ``keyless`` finds one person's rows where no such
column links them (with ``combinations``). The schema, the rules and the margins then count persons
instead of rows, with ``persons.Persons``. ``pools`` protects rare categories, and ``made_up``
invents values for the columns that were left out.
"""
