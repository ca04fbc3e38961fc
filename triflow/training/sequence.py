"""Several runs that one call makes in turn, as for the levels of a picture."""

from typing import Any

from triflow import checks
from triflow.flow import TriangularFlow
from triflow.training.checkpoints import as_checkpoint


class RunSequence:
    """Gives each run its options: one stream of random numbers, and a checkpoint of its own.

    After Ctrl-C the later runs get only one step, so that the model is still complete.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.generator = checks.as_generator(options.get("seed", 0))
        self.checkpoint = as_checkpoint(options.get("checkpoint"))
        self.options = options | {"seed": self.generator}
        self.is_interrupted = False

    def options_for(self, name: str) -> dict[str, Any]:
        """Give the options of a run, whose checkpoint's name ends in this one."""
        if self.is_interrupted:
            return self.options | {"steps": 1, "schedule": "batched", "checkpoint": None}
        return self.options | {"checkpoint": self.checkpoint and self.checkpoint.with_suffix(name)}

    def note(self, flow: TriangularFlow) -> None:
        """Take note of how a run has ended."""
        self.is_interrupted |= bool(flow.history and flow.history.interrupted)
