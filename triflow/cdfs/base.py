"""The interface of a CDF family."""

from abc import ABC, abstractmethod
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from triflow.cdfs.functions import Noise, logistic_log_density, logistic_noise
from triflow.cdfs.roots import find_brackets, find_roots


class CDF(ABC):
    """A family of continuous distributions on the real line.

    A family implements ``size``, ``log_density`` and ``log_odds``; the other methods have
    defaults that it may replace with faster ones. It holds no tensors. Each method receives
    unconstrained ``parameters`` of shape ``(size, *batch)``, and every real value must be valid.
    The other argument has as many axes as ``batch`` and broadcasts with it.

    The CDF F is stated through its log-odds, log F - log(1 - F), which stay accurate in both
    tails. The flow adds a conditional location and scale, so a family needs to supply only shape.
    """

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of parameters of one distribution."""

    @abstractmethod
    def log_density(self, y: Tensor, parameters: Tensor) -> Tensor:
        """The log of F'(y)."""

    @abstractmethod
    def log_odds(self, y: Tensor, parameters: Tensor) -> Tensor:
        """log F(y) - log(1 - F(y))."""

    def log_mass(self, low: Tensor, high: Tensor, width: Tensor, parameters: Tensor) -> Tensor:
        """log(F(high) - F(low)). ``width`` is their distance, which may be far below rounding."""
        below, above = self.log_odds(low, parameters), self.log_odds(high, parameters)
        narrow = above - below < 0.01
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b))
        rest = (-(below - above).masked_fill(narrow, -1).expm1()).log()
        middle = self.log_density((low + high) / 2, parameters) + width.log()
        return middle.where(narrow, logsigmoid(above) + logsigmoid(-below) + rest)

    def start(self, quantiles: Tensor) -> Tensor:
        """Parameters ``(size, d)`` to start training from.

        ``quantiles`` is ``(m, d)``: those of d standardised columns, at levels (i + 1/2) / m.
        """
        return quantiles.new_zeros(self.size, quantiles.shape[1])

    def solve(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        """The y ``(n,)`` with the given log-odds ``(n,)``, for parameters ``(size, n)``.

        It runs without gradients; ``quantile`` attaches them.
        """
        low, high = find_brackets(self._curve, (parameters,), log_odds)
        return find_roots(self._curve, (parameters,), log_odds, low, high, 0.5 * (low + high))

    def sample(self, parameters: Tensor, generator: torch.Generator | None) -> Tensor:
        """One exact draw from each distribution, without gradients."""
        return self.quantile(logistic_noise(parameters[0].shape, parameters, generator), parameters)

    def draw(self, parameters: Tensor, noise: Noise) -> Tensor:
        """The same from noise that is already drawn, in the families that the kernels know."""
        return self.sample(parameters, noise.generator)

    def quantile(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        """The inverse of ``log_odds``, with exact first and second derivatives."""
        shape = torch.broadcast_tensors(log_odds, parameters[0])[0].shape
        with torch.no_grad():
            columns = parameters.expand(self.size, *shape).flatten(1)
            y = self.solve(log_odds.expand(shape).flatten(), columns).view(shape)
        if not (torch.is_grad_enabled() and (log_odds.requires_grad or parameters.requires_grad)):
            return y
        with torch.no_grad():
            slope = self._curve(y, parameters)[1].clamp(min=torch.finfo(y.dtype).eps ** 2)
        # Newton steps of length zero: each leaves y alone and makes one more derivative exact.
        for _ in range(2):
            error = self.log_odds(y, parameters) - log_odds
            y = y - (error - error.detach()) / slope
        return y

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "flow.cdf is the family of the flow's layers. For one column's CDF, call "
            "flow.conditional(column).cdf(y); for all conditional CDFs, flow.rosenblatt(x)"
        )

    def _curve(self, y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        log_odds = self.log_odds(y, parameters)
        return log_odds, (self.log_density(y, parameters) - logistic_log_density(log_odds)).exp()
