"""The game between a law of true rows and a discriminator that sees only their observations.

The law is a set of weighted *particles*, drawn from a flow. Each round observes them, fits the
discriminator D, and adds to each particle's log weight its *credit*: the mean *payoff* 2 log(2 D)
of its outputs. That is a step on the non-saturating loss of a GAN. Near D = 1/2 the payoff is
log(c / g), and the step is one of EM, which is slow to undo a blur. So the steps have momentum.

From time to time a new flow is fitted to the particles and replaces them. That smooths
away the noise of the simulations. The result is fitted to the particles of the last rounds.
"""

import itertools
import math
import sys
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import scipy
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from tqdm.auto import tqdm

from triflow import checks
from triflow.checks import Data
from triflow.conditioners.dependence import is_auto
from triflow.flow import TriangularFlow
from triflow.flow.construction.config import DeclaredTails, resolve_tails
from triflow.history import History
from triflow.inference.sampler.weights import effective_size, greatest_power
from triflow.observed import Observed
from triflow.rows import RowSource
from triflow.training import recipe
from triflow.training.draws import by_likelihood, train_on_draws
from triflow.training.options import Options, plan
from triflow.training.process.discriminator import TWIN_STEPS, Discriminator
from triflow.training.process.simulator import Observe, Simulator, seeded_globals
from triflow.training.process.start import try_starts
from triflow.training.process.tracing import Particles, Simulation, Tracer
from triflow.training.run import train_on
from triflow.training.split import split_rows

_PARTICLES = 2**14
_FEWEST_DEFAULT_STEPS = 800  # However few the rows, the law needs some rounds to leave its start.
# EM's step is 1, and with Nesterov's momentum a step beyond 4/3 oscillates.
_STEP = 1.1
_MOMENTUM = 0.9
_MOMENTUM_DELAY = 3  # The momentum of round k is at most k / (k + 3), as in Nesterov's method.
# A payoff counts as at most this far below the median. The twins differ wildly in the far tails.
_LARGEST_LOSS = 2.0
# A step is shortened until, from equal weights, it would leave this share of particles effective.
_LEAST_SHARE_A_STEP = 0.3
_RENEWAL_SHARE = 0.3  # The particles are replaced when a smaller share of them is effective.
# Shortened steps are the way in from a far start. This many are allowed besides the full ones.
_MOST_SHORT_ROUNDS = 40
# A renewal's flow can be rough, as later rounds correct it.
_RENEWAL_STEPS = 450
_RENEWAL_RATE = 0.015
_NEIGHBOURS = 8  # A new particle takes the mean velocity of so many old ones.
_FINAL_STEPS = 1000  # More would only fit the noise of the particles.
# The result is fitted to the mean law of this last share of the rounds, which has less noise.
_AVERAGED_SHARE = 0.24
_ROUNDS_A_REAL_TWIN = 6  # A longer game magnifies the noise in c more, so c averages more twins.
# A fit is poor if the AUC exceeds this by three of its standard errors.
_POOR_AUC = 0.55


@dataclass
class ProcessHistory(History):
    """The record of the last fit to simulated true rows, and how well the result explains the data.

    Attributes:
        rounds: The number of rounds of the game.
        auc: How well the discriminator tells held-out real observations from those of the flow's
            draws, from 0.5 for not at all to 1. Different laws may give the same observations, so
            0.5 does not prove the law right.
    """

    rounds: int = 0
    auc: float = math.nan

    def __str__(self) -> str:
        return f"AUC {self.auc:.3f} between real and simulated observations, {self.rounds} rounds"


def check_process_options(
    observe: Any, options: Options, context: Any, embedding: Any, order: Any, parents: Any
) -> None:
    """Refuse the arguments of ``fit`` that cannot go with ``observe``."""
    if not callable(observe):
        raise TypeError(f"observe must be a function of rows, not {observe!r}")
    if context is not None or embedding is not None:
        raise ValueError(
            "observe takes no context or embedding. Make the context's columns part of the true "
            "rows, let observe pass them through, and condition on them with given="
        )
    if options.checkpoint is not None:
        raise ValueError("a fit with observe cannot resume, so it takes no checkpoint")
    if is_auto(order) or is_auto(parents):
        raise ValueError("with observe there are no true rows, so list the order and the parents")


