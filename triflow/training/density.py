"""Fit a flow to an unnormalised log density, by rounds of importance sampling.

There are no rows to train on, so they are made. The sampler's tempering gives a first, rough set.
Each round then trains the flow by likelihood with ``train_on``, draws from it, and weighs the draws
by the target's density over their own. This minimises the Kullback-Leibler divergence from the
target to the flow, which punishes a missed region, and it needs no gradient of the target.

Progress is measured by the *effective share*: the effective sample size of the weighted draws over
their number. It is 1 when the flow equals the target.
"""

import inspect
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor
from tqdm.auto import tqdm

from triflow import checks
from triflow.cdfs.functions import widen
from triflow.checks import Data, Seed
from triflow.columns import ColumnType
from triflow.flow import TriangularFlow
from triflow.flow.construction.config import Supports
from triflow.history import History
from triflow.inference.sampler import Weights
from triflow.inference.sampler.tempering import temper
from triflow.inference.sampler.weights import effective_size, greatest_power, log_mean
from triflow.modes import training_mode
from triflow.training import recipe
from triflow.training.draws import by_likelihood, train_on_draws

LogDensity = Callable[[Tensor], Data]

_ROWS_A_CALL = 4096  # The user's function gets at most this many rows, to bound its memory.

# The first draws are tempered from a normal law. It starts narrow, as a user's function may
# overflow far out, and each further search can reach about 100 times as far.
_FIRST_DRAWS = 4096
_FIRST_SCALE = 3.0
_SEARCHES = 8
_MCMC_MOVES = 4
# These two are in standard deviations of that normal law. Draws whose median ends beyond the edge
# have not reached the target's bulk. Float32 noise is too coarse for draws with a finer spread.
_EDGE = 4.0
_FINEST_SPREAD = 1e-3
_FEWEST_VALUES = 4  # Draws with fewer distinct values in a column cannot show its shape.

# Short rounds find the target's extent, which grows a little with each. Long ones refine the fit.
_SHORT_ROUNDS = (5, 16)  # These are the fewest and the most.
_SHORT_DRAWS = 2**14
_SHORT_STEPS = 200
# Short rounds go on while the effective share grows by this factor in two rounds.
_LEAST_SHARE_GROWTH = 1.1
# After these rounds a new flow is built, as calibration on the first, rough draws fits badly.
_RESTART_AFTER_ROUNDS = (1, 3)
_LONG_DRAWS = 2**16
GOOD_SHARE = 0.97  # There is little to gain beyond this effective share.

# Draws are plentiful, so training aims at precision, with a low rate and large batches.
_LEARNING_RATE = 0.008
_BATCH_SIZE = 384

# About one coordinate of each draw's normal noise is multiplied by ``_WIDENING``. The importance
# weight corrects for that only to the power ``_WIDENING_CORRECTION``, so far regions count extra.
# The flow then learns them too, as it must: there, one poorly fitted draw can outweigh thousands.
_WIDENING = 2.0
_MOST_WIDENED = 0.3  # A coordinate is widened with at most this probability.
_WIDENING_CORRECTION = 0.8
_FARTHEST_SCORE = 5.0  # A user's function may overflow beyond it.

# One huge weight would make a round seem to have gained nothing, and end the short rounds early.
_CAPPED_WEIGHTS = 8
_LEAST_TRAINING_SHARE = 0.05  # Weights are evened out until this share of the draws is effective.

# A fit is poor below this effective share. A heavy tail of weights makes that share too hopeful,
# so more is asked above the Pareto k that Vehtari et al. (2024) give as the limit.
_POOR_SHARE = 0.2
_POOR_SHARE_IF_HEAVY = 0.5
_HEAVY_K = 0.7
_TYPICAL_K = 0.3  # The fit of k starts here.
_NEGLIGIBLE_WEIGHT = 1e-100  # That fit would overflow on weights this far below the largest.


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


class _Draws(NamedTuple):
    """Rows ``(n, d)``, and their log importance weights ``(n,)``: log target - log proposal.

    Both are on the CPU.
    """

    x: Tensor
    log_weights: Tensor

    def capped(self) -> Tensor:
        """Return the log weights with the few largest cut to one size."""
        cap = self.log_weights.topk(min(_CAPPED_WEIGHTS, len(self.x))).values[-1]
        return self.log_weights.clamp(max=cap) if cap.isfinite() else self.log_weights

    def training_weights(self) -> Tensor:
        """Return the weights, evened out by a power of at most 1 so that enough rows count."""
        log_weights = self.capped()
        size = min(
            _LEAST_TRAINING_SHARE * len(log_weights), float(log_weights.isfinite().sum()) / 2
        )
        power = greatest_power(log_weights[None], log_weights.new_ones(1), size)
        return (power * log_weights).softmax(0)


