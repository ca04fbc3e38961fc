"""The interface of a CDF family.

A flow's networks give each layer's parameters, and its columns call these methods with them. A new
family needs only a density and a CDF: the quantile, its gradient and sampling follow from those.
"""

from abc import ABC, abstractmethod
from typing import NoReturn

import torch
from torch import Tensor

from triflow import modes
from triflow.cdfs.functions import Noise, log_mass_between, logistic_log_density, logistic_noise
from triflow.cdfs.roots import find_brackets, find_roots

# If the log-odds rise by less than this across a range, the midpoint rule gives its probability
# more precisely than a difference of two CDFs does.
_NARROW_RISE = 0.01


class CDF(ABC):
    """A family of continuous distributions on the real line.

    A family implements ``size``, ``log_density`` and ``log_odds``; the other methods have
    defaults that it may replace with faster ones. It holds no tensors. Each method receives
    unconstrained ``parameters`` of shape ``(size, *batch)``, and every real value must be valid.
    The other argument has as many axes as ``batch`` and broadcasts with it.

    The CDF F is stated through its log-odds, log F - log(1 - F), which stay accurate in both
    tails. The flow adds a conditional location and scale, so a family needs to supply only shape.

    Examples:
        >>> class Logistic(CDF):
        ...     size = 1
        ...
        ...     def log_odds(self, y, parameters):
        ...         return y * parameters[0].exp()
        ...
        ...     def log_density(self, y, parameters):
        ...         return logistic_log_density(self.log_odds(y, parameters)) + parameters[0]
        >>> Logistic().quantile(torch.tensor([-3.0, 2.0]), torch.zeros(1, 1))
        tensor([-3.,  2.])
    """

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of parameters of one distribution."""

    @abstractmethod
    def log_density(self, y: Tensor, parameters: Tensor) -> Tensor:
        """Return the log of F'(y)."""

    @abstractmethod
    def log_odds(self, y: Tensor, parameters: Tensor) -> Tensor:
        """Return log F(y) - log(1 - F(y))."""

    def log_mass(self, low: Tensor, high: Tensor, width: Tensor, parameters: Tensor) -> Tensor:
        """Return log(F(high) - F(low)). ``width`` is high - low, which rounding may have lost."""
        below = self.log_odds(low, parameters)
        above = self.log_odds(high, parameters)
        is_narrow = above - below < _NARROW_RISE
        by_midpoint = self.log_density((low + high) / 2, parameters) + width.log()
        # A narrow range's lower end is replaced, so that the unused branch has a finite gradient.
        by_difference = log_mass_between(below.masked_fill(is_narrow, -torch.inf), above)
        return by_midpoint.where(is_narrow, by_difference)

    def start(self, quantiles: Tensor) -> Tensor:
        """Return parameters ``(size, d)`` to start training from.

        ``quantiles`` ``(m, d)`` belong to d standardised columns, at probabilities (i + 1/2) / m.
        """
        return quantiles.new_zeros(self.size, quantiles.shape[1])

    def solve(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        """Find the y ``(n,)`` with the given log-odds ``(n,)``, for parameters ``(size, n)``.

        It runs without gradients; ``quantile`` attaches them.
        """
        low, high = find_brackets(self._curve, (parameters,), log_odds)
        return find_roots(self._curve, (parameters,), log_odds, low, high, 0.5 * (low + high))

    def sample(self, parameters: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draw one value ``(*batch)`` from each distribution, without gradients."""
        return self.quantile(logistic_noise(parameters[0].shape, parameters, generator), parameters)

    def draw(self, parameters: Tensor, noise: Noise) -> Tensor:
        """Sample from noise that is already drawn.

        Families with a kernel override this, so that torch and the kernel give the same rows.
        This default uses only the noise's generator.
        """
        return self.sample(parameters, noise.generator)

    def quantile(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        """Invert ``log_odds``, with exact first and second derivatives."""
        shape = torch.broadcast_tensors(log_odds, parameters[0])[0].shape
        # Unlike ``no_grad``, detaching also stops forward-mode derivatives.
        targets = log_odds.detach().expand(shape).flatten()
        y = self.solve(targets, parameters.detach().expand(self.size, *shape).flatten(1)).view(
            shape
        )
        if not modes.needs_derivatives(log_odds, parameters):
            return y
        _, slope = self._curve(y, parameters.detach())
        # The slope can underflow in a valley between modes, and gradients must stay finite.
        slope = slope.clamp(min=torch.finfo(y.dtype).eps ** 2)
        # Each of these Newton steps leaves y alone, and makes one more derivative exact.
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
        """Return the log-odds and their slope, which is F' / (F (1 - F))."""
        log_odds = self.log_odds(y, parameters)
        log_slope = self.log_density(y, parameters) - logistic_log_density(log_odds)
        return log_odds, log_slope.exp()
