"""The query methods of ``TriangularFlow``, which turn tensors into evidence and back.

Each checks its arguments, makes one condition of each row of the batch that they broadcast to, and
calls its namesake in ``inference/queries.py``. ``tables/queries/methods.py`` does the same for data
frames, with the same keywords.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data, Name, Seed
from triflow.flow.inputs import as_context, as_rows
from triflow.flow.sweep import Sweep
from triflow.inference import queries
from triflow.inference.arguments import generator_of, row_labels, sort_given
from triflow.inference.conditional import Conditional
from triflow.inference.evidence import Evidence
from triflow.inference.posterior import Posterior
from triflow.modes import plain_mode

if TYPE_CHECKING:
    from triflow.flow.module import TriangularFlow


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
        full_shape = (*shape, *contexts.shape[:-1])
        with plain_mode():
            evidence, rows = _evidence_of(flow, given, do, full_shape)
            posterior, conditions = _posterior(
                flow, evidence, rows, contexts, checks.as_generator(generator)
            )
            series = conditions.expand(full_shape).reshape(
                math.prod(shape), contexts.shape[:-1].numel()
            )
            return queries.sample(posterior, series, qmc).view(*full_shape, flow.features)

    @torch.no_grad()
    @plain_mode()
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
                frame or an array. In those, NaN is not known, and the column itself is not read.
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
        if checks.column_labels(given) or isinstance(given, Tensor | np.ndarray):
            evidence, rows = _observed(_other_columns(flow, given, index))
        else:
            evidence, rows = _evidence_of(flow, given, None, None)
            if evidence.fixed[:, index].any():
                raise ValueError(f"given fixes {column!r}, the column whose law is asked for")
        contexts = as_context(flow, context)
        if max(len(rows), contexts.ndim - 1) > 1:
            raise ValueError("given and context must each have one row, or a flat batch of rows")
        posterior, _ = _posterior(
            flow, evidence, rows, contexts, generator_of(seed, generator), "given"
        )
        name = flow.names[index] if flow.names else index
        return queries.conditional(
            posterior, index, name, row_labels([given, context], len(posterior))
        )

    @torch.no_grad()
    @plain_mode()
    def impute(
        self,
        x: Data,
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
            x: Rows ``(..., d)``.
            context: One context, or one for each row.
            n: A count or a shape of copies. By default there is one, with the shape of ``x``.
            generator: Makes the draws repeatable.
            columns: The columns to fill, by default all. A NaN in another stays, and says nothing.
            point: Whether to put in the mean of each cell's law, in place of a draw.
            structural: As for a table. It matters only to columns that can be missing.
            seed: A number, in place of a generator.

        Examples:
            >>> from triflow import TriangularFlow
            >>> TriangularFlow(2).impute([[0.5, math.nan]], n=3, seed=0).isnan().sum()
            tensor(0)
        """
        flow = self._flow
        shape = checks.check_sample_shape(() if n is None else n)
        copies = None if checks.check_copies_wanted(shape, point) is None else math.prod(shape)
        x = as_rows(flow, x)
        checks.check_supported(x, "x", flow.supports)
        wanted = torch.zeros(flow.features, dtype=torch.bool)
        wanted[slice(None) if columns is None else _indices(flow, columns, "columns")] = True
        posterior, conditions = _given_rows(flow, x, context, generator_of(seed, generator))
        rows, _ = queries.impute(posterior, wanted, copies, structural)
        rows = rows.view(*shape, *conditions.shape, flow.features)
        return rows.where(x.isnan().cpu() & wanted, x.to(rows)).to(flow.device)

    @torch.no_grad()
    @plain_mode()
    def marginal_log_prob(
        self,
        x: Data,
        context: Data | None = None,
        *,
        seed: Seed = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Give the log density ``(...)`` of those cells of the rows ``(..., d)`` that are not NaN.

        It is exact if their parents are among them, and otherwise estimated by particles.

        Examples:
            >>> from triflow import TriangularFlow
            >>> TriangularFlow(2).marginal_log_prob([[0.5, math.nan]]).shape
            torch.Size([1])
        """
        flow = self._flow
        posterior, conditions = _given_rows(
            flow, as_rows(flow, x), context, generator_of(seed, generator)
        )
        return queries.marginal_log_prob(posterior)[conditions].to(
            flow.device, posterior.contexts.dtype
        )

    @torch.no_grad()
    @plain_mode()
    def blame(
        self,
        x: Data,
        context: Data | None = None,
        *,
        seed: Seed = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """If one cell of a row ``(..., d)`` is a stray value, give the probability that it is each.

        Examples:
            >>> from triflow import TriangularFlow
            >>> TriangularFlow(2).blame([0.1, 80.0]).argmax()
            tensor(1)
        """
        flow = self._flow
        posterior, conditions = _given_rows(
            flow, as_rows(flow, x), context, generator_of(seed, generator)
        )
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
        return queries.blame(posterior, suspects)[conditions].to(
            flow.device, posterior.contexts.dtype
        )

    @torch.no_grad()
    @plain_mode()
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

        Each cell keeps its rank. Only a discrete cell's is random, within its step.

        Examples:
            >>> from triflow import TriangularFlow
            >>> TriangularFlow(2).counterfactual(torch.tensor([0.5, 1.0]), do={1: 3.0})
            tensor([0.5000, 3.0000])
        """
        flow = self._flow
        x = as_rows(flow, x)
        checks.check_finite(x, "x")
        checks.check_supported(x, "x", flow.supports)
        settings, rows = _evidence_of(flow, None, do, None)
        values = settings.values.view(*rows, flow.features)
        x = x.expand(*checks.check_broadcast(x, "x, beside do,", values), -1)
        evidence, rows = _observed(values.to(x.dtype).expand_as(x))
        evidence = replace(evidence, forced=evidence.fixed)
        contexts = as_context(flow, context)
        posterior, conditions = _posterior(
            flow, evidence, rows, contexts, generator_of(seed, generator)
        )
        before = x.expand(*conditions.shape, -1).reshape(-1, flow.features)
        return queries.counterfactual(posterior, before).view(*conditions.shape, flow.features)


def _indices(flow: "TriangularFlow", columns: Sequence[Name], argument: str) -> list[int]:
    indices = [checks.index_of(column, argument, flow.names) for column in columns]
    return list(checks.check_columns(indices, argument, flow.features))


def _observed(x: Tensor) -> tuple[Evidence, torch.Size]:
    """Give the evidence of rows ``(..., d)`` in which NaN is unknown, and their batch shape."""
    return Evidence.observed(x.detach().cpu().reshape(-1, x.shape[-1])), x.shape[:-1]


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
        x = (
            as_rows(flow, given, "given")
            .cpu()
            .double()
            .index_fill(-1, torch.tensor(index), math.nan)
        )
    checks.check_supported(x, "given", flow.supports)
    return x


def _evidence_of(
    flow: "TriangularFlow", given: Any, do: Any, shape: tuple[int, ...] | None
) -> tuple[Evidence, torch.Size]:
    """Give the evidence of two mappings, and its batch shape, which broadcasts to ``shape``.

    Without a shape the longest value sets one, and the evidence is in float64.
    """
    values, ranges, sets, interventions = sort_given(given, do)
    if sets:
        raise TypeError(
            f"given[{next(iter(sets))!r}] is a set, but a flow has no categories; use an Interval"
        )
    dtype = torch.float64 if shape is None else flow.dtype
    tables = []
    for argument, entries in (("given", values), ("do", interventions)):
        table = checks.as_given(entries, argument, flow.features, flow.names, shape, dtype, False)
        checks.check_supported(table, argument, flow.supports)
        tables.append(table)
    seen, forced = torch.broadcast_tensors(*tables)
    evidence, rows = _observed(seen)
    for column, (low, high) in checks.as_ranges(ranges, flow.names, flow.supports).items():
        evidence = evidence.within(column, low, high)
    settings, _ = _observed(forced)
    # One column can go by its name in one mapping, and by its index in the other.
    if (settings.fixed & ~evidence.may_be_missing).any():
        raise ValueError("given and do name the same column; it is either observed or set")
    return evidence.with_values(settings.fixed, settings.values, forced=True), rows


def _given_rows(
    flow: "TriangularFlow", x: Tensor, context: Data | None, generator: torch.Generator
) -> tuple[Posterior, Tensor]:
    """Condition the flow on the cells of each row ``(..., d)`` that are not NaN."""
    return _posterior(flow, *_observed(x), as_context(flow, context), generator)


def _posterior(
    flow: "TriangularFlow",
    evidence: Evidence,
    rows: torch.Size,
    contexts: Tensor,
    generator: torch.Generator,
    argument: str = "x",
) -> tuple[Posterior, Tensor]:
    """Broadcast evidence of the batch shape ``rows`` against contexts ``(..., c)``.

    Returns:
        The flow under those conditions, and their indices in the shape of the whole batch.
    """
    batch = checks.check_broadcast(evidence.low.view(*rows, flow.features), argument, contexts)
    evidence = evidence.take(torch.arange(len(evidence)).view(rows).expand(batch).flatten())
    dtype = torch.promote_types(flow.dtype, evidence.low.dtype)
    evidence = replace(evidence, low=evidence.low.to(dtype), high=evidence.high.to(dtype))
    contexts = contexts.to("cpu", dtype).expand(*batch, -1).reshape(len(evidence), flow.context)
    posterior = Posterior(Sweep(flow.coordinates, flow.layers), evidence, contexts, generator)
    return posterior, torch.arange(len(evidence)).view(batch)