@dataclass(frozen=True)
class _Target:
    """The user's log density, with the dtype and the device of the rows that it takes."""

    function: LogDensity
    dtype: torch.dtype
    device: torch.device

    @torch.no_grad()
    def log_density(self, x: Tensor) -> Tensor:
        """Return its checked values ``(n,)``. It gets copies of the rows, which it may change."""
        batches = x.to(self.device, self.dtype).split(_ROWS_A_CALL)
        return torch.cat([checks.as_log_densities(self.function(b.clone()), b) for b in batches])

    def weigh(self, x: Tensor, log_proposal: Tensor) -> _Draws:
        log_weights = self.log_density(x) - log_proposal.cpu()
        return _Draws(x.cpu(), log_weights.where(log_weights.isfinite(), -math.inf))


@training_mode()
def fit_density(
    log_density: LogDensity,
    features: int,
    supports: Supports = None,
    seed: Seed = 0,
    progress: bool = True,
    *,
    rounds: int = 2,
    steps: int = recipe.LONG_STEPS,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> TriangularFlow:
    """Fit a flow whose density is proportional to ``exp(log_density(x))``.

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
        device: Where the flow trains and stays, and where ``log_density`` gets its rows. By default
            the CPU.
        **options: Those of ``TriangularFlow``, such as ``names``, ``order`` and ``parents``.

    Examples:
        >>> flow = fit_density(lambda x: -x.square().sum(1), 2, progress=False, rounds=0, steps=20)
        >>> round(flow.history.log_evidence, 1)  # log(pi)
        1.1
    """
    known = {*inspect.signature(TriangularFlow).parameters}
    known |= {"progress", "rounds", "steps", "dtype", "device"}
    checks.check_keywords("fit_density", options, sorted(known))
    if not callable(log_density):
        raise TypeError(f"log_density must be a function of rows, not {log_density!r}")
    if options.get("context"):
        raise ValueError("fit_density takes no context; fit one flow for each")
    checks.check_count(rounds, "rounds")
    checks.check_count(steps, "steps", minimum=1)
    generator = checks.as_generator(seed)
    device = checks.check_device(device or "cpu")
    target = _Target(log_density, dtype or torch.get_default_dtype(), device)
    options.setdefault("frequencies", 0)

    def new_flow() -> TriangularFlow:
        return TriangularFlow(features, supports=supports, seed=generator, **options).to(device)

    @torch.no_grad()
    def plain_draws(count: int) -> _Draws:
        return target.weigh(*flow.sample_and_log_prob(count, None, generator))

    flow = new_flow()
    draws = _first_draws(target, flow.types, generator)
    shares: list[float] = []
    long_rounds = 0  # This is the number of the next long round, or 0 while rounds are short.
    with tqdm(desc="density", unit=" rounds", disable=not progress) as bar:
        while True:
            round_steps = steps if long_rounds else min(steps, _SHORT_STEPS)
            training = by_likelihood(round_steps, _LEARNING_RATE, _BATCH_SIZE)
            history = train_on_draws(flow, draws.x, draws.training_weights(), training, generator)
            size = effective_size(plain_draws(_FIRST_DRAWS).capped())
            shares.append(float(size) / _FIRST_DRAWS)
            bar.update()
            bar.set_postfix_str(f"effective {shares[-1]:.0%}")

            if long_rounds or _has_settled(shares):
                long_rounds += 1
            if history.interrupted or long_rounds > rounds or shares[-1] > GOOD_SHARE:
                break
            count = _LONG_DRAWS if long_rounds else _SHORT_DRAWS
            draws = target.weigh(*_widened_draws(flow, count, generator))
            if len(shares) in _RESTART_AFTER_ROUNDS:
                flow = new_flow()

    flow.history = report = _report(history, plain_draws(_LONG_DRAWS).log_weights)
    if progress:
        print(report, file=sys.stderr)
    least_share = _POOR_SHARE_IF_HEAVY if report.pareto_k > _HEAVY_K else _POOR_SHARE
    if report.effective_share < least_share:
        warnings.warn(
            f"the fit to the density is poor: {report}. Declare the supports, put scales and other "
            "shared parameters first in order, or allow more rounds",
            stacklevel=3,
        )
    return flow


def _has_settled(shares: list[float]) -> bool:
    """Tell whether the short rounds, which gave these effective shares, have stopped gaining."""
    fewest, most = _SHORT_ROUNDS
    if len(shares) < fewest:
        return False
    return len(shares) >= most or shares[-1] < _LEAST_SHARE_GROWTH * max(shares[:-2])


def _first_draws(
    target: _Target, columns: Sequence[ColumnType], generator: torch.Generator
) -> _Draws:
    """Return distinct, rough draws of the target in a random order, all of one weight."""
    x = _explore(target, columns, generator).unique(dim=0).to(target.dtype)
    for column, values in enumerate(x.T):
        if len(values.unique()) < _FEWEST_VALUES:
            raise ValueError(
                f"the density's peak at {float(values[0]):g} in column {column} is too narrow for "
                f"{x.dtype}; pass dtype=torch.float64, or measure that column from the peak"
            )
    shuffled = x[torch.randperm(len(x), generator=generator)]
    return _Draws(shuffled, torch.zeros(len(x), dtype=torch.float64))


def _explore(target: _Target, columns: Sequence[ColumnType], generator: torch.Generator) -> Tensor:
    """Temper a normal law into the target, with each column's support mapped onto the line.

    If the draws end far out in that normal law, or in a tiny region of it, the search is repeated
    from a normal law that is centred on them and rescaled.
    """
    centre = torch.zeros(len(columns), dtype=torch.float64)
    scale = centre + _FIRST_SCALE
    has_found_mass = False

    def rows(noise: Tensor) -> Tensor:
        lines = zip(columns, (centre + scale * noise).T, strict=True)
        return torch.stack([column.from_line(line) for column, line in lines], dim=1)

    def weigh(noise: Tensor, _: Tensor) -> Weights:
        x = rows(noise)
        pairs = zip(columns, x.T, strict=True)
        log_slope = sum(column.support.to_line(values)[1] for column, values in pairs)
        log_proposal = log_slope - noise.square().sum(1) / 2
        return Weights(target.log_density(x) - log_proposal, torch.zeros(len(x)))

    for _ in range(_SEARCHES):
        start = torch.randn(1, _FIRST_DRAWS, len(columns), generator=generator)
        sample = temper(weigh, torch.arange(1), start, _MCMC_MOVES, generator)
        if not sample.effective_size:  # The target was zero at every draw, so search more widely.
            scale = _EDGE * scale
            continue
        has_found_mass = True
        noise = sample.noise[0]
        middle = noise.median(0).values
        spread = noise.std(0)
        overshoot = middle.abs().where(middle.abs() > _EDGE, 0)
        if not overshoot.any() and spread.min() > _FINEST_SPREAD:
            return rows(noise)
        centre = centre + scale * middle
        scale = scale * (_EDGE * spread.clamp(min=_FINEST_SPREAD**2)).maximum(overshoot)
    if not has_found_mass:
        raise ValueError("log_density was -inf at nearly every point tried; declare its supports")
    raise ValueError(
        "log_density seems to have no finite integral, as its draws run off or close in without "
        "end; check its sign, and give every column a proper prior or a support"
    )


@torch.no_grad()
def _widened_draws(
    flow: TriangularFlow, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return about ``count`` draws that reach further than the flow's, and their log density."""
    scores = torch.randn(count, flow.features, generator=generator)
    probability = min(1 / flow.features, _MOST_WIDENED)
    scores, log_ratios = widen(scores, lambda z: -(z**2) / 2, _WIDENING, probability, generator)
    is_safe = (scores.abs() < _FARTHEST_SCORE).all(1)
    x = flow.from_normal(scores[is_safe])
    return x, flow.log_prob(x).cpu() + _WIDENING_CORRECTION * log_ratios[is_safe].sum(1)


def _report(history: History, log_weights: Tensor) -> DensityHistory:
    """Add the figures that the log weights of fresh draws give to the last round's history."""
    count = len(log_weights)
    size = float(effective_size(log_weights))
    return DensityHistory(
        **vars(history),
        log_evidence=float(log_mean(log_weights)),
        evidence_error=math.sqrt(max(1 / max(size, 1) - 1 / count, 0)),
        draws=count,
        effective_size=size,
        pareto_k=pareto_k(log_weights),
    )


def pareto_k(log_weights: Tensor) -> float:
    """Fit a generalised Pareto law to the largest 3 sqrt(n) of n weights, and return its shape.

    This is the diagnostic of Vehtari et al. (2024). It is infinite if a few weights dominate.
    """
    largest = log_weights.topk(math.ceil(3 * len(log_weights) ** 0.5) + 1).values
    weights = (largest - largest[0]).exp().numpy()
    excess = (weights[:-1] - weights[-1]).clip(np.finfo(float).tiny)
    median = np.median(excess)
    if not median > _NEGLIGIBLE_WEIGHT:
        return math.inf
    return float(scipy.stats.genpareto.fit(excess / median, _TYPICAL_K, floc=0)[0])
