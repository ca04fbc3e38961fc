"""Read and write files of rows. Nothing here knows of models or of fitted columns.

``triflow.tables.reading`` passes a file once through these steps:

1. ``sources``: bytes become a grid of text cells, by way of ``delimited`` or ``workbooks``.
2. ``shape``: the header is found, and the rows below it are checked to be one table of records.
3. ``conversion``: each column gets its type, from ``numerals`` and ``limits``, ``dates`` or
   ``durations``. Then ``text`` refuses a stray word among numbers or dates, and ``totals`` a row
   that sums up others.

``options`` and ``cells`` define the values that pass between the steps. ``writing`` writes files.
"""
