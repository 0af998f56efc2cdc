"""Who takes part in the step benchmark, and how one of them is timed."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch

from benchmarks.report import Kernel
from benchmarks.shapes import Shape
from dinrec.inputs.system.memory import reuse_freed_memory
from dinrec.trainer.distributed.ranks import Ranks

OURS = {
    "dinrec": {},
    "dinrec, from Parquet": {},
    "dinrec, evaluation": {},
    "dinrec, unshared": {"data.share_histories": False},
    "dinrec, uncompiled": {"train.compile": False},
    "dinrec, no CUDA graph": {"train.cuda_graph": False},
    "dinrec, no MBA": {"embeddings.mba": 0},
    "dinrec, outer": {"model.attention": "outer"},
    "dinrec, DPN": {"model.name": "dpn"},
    "dinrec, DPN pre-training": {"model.name": "dpn"},
}
STOCK = [
    "stock, jagged",
    "stock, jagged, compiled",
    "stock, padded",
    "stock, padded, compiled",
    "stock, padded, compiled, CUDA graphs",
]
PEERS = ["Torch-RecHub", "DeepCTR-Torch"]

_LEAD_IN = 32
"""Steps on a GPU before each turn. They use up the batches that were loaded while the others ran."""
_PROFILED_STEPS = 8


class Contender:
    """One rank's part."""

    def __init__(self, name: str, shape: Shape, job_file: Path, batches: int, ranks: Ranks) -> None:
        reuse_freed_memory()  # dinrec's setting for the allocator, which helps everyone
        self._gpu = ranks.device.type == "cuda"
        self._steps = _steps_of(name, shape, job_file, ranks)
        self._lead_in = _LEAD_IN if self._gpu else 0
        self._turn = (256 if name in OURS else 32) if self._gpu else 1 if name in PEERS or "padded" in name else 8
        self._profiled = _PROFILED_STEPS
        if "evaluation" in name:  # its steps come a whole file at a time
            self._lead_in, self._turn, self._profiled = 0, batches, batches
        self.warm_up = self._seconds(self._turn if self._gpu or "evaluation" in name else 3)

    def turn(self) -> float:
        """Seconds a step."""
        self._seconds(self._lead_in)
        return self._seconds(self._turn) / self._turn

    def profile(self) -> list[Kernel]:
        """What a step runs on the GPU, the dearest first."""
        if not self._gpu:
            return []
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
            self._seconds(self._profiled)
        events = [event for event in profiler.key_averages() if event.device_type.name == "CUDA"]
        kernels = [Kernel(e.device_time_total / 1e6 / self._profiled, e.count / self._profiled, e.key) for e in events]
        return sorted(kernels, reverse=True)

    def peak_bytes(self) -> int:
        """With the tables."""
        return torch.cuda.max_memory_reserved() if self._gpu else 0

    def _seconds(self, steps: int) -> float:
        began = time.perf_counter()
        deque(islice(self._steps, steps), maxlen=0)
        if self._gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began


def _steps_of(name: str, shape: Shape, job_file: Path, ranks: Ranks) -> Iterator[object]:
    from benchmarks import ours, peers, stock

    if "evaluation" in name:
        return ours.evaluation(job_file, ranks)
    if name in OURS:
        return ours.steps(job_file, ranks, OURS[name], preloaded="Parquet" not in name, pretraining="pre-" in name)
    if name in STOCK:
        return stock.steps(shape, ranks, padded="padded" in name, compiled="compiled" in name, graphs="graphs" in name)
    return {"Torch-RecHub": peers.rechub, "DeepCTR-Torch": peers.deepctr}[name](shape, ranks)
