"""Networks from the earlier columns of a row to the parameters of a layer."""

from triflow.conditioners.features import bound, describe, feature_count
from triflow.conditioners.networks import Architecture, StageNetworks

__all__ = ["Architecture", "StageNetworks", "bound", "describe", "feature_count"]
