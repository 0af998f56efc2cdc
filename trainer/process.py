"""A rank as a process: its log, and how it ends."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, NoReturn

from dinrec.inputs.errors import UserError

if TYPE_CHECKING:
    from torch.distributed import Store

INTERRUPTED = 130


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
    # These warn about how TorchRec is called and how it calls torch, which no user can act on.
    for name in ("torch.fx._symbolic_trace", "torchrec.distributed.planner.types"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)


def describe(error: BaseException) -> tuple[str, int]:
    """What to show of an error, and the exit code."""
    if isinstance(error, UserError):
        return f"error: {error}", 2
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", INTERRUPTED
    return "".join(traceback.format_exception(error)).rstrip(), 1


def run_rank(work: Callable[[], object], store: "Store", rank: int, size: int) -> NoReturn:
    """Join the other ranks, do `work` and exit. Of all ranks' errors only the first is shown."""
    import torch.distributed as dist

    from dinrec.trainer.ranks import connect

    code = 0
    try:
        connect(store, rank, size)
        work()
        dist.barrier()
    except (Exception, KeyboardInterrupt) as error:
        message, code = describe(error)
        with suppress(dist.DistError):  # the store ends with the launcher or with rank 0
            if store.add("failures", 1) == 1:
                print(
                    f"rank {rank}: {message}" if code == 1 and size > 1 else message,
                    file=sys.stderr,
                    flush=True,
                )
                store.set("reported", str(code))
            # A launcher stops all ranks as soon as one exits, so none may exit before the message is out.
            store.wait(["reported"], timedelta(seconds=5))
            code = int(store.get("reported"))
    sys.stdout.flush()
    # Tearing a process group down waits for peers that may be gone, and unloading torch takes a second.
    os._exit(code)
