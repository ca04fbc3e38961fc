"""Adam with orthogonalised steps. Each stage has its own clipping, step size and prior."""

import copy
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import hardshrink

from triflow.flow.layers import Layers
from triflow.training import recipe
from triflow.training.matrices import bind_to_matrix, from_matrix


class Average:
    """Layers that others play against or score. Their parameters are views of ``average``."""

    def __init__(self, layers: Layers) -> None:
        self.averaged, self.average = layers, bind_to_matrix(layers)


class Learner(Average):
    """A set of layers with its optimiser, and ``averaged``: a moving average of its weights.

    Args:
        layers: The layers to train, in place.
        rows: The number of rows, against which the prior is weighed. None means no prior, so that
            the layers move only along their gradients.
        stride: The length of the orthogonalised steps of later weights, relative to Adam's. None
            leaves Adam's steps as they are.
        pace: A factor on the learning rate.
        guide: A learner of the same stages. Weights of features that it has switched off move
            slowly, or without a prior they would fill with noise.

    Attributes:
        lassos: The strength of the lasso on each feature, ``(stages, 1, features)``.
        steps: How many it has taken. A tensor, since a CUDA graph would freeze a Python number.
    """

    def __init__(
        self,
        layers: Layers,
        rows: float | None,
        stride: float | None = None,
        pace: float = 1.0,
        guide: "Learner | None" = None,
    ) -> None:
        self.rows, self.stride, self.pace, self.guide = rows, stride, pace, guide
        self._bind(layers, copy.deepcopy(layers))
        self.moments = self.values.new_zeros(2, *self.values.shape)
        self.steps = self.values.new_zeros((), dtype=torch.int64)
        self.lassos = torch.full_like(layers.networks.mask, recipe.LASSO)
        self.precisions = torch.zeros_like(self.values[:1])
        views = dict(from_matrix(self.precisions, layers))
        for depth, weight in enumerate(layers.networks.weights):
            views[weight].fill_(recipe.LATER_PRECISION if depth else recipe.FIRST_PRECISION)

    def parameters(self) -> list[Tensor]:
        return self.trainable

    @torch.no_grad()
    def step(self, rates: Tensor) -> None:
        """Use up the layers' gradients, with a learning rate ``(stages, 1)``."""
        gradient = self.direction
        for parameter, view in zip(self.trainable, self.views, strict=True):
            view.copy_(cast(Tensor, parameter.grad))
            parameter.grad = None
        norm = gradient.norm(dim=1, keepdim=True)
        # A stage whose gradient is not finite sits this batch out.
        gradient.mul_((recipe.LARGEST_GRADIENT / norm).clamp_(max=1)).nan_to_num_(0.0)
        if self.rows is not None:
            self._add_prior(gradient, self.rows)
        self.steps += 1
        mean, square = self.moments
        mean.lerp_(gradient, 1 - recipe.BETAS[0])
        square.lerp_(gradient.square_(), 1 - recipe.BETAS[1])
        steps = self.steps.to(gradient.dtype)
        correction = (1 - recipe.BETAS[1] ** steps).sqrt() / (1 - recipe.BETAS[0] ** steps)
        direction = torch.add(square, 1e-16, out=gradient).rsqrt_().mul_(mean)
        if self.stride:  # not the first weights, whose columns the lasso must hold at zero
            for view in self.later:
                view.copy_(_orthogonalised(view, self.stride))
        if self.guide:
            lengths = _feature_lengths(self.guide.averaged)
            self._first(direction).mul_(lengths / (lengths + recipe.HALF_PACE_LENGTH))
        self.values.addcmul_(direction, rates * correction, value=-self.pace)
        self.average.lerp_(self.values, (8 / (steps + 8)).clamp(min=recipe.SLOWEST_AVERAGING))

    @torch.no_grad()
    def flush_tiny_values(self) -> None:
        """The prior drives unused weights towards subnormal numbers, which CPUs are slow at."""
        for tensor in (self.values, self.average, self.moments):
            tensor.copy_(hardshrink(tensor, 1e-18))

    @torch.no_grad()
    def restore(self, stage: int, weights: Tensor) -> None:
        """Let one stage go on from these weights, without momentum."""
        self.values[stage], self.average[stage], self.moments[0, stage] = weights, weights, 0

    def keep(self, stages: Tensor) -> None:
        """Drop all other stages."""
        self._bind(self.layers.select(stages), self.averaged.select(stages))
        self.moments, self.lassos = self.moments[:, stages].contiguous(), self.lassos[stages]

    def state_dict(self) -> dict[str, Any]:
        return {"steps": int(self.steps), "tensors": [self.values, self.average, self.moments]}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps.fill_(state["steps"])
        for ours, saved in zip(self.state_dict()["tensors"], state["tensors"], strict=True):
            ours.copy_(saved)

    def _bind(self, layers: Layers, averaged: Layers) -> None:
        self.layers, self.values = layers, bind_to_matrix(layers)
        super().__init__(averaged)
        self.trainable: list[Tensor] = list(layers.parameters())
        self.direction = torch.empty_like(self.values)
        self.views = [view for _, view in from_matrix(self.direction, layers)]
        self.later = self.views[1 : len(layers.networks.weights)]

    def _add_prior(self, gradient: Tensor, rows: float) -> None:
        gradient.addcmul_(self.values, self.precisions, value=1 / rows)
        lengths = _feature_lengths(self.layers).add_(recipe.LASSO_SMOOTHING).div_(self.lassos)
        # The pull falls as the noise in a mean gradient does, so noise alone selects no feature.
        self._first(gradient).addcdiv_(self._first(self.values), lengths, value=rows**-0.5)

    def _first(self, matrix: Tensor) -> Tensor:
        """The view of a matrix that stands for the first weights, which lead it."""
        shape = self.layers.networks.weights[0].shape[1:]
        return matrix[:, : shape.numel()].unflatten(1, shape)


