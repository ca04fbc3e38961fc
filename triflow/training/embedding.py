"""Train a user's network for the context along with the layers."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from triflow import checks
from triflow.checks import Data
from triflow.columns.tails import Tails
from triflow.flow import TriangularFlow
from triflow.flow.calibration.start import calibrate
from triflow.flow.embedding import Embedding
from triflow.rows import RowSource
from triflow.training import recipe
from triflow.training.feed import Batch
from triflow.training.games import Game, StepNoise
from triflow.training.objectives import Duels, Likelihood, Objective, Setting
from triflow.training.optimizer import Average, Learner, ModuleLearner
from triflow.training.split import Folds, Split, hold_out
from triflow.training.validation import Scores


class Items:
    """A network, each row's item, and the split of the rows, whose contexts are the row numbers.

    An item is a context as the user has it, such as an image.
    """

    def __init__(
        self,
        network: nn.Module,
        rows: RowSource,
        context: Data | None,
        validation: Any,
        device: torch.device,
        generator: torch.Generator,
    ) -> None:
        self.items = _as_items(context, "context", len(rows.x))
        self.embedding = Embedding(network, self.items.shape[1:]).to(device).eval()
        if validation is None or isinstance(validation, float):
            parts = hold_out(rows, validation, generator)
        else:
            x, context = validation if isinstance(validation, tuple) else (validation, None)
            more = RowSource.checked(x, None, None, rows.widths, rows.names, ("validation", ""))
            name = "the context in validation=(rows, context)"
            theirs = _as_items(context, name, len(more), self.embedding.shape)
            self.items = torch.cat([self.items, theirs.to(self.items)])
            both = np.concatenate([rows.x, more.x])
            parts = replace(rows, x=both), replace(more, x=both, index=more.index + len(rows.x))
        with torch.no_grad():
            shape = len(self.items), self.embedding(self.items[:2]).shape[1]
        numbers = np.broadcast_to(np.arange(shape[0], dtype=np.float32)[:, None], shape)
        training, held_out = (replace(own, context=numbers) for own in parts)
        self.split = Split(training, held_out, Folds.none(len(training)))

    def prepare(self, flow: TriangularFlow, tails: Mapping[int, Tails], tail_rng: Any) -> None:
        """Calibrate the flow, with coordinates that leave its context as it comes."""
        self.split.training.check_within(flow.supports)
        sample, coordinates = self.split.training.sample(), flow.coordinates
        fresh = copy.deepcopy(coordinates.context_margins.state_dict())
        blank = sample._replace(context=0 * sample.context)
        groups = self.split.training.sample_groups()
        calibrate(coordinates, flow.layers, blank, tails, groups=groups, tail_rng=tail_rng)
        coordinates.context_margins.load_state_dict(fresh)
        coordinates.regression[:, : flow.context], coordinates.spread[: flow.context] = 0, 1
        flow.embedding = self.embedding

    def objective(self, setting: Setting) -> Objective:
        return Embedded(self, setting)

    @torch.no_grad()
    def embedded(self) -> Split:
        """The same rows, with the network's outputs as their contexts."""
        features = checks.as_stored(self.embedding(self.items).cpu(), "the embedding's output")
        training, held_out = (replace(own, context=features) for own in self.split[:2] if own)
        return Split(training, held_out, self.split.folds)


class Embedded(Objective, Game):
    """The task's own game, on the network's outputs. The network learns from the critic's loss.

    Those outputs are standardised, since their scale drifts. What is kept, as for the layers, is
    the network's moving average.
    """

    def __init__(self, items: Items, setting: Setting) -> None:
        super().__init__(setting)
        self.inner = (Likelihood if setting.task.objective == "likelihood" else Duels)(setting)
        self.generator, self.items = self.inner.generator, items
        scaler = nn.BatchNorm1d(setting.flow.context, eps=1e-10, affine=False)
        like = next(items.embedding.parameters())
        self.live = nn.Sequential(copy.deepcopy(items.embedding), scaler.to(like)).train()
        self.averaged = copy.deepcopy(self.live).eval()
        self.learners = [
            *self.inner.learners,
            ModuleLearner(self.live, recipe.EMBEDDING_PACE, recipe.BETAS[0]),
        ]
        for learner in self.learners:
            if isinstance(learner, Learner):
                learner.lassos *= recipe.EMBEDDING_LASSO

    def game(self) -> Game:
        self.played = self.inner.game()
        return self

    def draw_noise(self, steps: int, size: int, generator: torch.Generator) -> StepNoise:
        return self.played.draw_noise(steps, size, generator)

    def losses(self, batch: Batch, noise: StepNoise, step: int) -> list[Tensor]:
        self._follow()
        items = self.items.items
        features = self.live(items[batch.context[:, 0].long().to(items.device)])
        own = self.setting.lineup.live.coordinates.of_context(features)[1].to(batch.inputs)
        inputs = torch.cat([own, batch.inputs[len(own) :]])
        losses = self.played.losses(batch._replace(inputs=inputs), noise, step)
        return [*losses, losses[-1]]

    @torch.no_grad()
    def scores(self, validate: Callable[[Average], Scores]) -> Scores:
        feed, held_out = self.setting.feed, self.items.split.validation
        assert held_out
        features = np.zeros(held_out.context.shape)
        features[held_out.index] = self.averaged(self.items.items[held_out.index.long()]).cpu()
        feed.validation, feed.held = replace(held_out, context=features), {}
        return validate(self.generator)

    @torch.no_grad()
    def note_best(self) -> None:
        """The flow's margins take over the standardisation."""
        self.items.embedding.load_state_dict(self.averaged[0].state_dict())
        scaler, margins = self.averaged.state_dict(), self.setting.flow.coordinates.context_margins
        margins.centre[0] = scaler["1.running_mean"]
        margins.knee[:] = margins.gain * (scaler["1.running_var"] + 1e-10).sqrt()

    @torch.no_grad()
    def _follow(self) -> None:
        share = max(8 / (int(self.generator.steps) + 8), recipe.SLOWEST_AVERAGING)
        states = (network.state_dict().values() for network in (self.averaged, self.live))
        for mean, own in zip(*states, strict=True):
            mean.copy_(mean.lerp(own, share) if own.is_floating_point() else own)


@torch.no_grad()
def embed(flow: TriangularFlow, context: Any, validation: Any) -> tuple[Any, Any]:
    """A trained flow's contexts as its layers take them. Its embedding stays as it is."""
    if not flow.embedding:
        return context, validation
    if isinstance(validation, tuple):
        validation = validation[0], flow.as_context(validation[1]).cpu()
    return flow.as_context(context).cpu(), validation


def _as_items(value: Any, name: str, rows: int, shape: tuple[int, ...] | None = None) -> Tensor:
    if value is None:
        raise ValueError(f"{name} is missing: an embedding needs an item for each row")
    items = checks.as_raw_items(value, name, shape).detach()
    if not items.ndim or len(items) != rows:
        raise ValueError(
            f"{name} has shape {tuple(items.shape)}, and needs {rows:,} items, one a row"
        )
    return items
