"""Choices that change a job's speed, and its results by no more than rounding.

They follow from the job and never from a timing, so that a rerun makes the same.
"""

import ctypes
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from dinrec.models.ops.dispatch import using
from dinrec.trainer.capture import Recorder, record_cuda_graph
from dinrec.trainer.stages import Stage

log = logging.getLogger("dinrec")

# Events on a rank. Numba takes seconds, once per machine, and torch.compile about a minute.
_EVENTS_THAT_REPAY = {"cpu": 1_500_000, "cuda": 1_000_000_000}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def worth_compiling(stage: Stage, steps: int) -> bool:
    config = stage.model.job.train
    events = steps * config.batch_size * stage.events_per_sample / stage.loader.share.ranks
    return events >= _EVENTS_THAT_REPAY[stage.model.device.type] if config.compile is None else config.compile


def kernels(device: torch.device, compiled: bool) -> AbstractContextManager[None]:
    """The context for a forward pass. On a CPU, to compile means to use the Numba kernels."""
    return nullcontext() if compiled or device.type == "cuda" else using("body")


def compile_tower(loss: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """On a GPU, fuse what lies between the Triton kernels. On a CPU, torch.compile makes the tower slower."""
    if device.type == "cpu":
        return loss
    if not shutil.which(os.environ.get("CXX", "g++")):
        log.info("There is no C++ compiler, so the tower runs uncompiled.")
        return loss
    return torch._dynamo.config.patch(suppress_errors=True)(torch.compile(loss))


def recorder(stage: Stage) -> Recorder | None:
    """How to capture the stage's steps, if they can be: gloo's collectives run on the host, and can't."""
    on_device = stage.model.device.type == "cuda" and "nccl" in dist.get_backend()
    return record_cuda_graph if on_device and stage.model.job.train.cuda_graph else None


@cache
def reuse_freed_memory() -> None:
    """Keep freed memory in the process. glibc returns each large block, and every step would fault it in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
