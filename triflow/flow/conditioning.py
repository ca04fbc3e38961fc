"""Draws given the values of some columns."""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.cdfs.functions import Noise
from triflow.cdfs.normal import normal_to_log_odds
from triflow.columns import Mixed
from triflow.columns.outcomes import MISSING
from triflow.flow.chunks import map_rows, sampling_chunk
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.flow.particles import BROKEN, Weigh, draw_noise
from triflow.flow.sampler import Drawn, Known, complete
from triflow.flow.solving import Solver
from triflow.modes import plain_mode

# More draws of one condition come from several independent populations.
_MOST_DRAWS = 16_384


def sobol_scores(count: int, width: int, generator: torch.Generator) -> Tensor:
    """The normal scores ``(count, width)`` of scrambled Sobol points, in float64."""
    seed = checks.draw_seed(generator)
    with plain_mode():
        engine = torch.quasirandom.SobolEngine(width, scramble=True, seed=seed)
        points = engine.draw(max(count, 1), dtype=torch.float64)[:count]
    # The points lie on a grid that includes 0, so they move to the middle of its cells.
    return torch.special.ndtri(points.clamp(max=1 - 2.0**-30) + 2.0**-31)


def upstream(weighted: Tensor, fixed: Tensor, parents: Sequence[Sequence[int]]) -> Tensor:
    """The free stages ``(conditions, stages)`` on which the weighted stages' laws depend."""
    needed = np.zeros(fixed.shape[::-1], dtype=bool)
    is_weighted, is_free = weighted.T.numpy(), ~fixed.T.numpy()
    for stage in reversed(range(len(parents))):
        needed[list(parents[stage])] |= is_weighted[stage] | needed[stage]
    return torch.from_numpy(needed & is_free).T


