"""The arguments of one call of ``fit_series``, which all steps of the fit share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from triflow import checks
from triflow.rows import FEWEST_ROWS
from triflow.series.designing import Plan
from triflow.tables.kinds import Kind
from triflow.training import recipe
from triflow.training.sequence import RunSequence


@dataclass(frozen=True)
class Job:
    """A plan, the runs that train its flows, and the other arguments of ``fit_series``."""

    plan: Plan
    runs: RunSequence
    kinds: Mapping[Any, Kind | str]
    rules: Sequence[str]
    drop_rules: Sequence[str] | str
    validation: float | None
    hidden_features: Sequence[int] | None
    device: torch.device

    @cached_property
    def is_held_out(self) -> np.ndarray:
        """The latest slots ``(slots,)`` of each long course."""
        courses = self.plan.courses
        share = self.validation or recipe.default_validation_share(len(courses.ticks))
        mask = courses.slots_left < np.ceil(share * courses.lengths)[courses.of_slots]
        checks.check_count(
            int(np.sum(~mask)), "the number of rows that validation leaves", FEWEST_ROWS
        )
        return mask

    def new_rng(self) -> np.random.Generator:
        return np.random.default_rng(checks.draw_seed(self.runs.generator))
