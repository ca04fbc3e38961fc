"""The triangular flow: the ``torch.nn.Module`` that users hold.

It has two halves. ``Coordinates`` is fixed by calibration, and ``Layers`` is trained. The methods
here check their arguments, cut the rows into chunks, and hand them to ``scoring.py`` or to the
``Sweep``. The methods that take evidence, ``sample`` among them, are in ``queries.py``.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from triflow import checks, modes
from triflow.cdfs import CDF
from triflow.cdfs.normal import log_odds_to_normal, normal_to_log_odds
from triflow.checks import Data, Name
from triflow.chunks import map_rows
from triflow.columns import CONTEXT_COLUMN, ColumnType
from triflow.conditioners import Architecture, Features, Section, Wiring
from triflow.files import FilePath
from triflow.flow import scoring
from triflow.flow.calibration.matching import match_tails
from triflow.flow.calibration.start import calibrate
from triflow.flow.chunks import sampling_chunk, scoring_chunk
from triflow.flow.construction import config
from triflow.flow.construction import leading as parts
from triflow.flow.coordinates import Coordinates
from triflow.flow.distribution import FlowDistribution, FlowTransform, distribution_class
from triflow.flow.embedding import Embedding
from triflow.flow.inputs import all_names, as_context, as_rows, without_embedding
from triflow.flow.layers import Layers
from triflow.flow.queries import FlowQueries, true_values
from triflow.flow.sweep import Sweep
from triflow.flow.tilts import Tilts
from triflow.history import History
from triflow.modes import plain_mode
from triflow.observed import Observed
from triflow.rows import Rows, RowSource
from triflow.storage import write_model
from triflow.supports import Support

_DRAWS_FOR_A_GRADIENT = 16
_FARTHEST_SCORE = 1e6  # An infinite normal score is read as this one, whose row is finite.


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
        hidden_features: The widths of each layer's network. By default they start as (48, 32, 32),
            or (32, 32, 32) above 20 parents, context included. ``train`` widens those for many
            rows, and ``load_state_dict`` takes the widths that it finds.
        frequencies: The number of sine and cosine pairs of each parent that a network reads: 6, or
            none above 20 parents. Unless it is given, a flow with a context learns from none of
            them in a loop of your own.
        seed: Draws the starting weights. By default torch's global generator does.
        names: The columns' names. Training on a data frame sets them.
        context_names: The names of the context's columns.
        indicators: The indices of context columns that have only two values. Waves would tell a
            network nothing more about them, so it reads none, which saves much time.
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
        indicators: Sequence[int] = (),
        grown_from: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.features = checks.check_count(features, "features", minimum=1)
        self.context = checks.check_count(context, "context")
        self.names = checks.check_names(names, "names", self.features)
        self.context_names = checks.check_names(context_names, "context_names", self.context)
        cdf = config.resolve_cdf(cdf, bound, self.features)
        types = config.resolve_types(supports, self.features, cdf, self.names)
        order = checks.with_indices(order, "order", self.names)
        parents = checks.with_indices(parents, "parents", self.names)
        order, ends, graph = config.resolve_graph(self.features, order, parents, grown_from)

        # The graph is wired twice. The first time, without features, gives the number of parents.
        # That sets the default architecture, whose frequencies set the features.
        stage_types = [types[column] for column in order]
        place_types = [CONTEXT_COLUMN] * self.context + stage_types
        wire = partial(Wiring, self.context, ends, graph)
        most_parents = wire([Features([], None)] * len(place_types)).slots
        architecture = Architecture.for_columns(most_parents, hidden_features, frequencies)
        has_chosen_waves = frequencies is not None
        frequencies = architecture.frequencies
        indicators = sorted(checks.check_columns(indicators, "indicators", self.context))
        layouts = [column.features(frequencies) for column in place_types]
        for place in indicators:
            layouts[place] = CONTEXT_COLUMN.features(0)
        wiring = wire(layouts)

        # The layers come first, as they refuse a flow that is too large for the memory.
        generator = checks.as_generator(seed)
        layers = Layers(wiring, stage_types, cdf, architecture.hidden_features, generator)
        layers.networks.has_free_widths = hidden_features is None
        if has_chosen_waves:
            layers.networks.admit_waves()
        self.coordinates = Coordinates(types, wiring, order, frequencies, indicators)
        self.layers = layers
        self.tilts = Tilts()
        self.history: History | None = None
        self.embedding: Embedding | None = None

    @property
    def architecture(self) -> Architecture:
        """The size of each layer's network."""
        widths = tuple(self.layers.networks.hidden_features)
        return Architecture(widths, self.coordinates.frequencies)

    @property
    def order(self) -> tuple[int, ...]:
        """The column of each layer."""
        return tuple(self.coordinates.order.tolist())

    @property
    def parents(self) -> tuple[tuple[int, ...], ...]:
        """The columns that each column depends on, besides the context."""
        order, wiring = self.order, self.coordinates.wiring
        stages = self.coordinates.order.argsort().tolist()
        return tuple(
            tuple(sorted(order[parent] for parent in wiring.of(stage))) for stage in stages
        )

    @property
    def supports(self) -> tuple[Support, ...]:
        """The support of each column."""
        return tuple(column.support for column in self.types)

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

    def forward(self, x: Data | Observed, context: Data | None = None) -> Tensor:
        """The same as ``log_prob``."""
        return self.log_prob(x, context)

    def log_prob(self, x: Data | Observed, context: Data | None = None) -> Tensor:
        """The log density ``(...)`` of rows ``(..., d)``; -inf for a row outside the supports.

        Of ``Observed`` rows it is the log-likelihood of what was seen, as ``marginal_log_prob``
        gives it. Its gradient is then an unbiased estimate.

        Examples:
            >>> TriangularFlow(3).log_prob(torch.zeros(5, 3)).shape
            torch.Size([5])
        """
        if isinstance(x, Observed):
            return self._observed_log_prob(x, context)
        sum_columns = partial(torch.sum, dim=0, keepdim=True)
        return self._score(x, context, scoring.log_densities, sum_columns).sum(-1)

    def conditional_log_probs(self, x: Data, context: Data | None = None) -> Tensor:
        """The terms log f(x_j | earlier columns) ``(..., d)``, which sum to ``log_prob``.

        Examples:
            >>> flow, x = TriangularFlow(3), torch.zeros(5, 3)
            >>> flow.conditional_log_probs(x).sum(-1).allclose(flow.log_prob(x))
            True
        """
        return self._score(x, context, scoring.log_densities, lambda densities: densities)

    def rosenblatt(
        self, x: Data, context: Data | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """The conditional CDFs u_j = F(x_j | earlier columns) ``(..., d)`` (Rosenblatt 1952).

        They are independent and uniform where x follows the flow. Where a table's CDF has a step,
        ``generator`` draws a uniform point within that step.

        Examples:
            >>> u = TriangularFlow(2).rosenblatt([[-50.0, 50.0]])
            >>> u.round().tolist()
            [[0.0, 1.0]]
        """
        log_odds = partial(scoring.log_odds, generator=generator)
        return self._score(x, context, log_odds, torch.sigmoid)

    def to_normal(
        self, x: Data, context: Data | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """The normal scores ``(..., d)`` of ``rosenblatt(x)``, accurate where u rounds to 0 or 1.

        Examples:
            >>> TriangularFlow(2).to_normal([[-50.0, 50.0]]).isfinite().all()
            tensor(True)
        """
        log_odds = partial(scoring.log_odds, generator=generator)
        return self._score(x, context, log_odds, log_odds_to_normal)

    def inverse_rosenblatt(self, u: Data, context: Data | None = None) -> Tensor:
        """The rows ``(..., d)`` whose ``rosenblatt`` is u. They are finite also for u = 0 or 1.

        Examples:
            >>> flow, u = TriangularFlow(2), torch.tensor([0.3, 0.9])
            >>> flow.rosenblatt(flow.inverse_rosenblatt(u)).allclose(u, atol=1e-4)
            True
        """
        uniform = as_rows(self, u, "u")
        checks.check_range(uniform, "u", 0, 1, "it must lie in [0, 1]")
        limits = torch.finfo(uniform.dtype)

        def log_odds(u: Tensor) -> Tensor:
            # 0 and 1 are read as just beyond the nearest numbers that the dtype has.
            return u.clamp(min=limits.tiny).log() - (1 - u).clamp(min=limits.eps / 4).log()

        return self._invert(uniform, "u", context, log_odds)

    def from_normal(self, z: Data, context: Data | None = None) -> Tensor:
        """The rows ``(..., d)`` whose ``to_normal`` is z.

        Examples:
            >>> flow, z = TriangularFlow(2), torch.tensor([-1.0, 6.0])
            >>> flow.to_normal(flow.from_normal(z)).allclose(z, atol=1e-3)
            True
        """
        scores = as_rows(self, z, "z")
        checks.check_range(scores, "z", -math.inf, math.inf, "it must be a number")

        def log_odds(z: Tensor) -> Tensor:
            return normal_to_log_odds(z.clamp(-_FARTHEST_SCORE, _FARTHEST_SCORE))

        return self._invert(scores, "z", context, log_odds)

    def rsample(
        self,
        n: int | Sequence[int] = (),
        context: Data | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draws as from ``sample``, with gradients in the parameters and the context.

        Examples:
            >>> TriangularFlow(2).rsample(5).requires_grad
            True
        """
        self._check_differentiable()
        return self._draw(n, context, generator)

    def sample_and_log_prob(
        self,
        n: int | Sequence[int] = (),
        context: Data | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Draws ``(*n, d)`` and their log densities ``(*n)``, from one pass.

        It records gradients, as ``rsample`` does.

        Examples:
            >>> flow = TriangularFlow(2)
            >>> x, log_prob = flow.sample_and_log_prob(5)
            >>> log_prob.allclose(flow.log_prob(x), atol=1e-3)
            True
        """
        if torch.is_grad_enabled():
            self._check_differentiable()
        both = self._draw(n, context, generator, scored=True)  # The log densities come last.
        return both[..., :-1].contiguous(), both[..., -1].contiguous()

    def distribution(self, context: Data | None = None) -> FlowDistribution:
        """The flow as a ``torch.distributions.Distribution``, with one law for each context.

        Examples:
            >>> law = TriangularFlow(3, context=1).distribution(torch.zeros(4, 1))
            >>> law.batch_shape, law.event_shape
            (torch.Size([4]), torch.Size([3]))
        """
        return distribution_class()(without_embedding(self), as_context(self, context))

    def transform(self, context: Data | None = None) -> FlowTransform:
        """``from_normal`` as a ``torch.distributions.Transform``, with its log-determinant.

        Examples:
            >>> TriangularFlow(3).transform()(torch.zeros(5, 3)).shape
            torch.Size([5, 3])
        """
        return FlowTransform(without_embedding(self), as_context(self, context))

    def marginal(self, k: int) -> "TriangularFlow":
        """A new flow of the columns ``sorted(order[:k])``, whose density is the exact marginal.

        Examples:
            >>> TriangularFlow(3, order=[2, 0, 1]).marginal(2).order
            (1, 0)
        """
        order = self.order[: checks.check_count(k, "k", minimum=1, maximum=self.features)]
        arguments = parts.leading_arguments(config.arguments_of(self), order)
        flow = config.build(TriangularFlow, arguments, seed=0)
        state = parts.leading_state(without_embedding(self), flow, sorted(order))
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
        """Set the margins and the starting point from rows ``(n, d)``, before a loop of your own.

        ``fit`` and ``train`` do this themselves. Leave out a context that is still to be learned,
        as an encoder's is. It is then taken as it comes, and should be of about unit scale.

        Examples:
            >>> flow = TriangularFlow(1)
            >>> flow.calibrate(torch.linspace(100, 101, 50))
            >>> 100 < flow.inverse_rosenblatt([0.5]).item() < 101
            True
        """
        if not self.layers.is_untrained:
            raise ValueError("this flow is trained, and new margins would undo that; use a new one")
        with plain_mode():
            widths = self.features, None if context is None else self.context
            rows = RowSource.checked(x, context, weights, widths, all_names(self))
            rows.check_exact()
            rows.check_learnable()
            rows.check_within(self.supports)
            declared = config.resolve_tails(tails, self.features, rows.names[0])
            sample = rows.sample()
            if context is None:
                sample = sample._replace(context=sample.x.new_zeros(len(sample.x), self.context))
            calibrate(self.coordinates, self.layers, sample, declared)
            if context is None:
                self.coordinates.leave_context_unscaled()
            else:  # Its margins now give the context unit scale.
                self.layers.networks.set_amplified(False)
        self.names, self.context_names = rows.names

    def match_tails(self, context: Data | None = None) -> None:
        """Give each column the tails that ``calibrate`` estimated, after a loop of your own.

        ``fit`` and ``train`` do this themselves. ``context`` has the training rows' contexts.
        """
        with plain_mode():
            contexts = torch.atleast_2d(as_context(self, context)).cpu()
            # Only the contexts are read, so they stand in for the rows too.
            rows = Rows(contexts, contexts, torch.ones(len(contexts)))
            match_tails(self.coordinates, self.layers, range(self.features), rows, math.inf)

    def save(self, path: FilePath) -> None:
        """Write a model file that ``triflow.load`` opens. If it fails, an old file stays."""
        write_model(path, "flow", config.to_config(self), self)

    def extra_repr(self) -> str:
        return f"features={self.features}, context={self.context}, cdf={self.cdf!r}"

    def _check_differentiable(self) -> None:
        for index, column in enumerate(self.types):
            if not column.has_density:
                name = self.names[index] if self.names else index
                raise ValueError(
                    f"column {name!r} has discrete values, whose draws have no gradient; use sample"
                )

    def _observed_log_prob(self, seen: Observed, context: Data | None) -> Tensor:
        log_probs = self.marginal_log_prob(seen, context)
        if not modes.needs_derivatives(*self.parameters(), as_context(self, context)):
            return log_probs
        # By Fisher's identity, the gradient is the posterior mean of that of complete rows.
        draws = true_values(self, seen, context, _DRAWS_FOR_A_GRADIENT)
        is_possible = log_probs.isfinite() & ~draws.isnan().any(-1)
        complete = self.log_prob(draws.nan_to_num(0), context).where(is_possible, 0).mean(0)
        return log_probs + (complete - complete.detach())

    def _score(
        self,
        x: Data,
        context: Data | None,
        score: Callable[..., Tensor],
        finish: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Apply ``score``, from ``scoring.py``, and then ``finish``, and join the results.

        Each section of a grown flow (the columns that were added together) is scored by itself.
        """
        rows = as_rows(self, x)
        if all(column.has_density for column in self.types):  # In a table, NaN is a value.
            cure = "score a row with missing values by marginal_log_prob"
            checks.check_range(rows, "x", -math.inf, math.inf, cure)

        def apply(section: Section, x: Tensor, context: Tensor) -> Tensor:
            return finish(score(self.coordinates, self.layers, section, x, context)).T

        results = []
        for section in self.coordinates.wiring.sections:
            chunk = scoring_chunk(self.layers, section.stop)
            results.append(
                self._apply_in_chunks(partial(apply, section), rows, "x", context, chunk)
            )
        return torch.cat(results, dim=-1)

    def _invert(
        self, rows: Tensor, name: str, context: Data | None, log_odds: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Give the rows whose conditional CDFs have the ``log_odds`` of these ``rows``."""
        sweep = Sweep(self.coordinates, self.layers)

        def invert(rows: Tensor, context: Tensor) -> Tensor:
            by_stage = rows.T.index_select(0, self.coordinates.order)
            return sweep.quantiles(context, log_odds(by_stage))

        return self._apply_in_chunks(invert, rows, name, context, sampling_chunk(self.coordinates))

    def _draw(
        self,
        n: int | Sequence[int],
        context: Data | None,
        generator: torch.Generator | None,
        scored: bool = False,
    ) -> Tensor:
        """Draw rows. If they are ``scored``, a further column holds their log densities."""
        sweep = Sweep(self.coordinates, self.layers)
        contexts = as_context(self, context)
        batch = checks.check_sample_shape(n) + contexts.shape[:-1]

        def draw(context: Tensor) -> Tensor:
            return sweep.draw(context.to(self.device, self.dtype), generator, scored)

        return map_rows(draw, batch, (contexts,), sampling_chunk(self.coordinates))

    def _apply_in_chunks(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        rows: Tensor,
        name: str,
        context: Data | None,
        chunk: int,
    ) -> Tensor:
        """Broadcast rows against their contexts, and apply a function to ``chunk`` at a time.

        ``name`` is what an error message calls the rows.
        """
        contexts = as_context(self, context)
        batch = checks.check_broadcast(rows, name, contexts)
        # Rows in float64 keep their precision, except on Apple's GPUs, which have no such dtype.
        keeps_float64 = rows.dtype == torch.float64 and self.device.type != "mps"
        dtype = torch.float64 if keeps_float64 else self.dtype

        def apply(rows: Tensor, context: Tensor) -> Tensor:
            return function(rows.to(self.device, dtype), context.to(self.device, dtype))

        return map_rows(apply, batch, (rows, contexts), chunk)
