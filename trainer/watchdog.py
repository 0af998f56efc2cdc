"""Ending a job in which a rank has failed or hangs, where the others would wait for it in silence."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

_STALL_FACTOR = 5
"""A step may take this many timeouts, since the first one compiles."""
_GRACE_SECONDS = 60


def collective_timeout(timeout: float) -> float:
    """Seconds that NCCL or gloo should wait. The watchdog must come first, since only it can name the rank."""
    return _STALL_FACTOR * timeout + _GRACE_SECONDS


class Pulse:
    """What the training loop tells the watchdog of its process."""

    timeout: float | None = None
    step: int | None = None

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """In here, `step` is expected to advance."""
        self.step = 0
        try:
            yield
        finally:
            self.step = None


pulse = Pulse()


class Watchdog:
    """One thread exchanges heartbeats through the store. Another judges them, since a cut link blocks the first."""

    def __init__(self, store: dist.Store, rank: int, size: int, fail: Callable[[str], None]) -> None:
        self._store, self._rank, self._fail = store, rank, fail
        self._beats = [""] * size
        self._heard = [time.monotonic()] * size
        self._contact = time.monotonic()
        store.set(f"beat/{rank}", "0 0")
        for job in (self._exchange, self._judge):
            threading.Thread(target=job, name="dinrec-watchdog", daemon=True).start()

    def _exchange(self) -> None:
        keys, last_beat = [f"beat/{rank}" for rank in range(len(self._beats))], 0.0
        with suppress(dist.DistError):
            while not self._store.check(["reported"]):
                self._contact = now = time.monotonic()
                if pulse.timeout and now - last_beat > pulse.timeout / 8 and self._store.check(keys):
                    self._store.set(keys[self._rank], f"{(last_beat := now)} {_collectives_begun()}")
                    for rank, beat in enumerate(map(bytes.decode, self._store.multi_get(keys))):
                        if beat != self._beats[rank]:
                            self._beats[rank], self._heard[rank] = beat, now
                time.sleep(0.25)
            os._exit(int(self._store.get("reported")))  # another rank has shown why

    def _judge(self) -> None:
        step, moved, armed = None, 0.0, None
        while True:
            time.sleep(0.25)
            now, timeout = time.monotonic(), pulse.timeout
            if pulse.step != step or step is None:
                step, moved = pulse.step, now
            armed = (armed or now) if timeout else None
            if not (timeout and armed and now - armed > timeout):
                continue
            if now - self._contact > timeout:
                self._fail(f"rank {self._rank} has been cut off from the other ranks for {timeout:g} seconds")
            elif silent := [rank for rank, heard in enumerate(self._heard) if self._contact - heard > timeout]:
                self._fail(f"{_named(silent)} has given no sign of life for {timeout:g} seconds")
            elif now - moved > _STALL_FACTOR * timeout:
                begun = [int(beat.split()[1]) for beat in self._beats]
                behind = [rank for rank, count in enumerate(begun) if count == min(begun)]
                self._fail(f"{_named(behind)} hangs: no step has ended for {now - moved:.0f} seconds")


def _collectives_begun() -> int:
    """The rank that the others wait for has begun fewer than they have."""
    group: Any = dist.group.WORLD
    return group._get_sequence_number_for_group() if group else 0


def _named(ranks: list[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)
