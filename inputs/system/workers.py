"""Processes that prepare data together. They all run the same code, and meet in `from_all`."""

import multiprocessing
import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from dinrec.inputs.errors import UserError

T = TypeVar("T")


class Abandoned(Exception):
    """A worker gave its part up, since another has failed."""


class Workers(ABC):
    rank = 0
    size = 1
    failure: Exception | None = None
    """The last error that `each` raised on all workers."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @abstractmethod
    def from_all(self, mine: T) -> list[T]:
        """Every worker's value, once all have come this far."""

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every worker's result. If one meets a mistake in the data or a full disk, all raise that same error."""
        result, failure = None, None
        try:
            result = work()
        except (UserError, OSError, Abandoned) as error:
            failure = error
        outcomes: list[tuple[Any, Exception | None]] = self.from_all((result, failure))
        for _, cause in outcomes:
            if cause and not isinstance(cause, Abandoned):
                self.failure = cause
                raise cause
        return [result for result, _ in outcomes]

    def on_leader(self, work: Callable[[], T]) -> T:
        """The leader's result, on all."""
        results: list[Any] = self.each(lambda: work() if self.leads else None)
        return results[0]

    def team(self, key: Hashable) -> "Workers":
        """Those workers that give the same key."""
        return self

    def run(self, work: Callable[["Workers"], None], most_useful: int) -> None:
        """Have all workers do the work. It can't keep more than `most_useful` of them busy."""
        work(self)


class Local(Workers):
    """This process, which for the time of a `run` forks into several. They need no torch, and so start at once."""

    def __init__(self, processes: int = 1) -> None:
        self._processes = processes

    def from_all(self, mine: T) -> list[T]:
        return [mine]

    def run(self, work: Callable[[Workers], None], most_useful: int) -> None:
        size, context = min(self._processes, most_useful), multiprocessing.get_context("fork")
        if size <= 1:
            work(self)
            return
        pipes, children = [], []
        try:
            for rank in range(1, size):
                ours, theirs = context.Pipe()
                child = context.Process(target=_follow, args=(work, _Forked(rank, size, [theirs])), daemon=True)
                child.start()
                theirs.close()
                pipes.append(ours)
                children.append(child)
            work(_Forked(0, size, pipes))
        finally:
            for child in children:
                child.kill()
                child.join()


ALONE = Local()


class _Forked(Workers):
    """The leader has a pipe to each other worker, and they have theirs to the leader."""

    def __init__(self, rank: int, size: int, pipes: list[Connection]) -> None:
        self.rank, self.size, self._pipes = rank, size, pipes

    def from_all(self, mine: T) -> list[T]:
        try:
            if not self.leads:
                self._pipes[0].send(mine)
                return self._pipes[0].recv()
            everyones = [mine, *(pipe.recv() for pipe in self._pipes)]
            for pipe in self._pipes:
                pipe.send(everyones)
        except (EOFError, ConnectionError) as error:
            raise WorkerLost from error
        return everyones


class WorkerLost(UserError):
    def __init__(self) -> None:
        super().__init__("a worker has ended, perhaps for lack of memory. The same command goes on from where it was.")


def _follow(work: Callable[[Workers], None], workers: Workers) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        work(workers)
    except (UserError, OSError) as error:
        # The leader has the same mistake, or the same failure, and shows it.
        if isinstance(error, OSError) and error is not workers.failure:
            raise


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)
