"""Processes that load batches. A GPU takes thousands of steps a second, which threads can't feed under one GIL."""

import gc
import io
import mmap
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dinrec.inputs.samples import Array

_SLOTS_PER_WORKER = 2
_SLOT_BYTES = 1 << 32
"""Address space only: a slot takes as much memory as the largest batch that it has held."""
_ALIGNMENT = 256


class Place(NamedTuple):
    """Where in a parcel's payload an array lies."""

    start: int
    stop: int
    dtype: str
    shape: tuple[int, ...]


class Parcel(NamedTuple):
    """A result whose arrays lie in one block of shared memory, so that one copy moves them all."""

    skeleton: bytes
    payload: Array

    def open(self, array_at: Callable[[Place], Any]) -> Any:
        """The result, with `array_at(place)` for each of its arrays."""
        unpickler = pickle.Unpickler(io.BytesIO(self.skeleton))
        unpickler.persistent_load = lambda place: array_at(Place(*place))  # type: ignore[method-assign]
        return unpickler.load()


class Workers:
    """Forked processes that run `work`, which may use NumPy but not torch.

    A worker ends when its pipe closes, and so never outlives its parent.
    """

    def __init__(self, work: Callable[[int], Any], count: int) -> None:
        self._slots = [_shared_memory() for _ in range(count * _SLOTS_PER_WORKER)]
        self._pipes: list[Connection] = []
        self._processes: list[int] = []
        self._pending: deque[int] = deque()
        for _ in range(count):
            ours, theirs = Pipe()
            process = os.fork()
            if process == 0:
                _serve(work, theirs, self._slots)
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def map(self, items: Iterable[int]) -> Iterator[Parcel]:
        """`map(work, items)`, in order. A parcel holds until the next one is asked for."""
        while self._pending:  # an earlier map was left unfinished
            self._pipe_of(self._pending.popleft()).recv()
        for number, item in enumerate(items):
            if len(self._pending) == len(self._slots):
                yield self._receive()
            slot = number % len(self._slots)
            self._pipe_of(slot).send((item, slot))
            self._pending.append(slot)
        while self._pending:
            yield self._receive()

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            os.kill(process, signal.SIGKILL)  # it may be stuck on a slow disk, and has nothing to save
        for process in self._processes:
            os.waitpid(process, 0)

    def _pipe_of(self, slot: int) -> Connection:
        return self._pipes[slot % len(self._pipes)]

    def _receive(self) -> Parcel:
        slot = self._pending.popleft()
        try:
            answer = self._pipe_of(slot).recv()
        except (EOFError, OSError) as error:
            raise RuntimeError("A process that loads batches has died, perhaps for lack of memory.") from error
        if isinstance(answer, Exception):
            raise answer
        skeleton, size = answer
        return Parcel(skeleton, self._slots[slot][:size])


def _shared_memory() -> Array:
    """Not in /dev/shm, which containers keep small."""
    with open(os.memfd_create("dinrec-batch"), "r+b") as file:  # noqa: PTH123
        file.truncate(_SLOT_BYTES)
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


def _serve(work: Callable[[int], Any], pipe: Connection, slots: list[Array]) -> NoReturn:
    try:
        gc.freeze()  # freeing one of the parent's CUDA objects would crash
        for number in (signal.SIGINT, signal.SIGTERM):  # the parent may need more batches before it saves and stops
            signal.signal(number, signal.SIG_IGN)
        # The parent's locks and sockets must close when it does.
        os.closerange(3, pipe.fileno())
        os.closerange(pipe.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        while True:
            item, slot = pipe.recv()
            try:
                answer: object = _pack(work(item), slots[slot])
            except Exception as error:
                answer = error
            pipe.send(answer)
    finally:
        os._exit(0)


def _pack(result: Any, memory: Array) -> tuple[bytes, int]:
    """Copy the result's arrays into `memory`. Returns the rest of it, pickled, and the bytes used."""
    used = 0

    def place(value: Any) -> tuple[Any, ...] | None:
        nonlocal used
        if not isinstance(value, np.ndarray):
            return None
        start, stop = used, used + value.nbytes
        memory[start:stop].view(value.dtype).reshape(value.shape)[...] = value
        used = stop + -stop % _ALIGNMENT
        return start, stop, value.dtype.name, value.shape

    skeleton = io.BytesIO()
    pickler = pickle.Pickler(skeleton)
    pickler.persistent_id = place  # type: ignore[method-assign]
    pickler.dump(result)
    return skeleton.getvalue(), used
