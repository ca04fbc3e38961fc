"""Fit a flow to an unnormalised log density, by rounds of importance sampling."""

import math
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import genpareto
from torch import Tensor
from tqdm.auto import tqdm

from triflow import checks
from triflow.checks import Data, Seed
from triflow.flow import TriangularFlow
from triflow.flow.config import Supports
from triflow.history import History
from triflow.inference.importance import effective_size, tempering
from triflow.inference.particles import anneal
from triflow.modes import training_mode
from triflow.rows import RowSource
from triflow.training import recipe
from triflow.training.api import train_on
from triflow.training.run import Settings
from triflow.training.split import Folds, Split

LogDensity = Callable[[Tensor], Data]

_ROWS_A_CALL = 4096
_FEWEST_VALUES = 4
_POOR_K = 0.7  # the limit of Vehtari et al. (2024)
_POOR_SHARES = (0.2, 0.5)  # effective, with k below that limit and above it
_FARTHEST = 5.0  # a normal score; a user's function may overflow beyond


@dataclass
class DensityHistory(History):
    """The last round's record, and how well the flow does as a proposal for the target.

    Attributes:
        log_evidence: The log of the target's integral.
        evidence_error: Its standard error.
        draws: The fresh draws behind these figures.
        effective_size: How many draws of the target they are worth, once they are weighted.
        pareto_k: The shape of the weights' tail. Above 0.7, the flow all but misses a part of the
            target, and the error and the size are too hopeful.
    """

    log_evidence: float = math.nan
    evidence_error: float = math.nan
    draws: int = 0
    effective_size: float = 0.0
    pareto_k: float = math.nan

    @property
    def effective_share(self) -> float:
        return self.effective_size / self.draws

    def __str__(self) -> str:
        return (
            f"log evidence {self.log_evidence:.3f} +- {self.evidence_error:.3f}, effective sample "
            f"size {self.effective_size:,.0f} of {self.draws:,} ({self.effective_share:.0%}), "
            f"Pareto k {self.pareto_k:.2f}"
        )


class Weighted(NamedTuple):
    """Draws, and the log of the target's density over their own."""

    x: Tensor
    log_weights: Tensor

    @property
    def share(self) -> float:
        return float(effective_size(self.log_weights.softmax(0))) / len(self.x)

    def capped(self) -> "Weighted":
        """Without the luck of the few largest weights."""
        cap = self.log_weights.topk(recipe.CAPPED).values[-1]
        return self._replace(log_weights=self.log_weights.clamp(max=cap))

    def evened(self) -> Tensor:
        """The capped weights, to a power that leaves enough rows to train on."""
        capped = self.capped().log_weights[None]
        least = min(recipe.LEAST_SHARE * len(self.x), float(capped.isfinite().sum()) / 2)
        return (tempering(capped, capped.new_ones(1), least) * capped[0]).softmax(0)


