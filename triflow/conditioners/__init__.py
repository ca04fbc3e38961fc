"""The networks that turn a context and earlier columns into the parameters of a layer's law.

``features.py`` says what a network sees of one column, ``wiring.py`` which columns it sees, and
``networks.py`` runs the networks. ``ordering.py`` orders the columns of a graph, and
``dependence.py`` finds such a graph from data. ``flow/`` builds on them all.
"""

from triflow.conditioners.features import Features, bound, describe, waves
from triflow.conditioners.networks import Architecture, StageNetworks, count_weights
from triflow.conditioners.wiring import Section, Wiring
