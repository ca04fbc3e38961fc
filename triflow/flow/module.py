"""The triangular flow."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triflow import checks
from triflow.cdfs import CDF
from triflow.cdfs.functions import logistic_noise
from triflow.cdfs.normal import log_odds_to_normal, normal_to_log_odds
from triflow.checks import Data
from triflow.conditioners import Architecture
from triflow.flow import config
from triflow.flow.calibration import calibrate
from triflow.flow.chunks import map_rows, sampling_chunk, scoring_chunk
from triflow.flow.coordinates import Coordinates
from triflow.flow.history import History
from triflow.flow.layers import Conditionals, Layers
from triflow.flow.model_file import read_model, write_model
from triflow.flow.rows import Rows, default_to_cpu
from triflow.flow.sampler import Choice, generate
from triflow.supports import Support


class TriangularFlow(nn.Module):
    """A density over rows, made of one conditional CDF F(x_j | earlier columns, context) a column.

    Every method takes tensors or array-likes with any leading batch shape, in the data's own units
    and column order. Contexts ``(..., context)`` broadcast against the rows.

    Args:
        features: The number of columns.
        context: The number of context columns.
        supports: One support for all columns, or one for each. ``Real()`` by default.
        order: The column indices in the order in which they are modelled.
        cdf: The family of the layers. ``Mixture()`` by default.
        bound: Makes a flow on the unit cube whose density lies between 1 / (d! K^d) and K, for
            K = ``bound``. Its family is ``Bernstein``.
        hidden_features: The widths of each layer's network: (48, 32, 32), or (32, 32, 32) above
            20 columns, context included.
        frequencies: The sine waves it sees of each column: 6, or none above 20 columns.
        seed: Draws the starting weights. By default torch's global generator does.

    Example:
        >>> flow = TriangularFlow(3, context=2)
        >>> x = flow.sample(5, context=torch.zeros(4, 2))
        >>> x.shape, flow.log_prob(x, torch.zeros(4, 2)).shape
        (torch.Size([5, 4, 3]), torch.Size([5, 4]))
    """

    def __init__(
        self,
        features: int,
        context: int = 0,
        supports: config.Supports = None,
        order: Sequence[int] | None = None,
        *,
        cdf: CDF | None = None,
        bound: float | None = None,
        hidden_features: Sequence[int] | None = None,
        frequencies: int | None = None,
        seed: int | torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.features = checks.check_count(features, "features", minimum=1)
        self.context = checks.check_count(context, "context")
        self.architecture = Architecture.for_columns(
            self.features + self.context, hidden_features, frequencies
        )
        cdf = config.resolve_cdf(cdf, bound, self.features)
        self.coordinates = Coordinates(
            config.resolve_scaling(supports, self.features, cdf),
            self.context,
            checks.check_order(order, self.features),
            self.architecture.frequencies,
        )
        self.layers = Layers(
            self.features,
            self.context,
            cdf,
            self.architecture,
            checks.as_generator(seed),
        )
        self.history: History | None = None

    @property
    def order(self) -> tuple[int, ...]:
        """The column of each layer."""
        return tuple(self.coordinates.order.tolist())

    @property
    def supports(self) -> tuple[Support, ...]:
        """The support of each column."""
        return self.coordinates.scaling.supports

    @property
    def cdf(self) -> CDF:
        """The family of the layers."""
        return self.layers.cdf

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of samples: float64 after training on float64 data, or after ``double()``."""
        return self.coordinates.spread.dtype

    @property
    def device(self) -> torch.device:
        """Where the flow computes, and where its results are."""
        return self.coordinates.spread.device

    def forward(self, x: Data, context: Data | None = None) -> Tensor:
        """The same as ``log_prob``."""
        return self.log_prob(x, context)

    def log_prob(self, x: Data, context: Data | None = None) -> Tensor:
        """The log density ``(...)`` of rows ``(..., d)``; -inf for a row outside the supports."""
        return self._score(x, context, lambda *rows: self._log_densities(*rows).sum(0))

    def conditional_log_probs(self, x: Data, context: Data | None = None) -> Tensor:
        """log f(x_j | earlier columns) as ``(..., d)``. It sums to ``log_prob``."""
        return self._score(x, context, lambda *rows: self._log_densities(*rows).T)

    def rosenblatt(self, x: Data, context: Data | None = None) -> Tensor:
        """u_j = F(x_j | earlier columns): independent and uniform where x follows the flow."""
        return self._score(x, context, lambda *rows: self._log_odds(*rows).sigmoid().T)

    def to_normal(self, x: Data, context: Data | None = None) -> Tensor:
        """The normal scores of ``rosenblatt(x)``, accurate where u would round to 0 or 1."""
        return self._score(x, context, lambda *rows: log_odds_to_normal(self._log_odds(*rows)).T)

    def inverse_rosenblatt(self, u: Data, context: Data | None = None) -> Tensor:
        """The rows whose ``rosenblatt`` is u. They are finite also for u = 0 and u = 1."""
        points = checks.as_points(u, "u", self.features)
        checks.check_range(points, "u", 0, 1, "it must lie in [0, 1]")
        limits = torch.finfo(points.dtype)

        def log_odds(u: Tensor) -> Tensor:
            return u.clamp(min=limits.tiny).log() - (1 - u).clamp(min=limits.eps / 4).log()

        return self._invert(points, "u", context, log_odds)

    def from_normal(self, z: Data, context: Data | None = None) -> Tensor:
        """The rows whose ``to_normal`` is z."""
        points = checks.as_points(z, "z", self.features)
        checks.check_range(points, "z", -math.inf, math.inf, "it must be a number")
        return self._invert(points, "z", context, lambda z: normal_to_log_odds(z.clamp(-1e6, 1e6)))

    @torch.no_grad()
    def sample(
        self,
        n: int | Sequence[int] = (),
        context: Data | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Exact draws ``(*n, d)``, or ``(*n, B, d)`` for contexts ``(B, c)``, without gradients."""
        return self._draw(n, context, lambda _, laws: laws.sample(generator))

    def rsample(
        self,
        n: int | Sequence[int] = (),
        context: Data | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Like ``sample``, with gradients in the parameters and the context."""
        return self._draw(
            n,
            context,
            lambda _, laws: laws.quantile(
                logistic_noise(laws.location.shape, laws.location, generator)
            ),
        )

    def marginal(self, k: int) -> "TriangularFlow":
        """A new flow of the columns ``sorted(order[:k])``, whose density is the exact marginal."""
        order = self.order[: checks.check_count(k, "k", minimum=1, maximum=self.features)]
        columns = sorted(order)
        arguments = self._arguments()
        arguments.update(
            features=len(order),
            supports=[self.supports[column] for column in columns],
            order=[columns.index(column) for column in order],
        )
        flow = TriangularFlow(**arguments, seed=0)
        state = {}
        for (name, ours), theirs in zip(
            self.state_dict().items(), flow.state_dict().values(), strict=True
        ):
            if name.startswith("coordinates.scaling."):
                state[name] = ours[..., columns]
            elif name == "coordinates.order":
                state[name] = theirs.to(self.device)
            else:  # all else is in the order of the layers, so the marginal is a leading block
                block = ours[tuple(slice(size) for size in theirs.shape)]
                state[name] = block.clone(memory_format=torch.contiguous_format)
        flow.load_state_dict(state, assign=True)
        return flow

    def calibrate(self, x: Data, context: Data | None = None, weights: Data | None = None) -> None:
        """Set the scaling and the starting point from the data, before a training loop of your own.

        ``fit`` and ``train`` do this themselves.
        """
        if not self.layers.is_untrained:
            raise ValueError("this flow is trained, and new scaling would undo that; use a new one")
        with default_to_cpu():
            rows = Rows.for_training(x, context, weights, self.supports, self.context)
            calibrate(self.coordinates, self.layers, rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file that ``triflow.load`` opens. A failure spares an earlier file."""
        write_model(path, config.to_json(self._arguments()), self.state_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, cdf: CDF | None = None) -> "TriangularFlow":
        """Open a model file on the CPU. Pass ``cdf`` only for a family of your own."""
        saved, tensors = read_model(path)
        try:
            with default_to_cpu():
                flow = cls(**config.from_json(saved, cdf), seed=0)
            flow.load_state_dict(tensors, assign=True)
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from error
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"cannot load {path}: its tensors and configuration do not match, so it is damaged "
                "or was saved with another cdf"
            ) from error
        return flow

    def extra_repr(self) -> str:
        return f"features={self.features}, context={self.context}, cdf={self.cdf!r}"

    def _arguments(self) -> dict[str, Any]:
        names = ("features", "context", "supports", "order", "cdf")
        return {name: getattr(self, name) for name in names} | dataclasses.asdict(self.architecture)

    def _log_densities(self, x: Tensor, context: Tensor) -> Tensor:
        encoded = self.coordinates(x, context)
        densities = self.layers(encoded.inputs).log_density(encoded.residuals) + encoded.log_slopes
        low, high = self.coordinates.bounds(x)
        outside = ((x < low) | (x > high)).T
        return self.coordinates.in_data_order(densities).masked_fill(outside, -math.inf)

    def _log_odds(self, x: Tensor, context: Tensor) -> Tensor:
        encoded = self.coordinates(x, context)
        log_odds = self.layers(encoded.inputs).log_odds(encoded.residuals).to(x.dtype)
        low, high = self.coordinates.bounds(x)
        log_odds = self.coordinates.in_data_order(log_odds)
        return log_odds.masked_fill((x <= low).T, -math.inf).masked_fill((x >= high).T, math.inf)

    def _score(
        self, x: Data, context: Data | None, function: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        points = checks.as_points(x, "x", self.features)
        checks.check_range(points, "x", -math.inf, math.inf, "drop that row or fill the value in")
        return self._map(function, points, "x", context, scoring_chunk(self.layers))

    def _invert(
        self, points: Tensor, name: str, context: Data | None, log_odds: Callable[[Tensor], Tensor]
    ) -> Tensor:
        def invert(points: Tensor, context: Tensor) -> Tensor:
            targets = log_odds(points.T.index_select(0, self.coordinates.order)).unbind()

            def choose(stage: int, laws: Conditionals) -> Tensor:
                return laws.quantile(targets[stage].view_as(laws.location))

            return generate(self.coordinates, self.layers, context, choose)

        return self._map(invert, points, name, context, sampling_chunk(self.layers))

    def _draw(self, n: int | Sequence[int], context: Data | None, choose: Choice) -> Tensor:
        contexts = checks.as_context(context, self.context)
        batch = checks.check_sample_shape(n) + contexts.shape[:-1]

        def draw(context: Tensor) -> Tensor:
            context = context.to(self.device, self.dtype)
            return generate(self.coordinates, self.layers, context, choose)

        return map_rows(draw, batch, (contexts,), sampling_chunk(self.layers))

    def _map(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        points: Tensor,
        name: str,
        context: Data | None,
        chunk: int,
    ) -> Tensor:
        contexts = checks.as_context(context, self.context)
        batch = checks.check_broadcast(points, name, contexts)
        # Apple's GPUs have no float64.
        wide = points.dtype == torch.float64 and self.device.type != "mps"
        dtype = torch.float64 if wide else self.dtype

        def apply(points: Tensor, context: Tensor) -> Tensor:
            return function(points.to(self.device, dtype), context.to(self.device, dtype))

        return map_rows(apply, batch, (points, contexts), chunk)


load = TriangularFlow.load
