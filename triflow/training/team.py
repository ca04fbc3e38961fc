"""The processes that share a run's stages under ``torchrun``."""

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

from triflow.training.schedules import Task

# How long a rank may be silent before the others take it for dead. A killed one is seen at once.
_SILENCE = timedelta(minutes=2)
_WAIT = 5 * _SILENCE  # for all ranks to arrive
_PULSE_SECONDS = 0.25
_NOTICE_SECONDS = 1.0
_meetings = itertools.count()


class RankLostError(RuntimeError):
    """Another rank has died or failed."""


def team_size() -> int:
    """The number of ranks that this process is one of."""
    if not dist.is_available():
        return 1
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


@functools.cache
def _meeting_place() -> tuple[Any, int, int]:
    """The launcher's store, the rank and the rank count. The store stays, as rank 0 may host it."""
    return next(dist.rendezvous("env://", timeout=_WAIT))


def _say_waiting(size: int) -> None:
    print(
        f"triflow: waiting for all {size} ranks to start this fit, so that they can share it. To "
        "fit on this rank alone, pass distributed=False",
        file=sys.stderr,
        flush=True,
    )


class Team:
    """A gloo group of all ranks. They meet at the start and the end, and keep a pulse between."""

    def __init__(self) -> None:
        self.borrowed = dist.is_initialized()
        notice = threading.Timer(_NOTICE_SECONDS, _say_waiting, [team_size()])
        notice.start()
        try:
            if not self.borrowed:
                store, rank, size = _meeting_place()
                # Under a prefix of its own, so that no later group finds this one's addresses.
                restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
                own = dist.PrefixStore(f"triflow/{restart}/{next(_meetings)}", store)
                dist.init_process_group(
                    "gloo", store=own, rank=rank, world_size=size, timeout=_WAIT
                )
            self.group = dist.new_group(backend="gloo", timeout=_SILENCE)
        finally:
            notice.cancel()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.idle, self.failed, self.lost = threading.Event(), False, False

    def share(self, tasks: list[Task]) -> list[Task]:
        """This rank's part. A stage has one owner for the whole run, so nothing need be sent."""
        own = set(
            sorted({stage for task in tasks for stage in task.stages})[self.rank :: self.size]
        )
        shares = (replace(task, stages=tuple(s for s in task.stages if s in own)) for task in tasks)
        return [task for task in shares if task.stages]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""
        values = [None] * self.size
        with self._talking():
            dist.all_gather_object(values, value, self.group)
        return values

    def first(self, value: Any) -> Any:
        """Rank 0's value."""
        values = [value]
        with self._talking():
            dist.broadcast_object_list(values, 0, self.group)
        return values[0]

    def check(self) -> None:
        """Raise if a rank has been lost."""
        if self.lost:
            raise RankLostError("another rank has died or failed")

    @contextmanager
    def working(self) -> Iterator[None]:
        """Keep the pulse meanwhile, and then wait for the other ranks for as long as they live."""
        pulse = threading.Thread(target=self._keep_pulse, daemon=True)
        pulse.start()
        try:
            yield
        except BaseException:
            self.failed = True
            raise
        finally:
            self.idle.set()
            pulse.join()
        self.check()

    def close(self) -> None:
        """Leave torch's groups as they were found."""
        dist.destroy_process_group(self.group if self.borrowed else None)

    def _keep_pulse(self) -> None:
        working = True
        while working and not self.lost:
            counts = torch.tensor([not self.idle.wait(_PULSE_SECONDS), self.failed], device="cpu")
            try:
                dist.all_reduce(counts, dist.ReduceOp.MAX, self.group)
                working, self.lost = counts.tolist()
            except RuntimeError:
                self.lost = True

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankLostError("another rank has died or failed") from error