def condition_noise(
    noise: Tensor, conditions: Tensor, needed: Tensor, weigh: Weigh, generator: torch.Generator
) -> None:
    """Replace the entries of normal noise ``(n, stages)`` that each row's condition bears on.

    ``conditions`` ``(n,)`` indexes ``needed``, the result of ``upstream``. The weights are asked
    for with noise of all stages.
    """
    rows = needed.any(1)[conditions].nonzero()[:, 0]
    if not len(rows):
        return
    rows = rows[conditions[rows].argsort(stable=True)]
    stages = needed.any(0).nonzero()[:, 0]

    def weigh_needed(values: Tensor, which: Tensor) -> Tensor:
        return weigh(
            values.new_zeros(len(values), noise.shape[1]).index_copy_(1, stages, values), which
        )

    # Populations of like size run together.
    batches: dict[int, list[Tensor]] = {}
    for own in rows.split(conditions[rows].unique_consecutive(return_counts=True)[1].tolist()):
        for part in own.tensor_split(math.ceil(len(own) / _MOST_DRAWS)):
            batches.setdefault((len(part) // 64).bit_length(), []).append(part)
    for parts in batches.values():
        counts = torch.tensor([len(part) for part in parts])
        which, most = conditions[[int(part[0]) for part in parts]], int(counts.max())
        drawn = draw_noise(weigh_needed, which, len(stages), most, generator)
        noise[torch.cat(parts)[:, None], stages] = drawn[torch.arange(most) < counts[:, None]].to(
            noise
        )


def distinct_rows(tables: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The first of each set of rows that are equal in all tables, and the set of each row."""
    table = np.hstack(
        [np.ascontiguousarray(own.numpy()).view(np.uint8) for own in tables if own.shape[1]]
    )
    keys = np.ascontiguousarray(table).view(f"V{table.shape[1]}")[:, 0]
    _, first, sets = np.unique(keys, return_index=True, return_inverse=True)
    return torch.from_numpy(first), torch.from_numpy(sets)


def draw_given(
    coordinates: Coordinates,
    layers: Layers,
    known: Known,
    contexts: Tensor,
    conditions: Tensor,
    generator: torch.Generator,
    noise: Tensor | None = None,
) -> Tensor:
    """A row for each index into the conditions: ``known`` and ``contexts``, which are on the CPU.

    Normal ``noise`` ``(n, d)`` is used as it is, which only exact conditions allow.
    """
    wiring, order, device = coordinates.wiring, coordinates.order.cpu(), coordinates.spread.device
    can_miss = [
        isinstance(own, Mixed) and own.shares[MISSING] > 0 for own in coordinates.margins.types
    ]
    known = known._replace(present=known.present & torch.tensor(can_miss))
    watched = torch.zeros_like(known.fixed)
    for column, allowed in known.allowed.items():
        watched[:, column] = ~allowed.all(1)
    fixed, weighted = known.fixed[:, order], (known.fixed | known.present | watched)[:, order]
    needed = upstream(weighted, fixed, [wiring.of(stage) for stage in range(wiring.stages)])
    solver = Solver(coordinates.margins.types, known)
    needed |= (watched & ~known.fixed | solver.noisy(watched))[:, order]
    last = int(weighted.any(0).cumsum(0).argmax())  # later stages do not change the weights
    # A stage on which no condition bears is drawn afresh, which needs no root search.
    inverted = (needed.any(0) | (noise is not None)).tolist()
    like = layers.networks.biases[0]
    ruled = any(own.relations for own in coordinates.mixed.values())

    def build(noise: Tensor, which: Tensor, weighing: bool) -> Tensor:
        rows, stages = which[:, 0], last + 1 if weighing else wiring.stages
        own, fresh = known.take(rows, device), Noise.fresh((stages, len(rows)), like, generator)
        if chosen := [stage for stage in range(stages) if inverted[stage]]:
            wide = normal_to_log_odds(noise.T[chosen].to(device))
            fresh = fresh._replace(log_odds=fresh.log_odds.to(wide.dtype))
            fresh.log_odds[chosen] = wide

        def draw(count: int) -> Drawn:
            leading = Noise(fresh.picks[:count], fresh.log_odds[:count], generator)
            context = contexts[rows].to(device)
            return complete(coordinates, layers, context, leading, inverted[:count], own)

        log_weights = solver.solve(own, rows, noise, lambda count: draw(count).values.T)
        values, _, scores = draw(stages)
        if not weighing:
            return own.values.where(own.fixed, coordinates.restore(values).T)
        log_weights += (
            cast(Tensor, scores).nan_to_num(-math.inf, None, BROKEN if ruled else -math.inf).sum(0)
        )
        for stage, column in enumerate(order[:stages].tolist()):
            if (allowed := own.allowed.get(column)) is not None:
                codes = values[stage].nan_to_num(allowed.shape[1] - 1).long()
                log_weights += allowed.gather(1, codes[:, None])[:, 0].log()
        return log_weights

    def run(noise: Tensor, which: Tensor, weighing: bool = True) -> Tensor:
        function, chunk = partial(build, weighing=weighing), sampling_chunk(coordinates)
        return map_rows(function, (len(noise),), (noise, which[:, None]), chunk)

    if noise is None:
        noise = torch.randn(len(conditions), wiring.stages, generator=generator)
        parts = known.values.nan_to_num(math.inf), known.fixed, known.present, contexts
        first, sets = distinct_rows([*parts, *known.allowed.values()])
        condition_noise(noise, first[sets][conditions], needed, run, generator)
    elif needed.any():
        raise ValueError(
            "qmc=True can be given only columns whose parents are all given too; fit with "
            "those columns first in order"
        )
    return run(noise, conditions, weighing=False)


def draw_batch(
    coordinates: Coordinates,
    layers: Layers,
    n: tuple[int, ...],
    rows: tuple[int, ...],
    values: Tensor,
    contexts: Tensor,
    generator: torch.Generator,
    qmc: bool = False,
    filling: bool = False,
) -> Tensor:
    """Draws ``(*n, *rows, d)``. ``values``, NaN where free, and ``contexts`` broadcast to that.

    When ``filling``, a free value is drawn given that it is not missing.
    """
    dtype = torch.promote_types(coordinates.spread.dtype, values.dtype)
    batch = torch.broadcast_shapes(values.shape[:-1], contexts.shape[:-1])
    count, width = math.prod(batch), values.shape[-1]
    with plain_mode():
        values, contexts = (
            x.cpu().to(dtype).expand(*batch, -1).reshape(count, x.shape[-1])
            for x in (values, contexts)
        )
        conditions, noise = torch.arange(count).view(batch).expand(n + rows).flatten(), None
        if qmc:  # every context gets the same points
            noise = sobol_scores(math.prod(n), width, generator).to(dtype)
            noise = noise.repeat_interleave(math.prod(rows), dim=0)
        known = Known(values, ~values.isnan(), values.isnan() & filling, {})
        drawn = draw_given(coordinates, layers, known, contexts, conditions, generator, noise)
        return drawn.view(*n, *rows, width)
