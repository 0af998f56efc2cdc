"""Choices that change a job's speed, and its results by no more than rounding.

They follow from the job and never from a timing, so that a rerun makes the same. Each `why_not` function gives
the reason against a shortcut, or None if the job should try it.
"""

import ctypes
from functools import cache

import torch
import torch.distributed as dist

from dinrec.trainer.job import Job

# Events on a rank. Numba takes seconds, once per machine, and torch.compile about a minute.
_EVENTS_THAT_REPAY = {"cpu": 1_500_000, "cuda": 1_000_000_000}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def why_not_kernels(job: Job, device: torch.device, events: float) -> str | None:
    """On a CPU, to compile means to use the Numba kernels."""
    return _why_not_repaid(job, device, events) if device.type == "cpu" else None


def why_not_compiled(job: Job, device: torch.device, events: float) -> str | None:
    return (
        "torch.compile makes the tower slower on CPUs" if device.type == "cpu" else _why_not_repaid(job, device, events)
    )


def why_not_captured(job: Job, device: torch.device) -> str | None:
    if device.type == "cpu":
        return "it needs a GPU"
    if not job.train.cuda_graph:
        return "train.cuda_graph is false"
    if dist.get_world_size() > 1 and "nccl" not in dist.get_backend():
        return "the ranks talk over gloo, whose collectives run on the host"
    return None


def _why_not_repaid(job: Job, device: torch.device, events: float) -> str | None:
    if job.train.compile is not None:
        return None if job.train.compile else "train.compile is false"
    return None if events >= _EVENTS_THAT_REPAY[device.type] else "the job is too short to repay compiling"


@cache
def reuse_freed_memory() -> None:
    """Keep freed memory in the process. glibc returns each large block, and every step would fault it in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
