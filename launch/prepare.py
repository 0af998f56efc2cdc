"""`dinrec prepare`, on this machine's cores or on torchrun's ranks."""

import os
from typing import NoReturn

from rich.console import Console

from dinrec.inputs.summary import summarise
from dinrec.inputs.system.limits import available_memory, cpu_count
from dinrec.inputs.system.workers import Local, Workers
from dinrec.trainer.distributed.process import run_rank
from dinrec.trainer.job.config import Job
from dinrec.trainer.run.folder import prepare_job

_BYTES_PER_WORKER = 1 << 30


def local_workers(count: int | None) -> Workers:
    """By default one for each core, as far as the memory goes."""
    return Local(count or min(cpu_count(), available_memory() // _BYTES_PER_WORKER))


def prepare_and_show(job: Job, workers: Workers) -> None:
    data = prepare_job(job, None, workers)
    if workers.leads:
        Console().print(*summarise(data))


def prepare_as_rank(job: Job) -> NoReturn:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The ranks then need no GPU each, and no FBGEMM.
    from dinrec.trainer.distributed.ranks import joined, launcher_store
    from dinrec.trainer.distributed.workers import RankWorkers

    def work() -> None:
        with joined() as ranks:
            prepare_and_show(job, RankWorkers(ranks.host))

    run_rank(work, *launcher_store())
