"""Adam, with the clipping, the step size and the prior of each stage kept to that stage."""

import torch
from torch import Tensor

from triflow.flow.layers import Layers
from triflow.training.stages import bind_to_matrix, from_matrix, select_stages, to_matrix

_BETAS = (0.9, 0.99)
_LARGEST_GRADIENT = 2.0
# The precisions of a normal prior on the weights that read the features, and on all later ones.
_FIRST_PRECISION = 12.0
_LATER_PRECISION = 2.0


class Learner:
    """A set of layers with its optimiser.

    ``prior_strength`` weighs the prior against a loss that is a mean over rows: one over the row
    count for layers that learn from likelihood, and zero for a generator in the game.
    """

    def __init__(self, layers: Layers, prior_strength: float) -> None:
        self.layers = layers
        self.values = bind_to_matrix(layers)
        self.moments = self.values.new_zeros(2, *self.values.shape)
        self.steps = 0
        self.prior = self._precisions() * prior_strength if prior_strength else None

    @torch.no_grad()
    def step(self, rates: Tensor) -> None:
        """Use up the layers' gradients, with a learning rate ``(stages, 1)``."""
        gradient = to_matrix([p.grad for p in self.layers.parameters() if p.grad is not None])
        self.layers.zero_grad()
        norm = gradient.norm(dim=1, keepdim=True)
        # A stage whose gradient is not finite sits this batch out.
        gradient.mul_((_LARGEST_GRADIENT / norm).clamp_(max=1)).nan_to_num_(0.0)
        if self.prior is not None:
            gradient.addcmul_(self.values, self.prior)
        self.steps += 1
        mean, square = self.moments
        mean.lerp_(gradient, 1 - _BETAS[0])
        square.lerp_(gradient.square_(), 1 - _BETAS[1])
        correction = (1 - _BETAS[1] ** self.steps) ** 0.5 / (1 - _BETAS[0] ** self.steps)
        direction = torch.add(square, 1e-16, out=gradient).rsqrt_().mul_(mean)
        self.values.addcmul_(direction, rates, value=-correction)

    @torch.no_grad()
    def flush_tiny_values(self) -> None:
        """The prior drives unused weights towards subnormal numbers, which CPUs are slow at."""
        for tensor in (self.values, self.moments):
            tensor.copy_(torch.nn.functional.hardshrink(tensor, 1e-20))

    def keep(self, stages: Tensor) -> None:
        """Drop all other stages."""
        self.layers = select_stages(self.layers, stages)
        self.values = bind_to_matrix(self.layers)
        self.moments = self.moments[:, stages]

    def _precisions(self) -> Tensor:
        row = torch.zeros_like(self.values[:1])
        first, *later = self.layers.networks.weights
        for parameter, view in from_matrix(row, self.layers):
            if parameter is first:
                view.fill_(_FIRST_PRECISION)
            elif any(parameter is weight for weight in later):
                view.fill_(_LATER_PRECISION)
        return row