@training_mode()
@checks.takes_options_of(TriangularFlow)
def fit_density(
    log_density: LogDensity,
    features: int,
    supports: Supports = None,
    seed: Seed = 0,
    progress: bool = True,
    *,
    rounds: int = recipe.LONG_ROUNDS,
    steps: int = recipe.LONG_STEPS,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> TriangularFlow:
    """A flow whose density is proportional to ``exp(log_density(x))``.

    ``flow.history`` has the evidence, the effective sample size and Pareto k. A poor fit warns.

    Args:
        log_density: Maps rows ``(n, features)`` to ``(n,)``, with -inf where the density is 0. It
            needs no gradient, and is called on about half a million rows.
        features: The number of columns.
        supports: As for ``TriangularFlow``.
        seed: Makes the run repeatable.
        progress: Whether to show a progress bar, and the result, on standard error.
        rounds: The most rounds of drawing, weighting and training, after the short first ones.
        steps: The most steps in a round.
        dtype: That of the rows. By default torch's.
        **options: Those of ``TriangularFlow``, such as ``names``, ``order`` and ``parents``.

    Examples:
        >>> flow = fit_density(lambda x: -x.square().sum(1), 2, progress=False, rounds=0, steps=20)
        >>> round(flow.history.log_evidence, 1)  # log(pi)
        1.1
    """
    if not callable(log_density):
        raise TypeError(f"log_density must be a function of rows, not {log_density!r}")
    if options.get("context"):
        raise ValueError("fit_density takes no context; fit one flow for each")
    checks.check_count(rounds, "rounds")
    checks.check_count(steps, "steps", minimum=1)
    generator, dtype = checks.as_generator(seed), dtype or torch.get_default_dtype()

    options.setdefault("frequencies", 0)

    def new_flow() -> TriangularFlow:
        return TriangularFlow(features, supports=supports, seed=generator, **options)

    @torch.no_grad()
    def target(x: Tensor) -> Tensor:
        pieces = x.to(dtype).split(_ROWS_A_CALL)
        return torch.cat([checks.as_log_densities(log_density(own.clone()), own) for own in pieces])

    @torch.no_grad()
    def weighted(flow: TriangularFlow, count: int, wide: bool = False) -> Weighted:
        x, own = (
            _widened(flow, count, generator)
            if wide
            else flow.sample_and_log_prob(count, None, generator)
        )
        return Weighted(x, (target(x) - own).nan_to_num(-math.inf, -math.inf, -math.inf))

    flow, shares, long = new_flow(), [0.0], 0
    x = _explore(target, flow.types, generator).unique(dim=0).to(dtype)
    _check_resolved(x)
    found = Weighted(x[torch.randperm(len(x), generator=generator)], torch.zeros(len(x)).double())
    with tqdm(desc="density", unit=" rounds", disable=not progress) as bar:
        while True:
            history = _train(
                flow, found, steps if long else min(steps, recipe.SHORT_STEPS), generator
            )
            shares.append(weighted(flow, recipe.FIRST_DRAWS).capped().share)
            bar.update()
            bar.set_postfix_str(f"effective {shares[-1]:.0%}")
            long += bool(long) or _has_settled(shares)
            if history.interrupted or long > rounds or shares[-1] > recipe.GOOD_SHARE:
                break
            found = weighted(flow, recipe.LONG_DRAWS if long else recipe.SHORT_DRAWS, wide=True)
            flow = new_flow() if len(shares) - 1 in recipe.FRESH_ROUNDS and not long else flow
    flow.history = report = _report(history, weighted(flow, recipe.LONG_DRAWS))
    if progress:
        print(report, file=sys.stderr)
    if report.effective_share < _POOR_SHARES[report.pareto_k > _POOR_K]:
        warnings.warn(
            f"the fit to the density is poor: {report}. Declare the supports, put scales and other "
            "shared parameters first in order, or allow more rounds",
            stacklevel=4,
        )
    return flow


def _has_settled(shares: list[float]) -> bool:
    """Whether the short rounds, which gave these effective shares, have stopped gaining."""
    fewest, most = recipe.SHORT_ROUNDS
    return len(shares) > most or (len(shares) > fewest and shares[-1] < 1.1 * max(shares[:-2]))


def _explore(target: LogDensity, types: Sequence[Any], generator: torch.Generator) -> Tensor:
    """Rough draws of the target, by tempering from a normal law on the columns' lines.

    That law starts narrow, as a user's function may overflow far out. It moves and widens for as
    long as the draws end at its edge.
    """
    centre = torch.zeros(len(types), dtype=torch.float64)
    scale, middle = centre + recipe.FIRST_SCALE, None

    def rows(noise: Tensor) -> Tensor:
        line = centre + scale * noise
        return torch.stack([own.from_line(y) for own, y in zip(types, line.T, strict=True)], 1)

    def weigh(offset: list[Tensor], noise: Tensor, _: Tensor) -> Tensor:
        x = rows(noise)
        slopes = sum(own.support.to_line(v)[1] for own, v in zip(types, x.T, strict=True))
        values = torch.as_tensor(target(x)) - slopes + 0.5 * noise.square().sum(1)
        # Particles take a very low weight for a broken rule, so the first best counts as 0.
        offset[:] = offset or [values.amax().nan_to_num(0, 0, 0)]
        return values - offset[0]

    for _ in range(recipe.SEARCHES):
        noise = anneal(partial(weigh, []), len(types), recipe.FIRST_DRAWS, generator)
        if len(noise) < recipe.FIRST_DRAWS / 4:
            scale = 4 * scale
            continue
        middle, spread = noise.median(0).values, noise.std(0)
        if middle.abs().max() < 4 and spread.min() > 1e-3:
            return rows(noise)
        centre = centre + scale * middle
        scale = scale * (4 * spread.clamp(min=1e-6)).maximum(middle.abs() * (middle.abs() > 4))
    if middle is None:
        raise ValueError("log_density was -inf at nearly every point tried; declare its supports")
    raise ValueError(
        "log_density seems to have no finite integral, as its draws run off or close in without "
        "end; check its sign, and give every column a proper prior or a support"
    )


def _check_resolved(x: Tensor) -> None:
    """Refuse a peak that falls between the numbers of the rows' dtype."""
    for column, values in enumerate(x.T):
        if len(values.unique()) < _FEWEST_VALUES:
            raise ValueError(
                f"the density's peak at {float(values[0]):g} in column {column} is too narrow for "
                f"{x.dtype}; pass dtype=torch.float64, or measure that column from the peak"
            )


def _widened(flow: TriangularFlow, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draws that reach further than the flow's own, and the log density to weigh them by."""
    z, share = torch.randn(count, flow.features, generator=generator), min(1 / flow.features, 0.3)
    wide = recipe.WIDENING * z
    z = wide.where((torch.rand(z.shape, generator=generator) < share) & (wide.abs() < _FARTHEST), z)
    ratios = (0.5 * z.double().square() * (1 - recipe.WIDENING**-2)).exp() / recipe.WIDENING
    x = flow.from_normal(z)
    return x, flow.log_prob(x) + recipe.UNDONE * (1 - share + share * ratios).log().sum(1)


def _train(
    flow: TriangularFlow, found: Weighted, steps: int, generator: torch.Generator
) -> History:
    weights = found.evened()
    if not flow.coordinates.calibrated:
        flow.calibrate(found.x[::2], weights=weights[::2])
        flow.coordinates.margins.stretch.chances.zero_()  # a proposal's tails are best left heavy
    settings = Settings(
        "likelihood",
        progress=False,
        steps=steps,
        batch_size=recipe.DENSITY_BATCH,
        learning_rate=recipe.DENSITY_RATE,
        distributed=False,
    )
    rows = RowSource.checked(found.x, None, weights, names=flow.all_names)
    held_out = np.arange(len(rows)) % 10 == 0
    split = Split(rows.subset(~held_out), rows.subset(held_out), Folds.none(int((~held_out).sum())))
    return train_on(flow, split, settings, generator)


def _report(history: History, found: Weighted) -> DensityHistory:
    count, size = len(found.x), found.share * len(found.x)
    return DensityHistory(
        **vars(history),
        log_evidence=float(found.log_weights.logsumexp(0)) - math.log(count),
        evidence_error=math.sqrt(max(1 / max(size, 1) - 1 / count, 0)),
        draws=count,
        effective_size=size,
        pareto_k=pareto_k(found.log_weights),
    )


def pareto_k(log_weights: Tensor) -> float:
    """The shape of a generalised Pareto law for the largest 3 sqrt(n) weights (Vehtari et al.)."""
    largest = log_weights.topk(math.ceil(3 * len(log_weights) ** 0.5) + 1).values
    weights = (largest - largest[0]).exp().numpy()
    excess = (weights[:-1] - weights[-1]).clip(1e-300)
    if not np.isfinite(excess).all() or np.median(excess) < 1e-100:
        return math.inf
    return float(genpareto.fit(excess / np.median(excess), 0.3, floc=0)[0])
