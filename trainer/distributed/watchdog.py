"""Ending a job in which a rank hangs, where the others would wait for it in silence."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch.distributed as dist

from dinrec.trainer.distributed.process import Hung, end_job, supervising_store

_STALL_FACTOR = 5
"""A step may take this many timeouts, since the first one compiles."""
_GRACE_SECONDS = 60
_SECONDS_BETWEEN_LOOKS = 0.25


def collective_timeout(timeout: float) -> float:
    """Seconds that NCCL or gloo should wait. The watchdog must come first, since only it can name the rank."""
    return _STALL_FACTOR * timeout + _GRACE_SECONDS


class Watchdog:
    """One thread exchanges heartbeats through the store. Another judges them, since a cut link blocks the first.

    It watches only ranks that dinrec started. A process of the caller's is not dinrec's to end.
    """

    def __init__(self, timeout: float) -> None:
        self.step: int | None = None
        """The training loop sets this. Unless it is None, it is expected to change."""
        self._timeout, self._rank, self._done = timeout, dist.get_rank(), threading.Event()
        self._beats = [""] * dist.get_world_size()
        self._last_contact = time.monotonic()
        self._last_heard = [self._last_contact] * dist.get_world_size()

    def __enter__(self) -> Self:
        if store := supervising_store():
            store.set(f"beat/{self._rank}", "0 0")
            for task in (self._exchange, self._judge):
                threading.Thread(target=task, args=(store,), name="dinrec-watchdog", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.step = 0
        try:
            yield
        finally:
            self.step = None

    def _exchange(self, store: dist.Store) -> None:
        keys, last_beat = [f"beat/{rank}" for rank in range(len(self._beats))], 0.0
        with suppress(dist.DistError):
            while not self._done.wait(_SECONDS_BETWEEN_LOOKS):
                all_began = store.check(keys)
                now = time.monotonic()
                if all_began and now - last_beat > self._timeout / 8:
                    last_beat = now
                    store.set(keys[self._rank], f"{now} {_collectives_begun()}")
                    for rank, beat in enumerate(map(bytes.decode, store.multi_get(keys))):
                        if beat != self._beats[rank]:
                            self._beats[rank], self._last_heard[rank] = beat, now
                self._last_contact = now

    def _judge(self, store: dist.Store) -> None:
        step, last_step_time = None, 0.0
        while not self._done.wait(_SECONDS_BETWEEN_LOOKS):
            now = time.monotonic()
            if self.step != step or step is None:
                step, last_step_time = self.step, now
            if problem := self._problem(now, now - last_step_time):
                end_job(Hung(problem), store, self._rank, len(self._beats))

    def _problem(self, now: float, seconds_in_step: float) -> str | None:
        timeout = self._timeout
        if now - self._last_contact > timeout:
            return f"rank {self._rank} has been cut off from the other ranks for {timeout:g} seconds"
        if silent := [rank for rank, heard in enumerate(self._last_heard) if self._last_contact - heard > timeout]:
            return f"{_named(silent)} has given no sign of life for {timeout:g} seconds"
        if seconds_in_step > _STALL_FACTOR * timeout:
            begun = [int(beat.split()[1]) for beat in self._beats]
            behind = [rank for rank, count in enumerate(begun) if count == min(begun)]
            return f"{_named(behind)} hangs: no step has ended for {seconds_in_step:.0f} seconds"
        return None


def _collectives_begun() -> int:
    """The rank that the others wait for has begun fewer than they have."""
    group: Any = dist.group.WORLD
    return group._get_sequence_number_for_group() if group else 0


def _named(ranks: list[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)
