"""The processes that share a run's stages under ``torchrun``.

Stages are independent, so the ranks send no gradients. ``run.py`` synchronises them at the start
and at the end of a run. In between they only exchange heartbeats, to learn if a rank has died.
"""

import functools
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from triflow.training.checkpoints import first_difference
from triflow.training.options import Task

# A rank that is silent for this long is taken for dead. One that is killed is seen at once.
_LONGEST_SILENCE = timedelta(minutes=2)
# Ranks may start far apart in time, as each first reads its rows and calibrates.
_LONGEST_ARRIVAL = timedelta(minutes=10)
_HEARTBEAT_SECONDS = 0.25
_SECONDS_BEFORE_NOTICE = 1.0
_group_numbers = itertools.count()


class RankLostError(RuntimeError):
    """Another rank has died or failed."""


def team_size() -> int:
    """Give the number of ranks that this process is one of."""
    if not dist.is_available():
        return 1
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


class Team:
    """A gloo group of all ranks.

    Attributes:
        lost: Whether another rank has died or failed.
    """

    def __init__(self) -> None:
        self.size = team_size()
        self.has_users_group = dist.is_initialized()
        notice = threading.Timer(_SECONDS_BEFORE_NOTICE, self._say_waiting)
        notice.start()
        try:
            if not self.has_users_group:
                _start_default_group()
            self.group = dist.new_group(backend="gloo", timeout=_LONGEST_SILENCE)
        finally:
            notice.cancel()
        self.rank = dist.get_rank()
        self.idle = threading.Event()
        self.failed = False
        self.lost = False

    def check_same_run(self, identity: dict[str, str]) -> None:
        """Refuse to go on unless all ranks have this result of ``checkpoints.identify``."""
        for theirs in self.gather(identity):
            if difference := first_difference(identity, theirs):
                raise ValueError(
                    f"the ranks have different {difference}. To share one fit they need the same; "
                    "to fit a flow each, pass distributed=False"
                )

    def share(self, tasks: list[Task], tied: bool) -> list[Task]:
        """Give this rank's share of the tasks.

        One rank trains a stage in all phases, so no weights are sent between them. If the stages
        are ``tied``, meaning that they depend on each other, rank 0 trains them all.
        """
        if tied:
            return [] if self.rank else tasks
        stages = sorted({stage for task in tasks for stage in task.stages})
        owned = set(stages[self.rank :: self.size])
        shares = (replace(task, stages=tuple(sorted(owned & {*task.stages}))) for task in tasks)
        return [task for task in shares if task.stages]

    def gather(self, value: Any) -> list[Any]:
        """Give every rank's value."""
        values = [None] * self.size
        with _errors_as_lost_rank():
            dist.all_gather_object(values, value, self.group)
        return values

    def copy_from_first_rank(self, module: nn.Module) -> None:
        """Give the module the state that it has on the first rank."""
        states = [{name: tensor.cpu() for name, tensor in module.state_dict().items()}]
        with _errors_as_lost_rank():
            dist.broadcast_object_list(states, 0, self.group)
        module.load_state_dict(states[0])

    @contextmanager
    def working(self) -> Iterator[None]:
        """Send heartbeats meanwhile, and then wait until all ranks are done or one is lost."""
        heartbeat = threading.Thread(target=self._send_heartbeats, daemon=True)
        heartbeat.start()
        try:
            yield
        except BaseException:
            self.failed = True
            raise
        finally:
            self.idle.set()
            heartbeat.join()
        if self.lost:
            raise RankLostError

    def close(self) -> None:
        """Leave torch's groups as they were."""
        dist.destroy_process_group(self.group if self.has_users_group else None)

    def _send_heartbeats(self) -> None:
        """Tell all ranks how this one is doing, until all are idle or one is lost."""
        any_working = True
        while any_working and not self.lost:
            is_working = not self.idle.wait(_HEARTBEAT_SECONDS)
            flags = torch.tensor([is_working, self.failed], device="cpu")
            try:
                dist.all_reduce(flags, dist.ReduceOp.MAX, self.group)
                any_working, self.lost = flags.tolist()
            except RuntimeError:
                self.lost = True

    def _say_waiting(self) -> None:
        print(
            f"triflow: waiting for all {self.size} ranks to start this fit, so that they can share "
            "it. To fit on this rank alone, pass distributed=False",
            file=sys.stderr,
            flush=True,
        )


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    """Give the launcher's store, the rank and the size. It is cached, as rank 0 may host it."""
    return next(dist.rendezvous("env://", timeout=_LONGEST_ARRIVAL))


def _start_default_group() -> None:
    store, rank, size = _rendezvous()
    # Each group has its own key prefix in the store, so that no later one reads stale addresses.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"triflow/{restarts}/{next(_group_numbers)}", store)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=_LONGEST_ARRIVAL
    )


@contextmanager
def _errors_as_lost_rank() -> Iterator[None]:
    """Turn an error in communication between the ranks into a ``RankLostError``."""
    try:
        yield
    except RuntimeError as error:
        raise RankLostError("another rank has died or failed") from error
