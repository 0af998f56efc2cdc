"""Choices that change a job's speed, and its results by no more than rounding."""

import ctypes
import logging
import os
import shutil
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from dinrec.trainer.stages import Stage

log = logging.getLogger("dinrec")

# Compiling takes about a minute. These many events on a rank save more than that.
_EVENTS_THAT_REPAY = {"cpu": 300_000_000, "cuda": 2_000_000_000}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def compiled_if_worthwhile(stage: Stage, steps: int) -> Callable[..., Tensor]:
    """The stage's loss. The choice follows from the job and never from a timing, so that a rerun repeats it."""
    config, device = stage.model.job.train, stage.model.device.type
    events = steps * config.batch_size * stage.events_per_sample / stage.loader.share.ranks
    if not (events >= _EVENTS_THAT_REPAY[device] if config.compile is None else config.compile):
        return stage.loss
    if not shutil.which(os.environ.get("CXX", "g++")):
        log.info("There is no C++ compiler, so the tower runs uncompiled.")
        return stage.loss
    return torch.compile(stage.loss, dynamic=None, fullgraph=True)


@cache
def reuse_freed_memory() -> None:
    """Keep freed memory in the process. glibc returns each large block, and every step would fault it in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
