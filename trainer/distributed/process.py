"""A rank as a process: its log, and how it ends."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn

from dinrec.inputs.errors import UserError
from dinrec.inputs.system.terminal import printable

if TYPE_CHECKING:
    from torch.distributed import Store

_SUPERVISED, _REPORTED = "supervised", "reported"


class Stopped(Exception):
    """Training was told to stop, and has saved its state."""


class Hung(Exception):
    """A rank no longer answers."""


class _ToStandardError(logging.Handler):
    """Looks the stream up each time, since a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def show_log() -> None:
    """Send dinrec's log to standard error, which leaves standard output to results."""
    log = logging.getLogger("dinrec")
    if not log.handlers:
        log.addHandler(_ToStandardError())
        log.setLevel(logging.INFO)
        log.propagate = False


def describe(error: BaseException) -> tuple[str, int]:
    """What to show of an error, and the exit code."""
    if isinstance(error, UserError):
        return f"error: {printable(str(error))}", 2
    if isinstance(error, KeyboardInterrupt):
        return str(error) or "Interrupted.", 128 + signal.SIGINT
    if isinstance(error, Stopped):
        return str(error), 128 + signal.SIGTERM
    if isinstance(error, Hung):
        return f"error: {error}. The same command goes on from the last checkpoint.", 3
    return "".join(traceback.format_exception(error)).rstrip(), 1


def run_rank(work: Callable[[], object], store: "Store", rank: int, size: int) -> NoReturn:
    """Join the other ranks, do `work` and exit. Of all ranks' errors only the first is shown."""
    import torch.distributed as dist

    from dinrec.trainer.distributed.ranks import connect

    try:
        connect(store, rank, size)
        store = _group_store()
        if size > 1:
            store.set(_SUPERVISED, "yes")
            threading.Thread(target=_exit_once_reported, args=(store,), name="dinrec-exit", daemon=True).start()
        work()
        dist.barrier()
    except (Exception, KeyboardInterrupt) as error:
        end_job(error, store, rank, size)
    _exit(0)


def supervising_store() -> "Store | None":
    """The store that `end_job` takes, if this is one of several ranks under `run_rank`."""
    store = _group_store()
    return store if store.check([_SUPERVISED]) else None


def end_job(error: BaseException, store: "Store", rank: int, size: int) -> NoReturn:
    """Show the error unless another rank was first, and make all ranks exit."""
    import torch.distributed as dist

    message, code = describe(error)
    if code == 1 and size > 1:
        message = f"rank {rank}: {message}"
    # The store ends with the launcher or with rank 0, and behind a cut link it never answers.
    exit_alone = threading.Timer(5, _exit, (code, message))
    exit_alone.start()
    with suppress(dist.DistError):
        if store.add("failures", 1) == 1:
            print(message, file=sys.stderr, flush=True)
            store.set(_REPORTED, str(code))
        # A launcher stops all ranks as soon as one exits, so none may exit before the message is out.
        _exit(int(store.get(_REPORTED)))
    exit_alone.cancel()
    _exit(code, message)


def _group_store() -> "Store":
    import torch.distributed as dist

    return dist.distributed_c10d._get_default_store()


def _exit_once_reported(store: "Store") -> None:
    """This rank may be waiting in a collective for the one that has failed."""
    import torch.distributed as dist

    with suppress(dist.DistError):
        while not store.check([_REPORTED]):
            time.sleep(0.25)
        _exit(int(store.get(_REPORTED)))


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """A list that SIGTERM and Ctrl-C add their numbers to, in place of ending the process.

    A second Ctrl-C interrupts as usual.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with handling(note, signal.SIGTERM, signal.SIGINT):
        yield received


@contextmanager
def handling(handler: Callable[[int, object], None] | signal.Handlers, *numbers: int) -> Iterator[None]:
    """Only the main thread can catch signals, so in another this does nothing."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _exit(code: int, message: str | None = None) -> NoReturn:
    """At once: tearing a process group down waits for peers that may be gone, and unloading torch takes a second."""
    if message:
        print(message, file=sys.stderr)
    sys.stdout.flush()
    os._exit(code)
