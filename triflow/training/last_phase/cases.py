"""A run's rows as the guests see them: levels on the CPU, and each stage as a regression problem.

A *level* is a value after its margin. A *place* is a context column or a stage, the context first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from triflow import critics
from triflow.adversarial.critics import Batch
from triflow.cdfs import Mixture
from triflow.columns.ties import even_fractions
from triflow.critics import Cases, Margin
from triflow.flow.coordinates import Levels
from triflow.training import recipe
from triflow.training.feed import Feed


class Located(NamedTuple):
    """A batch, with what the guests need of it on the CPU.

    Attributes:
        inputs: ``(n, features)``: the networks' inputs.
        locations: ``(stages, n)``: the levels from which the layers measure their points.
    """

    batch: Batch
    inputs: Tensor
    locations: Tensor

    @classmethod
    def of(cls, feed: Feed, batch: Batch, levels: Levels | None = None) -> "Located":
        """Locate a batch. Its ``levels`` are by default those of its rows."""
        x = batch.x.double()
        levels = levels or feed.coordinates.levels(x, batch.context.double())
        locations = feed.coordinates.locations(levels, x)
        return cls(batch, batch.encoded.inputs.T.cpu(), locations.cpu())


def locate(
    feed: Feed,
    x: Tensor,
    context: Tensor,
    folds: Tensor | None = None,
    factors: Tensor | None = None,
) -> Located:
    """Encode rows whose ties are spread. ``factors`` ``(places, n)`` multiply their levels."""
    x, context = (rows.to(feed.flow.device, torch.float64) for rows in (x, context))
    levels = feed.coordinates.levels(x, context)
    if factors is not None:
        levels = levels._replace(levels=levels.levels * factors.to(x))
    unset = torch.full((len(x),), -1)
    encoded = feed.as_cached(feed.coordinates.encode(levels, x))
    batch = feed.batch_of(x, context, unset if folds is None else folds, unset, encoded)
    return Located.of(feed, batch, levels)


class GuestRows:
    """The training rows that the guests are fitted to: all of them, or a sample of many.

    Attributes:
        located: Those rows, with their folds. Without a committee, the folds are made up here.
        weights: Theirs ``(n,)``.
        numbers: The margin of each place that has enough distinct numbers, from all rows.
    """

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        generator = torch.Generator().manual_seed(0)
        x, context, weights = feed.sample
        x, context = feed.spread_ties(x, generator), context.double()
        levels = feed.coordinates.levels(x.to(feed.flow.device), context.to(feed.flow.device))
        targets = self._targets(levels, weights)
        self.numbers = self._margins(levels.levels.cpu(), weights, targets)

        chosen = torch.randperm(len(x), generator=generator)[: recipe.MOST_GUEST_ROWS]
        self.located = locate(feed, x[chosen], context[chosen], self._folds()[chosen])
        self.weights = weights[chosen]
        self._chosen_targets = {stage: target[:, chosen] for stage, target in targets.items()}

    def cases(self, stage: int) -> Cases | None:
        """Give the rows in which the stage has a number, or None if no guest can sit in it."""
        if not self._takes_guests(stage):
            return None
        wiring = self.feed.coordinates.wiring
        by_feature = {wiring.starts[place]: margin for place, margin in self.numbers.items()}
        features = wiring.plain_features(stage)
        margins = [*map(by_feature.get, features), self.numbers.get(wiring.context + stage)]

        levels, weights = self._chosen_targets[stage]
        weights = weights * weights.sum() / weights.square().sum()
        inputs, folds = self.located.inputs[:, features].double(), self.located.batch.folds.cpu()
        cases = Cases(inputs, levels, weights, folds, margins).take(self.are_cases(stage))
        has_enough = len(cases.folds) >= recipe.LEAST_SHARE_OF_CASES * len(folds)
        has_folds = len(cases.folds.unique()) >= recipe.FEWEST_GUEST_FOLDS
        return cases if has_enough and has_folds else None

    def are_cases(self, stage: int) -> Tensor:
        """Mark the rows that are among the stage's cases."""
        _, weights = self._chosen_targets[stage]
        return weights > 0

    def chances(self, place: int, rows: Located) -> Tensor:
        """Give the probability ``(n,)`` of a level at least as extreme as each row has in a place.

        The margin knows only a column's plain numbers, so the real rows are counted too.
        """
        feature, margin = self.feed.coordinates.wiring.starts[place], self.numbers[place]
        real, sizes = (
            margin.to_scores(located.inputs[:, feature].double()).abs().float()
            for located in (self.located, rows)
        )
        as_extreme = 1 - torch.searchsorted(real.sort().values, sizes) / len(real)
        return as_extreme.maximum(2 * torch.special.ndtr(-sizes))

    def _takes_guests(self, stage: int) -> bool:
        flow, completions = self.feed.flow, self.feed.completions
        can_state_laws = type(flow.cdf) is Mixture and flow.cdf.components >= critics.COMPONENTS
        # A range that is scored as it is has only a first guess in the rows.
        has_guesses = completions and flow.order[stage] in completions.columns_with_ranges
        return can_state_laws and not has_guesses and stage in self._chosen_targets

    def _folds(self) -> Tensor:
        training, folds = self.feed.training, self.feed.folds
        if folds.critics > 1:
            return folds.of_rows[training.sample_places()]
        groups = training.sample_groups()
        units = torch.arange(len(self.feed.sample.x)) if groups is None else groups
        return units % recipe.FEWEST_FOLDS

    def _targets(self, levels: Levels, weights: Tensor) -> dict[int, Tensor]:
        """Give the levels and weights ``(2, n)`` of each stage that has numbers on a line."""
        fractions = torch.from_numpy(even_fractions(len(weights))).to(levels.levels)
        targets = {}
        for stage, column in enumerate(self.feed.coordinates.columns):
            if column.regressed and not column.categories:
                spread, shares = column.starting_levels(levels.positions(stage), fractions)
                if shares.any():
                    targets[stage] = torch.stack([spread.cpu(), shares.cpu() * weights])
        return targets

    def _margins(
        self, levels: Tensor, weights: Tensor, targets: dict[int, Tensor]
    ) -> dict[int, Margin]:
        coordinates = self.feed.coordinates
        stretch, no_tails = coordinates.margins.stretch, torch.zeros(0, 2)
        margins = {
            place: Margin.of(levels[place], weights, no_tails, no_tails)
            for place in coordinates.context_numbers
        }
        for stage, (stage_levels, stage_weights) in targets.items():
            column = coordinates.order[stage]
            tails = stretch.chances[..., column].cpu(), stretch.most[..., column].cpu()
            margins[coordinates.context + stage] = Margin.of(stage_levels, stage_weights, *tails)
        return {place: margin for place, margin in margins.items() if margin}
