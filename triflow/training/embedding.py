"""Train a user's network for the context along with the layers.

An *item* is a context as the user has it, such as an image. ``fit`` attaches the items to its rows.
The network learns at the start of the run, while all layers train together without a committee.
Its outputs then become the rows' fixed contexts, so later phases train as for any other flow.
"""

import copy
import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from triflow import checks
from triflow.adversarial import learners
from triflow.adversarial.critics import Batch
from triflow.adversarial.games import Game, InputLearner
from triflow.flow import TriangularFlow
from triflow.flow.embedding import Embedding
from triflow.rows import RowSource
from triflow.training import recipe
from triflow.training.feed import HeldOut
from triflow.training.options import Options, Stages, plan
from triflow.training.split import Split

# Batch normalisation adds this to a variance. It is tiny, as the outputs can have any scale.
_LEAST_VARIANCE = 1e-10


def as_items(value: Any, name: str, rows: int, shape: tuple[int, ...] | None = None) -> Tensor:
    """Check that the argument ``name`` has an item for each row, and give them as a tensor."""
    if value is None:
        raise ValueError(f"{name} is missing: an embedding needs an item for each row")
    items = checks.as_raw_items(value, name, shape).detach()
    if items.shape[:1] != (rows,):
        raise ValueError(
            f"{name} has shape {tuple(items.shape)}, and needs {rows:,} items, one a row"
        )
    return items


@torch.no_grad()
def with_items(rows: RowSource, items: Tensor, embedding: Embedding) -> RowSource:
    """Attach the items to rows. Their contexts are zeros, as wide as the network's output."""
    _, width = embedding(items[:2]).shape
    return replace(rows, items=items, context=np.zeros((len(items), width), dtype=np.float32))


@torch.no_grad()
def embedded(split: Split, embedding: Any) -> Split:
    """Give the same rows with the network's outputs as their contexts, in place of their items."""

    @functools.cache  # The training rows and the validation rows often share their items.
    def outputs(items: Tensor) -> np.ndarray:
        return checks.as_stored(embedding(items).cpu(), "the embedding's output")

    training, validation = (
        replace(rows, context=outputs(rows.items), items=None) for rows in split.sources
    )
    return Split(training, validation, split.folds)


def with_embedding_phase(options: Options, stages: int) -> Options:
    """Give the options with a first phase in which an embedding can learn.

    That phase must train all stages together, with neither a joint game nor a committee. If the
    schedule does not begin with such a phase, one is put in front.
    """
    phases = options.phases
    first, *_ = plan(options, range(stages), rows=1)
    has_committee = first.objective == "adversarial" and (first.critics or 1) > 1
    if first.joint or has_committee or len(first.stages) < stages:
        phases.insert(0, Stages())
    batch_size = options.batch_size or recipe.EMBEDDING_BATCH
    return replace(options, schedule=phases, batch_size=batch_size)


class EmbeddingLearner(InputLearner):
    """A copy of a flow's embedding that learns in a game, with a moving average of its weights.

    Its outputs are standardised by batch normalisation, since their scale drifts.

    Attributes:
        flow: A copy of the flow, whose embedding is that moving average.
    """

    state_attributes = ("module", "adam", "flow")

    def __init__(
        self, flow: TriangularFlow, rows: RowSource, game: Game, draws: torch.Generator
    ) -> None:
        self.flow = flow.marginal(flow.features)
        self.rows = rows
        self.draws = draws
        self.steps = game.learners[0].steps
        for learner in game.learners:
            learner.lassos *= recipe.EMBEDDING_LASSO

        network: Any = self.flow.embedding
        scaler = nn.BatchNorm1d(flow.context, eps=_LEAST_VARIANCE, affine=False)
        module = nn.Sequential(network, scaler.to(next(network.parameters()))).train()
        super().__init__(module, recipe.EMBEDDING_RATE, momentum=learners.BETAS[0])
        self.averaged: Any = copy.deepcopy(module).eval()
        self.flow.embedding = Embedding(self.averaged, network.shape)

    def embed(self, batch: Batch) -> Batch:
        self._update_average()
        # A network may draw from the global generator, as dropout does. A seed for each step makes
        # that repeatable, in a resumed run too.
        device = self.flow.device
        on_gpu = device.type == "cuda"
        with torch.random.fork_rng([device] if on_gpu else []):
            source = (
                torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
            )
            source.manual_seed(checks.draw_seed(self.draws))
            return self._with_contexts(batch, self.module, self.rows)

    def embed_held_out(self, pieces: Iterable[HeldOut], rows: Any) -> Iterator[HeldOut]:
        """Yield pieces of these rows, with the moving average's outputs as their contexts."""
        for batch, shares in pieces:
            yield HeldOut(self._with_contexts(batch, self.averaged, rows), shares)

    @torch.no_grad()
    def publish(self, flow: Any) -> None:
        """Write the moving average into the flow.

        The flow has no batch normalisation, so its context margins get that shift and scale.
        """
        network, scaler = self.averaged
        flow.embedding.load_state_dict(network.state_dict())
        margins = flow.coordinates.context_margins
        margins.centre[0] = scaler.running_mean
        margins.knee[:] = margins.gain * (scaler.running_var + _LEAST_VARIANCE).sqrt()

    def _with_contexts(self, batch: Batch, network: nn.Module, rows: Any) -> Batch:
        """Run the network on the batch's items, and put its outputs into the layers' inputs."""
        contexts = network(rows.items[batch.index.to(rows.items.device)])
        _, features = self.flow.coordinates.of_context(contexts)
        inputs = batch.encoded.inputs.clone()
        inputs[: len(features)] = features  # The context's features come first.
        return batch._replace(context=contexts, encoded=batch.encoded._replace(inputs=inputs))

    @torch.no_grad()
    def _update_average(self) -> None:
        weight = float(learners.averaging_weight(self.steps))
        means, newest = self.averaged.state_dict(), self.module.state_dict()
        for mean, value in zip(means.values(), newest.values(), strict=True):
            mean.copy_(mean.lerp(value, weight) if value.is_floating_point() else value)
