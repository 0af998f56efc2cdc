"""The processes that run a job together."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor

from dinrec.inputs.loader import Share
from dinrec.trainer.distributed.devices import activate, local_device, share_cores

T = TypeVar("T")
HOST_PATIENCE = timedelta(days=7)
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

    def from_all(self, mine: T) -> list[T]:
        everyones: list[Any] = [mine] * self.size
        if self.size > 1:
            dist.all_gather_object(everyones, mine, self.host)
        return everyones

    def for_another_thread(self) -> "Ranks":
        """The same ranks, for another thread."""
        return replace(self, host=_host_group())

    def barrier(self) -> None:
        dist.barrier(self.host)

    def on_any_rank(self, flag: bool) -> bool:
        """Whether any rank has the flag set."""
        flags = torch.tensor(int(flag))
        if self.size > 1:
            dist.all_reduce(flags, group=self.host)
        return bool(flags)

    def maximum(self, *values: float) -> list[float]:
        """The largest over all ranks of each value, in one message."""
        largest = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.host)
        return largest.tolist()

    @contextmanager
    def timing_out(self, seconds: float) -> Iterator[None]:
        """In here, a collective of the default group fails after this long. The group may be the caller's."""
        group: Any = dist.group.WORLD
        before = group._get_backend(self.device).options._timeout
        group.set_timeout(timedelta(seconds=min(seconds, HOST_PATIENCE.total_seconds())))
        try:
            yield
        finally:
            group.set_timeout(before)

    def join_shares(self, mine: Tensor, rows: int) -> Tensor:
        """Each rank's share of `rows` values -> all of them, on the host."""
        if self.size == 1:
            return mine.cpu()
        parts = list(torch.zeros(self.size, self.share.largest(rows), dtype=mine.dtype))
        dist.all_gather(parts, torch.nn.functional.pad(mine.cpu(), (0, len(parts[0]) - len(mine))), self.host)
        return torch.cat(parts)[:rows]


def launcher_store() -> tuple[dist.Store, int, int]:
    """The store, rank and number of ranks that torchrun set up, or those of a process on its own."""
    if "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://"))
    return dist.PrefixStore(_fresh_name(store, rank, size), store), rank, size


def connect(store: dist.Store, rank: int, size: int) -> None:
    """Start the process group: NCCL if each rank has a GPU of its own, otherwise gloo."""
    device, local_ranks = local_device(), int(os.environ.setdefault("LOCAL_WORLD_SIZE", str(size)))
    activate(device)
    share_cores(local_ranks)
    if device.type == "cuda" and local_ranks <= torch.cuda.device_count():
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


@contextmanager
def joined() -> Iterator[Ranks]:
    """The ranks of the caller's process group, or of one that is started here and ended afterwards."""
    owned = not dist.is_initialized()
    if owned:
        connect(*launcher_store())
    try:
        ranks = Ranks(dist.get_rank(), dist.get_world_size(), local_device(), _host_group())
        if not owned and ranks.device.type == "cuda":
            ranks = replace(ranks, device=_callers_gpu(ranks))
            activate(ranks.device)
        yield ranks
    finally:
        # Other ranks go on using the launcher's store, where a second group of the same name would find stale keys.
        if owned and dist.get_world_size() == 1:
            dist.destroy_process_group()


def _callers_gpu(ranks: Ranks) -> torch.device:
    """The GPU that the caller gave this rank. Only if it chose none does LOCAL_RANK decide."""
    group: Any = dist.group.WORLD
    chosen = group.bound_device_id or torch.device("cuda", torch.cuda.current_device())
    # GPU 0 is also the current one where nobody chose, so it takes the other ranks to tell.
    has_chosen = ranks.on_any_rank(group.bound_device_id is not None or chosen.index != 0)
    return chosen if has_chosen else ranks.device


def _host_group() -> dist.ProcessGroup:
    group = dist.new_group(backend="gloo", timeout=HOST_PATIENCE)
    _calm_gloo()
    return group


def _fresh_name(store: dist.Store, rank: int, size: int) -> str:
    """A name that all ranks agree on and that no earlier start has used.

    torchrun keeps its store when it restarts the ranks or changes their number, and its count of restarts differs
    between nodes. So each rank asks under a name of its own, and rank 0 answers until all have heard.
    """
    if rank:
        question = uuid4().hex
        store.set(f"dinrec/asks/{rank}", question)
        name = store.get(f"dinrec/answer/{question}").decode()
        store.add(f"dinrec/heard/{name}", 1)
        return name
    name = uuid4().hex
    while store.add(f"dinrec/heard/{name}", 0) < size - 1:
        for other in range(1, size):
            question = store.get(f"dinrec/asks/{other}").decode()
            store.set(f"dinrec/answer/{question}", name)
        time.sleep(0.05)
    return name


def _calm_gloo() -> None:
    """Keep gloo's socket threads from pre-empting others.

    Such a thread spins on a lock that the thread it displaced may hold. With no core to spare, that costs a
    whole time slice, and a small all-reduce takes five times as long.
    """
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # a thread may end meanwhile, and a container may forbid the call
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
