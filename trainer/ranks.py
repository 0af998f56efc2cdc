"""The processes that run a job together."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dinrec.inputs.loader import Share

T = TypeVar("T")
_HOST_PATIENCE = timedelta(days=7)
"""Hosts wait for each other through the slow parts, such as preparing the data."""


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    host: dist.ProcessGroup
    """For messages between the hosts, which must not queue behind the GPUs' work."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> Share:
        return Share(self.rank, self.size)

    def from_leader(self, compute: Callable[[], T]) -> T:
        """Compute on rank 0 alone. The others wait, and get the result."""
        box: list[Any] = [compute() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.host)
        return box[0]

    def barrier(self) -> None:
        dist.barrier(self.host)

    def anywhere(self, flag: bool) -> bool:
        """Whether any rank has the flag set."""
        flags = torch.tensor(int(flag))
        if self.size > 1:
            dist.all_reduce(flags, group=self.host)
        return bool(flags)

    def join_shares(self, mine: Tensor, rows: int) -> Tensor:
        """Each rank's share of `rows` values -> all of them, on the host."""
        if self.size == 1:
            return mine.cpu()
        parts = list(torch.zeros(self.size, self.share.most(rows), dtype=mine.dtype))
        dist.all_gather(parts, torch.nn.functional.pad(mine.cpu(), (0, len(parts[0]) - len(mine))), self.host)
        return torch.cat(parts)[:rows]


def launcher_store() -> tuple[dist.Store, int, int]:
    """The store, rank and number of ranks that torchrun set up, or those of a process on its own."""
    if "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun keeps its store when it restarts the ranks.
    return dist.PrefixStore(f"dinrec/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), rank, size


def connect(store: dist.Store, rank: int, size: int) -> None:
    """Start the process group: NCCL if each rank has a GPU of its own, otherwise gloo."""
    device = _device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.setdefault("LOCAL_WORLD_SIZE", str(size))) <= torch.cuda.device_count():
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


@contextmanager
def joined() -> Iterator[Ranks]:
    """The ranks of the caller's process group, or of one that is started here and ended afterwards."""
    owned = not dist.is_initialized()
    if owned:
        connect(*launcher_store())
    host = dist.new_group(backend="gloo", timeout=_HOST_PATIENCE)
    _calm_gloo()
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), _device(), host)
    finally:
        # Other ranks go on using the launcher's store, where a second group of the same name would find stale keys.
        if owned and dist.get_world_size() == 1:
            dist.destroy_process_group()


def _calm_gloo() -> None:
    """Keep gloo's socket threads from pre-empting others.

    Such a thread spins on a lock that the thread it displaced may hold. With no core to spare, that costs a
    whole time slice, and a small all-reduce takes five times as long.
    """
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # a thread may end meanwhile, and a container may forbid the call
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def _device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
