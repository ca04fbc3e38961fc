"""The stages of one block, and the copy of their layers that trains."""

import torch

from triflow.flow import TriangularFlow
from triflow.training.feed import Feed
from triflow.training.schedules import Task


class Lineup:
    """Stages are independent, unless a joint game or a penalty *ties* them.

    Tied stages are judged by their sum, and end as one. All earlier stages then come along, with a
    learning rate of zero. A *place* is an index into ``stages``.

    Attributes:
        trained: Which of the stages learn.
        live: For tied stages, the flow whose layers are ``layers``.
    """

    def __init__(self, flow: TriangularFlow, task: Task, tied: bool) -> None:
        self.tied = tied
        stages = range(task.stages[-1] + 1) if tied else task.stages
        self.stages = torch.tensor(stages, device=flow.device)
        self.trained = torch.isin(self.stages, self.stages.new_tensor(task.stages))
        self.live = flow.without_embedding().marginal(len(stages)) if tied else flow
        if tied:
            self.live.coordinates.margins.stretch.release()
        self.layers = self.live.layers if tied else flow.layers.select(self.stages)

    @torch.no_grad()
    def restart(self, feed: Feed, generator: torch.Generator) -> None:
        """Give the trained stages new starting weights."""
        fresh = self.layers.select(self.trained)
        fresh.networks.reset(generator)
        fresh.start_from(feed.starting_quantiles(self.stages[self.trained]))
        for parameter, new in zip(self.layers.parameters(), fresh.parameters(), strict=True):
            parameter[self.trained] = new
