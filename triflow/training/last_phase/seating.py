"""Seat the guests beside the finished layer critics, and weigh them all by held-out rows.

A *guest* is a critic of another kind, from ``triflow.critics``. It sits in a stage whose column has
numbers on a line, if it is affordable there and earns a weight. Its laws are *tabulated* for each
pool of prefixes, as the outputs that a layer would give. A *place* is an index into the stages.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triflow import critics
from triflow.adversarial.critics import Batch, Panel, Tabulation
from triflow.adversarial.learners import Average
from triflow.critics import Cases, Guest
from triflow.training import fused, recipe
from triflow.training.feed import Feed, HeldOut
from triflow.training.last_phase.cases import GuestRows, Located

_LEAST_TRUST = 1e-4  # Some critic must have a weight in every row.
_MOST_GAIN_A_ROW = 1.0  # One outlier must not decide what pooling the members is worth.


class _Kind(NamedTuple):
    fit: Callable[[Cases], Guest | None]
    terms: recipe.GuestTerms


_KINDS = (
    _Kind(critics.fit_linear, recipe.LINEAR_GUEST),
    _Kind(critics.fit_gaussian_process, recipe.PROCESS_GUEST),
    _Kind(critics.fit_copula, recipe.COPULA_GUEST),
)
LINEAR, PROCESS, COPULA = range(len(_KINDS))


class Seating:
    """The critics of a block's ``stages``, whose layer critics are listed member by member.

    Attributes:
        stages: Those in which the critics have something to teach. There is always one.
        guests: For each stage, the guests that sit, by their kind.
        weights: ``(stages, 1 + kinds)``: that of all layer critics together, and each guest's.
        scores: ``(stages,)``: the held-out log-likelihood of the critics' mixture.
        trial: The held-out rows. They are validation rows, or else all rows with their folds.
        shares: Each such row's share ``(n,)`` of their weight.
    """

    def __init__(self, feed: Feed, stages: Sequence[int], members: Average) -> None:
        self.feed = feed
        self.stages = [*stages]
        self.members = members
        self.size = len(members.average) // len(stages)
        self.rows = GuestRows(feed)

        if feed.validation:
            batch, shares = next(iter(feed.held_out()))
            self.trial = Located.of(feed, batch)
        else:
            self.trial = self.rows.located
            shares = self.rows.weights * (self.trial.batch.folds >= 0).cpu()
        self.shares = shares.double().cpu() / shares.sum().item()

        of_each = self._score_members()
        seats = [self._seat(place, scores) for place, scores in enumerate(self._pooled(of_each))]
        self.guests = [guests for guests, _, _ in seats]
        self.weights = torch.stack([weights for _, weights, _ in seats])
        self.scores = torch.stack([score for _, _, score in seats])

        if feed.validation:  # Beside a lone critic, the last member is the generator's copy.
            leads = self.scores + self.worth_of_tails - of_each[-1] @ self.shares
            self._keep((leads > recipe.LEAST_LEAD).index_fill(0, leads.argmax(), True))

    @property
    def worth_of_tails(self) -> Tensor:
        """The nats ``(stages,)`` that the copula's joint tails are worth, by its weight."""
        return recipe.TAILS_MAY_COST * self.weights[:, 1 + COPULA]

    @property
    def sits(self) -> Tensor:
        """A mask ``(kinds, stages)`` of the guests that sit."""
        return (self.weights[:, 1:] > 0).T

    def panel(self) -> Panel:
        """Give the critic that the generator plays against."""
        return Panel(self.members, self.sits.to(self.feed.flow.device))

    def tabulated(self, rows: Located) -> Batch:
        """Give the batch with the guests' laws, and with all critics' weights in each row."""
        like, seats = rows.batch.encoded.inputs, self.sits.nonzero().tolist()
        width = self.members.averaged.networks.shape[-1]
        outputs = like.new_empty(len(seats), len(rows.inputs), width)
        for of_guest, (kind, place) in zip(outputs, seats, strict=True):
            quantiles = self._quantiles(self.guests[place][kind], place, rows)
            of_guest.copy_(self._outputs(quantiles, place, rows).T)

        of_members, of_guests = self.weights.float().tensor_split([1], dim=1)
        in_the_bulk = torch.cat([of_members.expand(-1, self.size) / self.size, of_guests], 1)
        weights = in_the_bulk[:, None] * self._trust(rows)[..., None]
        weights[..., self.size + COPULA] = of_guests[:, None, COPULA]
        return rows.batch._replace(tabulation=Tabulation(outputs, weights.to(like)))

    def _keep(self, is_kept: Tensor) -> None:
        places = is_kept.nonzero()[:, 0].tolist()
        self.stages = [self.stages[place] for place in places]
        self.guests = [self.guests[place] for place in places]
        self.weights, self.scores = self.weights[places], self.scores[places]
        of_members = is_kept.repeat(self.size).to(self.feed.flow.device)
        self.members = Average(self.members.averaged.select(of_members))

    def _seat(self, place: int, of_members: Tensor) -> tuple[dict[int, Guest], Tensor, Tensor]:
        """Give the guests that earn a weight in a stage, all weights, and their mixture's score."""
        guests = self._invite(self.rows.cases(self.stages[place]))
        scores = of_members.new_full((1 + len(_KINDS), len(of_members)), -math.inf)
        scores[0] = of_members
        for kind, guest in guests.items():
            scores[1 + kind] = self._score(self._held_out_quantiles(guest, place), place)
        if LINEAR in guests and not self.feed.validation:
            scores[0] -= self._flattery(guests[LINEAR], scores[1 + LINEAR], place)

        weights, score = _weigh(scores[:, self.shares > 0], self.shares[self.shares > 0])
        return {kind: guests[kind] for kind in guests if weights[1 + kind]}, weights, score

    def _invite(self, cases: Cases | None) -> dict[int, Guest]:
        """Fit each kind of guest that suits rows of this shape."""
        guests = {}
        for kind, (fit, terms) in enumerate(_KINDS):
            suits = cases and terms.suit(len(self.feed.training), *cases.inputs.shape)
            if cases and suits and (guest := fit(cases)):
                guests[kind] = guest
        return guests

    def _score_members(self) -> Tensor:
        """Give the layer critics' log-likelihoods ``(members, stages, n)`` of the trial's rows."""
        stages = torch.tensor(self.stages * self.size, device=self.feed.flow.device)
        piece = HeldOut(self.trial.batch, self.shares)
        [(scores, _)] = fused.row_scores(self.members, stages, [piece])
        return scores.view(self.size, len(self.stages), -1).double().cpu()

    def _pooled(self, of_each: Tensor) -> Tensor:
        """Score validation rows by all members together, and a fold by the one that left it out."""
        if self.feed.validation:
            return of_each.logsumexp(0) - math.log(self.size)
        folds = self.trial.batch.folds.cpu().clamp(min=0)
        by_one_member = of_each.gather(0, folds.expand_as(of_each[:1]))[0]
        return by_one_member + self._gain_of_pooling(of_each, folds)[:, None]

    def _gain_of_pooling(self, of_each: Tensor, folds: Tensor) -> Tensor:
        """Estimate the nats ``(stages,)`` by which the members' mean density beats one member's.

        No row is new to all of them, so it is measured among those that have trained on the row.
        They agree more there than on new rows, which makes the estimate cautious.
        """
        has_trained = (torch.arange(self.size)[:, None] != folds)[:, None]
        together = of_each.where(has_trained, -math.inf).logsumexp(0) - math.log(self.size - 1)
        singly = of_each.where(has_trained, 0).sum(0) / (self.size - 1)
        return (together - singly).nan_to_num(0, 0, 0).clamp(max=_MOST_GAIN_A_ROW) @ self.shares

    def _flattery(self, linear: Guest, held_out: Tensor, place: int) -> Tensor:
        """Estimate the nats a row by which the members' scores on their folds are too high.

        Their linear start has seen those rows, which gains about as much as the linear guest
        would. Each member has also stopped at its luckiest state.
        """
        fitted = self._score(self._quantiles(linear, place, self.trial), place)
        of_the_start = (fitted - held_out).nan_to_num(0, 0, 0) @ self.shares
        return of_the_start.clamp(min=0) + recipe.LUCK_OF_STOPPING * self.shares.square().sum()

    def _held_out_quantiles(self, guest: Guest, place: int) -> Tensor:
        if self.feed.validation:
            return self._quantiles(guest, place, self.trial)
        # In a row that has no number, any law of the numbers gives the same score.
        quantiles = critics.NODES[:, None].repeat(1, len(self.shares))
        quantiles[:, self.rows.are_cases(self.stages[place])] = guest.held_out_quantiles()
        return quantiles

    def _quantiles(self, guest: Guest, place: int, rows: Located) -> Tensor:
        features = self.feed.coordinates.wiring.plain_features(self.stages[place])
        return guest.quantiles(rows.inputs[:, features].double())

    def _outputs(self, quantiles: Tensor, place: int, rows: Located) -> Tensor:
        """Give the laws with these quantiles as a layer's outputs ``(outputs, n)``.

        Any outcomes besides the numbers, such as a hole, keep the odds of the linear start.
        """
        coordinates, layers = self.feed.coordinates, self.members.averaged
        stage = self.stages[place]
        spread = float(coordinates.spread[coordinates.context + stage])
        points = (quantiles - rows.locations[stage]) / spread
        return critics.as_outputs(points.float(), layers.cdf.size // 3, layers.networks.shape[-1])

    @torch.no_grad()
    def _score(self, quantiles: Tensor, place: int) -> Tensor:
        """Give the log-likelihoods ``(n,)`` of the trial's rows, under laws of these quantiles."""
        stage = self.stages[place]
        _, points, anchors, log_sizes = self.trial.batch.encoded.of_stages(slice(stage, stage + 1))
        outputs = self._outputs(quantiles, place, self.trial).to(log_sizes)
        laws = self.members.averaged.conditionals(outputs[None], [place], anchors)
        return (laws.log_density(points) + log_sizes)[0].double().cpu()

    def _trust(self, rows: Located) -> Tensor:
        """Give the factors ``(stages, n)`` on all critics but the copula.

        They fade where few training rows would have a parent as extreme as the prefix has. There
        the copula speaks alone or, if none sits, the generator has little to learn.
        """
        wiring = self.feed.coordinates.wiring
        chances = {place: self.rows.chances(place, rows) for place in self.rows.numbers}
        trust = torch.ones(len(self.stages), len(rows.inputs))
        for of_stage, stage in zip(trust, self.stages, strict=True):
            of_parents = [chances[p] for p in wiring.seen[wiring.context + stage] if p in chances]
            if of_parents:
                chance = len(of_parents) * torch.stack(of_parents).amin(0)
                of_stage.copy_((self.feed.effective_rows * chance / recipe.TRUSTED_ROWS).square())
        return trust.clamp(_LEAST_TRUST, 1)


def _weigh(scores: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Give the weights of critics with these scores ``(1 + kinds, n)``, and their mean's score."""

    def score_of(weights: Tensor) -> Tensor:
        return (scores.nan_to_num(-math.inf) + weights.log()[:, None]).logsumexp(0) @ shares

    is_present = scores.isfinite().any(1) & ~scores.isnan().any(1)
    is_present[0] = True
    prior_rows = scores.new_tensor(
        [recipe.MEMBERS_PRIOR_ROWS, *(k.terms.prior_rows for k in _KINDS)]
    )
    weights = torch.zeros_like(prior_rows)
    counts = shares / shares.square().sum()
    weights[is_present] = critics.stack(scores[is_present], counts, prior_rows[is_present])

    # Near a tie the weights are mostly noise, and the others' share would spoil the joint tails.
    copula_alone = torch.zeros_like(weights)
    copula_alone[0], copula_alone[1 + COPULA] = recipe.BESIDE_A_COPULA, 1 - recipe.BESIDE_A_COPULA
    if (
        is_present[1 + COPULA]
        and score_of(copula_alone) > score_of(weights) - recipe.TAILS_MAY_COST
    ):
        weights = copula_alone
    weights[1:] *= weights[1:] > weights.new_tensor([kind.terms.least_weight for kind in _KINDS])
    weights /= weights.sum()
    return weights, score_of(weights)