def fit_process(
    real: RowSource,
    validation: Data | None,
    observe: Observe,
    new_flow: Callable[[], TriangularFlow],
    tails: DeclaredTails,
    options: Options,
    generator: torch.Generator,
) -> TriangularFlow:
    """Train a ``new_flow()``, so that ``observe`` turns its draws into rows like the ``real`` ones.

    ``options.steps`` are those of g in all rounds together. The other options are the last fit's.
    """
    flow = new_flow()
    declared_tails = resolve_tails(tails, flow.features, None)
    plan(options, flow.order, _PARTICLES)  # This checks the schedule before the game begins.
    if real.readings or isinstance(validation, Observed):
        raise TypeError("with observe the rows must be plain; let observe censor or blur them")
    real.check_learnable()
    width, _ = real.widths
    steps = options.steps or max(recipe.default_steps(len(real)), _FEWEST_DEFAULT_STEPS)
    rounds = math.ceil(steps / TWIN_STEPS)
    dtype = torch.float64 if real.x.dtype == "float64" else torch.get_default_dtype()
    simulator = Simulator(observe, width, dtype, flow.device)

    with seeded_globals(checks.draw_seed(generator), flow.device):
        game = _Game(real, validation, simulator, new_flow, rounds, generator)
        interrupted = game.play(options.progress)

        rows = game.mean_law()
        last_fit = replace(options, steps=min(steps, _FINAL_STEPS), progress=False)
        split = split_rows(rows, None, last_fit, generator)
        history = train_on(flow, split, last_fit, generator, declared_tails)
        history.interrupted |= interrupted
        flow.history = report = ProcessHistory(
            **vars(history), rounds=game.rounds_played, auc=game.auc(flow)
        )

    if options.progress:
        print(report, file=sys.stderr)
    auc_error = (12 * game.discriminator.held_out.effective_count) ** -0.5
    if report.auc > _POOR_AUC + 3 * auc_error and not report.interrupted:
        warnings.warn(
            f"the flow does not explain the observations: {report}. Check that observe can give "
            "such rows, declare the supports, or allow more steps",
            stacklevel=5,
        )
    return flow


