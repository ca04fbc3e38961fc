"""The learned part of a flow: for each column, the law of its residual given the earlier ones."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from triflow import native
from triflow.cdfs import CDF, Bernstein, mixture
from triflow.cdfs.circular import Circular, LineOrCircle
from triflow.cdfs.functions import squash
from triflow.conditioners import Architecture, Jitter, Section, StageNetworks, Wiring
from triflow.conditioners.features import LIMIT

_LOG_SCALE_RANGE = (-7.0, 2.5)
LIMITS = native.Limits(LIMIT, *_LOG_SCALE_RANGE, *mixture.LOG_SCALE_RANGE, mixture.BASE_LOG_SCALE)


def log_scale_of(output: Tensor) -> Tensor:
    """A network's output as a log scale that can neither vanish nor explode."""
    return squash(output, *_LOG_SCALE_RANGE)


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

    def log_densities(self, residuals: Tensor) -> Tensor:
        """The same for training, with ``(values, stages, n)`` and first derivatives only."""
        if type(self.cdf) is not mixture.Mixture or not native.mixture_applies(self.parameters):
            return self.log_density(residuals)
        y = self._standardise(residuals)
        return native.mixture_log_density(y, self.parameters, LIMITS) - self.log_scale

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

    angular: Tensor | None

    def __init__(
        self, wiring: Wiring, cdf: CDF, architecture: Architecture, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.cdf, self.angles = cdf, wiring.angles
        outputs = LineOrCircle(cdf).size - 1 if self.angles else 2 + cdf.size
        sight = wiring.sight(architecture.frequencies)
        self.networks = StageNetworks(sight, outputs, architecture.hidden_features, generator)
        angular = wiring.angular()
        own = None if angular is None else angular[wiring.context :]
        self.register_buffer("angular", own, persistent=False)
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
        biases = self.networks.biases[-1][..., 0]
        biases[:, 2 : 2 + self.cdf.size] = self.cdf.start(quantiles).T
        if self.angular is not None:
            circle = Circular().start(quantiles).T.to(biases)
            biases[:, : Circular.size] = circle.where(self.angular, biases[:, : Circular.size])

    def forward(
        self, inputs: Tensor, section: Section | None = None, jitter: Jitter = None
    ) -> Conditionals:
        """The laws ``(layers, n)`` of all layers, or of a section's."""
        outputs = self.networks(inputs.to(self.dtype), section, jitter)
        if section and not any(section.start <= stage < section.stop for stage in self.angles):
            return self._conditionals(outputs, None)
        return self._conditionals(outputs, slice(*section[:2]) if section else slice(None))

    def forward_some(self, stages: Tensor, inputs: Tensor) -> Conditionals:
        """The laws ``(stages, n)`` of these layers."""
        return self._conditionals(self.networks.forward_some(stages, inputs), stages)

    def forward_one(self, stage: int, inputs: Tensor) -> Conditionals:
        """The laws ``(tiles, n)`` of one layer."""
        outputs = self.networks.forward_one(stage, inputs)
        return self._conditionals(outputs, stage if stage in self.angles else None)

    def _conditionals(self, outputs: Tensor, stages: int | slice | Tensor | None) -> Conditionals:
        """``stages`` is None if none of the outputs can be for an angle."""
        outputs = outputs.transpose(0, 1)
        spare = len(outputs) - 2 - self.cdf.size
        location, raw_scale, parameters, _ = outputs.split([1, 1, self.cdf.size, spare])
        if isinstance(self.cdf, Bernstein):  # a law on the cube has nowhere to move or stretch
            location, raw_scale = torch.zeros_like(location), torch.zeros_like(raw_scale)
            return Conditionals(self.cdf, location[0], raw_scale[0], parameters)
        location, log_scale = location.squeeze(0), log_scale_of(raw_scale.squeeze(0))
        if self.angular is None or stages is None:
            return Conditionals(self.cdf, location, log_scale, parameters)
        angular = self.angular[stages].expand_as(location)
        location, log_scale = location.masked_fill(angular, 0), log_scale.masked_fill(angular, 0)
        parameters = torch.cat([angular[None].to(outputs.dtype), outputs])
        return Conditionals(LineOrCircle(self.cdf), location, log_scale, parameters)
