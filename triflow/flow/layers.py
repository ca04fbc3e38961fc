"""The learned part of a flow: for each column, the law of its residual given the earlier ones."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from triflow.cdfs import CDF, Bernstein
from triflow.cdfs.functions import squash
from triflow.conditioners import Architecture, Section, StageNetworks, Wiring


@dataclass(frozen=True)
class Conditionals:
    """A batch of one-dimensional laws: ``location + exp(log_scale) * y``, with y from ``cdf``."""

    cdf: CDF
    location: Tensor
    log_scale: Tensor
    parameters: Tensor

    def log_density(self, residual: Tensor) -> Tensor:
        """``residual`` may have extra leading axes."""
        extra = (None,) * (residual.ndim - self.location.ndim)
        parameters = self.parameters[(slice(None), *extra)]
        return self.cdf.log_density(self._standardise(residual), parameters) - self.log_scale

    def log_odds(self, residual: Tensor) -> Tensor:
        return self.cdf.log_odds(self._standardise(residual), self.parameters)

    def quantile(self, log_odds: Tensor) -> Tensor:
        return self._restore(self.cdf.quantile(log_odds.to(self.location.dtype), self.parameters))

    @torch.no_grad()
    def sample(self, generator: torch.Generator | None) -> Tensor:
        return self._restore(self.cdf.sample(self.parameters, generator))

    def _standardise(self, residual: Tensor) -> Tensor:
        return (residual.to(self.location.dtype) - self.location) * (-self.log_scale).exp()

    def _restore(self, y: Tensor) -> Tensor:
        return torch.addcmul(self.location, self.log_scale.exp(), y)


class Layers(nn.Module):
    """Conditional-CDF layers. Index s of every parameter and buffer belongs to layer s alone."""

    def __init__(
        self, wiring: Wiring, cdf: CDF, architecture: Architecture, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.cdf = cdf
        self.networks = StageNetworks(wiring, 2 + cdf.size, architecture, generator)
        levels = (torch.arange(256) + 0.5) / 256
        self.start_from(torch.special.ndtri(levels)[:, None].expand(-1, wiring.stages))

    @property
    def dtype(self) -> torch.dtype:
        return self.networks.biases[0].dtype

    @property
    def is_untrained(self) -> bool:
        return not self.networks.weights[-1].any()

    @torch.no_grad()
    def start_from(self, quantiles: Tensor) -> None:
        """Start each layer near the law with these quantiles ``(m, d)``."""
        self.networks.biases[-1][:, 2:, 0] = self.cdf.start(quantiles).T

    def forward(self, inputs: Tensor, section: Section | None = None) -> Conditionals:
        """The laws ``(layers, n)`` of all layers, or of a section's."""
        return self._conditionals(self.networks(inputs.to(self.dtype), section))

    def forward_some(self, stages: Tensor, inputs: Tensor) -> Conditionals:
        """The laws ``(stages, n)`` of these layers."""
        return self._conditionals(self.networks.forward_some(stages, inputs))

    def forward_one(self, stage: int, inputs: Tensor) -> Conditionals:
        """The laws ``(tiles, n)`` of one layer."""
        return self._conditionals(self.networks.forward_one(stage, inputs))

    def _conditionals(self, outputs: Tensor) -> Conditionals:
        location, raw_scale, parameters = outputs.transpose(0, 1).split([1, 1, self.cdf.size])
        if isinstance(self.cdf, Bernstein):  # a law on the cube has nowhere to move or stretch
            location, raw_scale = torch.zeros_like(location), torch.zeros_like(raw_scale)
            return Conditionals(self.cdf, location[0], raw_scale[0], parameters)
        log_scale = squash(raw_scale.squeeze(0), -7.0, 2.5)
        return Conditionals(self.cdf, location.squeeze(0), log_scale, parameters)
