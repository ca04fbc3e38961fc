"""The query methods of ``TriangularFlow``, which turn tensors into evidence and back.

Each checks its arguments, broadcasts them to a batch, and calls the function of the same name in
``inference/queries.py``. Each row of that batch is one *condition*: a context, and what is known of
the row. ``tables/queries/methods.py`` does the same for data frames, with the same keywords.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data, Name, Seed
from triflow.flow.inputs import as_context, as_rows
from triflow.flow.sweep import Sweep
from triflow.inference import queries
from triflow.inference.arguments import generator_of, query, row_labels, sort_given
from triflow.inference.conditional import Conditional
from triflow.inference.evidence import Evidence
from triflow.inference.posterior import Posterior
from triflow.modes import plain_mode
from triflow.observed import Observed, Readings

if TYPE_CHECKING:
    from triflow.flow.module import TriangularFlow


class _Stated(NamedTuple):
    """A caller's values, ranges and interventions for a batch of rows.

    Attributes:
        values: The rows ``(..., d)``, with NaN in the cells that have no value.
        forced: A mask ``(d,)`` of the columns that ``do`` sets.
        ranges: The ends of some columns' ranges.
        argument: What an error calls the values.
        readings: What is known of each cell, if the rows came as ``Observed``.
        log_widths: What each row's log density lacks, for the ranges that were taken as points.
    """

    values: Tensor
    forced: Tensor | bool = False
    ranges: Mapping[int, tuple[float, float]] = {}
    argument: str = "x"
    readings: Readings | None = None
    log_widths: Tensor | float = 0.0


class FlowQueries:
    """The query methods of ``TriangularFlow``, which inherits them.

    None of them records gradients. In each, ``seed`` is a number or a generator that makes the
    result repeatable, and a ``generator`` takes its place.
    """

    @property
    def _flow(self) -> "TriangularFlow":
        return cast("TriangularFlow", self)

    @torch.no_grad()
    def sample(
        self,
        n: int | Sequence[int] = (),
        context: Data | None = None,
        given: Mapping[Any, Any] | None = None,
        qmc: bool = False,
        generator: torch.Generator | None = None,
        *,
        do: Mapping[Any, Data] | None = None,
        seed: Seed = None,
    ) -> Tensor:
        """Draw rows ``(*n, d)``, or ``(*n, B, d)`` for contexts ``(B, c)``, without gradients.

        Args:
            n: A count or a shape.
            context: One context, or a batch of them.
            given: ``{column: value}``, with one value, one for each row, or an ``Interval``. The
                draws are exact if the parents of these columns have values too. Otherwise they come
                from particles, and a poor sample raises ``ConditioningError``.
            qmc: Whether to use scrambled Sobol points. A power of two is the best count for them.
            generator: Makes the draws repeatable.
            do: ``{column: value}`` to set from outside. Only the columns that depend on it change.
            seed: A number, in place of a generator.

        Examples:
            >>> from triflow import TriangularFlow
            >>> TriangularFlow(3).sample(2, given={0: 1.5}, seed=0)[:, 0]
            tensor([1.5000, 1.5000])
        """
        flow = self._flow
        if generator is None and seed is not None:
            generator = checks.as_generator(seed)
        if given is None and do is None and not qmc:
            return flow._draw(n, context, generator)
        shape, contexts = checks.check_sample_shape(n), as_context(flow, context)
        batch = contexts.shape[:-1]
        with plain_mode():
            stated = _read_mappings(flow, given, do, (*shape, *batch))
            generator = checks.as_generator(generator)
            posterior, conditions = _posterior(flow, stated, contexts, generator)
            by_draw = conditions.expand(shape + batch).reshape(math.prod(shape), math.prod(batch))
            return queries.sample(posterior, by_draw, qmc).view(*shape, *batch, flow.features)

    @query
    def conditional(
        self,
        column: Name,
        given: Any = None,
        context: Data | None = None,
        *,
        seed: Seed = 0,
        generator: torch.Generator | None = None,
    ) -> Conditional:
        """Give one column's law in each of B rows: its mean, quantiles, CDF, density and draws.

        Args:
            column: An index or a name.
            given: A mapping as for ``sample``, with one value or B for each column, or B rows as a
                frame, an array or ``Observed``. In those, NaN is not known, and the column itself
                is not read.
            context: One context, or B.
            seed: For a law that comes from draws.
            generator: In place of the seed.

        Examples:
            >>> from triflow import TriangularFlow
            >>> law = TriangularFlow(2).conditional(1, {0: [-1.0, 0.0, 1.0]})
            >>> law.quantile([0.05, 0.95]).shape
            torch.Size([2, 3])
        """
        flow = self._flow
        (index,) = _indices(flow, [column], "column")
        if isinstance(given, Observed):
            stated = _read_rows(flow, given, "given", unread=index)
            given = given.x
        elif checks.column_labels(given) or isinstance(given, Tensor | np.ndarray):
            stated = _Stated(_other_columns(flow, given, index), argument="given")
        else:
            stated = _read_mappings(flow, given, None, None)
            if not stated.values[..., index].isnan().all():
                raise ValueError(f"given fixes {column!r}, the column whose law is asked for")
        contexts = as_context(flow, context)
        if max(stated.values.ndim, contexts.ndim) > 2:
            raise ValueError("given and context must each have one row, or a flat batch of rows")
        posterior, _ = _posterior(flow, stated, contexts, generator_of(seed, generator))
        labels = row_labels([given, context], len(posterior))
        name = flow.names[index] if flow.names else index
        return queries.conditional(posterior, index, name, labels)

    @query
    def impute(
        self,
        x: Data | Observed,
        context: Data | None = None,
        n: int | Sequence[int] | None = (),
        generator: torch.Generator | None = None,
        *,
        columns: Sequence[Name] | None = None,
        point: bool = False,
        structural: bool = False,
        seed: Seed = None,
    ) -> Tensor:
        """Give copies ``(*n, ..., d)`` of the rows, with each NaN drawn given the rest of its row.

        Args:
            x: Rows ``(..., d)``. Of ``Observed`` ones, a censored cell is drawn within its range,
                and a noisy one is replaced by a true value.
            context: One context, or one for each row.
            n: A count or a shape of copies. By default there is one, with the shape of ``x``.
            generator: Makes the draws repeatable.
            columns: The columns to fill, by default all. A NaN in another stays, and says nothing.
            point: Whether to put in the mean of each cell's law, in place of a draw.
            structural: Has no effect, as in a table model's ``impute``.
            seed: A number, in place of a generator.

        Examples:
            >>> from triflow import TriangularFlow
            >>> TriangularFlow(2).impute([[0.5, math.nan]], n=3, seed=0).isnan().sum()
            tensor(0)
        """
        flow = self._flow
        shape = checks.check_sample_shape(() if n is None else n)
        stated = _read_rows(flow, x)
        x = stated.values
        is_unknown = x.isnan().cpu() | (stated.readings.is_uncertain if stated.readings else False)
        checks.check_supported(x.masked_fill(is_unknown.to(x.device), math.nan), "x", flow.supports)
        if stated.readings:
            ends = x.new_tensor([[support.low, support.high] for support in flow.supports])
            cure = "that limit leaves no value within the column's support"
            checks.refuse_cells(*stated.readings.outside(*ends.T), "x", cure, flow.names or ())
        to_fill = torch.zeros(flow.features, dtype=torch.bool)
        to_fill[slice(None) if columns is None else _indices(flow, columns, "columns")] = True
        posterior, conditions = _given_rows(flow, stated, context, seed, generator)
        copies = math.prod(shape) if shape else None
        rows, _ = queries.impute(posterior, to_fill, copies, point)
        rows = rows.view(*shape, *conditions.shape, flow.features)
        return rows.where(is_unknown & to_fill, x.to(rows)).to(flow.device)

    @query
    def marginal_log_prob(
        self,
        x: Data | Observed,
        context: Data | None = None,
        *,
        seed: Seed = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Give the log density ``(...)`` of those cells of the rows ``(..., d)`` that are not NaN.

        Of ``Observed`` rows, it is the log-likelihood of all that was seen. It is exact if nothing
        that was seen depends on an unknown cell, and otherwise estimated by particles.

        Examples:
            >>> from triflow import TriangularFlow
            >>> TriangularFlow(2).marginal_log_prob([[0.5, math.nan]]).shape
            torch.Size([1])
        """
        flow = self._flow
        stated = _read_rows(flow, x)
        posterior, conditions = _given_rows(flow, stated, context, seed, generator)
        totals = queries.marginal_log_prob(posterior)[conditions] + stated.log_widths
        return totals.to(flow.device, posterior.contexts.dtype)

    @query
    def blame(
        self,
        x: Data,
        context: Data | None = None,
        *,
        seed: Seed = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Supposing that one cell of a row ``(..., d)`` is wrong, give each cell's probability.

        Examples:
            >>> from triflow import TriangularFlow
            >>> TriangularFlow(2).blame([0.1, 80.0]).argmax()
            tensor(1)
        """
        flow = self._flow
        stated = _Stated(as_rows(flow, x))
        posterior, conditions = _given_rows(flow, stated, context, seed, generator)
        evidence = posterior.evidence
        suspects = (
            queries.Suspect(
                [index],
                others=evidence.without(torch.arange(flow.features) == index),
                observed=evidence.fixed[:, index],
                impossible=~column.is_possible(evidence.values[:, index].contiguous()),
            )
            for index, column in enumerate(flow.types)
        )
        probabilities = queries.blame(posterior, suspects)[conditions]
        return probabilities.to(flow.device, posterior.contexts.dtype)

    @query
    def counterfactual(
        self,
        x: Data,
        do: Mapping[Any, Data],
        context: Data | None = None,
        *,
        seed: Seed = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Give the rows ``(..., d)`` as they would have been with these values set.

        Each other cell keeps its conditional CDF value. For a discrete cell, that value is drawn
        within the CDF's step.

        Examples:
            >>> from triflow import TriangularFlow
            >>> TriangularFlow(2).counterfactual(torch.tensor([0.5, 1.0]), do={1: 3.0})
            tensor([0.5000, 3.0000])
        """
        flow = self._flow
        x = as_rows(flow, x)
        checks.check_finite(x, "x")
        checks.check_supported(x, "x", flow.supports)
        stated = _read_mappings(flow, None, do, None)
        x = x.expand(*checks.check_broadcast(x, "x, beside do,", stated.values), -1)
        stated = _Stated(stated.values.to(x.dtype).expand_as(x), stated.forced)
        contexts = as_context(flow, context)
        posterior, conditions = _posterior(flow, stated, contexts, generator_of(seed, generator))
        before = x.expand(*conditions.shape, -1).reshape(-1, flow.features)
        return queries.counterfactual(posterior, before).view(*conditions.shape, flow.features)


@plain_mode()
@torch.no_grad()
def true_values(flow: "TriangularFlow", seen: Observed, context: Data | None, count: int) -> Tensor:
    """Draw completed rows ``(count, ..., d)``. Unlike ``impute``, it refuses no impossible row."""
    posterior, conditions = _given_rows(flow, _read_rows(flow, seen), context, 0, None)
    rows, _ = queries.impute(posterior, torch.ones(flow.features, dtype=torch.bool), count, False)
    return rows.view(count, *conditions.shape, flow.features).to(flow.device)


def _indices(flow: "TriangularFlow", columns: Sequence[Name], argument: str) -> list[int]:
    indices = [checks.index_of(column, argument, flow.names) for column in columns]
    return checks.check_columns(indices, argument, flow.features)


def _other_columns(flow: "TriangularFlow", given: Any, index: int) -> Tensor:
    """Read an array, or a frame of any columns, as rows with NaN in the column at this index."""
    if labels := checks.column_labels(given):
        others = {
            label: given[label]
            for label in labels
            if checks.index_of(label, "given", flow.names) != index
        }
        x = checks.as_given(others, "given", flow.features, flow.names, None, torch.float64, True)
        x = x.expand(len(given), -1)
    else:
        x = as_rows(flow, given, "given").to("cpu", torch.float64, copy=True)
        x[..., index] = math.nan
    checks.check_supported(x, "given", flow.supports)
    return x


def _read_rows(
    flow: "TriangularFlow", x: Data | Observed, argument: str = "x", unread: int | None = None
) -> _Stated:
    """Read rows ``(..., d)``. Of ``Observed`` ones, the column ``unread`` becomes a hole."""
    if not isinstance(x, Observed):
        return _Stated(as_rows(flow, x, argument), argument=argument)
    values, readings = x.checked(argument, flow.features, flow.names)
    if unread is not None:
        readings = readings.with_holes(torch.arange(flow.features) == unread)
    readings.check_unwrapped(flow.supports, argument)
    spreads = Sweep(flow.coordinates, flow.layers).spreads
    is_smooth = torch.tensor([column.has_density for column in flow.types])
    readings, log_widths = readings.sharpened(spreads.where(is_smooth, 0))
    return _Stated(values, argument=argument, readings=readings, log_widths=log_widths)


def _read_mappings(
    flow: "TriangularFlow", given: Any, do: Any, shape: tuple[int, ...] | None
) -> _Stated:
    """Read ``given`` and ``do`` as rows of this batch shape, in the flow's dtype.

    If ``shape`` is None, the longest list of values sets it, and the rows are float64.
    """
    values, ranges, sets, interventions = sort_given(given, do)
    if sets:
        name = next(iter(sets))
        raise TypeError(f"given[{name!r}] is a set, but a flow has no categories; use an Interval")
    dtype = torch.float64 if shape is None else flow.dtype

    def read(entries: dict, argument: str) -> Tensor:
        x = checks.as_given(entries, argument, flow.features, flow.names, shape, dtype, False)
        checks.check_supported(x, argument, flow.supports)
        return x

    observed, settings = read(values, "given"), read(interventions, "do")
    set_columns = checks.keyed(interventions, "do", flow.names).keys()
    # One column can go by its name in one mapping, and by its index in the other.
    if checks.keyed(values | ranges, "given", flow.names).keys() & set_columns:
        raise ValueError("given and do name the same column; it is either observed or set")
    forced = torch.tensor([column in set_columns for column in range(flow.features)])
    ends = checks.as_ranges(ranges, flow.names, flow.supports)
    return _Stated(observed.where(settings.isnan(), settings), forced, ends, "given")


def _given_rows(
    flow: "TriangularFlow", stated: _Stated, context: Data | None, seed: Seed, generator: Seed
) -> tuple[Posterior, Tensor]:
    """Condition the flow on what is known of each row ``(..., d)``."""
    return _posterior(flow, stated, as_context(flow, context), generator_of(seed, generator))


def _posterior(
    flow: "TriangularFlow", stated: _Stated, contexts: Tensor, generator: torch.Generator
) -> tuple[Posterior, Tensor]:
    """Make a condition of each row of the batch that the values and the contexts broadcast to.

    Returns:
        The flow under those conditions, and their indices in the shape of that batch.
    """
    checks.check_device(flow.device, "a condition, a query or qmc=True")
    batch = checks.check_broadcast(stated.values, stated.argument, contexts)
    count = math.prod(batch)
    dtype = torch.promote_types(flow.dtype, stated.values.dtype)

    def as_conditions(table: Tensor) -> Tensor:
        return table.cpu().expand(*batch, -1).reshape(count, table.shape[-1])

    contexts = as_conditions(contexts).to(dtype)
    if stated.readings:
        evidence = Evidence.read(Readings(*map(as_conditions, stated.readings)), dtype)
    else:
        evidence = Evidence.observed(as_conditions(stated.values).to(dtype), forced=stated.forced)
    for column, (low, high) in stated.ranges.items():
        evidence = evidence.within(column, low, high)
    sweep = Sweep(flow.coordinates, flow.layers, flow.tilts)
    return Posterior(sweep, evidence, contexts, generator), torch.arange(count).view(batch)
