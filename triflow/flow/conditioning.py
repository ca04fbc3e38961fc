"""Draws given the values of some columns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.cdfs.normal import normal_to_log_odds
from triflow.flow.chunks import map_rows, sampling_chunk
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Conditionals, Layers
from triflow.flow.particles import Weigh, draw_noise
from triflow.flow.sampler import generate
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


def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The first of each set of equal rows, NaN included, and the set of each row."""
    table = np.ascontiguousarray(rows.double().nan_to_num(math.inf).numpy())
    keys = table.view(f"V{table.itemsize * table.shape[1]}")[:, 0]
    _, first, sets = np.unique(keys, return_index=True, return_inverse=True)
    return torch.from_numpy(first), torch.from_numpy(sets)


class Given(NamedTuple):
    """Conditions on a flow: rows ``(conditions, d)`` with NaN where free, and their contexts."""

    coordinates: Coordinates
    layers: Layers
    values: Tensor
    context: Tensor

    def draw(self, conditions: Tensor, noise: Tensor, generator: torch.Generator | None) -> Tensor:
        """A row for each condition index, from normal noise ``(n, d)``.

        Without a generator the noise must be used as it is, which only exact conditions allow.
        """
        wiring, order = self.coordinates.wiring, self.coordinates.order.cpu()
        first, sets = distinct_rows(torch.cat([self.values, self.context], dim=1))
        fixed = ~self.values[:, order].isnan()
        needed = upstream(fixed, fixed, [wiring.of(stage) for stage in range(wiring.stages)])
        if generator:
            condition_noise(noise, first[sets][conditions], needed, self._weigh, generator)
        elif needed.any():
            raise ValueError(
                "qmc=True can be given only columns whose parents are all given too; fit with "
                "those columns first in order"
            )
        return self._map(noise, conditions, weighing=False)

    def _weigh(self, noise: Tensor, conditions: Tensor) -> Tensor:
        return self._map(noise, conditions, weighing=True)

    def _map(self, noise: Tensor, conditions: Tensor, weighing: bool) -> Tensor:
        coordinates, device = self.coordinates, self.coordinates.spread.device

        def build(noise: Tensor, conditions: Tensor) -> Tensor:
            values, context = (x[conditions[:, 0]].to(device) for x in (self.values, self.context))
            fixed = ~values.T[coordinates.order].isnan()
            levels = coordinates.levels(values.nan_to_num(0), context)[0][coordinates.context :]
            targets = normal_to_log_odds(noise.T.to(device))
            log_weights = torch.zeros_like(levels)
            spread = coordinates.spread[coordinates.context :, None]
            last = int(fixed.any(1).cumsum(0).argmax())  # later stages do not change the weights

            def choose(stages: int | Tensor, laws: Conditionals, prediction: Tensor) -> Tensor:
                known = fixed[stages].view_as(prediction)
                residual = (levels[stages] - prediction.view_as(levels[stages])) / spread[stages]
                residual = residual.view_as(prediction)
                if weighing and known.any():
                    densities = laws.log_density(residual).where(known, 0).to(levels.dtype)
                    log_weights[stages] = densities.view_as(levels[stages])
                if known.all() or (weighing and isinstance(stages, int) and stages > last):
                    return residual
                return residual.where(known, laws.quantile(targets[stages].view_as(prediction)))

            rows = generate(coordinates, self.layers, context, choose)
            return log_weights.sum(0) if weighing else rows.where(values.isnan(), values)

        chunk = sampling_chunk(self.layers, coordinates.context)
        return map_rows(build, (len(noise),), (noise, conditions[:, None]), chunk)


def draw_given(
    coordinates: Coordinates,
    layers: Layers,
    n: tuple[int, ...],
    rows: tuple[int, ...],
    values: Tensor,
    contexts: Tensor,
    generator: torch.Generator,
    qmc: bool = False,
) -> Tensor:
    """Draws ``(*n, *rows, d)``. ``values`` ``(..., d)`` and ``contexts`` broadcast to that."""
    dtype = torch.promote_types(coordinates.spread.dtype, values.dtype)
    batch = torch.broadcast_shapes(values.shape[:-1], contexts.shape[:-1])
    count, width = math.prod(batch), values.shape[-1]
    with plain_mode():
        values, contexts = (
            x.cpu().to(dtype).expand(*batch, -1).reshape(count, x.shape[-1])
            for x in (values, contexts)
        )
        conditions = torch.arange(count).view(batch).expand(n + rows).flatten()
        if qmc:  # every context gets the same points
            noise = sobol_scores(math.prod(n), width, generator).to(dtype)
            noise = noise.repeat_interleave(math.prod(rows), dim=0)
        else:
            noise = torch.randn(len(conditions), width, generator=generator)
        given = Given(coordinates, layers, values, contexts)
        return given.draw(conditions, noise, None if qmc else generator).view(*n, *rows, width)
