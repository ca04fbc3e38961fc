"""TRANSITIONAL: import from ``triflow.training.options``."""

from triflow.training.options import OBJECTIVES, Joint, Options, Schedule, Stages, Task  # noqa: F401


def phases_of(schedule: Schedule) -> list[Stages | Joint]:
    return Options(schedule=schedule).phases
