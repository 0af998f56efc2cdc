"""Choices that change a job's speed, and its results by no more than rounding.

They follow from the job and never from a timing, so that a rerun makes the same.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dinrec.models.ops.dispatch import Mode
from dinrec.trainer.job.config import Job

# Events on a rank. Numba takes seconds, once per machine, and torch.compile about a minute.
_EVENTS_THAT_REPAY = {"cpu": 1_500_000, "cuda": 1_000_000_000}


class StepPlan(NamedTuple):
    """Which shortcuts a stage tries. Each `why_not` is the reason against one, or None if it should be tried."""

    kernels: Mode
    why_not_kernels: str | None
    why_not_compiled: str | None
    why_not_captured: str | None
    buffered: bool
    """Whether the tower's inputs go through buffers of fixed shapes."""
    backend: Any = "inductor"
    """For torch.compile."""


def plan_step(job: Job, device: torch.device, events: float) -> StepPlan:
    """For a stage in which a rank sees so many events. On a CPU, to compile means to use the Numba kernels."""
    not_repaid, not_captured = _why_not_repaid(job, device, events), _why_not_captured(job, device)
    if device.type == "cpu":
        not_compiled = "torch.compile makes the tower slower on CPUs"
        return StepPlan(
            "reference" if not_repaid else kernel_mode(device), not_repaid, not_compiled, not_captured, False
        )
    # Compiling needs the buffers too: they give all ranks the same shapes, so that they compile the same graph.
    buffered = not (not_repaid and not_captured)
    return StepPlan(kernel_mode(device), None, not_repaid, not_captured, buffered)


def kernel_mode(device: torch.device) -> Mode:
    return "cpu" if device.type == "cpu" else "checked"


def _why_not_captured(job: Job, device: torch.device) -> str | None:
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
