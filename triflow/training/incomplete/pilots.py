"""Improve a run's completed rows with *pilots*: copies of its flow that are thrown away.

A flow is calibrated only once, and on few rows a layer may never leave that start. So the rows must
be right by then. Neither the first guess nor a start knows how a category moves a smooth column.
Where there are categories, the pilots therefore train a little, by likelihood.
"""

from collections.abc import Callable

import torch

from triflow import checks
from triflow.flow import TriangularFlow
from triflow.history import History
from triflow.training import recipe
from triflow.training.feed import Feed
from triflow.training.incomplete.completions import Completions
from triflow.training.loop import Block
from triflow.training.options import Options, plan
from triflow.training.split import Folds, Split


def improve_rows(
    completions: Completions,
    new_pilot: Callable[[], TriangularFlow],
    first_stage: int,
    generator: torch.Generator,
) -> Split:
    """Give the rows that the run is to start from.

    Args:
        completions: The run's rows, with a first guess.
        new_pilot: Gives a copy of the flow, as it would start on the rows as they are then.
        first_stage: The stages before this one are frozen.
        generator: The source of the pilots' seeds.
    """
    pilot = new_pilot()
    split = completions.settle(pilot)
    is_worth_it = completions.has_draws and len(split.training) < recipe.MANY_ROWS
    is_worth_it &= not completions.has_many_holes
    if not (is_worth_it and pilot.layers.is_untrained and completions.has_categories):
        return split

    options = Options("likelihood", steps=recipe.PILOT_STEPS)
    (task,) = plan(options, range(pilot.features), len(split.training), first_stage)
    # Held-out rows would often refuse a weak effect, which would then fade from the draws. So a
    # pilot is judged on its training rows, and only its priors and its few steps restrain it.
    rows = Split(split.training, split.training, Folds.none(len(split.training)))
    for _ in range(min(recipe.PILOTS, completions.steps // recipe.PILOT_STEPS)):
        pilot, history = new_pilot(), History()
        feed = Feed(pilot, rows, completions)
        block = Block(pilot, task, feed, checks.draw_seed(generator))
        for _ in block.run([history.stage(stage) for stage in task.stages]):
            pass
        completions.renew(pilot)
    return split