class _Game:
    """The two players. The process is checked, and the start chosen, before any round.

    Attributes:
        rounds: The number of full steps to take.
        particles: The law of the true rows.
        recent: The particles after each of the latest rounds.
        velocity: The discounted sum of each particle's credits.
    """

    def __init__(
        self,
        real: RowSource,
        validation: Data | None,
        simulator: Simulator,
        new_flow: Callable[[], TriangularFlow],
        rounds: int,
        generator: torch.Generator,
    ) -> None:
        self.new_flow = new_flow
        self.rounds = rounds
        self.generator = generator
        self.dtype = simulator.dtype
        self.rounds_played = 0
        supports = new_flow().supports
        scores = self._draw_scores(len(supports))
        multiple, trials = try_starts(simulator, supports, real.sample().x, scores)

        twins = math.ceil(rounds / _ROUNDS_A_REAL_TWIN)
        self.discriminator = Discriminator(real, validation, twins, simulator.device, generator)
        start, _ = min(trials, key=lambda trial: self.discriminator.misfit(trial[1]))
        self.particles = Particles.evenly_weighted(start.from_normal(scores, self.dtype), scores)
        self.velocity = torch.zeros(_PARTICLES, dtype=torch.float64)
        self.recent = deque([self.particles], math.ceil(_AVERAGED_SHARE * rounds))
        self.tracer = Tracer(simulator, multiple, self.particles.x, generator)

    def play(self, progress: bool) -> bool:
        """Play all rounds, and tell whether Ctrl-C ended them early."""
        full_rounds = 0
        most_rounds = self.rounds + _MOST_SHORT_ROUNDS
        bar = tqdm(desc="observe", total=self.rounds, unit=" rounds", disable=not progress)
        try:
            with bar:
                while full_rounds < self.rounds and self.rounds_played < most_rounds:
                    if self._is_renewal_due():
                        self._renew_particles()
                    is_full = self._play_round()
                    full_rounds += is_full
                    bar.update(is_full)
        except KeyboardInterrupt:
            warnings.warn("the game was interrupted; the flow has its law so far", stacklevel=6)
            return True
        return False

    def mean_law(self) -> RowSource:
        """Give the particles of the latest rounds, each once, with the sum of its weights."""
        rows, weights = [], []
        for _, same_rows in itertools.groupby(self.recent, lambda particles: id(particles.x)):
            laws = list(same_rows)
            rows.append(laws[0].x)
            weights.append(torch.stack([law.log_weights.softmax(0) for law in laws]).sum(0))
        return RowSource.checked(torch.cat(rows), None, torch.cat(weights))

    def auc(self, flow: TriangularFlow) -> float:
        """Score how well the discriminator tells the real observations from this flow's."""
        simulation = self.tracer.simulate(self._draw_particles(flow))
        return self.discriminator.auc(simulation.observations)

    def _play_round(self) -> bool:
        """Move the particles' weights by one step, and tell whether it was a full one."""
        simulation = self.tracer.simulate(self.particles)
        self.discriminator.learn(simulation.observations)
        credits = self._credits(simulation)

        momentum = min(self.rounds_played / (self.rounds_played + _MOMENTUM_DELAY), _MOMENTUM)
        velocity = momentum * self.velocity + credits
        step = _STEP * (momentum * velocity + credits)
        length = greatest_power(step[None], step.new_ones(1), _LEAST_SHARE_A_STEP * _PARTICLES)
        self.velocity = length * velocity
        log_weights = self.particles.log_weights + length * step
        self.particles = self.particles._replace(log_weights=log_weights)
        self.recent.append(self.particles)
        self.rounds_played += 1
        return bool(length == 1)

    def _credits(self, simulation: Simulation) -> Tensor:
        """Give each particle the mean of its outputs' centred payoffs.

        A particle with fewer outputs than most gets less, and one with none gets 0. So the law
        moves slowly where the process seldom looks, and not at all where it never does.
        """
        _, traced, sources = simulation
        payoffs = 2 * logsigmoid(self.discriminator.logits(traced))
        payoffs = payoffs.clamp(min=payoffs.median() - _LARGEST_LOSS)
        payoffs -= payoffs.mean()
        places = sources.flatten()
        totals = places.bincount(payoffs.repeat_interleave(sources.shape[1]), _PARTICLES)
        counts = places.bincount(minlength=_PARTICLES).double()
        return totals / counts.clamp(min=counts.mean())

    def _is_renewal_due(self) -> bool:
        """Tell whether the weights are too uneven, or the number of rounds has just doubled.

        A flow blurs what it cannot follow, such as the steps that rounding leaves in the weights.
        Later rounds correct for that blur, so little is left for the last fit to add.
        """
        has_doubled = self.rounds_played > 1 and self.rounds_played.bit_count() == 1
        size = float(effective_size(self.particles.log_weights))
        return has_doubled or size < _RENEWAL_SHARE * _PARTICLES

    def _renew_particles(self) -> None:
        """Draw new particles from a flow of the old, with the velocities of old ones nearby.

        An exact search for those is slow in many columns, so it grows rougher with their number.
        """
        flow = self.new_flow()
        x, _, log_weights = self.particles
        options = by_likelihood(_RENEWAL_STEPS, _RENEWAL_RATE)
        history = train_on_draws(flow, x, log_weights.softmax(0), options, self.generator)
        checks.check_finished(history)

        with torch.no_grad():
            tree = scipy.spatial.KDTree(flow.to_normal(x).cpu())
        particles = self._draw_particles(flow)
        _, neighbours = tree.query(particles.scores, _NEIGHBOURS, eps=flow.features / 2)
        self.particles = particles
        self.velocity = self.velocity[neighbours].mean(1)

    @torch.no_grad()
    def _draw_particles(self, flow: TriangularFlow) -> Particles:
        scores = self._draw_scores(flow.features)
        return Particles.evenly_weighted(flow.from_normal(scores.to(self.dtype)).cpu(), scores)

    def _draw_scores(self, features: int) -> Tensor:
        """Draw normal scores from a Sobol sequence, whose evenness steadies each refit."""
        sobol = torch.quasirandom.SobolEngine(features, True, checks.draw_seed(self.generator))
        half_cell = 0.5 ** (sobol.MAXBIT + 1)  # It keeps a point off 0, whose score is infinite.
        points = sobol.draw(_PARTICLES, dtype=torch.float64) + half_cell
        return torch.special.ndtri(points)[torch.randperm(_PARTICLES, generator=self.generator)]
