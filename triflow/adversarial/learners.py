"""How the players of a game learn: Adam with orthogonalised steps, a prior and a moving average.

A ``Learner`` holds the layers of several stages. Their weights form one matrix with a row for each
stage, so one operation updates them all, and yet each has its own clipping, learning rate and
prior. ``games.py`` calls ``step``, and ``kernels/optimiser.py``, in this package, is its twin.
"""

import copy

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import hardshrink

from triflow.flow.layers import Layers

# Adam has a short memory of the gradients' sizes, since runs are short.
BETAS = (0.9, 0.99)
# Each stage's gradient is clipped to this norm, which limits the harm of an outlier in a batch.
LARGEST_GRADIENT = 2.0
# The moving average covers the latest eighth of the steps, and at most about 100 of them.
AVERAGING_SPEED = 8
SLOWEST_AVERAGING = 0.01
# A step moves a layer's outputs in proportion to its width, so wider networks take shorter ones
# (Yang et al. 2022).
WIDTH_AT_FULL_RATE = 32

# These are the precisions of the normal prior on a network's first weight matrix and on its later
# ones. The first decides how rough a law can be in its inputs, so it has the tighter prior.
FIRST_PRECISION = 2.0
LATER_PRECISION = 0.1
# A group lasso on all weights of one input switches off the inputs that are not needed.
LASSO = 0.25
# This keeps the lasso's pull finite at zero.
LASSO_SMOOTHING = 0.02
# An input's weights learn at half the rate if the guide's weights on that input have this norm.
HALF_RATE_NORM = 0.2

# These are the rounds of the Newton-Schulz iteration, and the coefficients of its odd polynomial.
SCHULZ_ROUNDS = 3
SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# The squares of tiny steps underflow, and a norm that is too small makes Newton-Schulz diverge.
LEAST_STEP_NORM = 1e-12
# Smaller numbers are set to zero before they become subnormal, which CPUs are slow at.
_NEGLIGIBLE = 1e-18
# These are added to divisors that can be zero.
ADAM_EPSILON = 1e-16
NORM_EPSILON = 1e-20


class Average:
    """Layers whose weights form one matrix. These are what is played against, validated and kept.

    In a ``Learner`` they are the moving average of the weights that train. On its own, this class
    holds layers that do not train.

    Attributes:
        averaged: The layers.
        average: Their weights ``(stages, weights)``, of which the layers' parameters are views.
    """

    state_attributes: tuple[str, ...] = ("average",)

    def __init__(self, layers: Layers) -> None:
        self.averaged = layers
        self.average = _bind_to_matrix(layers)

    def keep(self, stages: Tensor) -> None:
        """Drop the stages that this mask leaves out."""
        self.averaged = self.averaged.select(stages)
        self.average = _bind_to_matrix(self.averaged)


