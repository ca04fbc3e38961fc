"""Compare a table model with real rows, on one HTML page.

``page.py`` puts the page together for the ``report`` command. It takes the tests from ``diagnose``,
the broken rules from ``audit.py``, the copied persons from ``reproductions.py``, and the pictures
from ``plots.py``. Nothing else in the package imports these, since matplotlib is slow to import.
"""
