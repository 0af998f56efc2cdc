"""Running a stage of the input pipeline ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dinrec.inputs.system.limits import cpu_count

A = TypeVar("A")
B = TypeVar("B")


def prefetched(work: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map(work, items)` on a few threads, in order. Unlike `Executor.map` it holds only a few results."""
    threads = min(4, cpu_count())
    with ThreadPoolExecutor(threads, "dinrec-input") as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def in_background(items: Iterable[A]) -> Iterator[A]:
    """The same items, of which a thread makes the next while the caller works on one."""
    boxed = ((item,) for item in items)
    with ThreadPoolExecutor(1, "dinrec-input") as thread:
        pending = thread.submit(next, boxed, None)
        while box := pending.result():
            pending = thread.submit(next, boxed, None)
            yield box[0]
