"""TRANSITIONAL: import from ``tables.io.text`` and ``tables.privacy.persons``."""

from triflow.tables.io.text import *  # noqa: F403
from triflow.tables.privacy.persons import FEWEST_PERSONS as FEWEST_PERSONS
