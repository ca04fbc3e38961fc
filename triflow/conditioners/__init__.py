"""The networks that turn a context and earlier columns into a layer's parameters."""

from triflow.conditioners.features import Features, bound, describe, waves
from triflow.conditioners.networks import Architecture, Jitter, StageNetworks, count_weights
from triflow.conditioners.wiring import Section, Wiring