class Learner(Average):
    """Layers with their optimiser, and the moving average of their weights in ``averaged``.

    Args:
        layers: The layers to train, in place.
        rows: The number of real rows, against which the prior is weighed. None means no prior, so
            that the layers move only along their gradients.
        orthogonal_length: The length of the orthogonalised steps, relative to Adam's. None leaves
            Adam's steps as they are.
        rate_factor: A factor on the learning rate.
        guide: A learner of the same stages that has a prior. On inputs that its lasso has switched
            off, this learner's weights move slowly, or they would fill with noise.

    Attributes:
        values: The weights ``(stages, weights)`` that learn.
        moments: Adam's means of the gradients and of their squares, ``(2, stages, weights)``.
        lassos: The strength of the lasso on each input, ``(stages, 1, inputs)``.
        steps: The count of steps taken. It is a tensor, as a CUDA graph would freeze a Python int.
    """

    state_attributes = ("values", "average", "moments", "steps")

    def __init__(
        self,
        layers: Layers,
        rows: float | None,
        orthogonal_length: float | None = None,
        rate_factor: float = 1.0,
        guide: "Learner | None" = None,
    ) -> None:
        super().__init__(copy.deepcopy(layers))
        self.rows = rows
        self.orthogonal_length = orthogonal_length
        width = layers.networks.hidden_features[-1]
        self.rate_factor = rate_factor * min(WIDTH_AT_FULL_RATE / width, 1)
        self.guide = guide
        self._bind(layers)

        self.moments = self.values.new_zeros(2, *self.values.shape)
        self.steps = self.values.new_zeros((), dtype=torch.int64)
        self.lassos = torch.full_like(layers.networks.mask, LASSO)
        self.precisions = torch.zeros_like(self.values[:1])
        first, *later = _views(self.precisions, layers.networks.weights)
        first.fill_(FIRST_PRECISION)
        for view in later:
            view.fill_(LATER_PRECISION)

    @torch.no_grad()
    def step(self, rates: Tensor) -> None:
        """Take one step with the learning rates ``(stages, 1)``, and clear the gradients."""
        gradient = self._take_gradient()
        if self.rows is not None:
            self._add_prior(self.rows)

        self.steps += 1
        step_sizes, averaging = self.schedule(rates, self.steps)
        first_beta, second_beta = BETAS
        mean, square = self.moments
        mean.lerp_(gradient, 1 - first_beta)
        square.lerp_(gradient.square_(), 1 - second_beta)
        direction = torch.add(square, ADAM_EPSILON, out=self.work).rsqrt_().mul_(mean)

        # The first weights are not orthogonalised, as the lasso must hold their columns at zero.
        if self.orthogonal_length:
            for view in self.later_work:
                view.copy_(orthogonalised(view, self.orthogonal_length))
        if self.guide:
            norms = _input_norms(self.guide.averaged)
            self.first_work.mul_(norms / (norms + HALF_RATE_NORM))

        self.values.addcmul_(direction, step_sizes, value=-1)
        self.average.lerp_(self.values, averaging)

    def schedule(self, rates: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Give the sizes of the steps with these numbers, and their weights in the average."""
        steps = steps.to(self.values.dtype)
        first_beta, second_beta = BETAS
        bias_correction = (1 - second_beta**steps).sqrt() / (1 - first_beta**steps)
        return self.rate_factor * bias_correction * rates, averaging_weight(steps)

    @torch.no_grad()
    def flush_tiny_values(self) -> None:
        """Set to zero the unused weights, which the prior drives towards subnormal numbers."""
        for tensor in (self.values, self.average, self.moments):
            tensor.copy_(hardshrink(tensor, _NEGLIGIBLE))

    def keep(self, stages: Tensor) -> None:
        super().keep(stages)
        self._bind(self.layers.select(stages))
        self.moments = self.moments[:, stages].contiguous()
        self.lassos = self.lassos[stages]

    def _bind(self, layers: Layers) -> None:
        self.layers = layers
        self.values = _bind_to_matrix(layers)
        self.trainable: list[Tensor] = list(layers.parameters())
        # One work matrix holds a step's gradient and then its direction, so no step allocates.
        self.work = torch.empty_like(self.values)
        self.work_views = _views(self.work, self.trainable)
        self.first_work, *self.later_work = _views(self.work, layers.networks.weights)

    def _take_gradient(self) -> Tensor:
        """Move the gradients into the work matrix, and clip each stage's."""
        for parameter, view in zip(self.trainable, self.work_views, strict=True):
            view.copy_(parameter.grad)  # type: ignore[arg-type]
            parameter.grad = None
        clipping = (LARGEST_GRADIENT / self.work.norm(dim=1, keepdim=True)).clamp_(max=1)
        # If a stage's gradient is not finite, this makes all of it zero.
        return self.work.mul_(clipping).nan_to_num_(0.0)

    def _add_prior(self, rows: float) -> None:
        """Add the gradients of the normal prior and of the group lasso to the work matrix."""
        self.work.addcmul_(self.values, self.precisions, value=1 / rows)
        first_weights = self.layers.networks.weights[0]
        divisors = _input_norms(self.layers).add_(LASSO_SMOOTHING).div_(self.lassos)
        # The pull falls as the noise in a mean gradient does, so noise alone selects no input.
        self.first_work.addcdiv_(first_weights, divisors, value=rows**-0.5)


class ModuleLearner:
    """Any module with torch's Adam. It serves discriminators and embeddings, which have no stages.

    The default momentum is low, because a discriminator's task keeps changing.
    """

    state_attributes: tuple[str, ...] = ("module", "adam")

    def __init__(self, module: nn.Module, rate_factor: float, momentum: float = 0.5) -> None:
        self.module = module
        self.rate_factor = rate_factor
        self.trainable: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        if not self.trainable:
            raise ValueError("the discriminator has no parameters that can be trained")
        module.zero_grad()
        self.adam = torch.optim.Adam(self.trainable, betas=(momentum, BETAS[1]))

    def step(self, rates: Tensor) -> None:
        """Take one step and clear the gradients. Here all stages' ``rates`` are equal."""
        self.adam.param_groups[0]["lr"] = self.rate_factor * float(rates.max())
        if nn.utils.clip_grad_norm_(self.trainable, LARGEST_GRADIENT).isfinite():
            self.adam.step()
        self.adam.zero_grad()


def averaging_weight(steps: Tensor) -> Tensor:
    """Give the weight of the newest state in the moving average, after this many steps."""
    return (AVERAGING_SPEED / (steps + AVERAGING_SPEED)).clamp(min=SLOWEST_AVERAGING)


def orthogonalised(steps: Tensor, length: float) -> Tensor:
    """Even out the singular values of matrices ``(stages, a, b)``, and scale them by ``length``.

    Weak directions then learn as fast as strong ones. The Newton-Schulz iteration and its
    coefficients are those of Muon (Jordan et al. 2024).
    """
    norm = vector_norm(steps, dim=(1, 2), keepdim=True) + LEAST_STEP_NORM
    _, height, width = steps.shape
    is_tall = height > width
    x = (steps.mT if is_tall else steps) / norm
    linear, cubic, quintic = SCHULZ_COEFFICIENTS
    for _ in range(SCHULZ_ROUNDS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    x *= length * norm / (vector_norm(x, dim=(1, 2), keepdim=True) + NORM_EPSILON)
    return x.mT if is_tall else x


def _input_norms(layers: Layers) -> Tensor:
    """Give the norm ``(stages, 1, inputs)`` of the first weights on each input."""
    return layers.networks.weights[0].square().sum(1, keepdim=True).sqrt_()


def _views(matrix: Tensor, parameters: list[Tensor] | nn.ParameterList) -> list[Tensor]:
    """Cut the leading columns of a matrix into views that are shaped like these parameters."""
    views = []
    for parameter in parameters:
        shape = parameter.shape[1:]
        block, matrix = matrix.tensor_split([shape.numel()], dim=1)
        views.append(block.unflatten(1, shape))
    return views


@torch.no_grad()
def _bind_to_matrix(layers: Layers) -> Tensor:
    """Move the layers' parameters into one matrix ``(stages, weights)``, and return it."""
    parameters: list[Tensor] = list(layers.parameters())
    matrix = torch.cat([parameter.flatten(1) for parameter in parameters], dim=1)
    for parameter, view in zip(parameters, _views(matrix, parameters), strict=True):
        parameter.data = view
    return matrix
