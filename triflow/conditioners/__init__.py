"""Networks from the earlier columns of a row to the parameters of a layer."""

from triflow.conditioners.features import RESIDUAL_FEATURE, bound, describe, feature_count
from triflow.conditioners.networks import Architecture, Jitter, StageNetworks
from triflow.conditioners.wiring import Section, Sight, Wiring