def _orthogonalised(steps: Tensor, stride: float) -> Tensor:
    """Matrices ``stride`` times as large, with like singular vectors and nearly even values.

    Weak directions then learn as fast as strong ones. The Newton-Schulz iteration and its
    coefficients are those of Muon (Jordan et al. 2024).
    """
    # The squares of tiny steps underflow, and a size that is too small makes the iteration diverge.
    size = vector_norm(steps, dim=(1, 2), keepdim=True) + 1e-12
    tall = steps.shape[1] > steps.shape[2]
    x = (steps.mT if tall else steps) / size
    for _ in range(3):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    x *= stride * size / (vector_norm(x, dim=(1, 2), keepdim=True) + 1e-20)
    return x.mT if tall else x


def _feature_lengths(layers: Layers) -> Tensor:
    return layers.networks.weights[0].square().sum(1, keepdim=True).sqrt_()


class ModuleLearner:
    """Any module with torch's Adam, for a discriminator or an embedding, which has no stages.

    A discriminator gets little momentum, because the generator keeps changing what is to learn.
    """

    def __init__(self, module: nn.Module, pace: float, momentum: float = 0.5) -> None:
        self.module, self.pace = module, pace
        self.trainable: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        if not self.trainable:
            raise ValueError("the discriminator has no parameters that can be trained")
        module.zero_grad()
        self.adam = torch.optim.Adam(self.trainable, betas=(momentum, recipe.BETAS[1]))

    def parameters(self) -> list[Tensor]:
        return self.trainable

    def step(self, rates: Tensor) -> None:
        """Use up the gradients. The stages that a joint game trains all have the same rate."""
        self.adam.param_groups[0]["lr"] = self.pace * float(rates.max())
        if nn.utils.clip_grad_norm_(self.trainable, recipe.LARGEST_GRADIENT).isfinite():
            self.adam.step()
        self.adam.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"module": self.module.state_dict(), "adam": self.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["module"])
        self.adam.load_state_dict(state["adam"])
