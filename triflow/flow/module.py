"""The triangular flow."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from triflow import checks
from triflow.cdfs import CDF
from triflow.cdfs.functions import uniform_noise
from triflow.cdfs.normal import log_odds_to_normal, normal_to_log_odds
from triflow.checks import Data, Name
from triflow.columns import ColumnType, Continuous
from triflow.columns.laws import Conditionals
from triflow.conditioners import Architecture, Features, Section, Wiring
from triflow.files import FilePath
from triflow.flow import config, fused, sampler
from triflow.flow.calibration.matching import match_tails
from triflow.flow.calibration.start import calibrate
from triflow.flow.chunks import map_rows, sampling_chunk, scoring_chunk
from triflow.flow.coordinates import Coordinates, Encoded
from triflow.flow.distribution import FlowDistribution, FlowTransform, distribution_class
from triflow.flow.embedding import Embedding
from triflow.flow.layers import Layers
from triflow.flow.parts import leading_arguments, leading_state
from triflow.flow.queries import FlowQueries
from triflow.history import History
from triflow.modes import plain_mode
from triflow.rows import Rows, RowSource
from triflow.storage import write_model
from triflow.supports import Support


class TriangularFlow(FlowQueries, nn.Module):
    """A density over rows, made of one conditional CDF F(x_j | earlier columns, context) a column.

    Every method takes tensors or array-likes with any leading batch shape, in the data's own units
    and column order. Contexts ``(..., context)`` broadcast against the rows. If the flow has column
    names, a data frame is matched by them, and they can stand for indices.

    Args:
        features: The number of columns.
        context: The number of context columns.
        supports: One support for all columns, a list, or ``{column: support}``. ``Real()`` by
            default.
        order: The columns in the order in which they are modelled.
        parents: The columns that each column depends on, as ``{column: parents}``, a list for each
            column, a boolean matrix ``[column, parent]`` or a networkx ``DiGraph``. By default all
            earlier ones.
        cdf: The family of the layers. ``Mixture()`` by default.
        bound: Makes a flow on the unit cube whose density lies between 1 / (d! K^d) and K, for
            K = ``bound``. Its family is ``Bernstein``.
        hidden_features: The widths of each layer's network: (48, 32, 32), or (32, 32, 32) above
            20 parents, context included.
        frequencies: The sine waves it sees of each column: 6, or none above 20 parents.
        seed: Draws the starting weights. By default torch's global generator does.
        names: The columns' names. Training on a data frame sets them.
        context_names: Those of the context's columns.
        grown_from: The flow's earlier column counts, if ``triflow.grow`` made it.

    Examples:
        >>> flow = TriangularFlow(3, context=2)
        >>> x = flow.sample(5, context=torch.zeros(4, 2))
        >>> x.shape, flow.log_prob(x, torch.zeros(4, 2)).shape
        (torch.Size([5, 4, 3]), torch.Size([5, 4]))
    """

    names: checks.Names = None
    context_names: checks.Names = None

    def __init__(
        self,
        features: int,
        context: int = 0,
        supports: config.Supports = None,
        order: Sequence[Name] | None = None,
        parents: checks.Parents = None,
        *,
        cdf: CDF | None = None,
        bound: float | None = None,
        hidden_features: Sequence[int] | None = None,
        frequencies: int | None = None,
        seed: int | torch.Generator | None = None,
        names: Sequence[Name] | None = None,
        context_names: Sequence[Name] | None = None,
        grown_from: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.features = checks.check_count(features, "features", minimum=1)
        self.context = checks.check_count(context, "context")
        self.names = checks.check_names(names, "names", self.features)
        self.context_names = checks.check_names(context_names, "context_names", self.context)
        cdf = config.resolve_cdf(cdf, bound, self.features)
        types = config.resolve_types(supports, self.features, cdf, self.names)
        order, parents = (
            checks.with_indices(own, name, self.names)
            for own, name in ((order, "order"), (parents, "parents"))
        )
        columns, ends, graph = config.resolve_graph(self.features, order, parents, grown_from)
        places = [Continuous()] * self.context + [types[column] for column in columns]
        slots = Wiring(self.context, ends, graph, [Features([], None)] * len(places)).slots
        self.architecture = Architecture.for_columns(slots, hidden_features, frequencies)
        hidden_features, frequencies = dataclasses.astuple(self.architecture)
        wiring = Wiring(self.context, ends, graph, [own.features(frequencies) for own in places])
        generator = checks.as_generator(seed)
        layers = Layers(wiring, places[self.context :], cdf, hidden_features, generator)
        self.coordinates, self.layers = Coordinates(types, wiring, columns, frequencies), layers
        self.history: History | None = None
        self.embedding: Embedding | None = None

    @property
    def order(self) -> tuple[int, ...]:
        """The column of each layer."""
        return tuple(self.coordinates.order.tolist())

    @property
    def parents(self) -> tuple[tuple[int, ...], ...]:
        """The columns that each column depends on, besides the context."""
        order, wiring = self.order, self.coordinates.wiring
        own = {column: sorted(order[p] for p in wiring.of(s)) for s, column in enumerate(order)}
        return tuple(tuple(own[column]) for column in range(self.features))

    @property
    def supports(self) -> tuple[Support, ...]:
        """The support of each column."""
        return tuple(own.support for own in self.types)

    @property
    def types(self) -> tuple[ColumnType, ...]:
        """The type of each column."""
        return self.coordinates.margins.types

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
        sums = self._score(x, context, lambda *rows: self._log_densities(*rows).sum(0)[:, None])
        return sums.sum(-1)

    def conditional_log_probs(self, x: Data, context: Data | None = None) -> Tensor:
        """log f(x_j | earlier columns) as ``(..., d)``. It sums to ``log_prob``."""
        return self._score(x, context, lambda *rows: self._log_densities(*rows).T)

    def rosenblatt(
        self, x: Data, context: Data | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """u_j = F(x_j | earlier columns): independent and uniform where x follows the flow.

        Where a table's CDF has a step, ``generator`` draws a place within it.
        """
        return self._score(x, context, lambda *rows: self._log_odds(generator, *rows).sigmoid().T)

    def to_normal(
        self, x: Data, context: Data | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """The normal scores of ``rosenblatt(x)``, accurate where u would round to 0 or 1."""
        return self._score(
            x, context, lambda *rows: log_odds_to_normal(self._log_odds(generator, *rows)).T
        )

    def inverse_rosenblatt(self, u: Data, context: Data | None = None) -> Tensor:
        """The rows whose ``rosenblatt`` is u. They are finite also for u = 0 and u = 1."""
        points = self.as_rows(u, "u")
        checks.check_range(points, "u", 0, 1, "it must lie in [0, 1]")
        limits = torch.finfo(points.dtype)

        def log_odds(u: Tensor) -> Tensor:
            return u.clamp(min=limits.tiny).log() - (1 - u).clamp(min=limits.eps / 4).log()

        return self._invert(points, "u", context, log_odds)

    def from_normal(self, z: Data, context: Data | None = None) -> Tensor:
        """The rows whose ``to_normal`` is z."""
        points = self.as_rows(z, "z")
        checks.check_range(points, "z", -math.inf, math.inf, "it must be a number")
        return self._invert(points, "z", context, lambda z: normal_to_log_odds(z.clamp(-1e6, 1e6)))

    def rsample(
        self,
        n: int | Sequence[int] = (),
        context: Data | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Like ``sample``, with gradients in the parameters and the context."""
        self._check_differentiable()
        return self._draw(n, context, generator)

    def sample_and_log_prob(
        self,
        n: int | Sequence[int] = (),
        context: Data | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Draws and their log densities, in one pass. It records gradients, as ``rsample`` does."""
        if torch.is_grad_enabled():
            self._check_differentiable()
        both = self._draw(n, context, generator, scored=True)
        return both[..., :-1].contiguous(), both[..., -1].contiguous()

    def distribution(self, context: Data | None = None) -> FlowDistribution:
        """The flow as a ``torch.distributions.Distribution``, with one law for each context."""
        return distribution_class()(self.without_embedding(), self.as_context(context))

    def transform(self, context: Data | None = None) -> FlowTransform:
        """``from_normal`` as a ``torch.distributions.Transform``, with its log-determinant."""
        return FlowTransform(self.without_embedding(), self.as_context(context))

    def marginal(self, k: int) -> "TriangularFlow":
        """A new flow of the columns ``sorted(order[:k])``, whose density is the exact marginal."""
        order = self.order[: checks.check_count(k, "k", minimum=1, maximum=self.features)]
        flow = TriangularFlow.from_arguments(leading_arguments(self.arguments(), order), seed=0)
        state = leading_state(self.without_embedding(), flow, sorted(order))
        flow.load_state_dict(state, assign=True)
        flow.embedding = copy.deepcopy(self.embedding)
        return flow.to(self.device)

    def calibrate(
        self,
        x: Data,
        context: Data | None = None,
        weights: Data | None = None,
        *,
        tails: config.DeclaredTails = None,
    ) -> None:
        """Set the margins and the starting point from the data, before a training loop of your own.

        ``fit`` and ``train`` do this themselves.
        """
        if not self.layers.is_untrained:
            raise ValueError("this flow is trained, and new margins would undo that; use a new one")
        with plain_mode():
            rows = RowSource.checked(
                x, context, weights, (self.features, self.context), self.all_names
            )
            rows.check_learnable()
            rows.check_within(self.supports)
            declared = config.resolve_tails(tails, self.features, rows.names[0])
            calibrate(self.coordinates, self.layers, rows.sample(), declared)
        self.names, self.context_names = rows.names

    def match_tails(self, context: Data | None = None) -> None:
        """Give each column the tails that ``calibrate`` estimated, after a loop of your own.

        ``fit`` and ``train`` do this themselves. ``context`` has the training rows' contexts.
        """
        with plain_mode():
            contexts = torch.atleast_2d(self.as_context(context)).cpu()
            rows = Rows(contexts, contexts, torch.ones(len(contexts)))
            match_tails(self.coordinates, self.layers, range(self.features), rows, math.inf)

    def save(self, path: FilePath) -> None:
        """Write a model file that ``triflow.load`` opens. A failure spares an earlier file."""
        write_model(path, "flow", self.to_config(), self)

    def to_config(self) -> dict[str, Any]:
        """The flow's shape, as the JSON of a model file."""
        embedding = {"embedding": self.embedding.to_config()} if self.embedding else {}
        return config.to_json(self.arguments()) | embedding

    @classmethod
    def from_config(cls, saved: dict[str, Any], cdf: CDF | None) -> "TriangularFlow":
        """An untrained flow of a saved shape."""
        own = {key: value for key, value in saved.items() if key != "embedding"}
        return cls.from_arguments(config.from_json(own, cdf), seed=0)

    @classmethod
    def from_arguments(
        cls, arguments: dict[str, Any], seed: int | torch.Generator
    ) -> "TriangularFlow":
        """The inverse of ``arguments``, whose numbers are indices even if names are numbers."""
        flow = cls(**{key: arguments[key] for key in arguments.keys() - {"names"}}, seed=seed)
        flow.names = checks.check_names(arguments.get("names"), "names", flow.features)
        return flow

    @property
    def all_names(self) -> tuple[checks.Names, checks.Names]:
        """The names of the columns, and those of the context's."""
        return self.names, self.context_names

    def as_rows(self, x: Data, argument: str = "x") -> Tensor:
        """Rows ``(..., d)`` as a tensor in the flow's column order."""
        return checks.as_points(x, argument, self.features, self.names)

    def as_context(self, context: Data | None) -> Tensor:
        """The same for contexts. A flow without a context gets one of width zero."""
        if self.embedding and context is not None:
            context = self.embedding(context)
        return checks.as_context(context, self.context, self.context_names)

    def without_embedding(self) -> "TriangularFlow":
        """The flow whose contexts are what ``as_context`` gives. It shares all layers."""
        if not self.embedding:
            return self
        own = copy.copy(self)
        own._modules = self._modules | {"embedding": None}
        return own

    def extra_repr(self) -> str:
        return f"features={self.features}, context={self.context}, cdf={self.cdf!r}"

    def arguments(self) -> dict[str, Any]:
        """The arguments that build a flow of this shape."""
        wiring = self.coordinates.wiring
        plain = ("features", "context", "order", "cdf", "names", "context_names")
        return {
            **{name: getattr(self, name) for name in plain},
            "supports": tuple(map(config.entry_of, self.types)),
            "parents": None if wiring.dense else self.parents,
            "grown_from": wiring.ends[:-1],
            **dataclasses.asdict(self.architecture),
        }

    def blueprint(self) -> object:
        """A value whose ``repr`` tells a checkpoint whether it belongs to this flow."""
        return self.arguments() | {"cdf": (type(self.cdf).__name__, self.cdf.size)}

    def _check_differentiable(self) -> None:
        for own in self.coordinates.mixed.values():
            raise ValueError(
                f"column {self.names[own.column] if self.names else own.column!r} has discrete "
                "values, whose draws have no gradient; use sample"
            )

    def _laws(self, section: Section, x: Tensor, context: Tensor) -> tuple[Conditionals, Encoded]:
        encoded = self.coordinates(x[:, : section.stop], context).of_stages(
            slice(section.start, None)
        )
        whole = section.stop - section.start == self.features
        return self.layers(encoded.inputs, encoded.anchors, None if whole else section), encoded

    def _log_densities(self, section: Section, x: Tensor, context: Tensor) -> Tensor:
        if fused.applies(self.layers, x.T, context):
            densities = fused.score(self.coordinates, self.layers, x[:, : section.stop], context)[
                section.start :
            ]
        else:
            laws, encoded = self._laws(section, x, context)
            densities = laws.log_density(encoded.points) + encoded.log_sizes
        below, above = self.coordinates.outside(x.T[: section.stop], closed=True)
        densities = self.coordinates.in_data_order(densities, section.start)
        return densities.masked_fill((below | above)[section.start :], -math.inf)

    def _log_odds(
        self, generator: torch.Generator | None, section: Section, x: Tensor, context: Tensor
    ) -> Tensor:
        (laws, encoded), within = self._laws(section, x, context), None
        if self.coordinates.mixed:
            within = uniform_noise(encoded.log_sizes.shape, x, generator)
        log_odds = laws.log_odds(encoded.points, within).to(x.dtype)
        below, above = self.coordinates.outside(x.T[: section.stop], closed=False)
        log_odds = self.coordinates.in_data_order(log_odds, section.start)
        log_odds = log_odds.masked_fill(below[section.start :], -math.inf)
        return log_odds.masked_fill(above[section.start :], math.inf)

    def _score(
        self, x: Data, context: Data | None, function: Callable[[Section, Tensor, Tensor], Tensor]
    ) -> Tensor:
        points = self.as_rows(x)
        if not self.coordinates.mixed:  # in a table, NaN is a value
            checks.check_range(
                points, "x", -math.inf, math.inf, "score a row with holes by marginal_log_prob"
            )
        parts = [
            self._map(
                partial(function, s), points, "x", context, scoring_chunk(self.layers, s.stop)
            )
            for s in self.coordinates.wiring.sections
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _invert(
        self, points: Tensor, name: str, context: Data | None, log_odds: Callable[[Tensor], Tensor]
    ) -> Tensor:
        def invert(points: Tensor, context: Tensor) -> Tensor:
            targets = log_odds(points.T.index_select(0, self.coordinates.order))
            drawn = sampler.invert(self.coordinates, self.layers, context, targets)
            return self.coordinates.restore(drawn.values).T

        return self._map(invert, points, name, context, sampling_chunk(self.coordinates))

    def _draw(
        self,
        n: int | Sequence[int],
        context: Data | None,
        generator: torch.Generator | None,
        scored: bool = False,
    ) -> Tensor:
        """If they are ``scored``, a further column has the log densities."""
        contexts = self.as_context(context)
        batch = checks.check_sample_shape(n) + contexts.shape[:-1]

        def draw(context: Tensor) -> Tensor:
            context = context.to(self.device, self.dtype)
            drawn = sampler.draw(self.coordinates, self.layers, context, generator, scored)
            x = self.coordinates.restore(drawn.values)
            if drawn.scores is not None:
                scores = (drawn.scores + self.coordinates.margins(x)[1]).sum(0, keepdim=True)
                x = torch.cat([x, scores.to(x)])
            return x.T

        return map_rows(draw, batch, (contexts,), sampling_chunk(self.coordinates))

    def _map(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        points: Tensor,
        name: str,
        context: Data | None,
        chunk: int,
    ) -> Tensor:
        contexts = self.as_context(context)
        batch = checks.check_broadcast(points, name, contexts)
        # Apple's GPUs have no float64.
        wide = points.dtype == torch.float64 and self.device.type != "mps"
        dtype = torch.float64 if wide else self.dtype

        def apply(points: Tensor, context: Tensor) -> Tensor:
            return function(points.to(self.device, dtype), context.to(self.device, dtype))

        return map_rows(apply, batch, (points, contexts), chunk)
