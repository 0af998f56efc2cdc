"""Running work on this machine's ranks."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable

import torch.distributed as dist
import torch.multiprocessing as mp

from dinrec.trainer.distributed.process import handling, noting_signals, run_rank, show_log


def spawn(work: Callable[[], object], ranks: int) -> int:
    """Run `work`, which must pickle, on `ranks` new processes. Returns the exit code of the first that fails, or 0.

    They meet in a file, so that two jobs on one machine have no port to fight over.
    """
    with tempfile.TemporaryDirectory(prefix="dinrec-") as folder:
        # The ranks inherit this, so that Ctrl-C can't make each print a traceback from its imports.
        with handling(signal.SIG_IGN, signal.SIGINT):
            context = mp.spawn(_rank, (work, f"{folder}/store", ranks), ranks, join=False)
        with noting_signals() as signals:
            try:
                return _wait(context, signals)
            finally:
                for process in context.processes:
                    process.kill()


def _wait(context: mp.ProcessContext, signals: list[int]) -> int:
    told = False
    try:
        while not context.join(timeout=0.2, grace_period=1):
            if signals and not told:
                told = True
                for process in context.processes:
                    process.terminate()  # they save, and exit
    except mp.ProcessExitedException as error:
        if not error.signal_name:
            return 128 + signals[0] if signals else int(error.exit_code)
        if signals:
            print("Interrupted.", file=sys.stderr)
            return 128 + signals[0]
        print(f"error: rank {error.error_index} was killed by {error.signal_name}", file=sys.stderr)
        return 128 - error.exit_code
    return 0


def _rank(rank: int, work: Callable[[], object], store: str, ranks: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Under "spawn" the lock that Numba makes would outlive a rank's quick exit, and be reported as leaked.
    mp.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # torch sends it when the parent dies
    show_log()
    run_rank(work, dist.FileStore(store, ranks), rank, ranks)
