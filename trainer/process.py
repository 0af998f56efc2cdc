"""A rank as a process: its log, and how it ends."""

import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn

from dinrec.inputs.errors import UserError
from dinrec.inputs.terminal import printable

if TYPE_CHECKING:
    from torch.distributed import Store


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

    from dinrec.trainer.ranks import connect
    from dinrec.trainer.watchdog import Watchdog

    def end(error: BaseException) -> NoReturn:
        message, code = describe(error)
        message = f"rank {rank}: {message}" if code == 1 and size > 1 else message
        # The store ends with the launcher or with rank 0, and behind a cut link it never answers.
        (alone := threading.Timer(5, _exit, (code, message))).start()
        with suppress(dist.DistError):
            if store.add("failures", 1) == 1:
                print(message, file=sys.stderr, flush=True)
                store.set("reported", str(code))
            # A launcher stops all ranks as soon as one exits, so none may exit before the message is out.
            _exit(int(store.get("reported")))
        alone.cancel()
        _exit(code, message)

    try:
        connect(store, rank, size)
        if size > 1:
            Watchdog(store, rank, size, lambda problem: end(Hung(problem)))
        work()
        dist.barrier()
    except (Exception, KeyboardInterrupt) as error:
        end(error)
    _exit(0)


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
