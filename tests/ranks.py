"""Real ranks that start quickly: on a CPU they are forked from a server that has imported TorchRec once."""

import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from dinrec.trainer.distributed.ranks import connect

multiprocessing.set_forkserver_preload(["dinrec.trainer.training.loop", "dinrec.inputs.sources.rows.build", "pytest"])
GPUS = torch.cuda.device_count()
GPU = GPUS > 0
START = "spawn" if GPU else "forkserver"


def on_ranks(count, function, *arguments, nodes=False):
    """Each rank's result of `function(*arguments)`."""
    with tempfile.TemporaryDirectory() as folder:
        task = (count, nodes, folder, dict(os.environ), function, arguments)
        torch.multiprocessing.start_processes(_rank, task, count, start_method=START)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def on_nodes(count, function, *arguments):
    """Likewise, and over NCCL if there is a GPU. NCCL lets ranks share one only if they seem to be on several hosts."""
    return on_ranks(count, function, *arguments, nodes=0 < GPUS < count)


def _rank(rank, count, nodes, folder, environment, function, arguments):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(count))
    if nodes:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"node{rank}")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    connect(dist.FileStore(f"{folder}/store", count), rank, count)
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    dist.barrier()
    dist.destroy_process_group()
