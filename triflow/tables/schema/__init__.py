"""What each column of a frame is, and how its cells become numbers.

``guessing.infer_schema`` fits a ``schema.Schema``: one ``columns.Column`` for each column that is
modelled, which turns cells into ``parts`` and back. ``contexts`` does the same for a context.
"""
