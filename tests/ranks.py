"""Real ranks that start quickly: on a CPU they are forked from a server that has imported TorchRec once."""

import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from dinrec.trainer.ranks import connect

multiprocessing.set_forkserver_preload(["dinrec.trainer.loop", "pytest"])
START = "spawn" if torch.cuda.is_available() else "forkserver"


def on_ranks(count, function, *arguments):
    """Each rank's result of `function(*arguments)`."""
    with tempfile.TemporaryDirectory() as folder:
        task = (count, folder, dict(os.environ), function, arguments)
        torch.multiprocessing.start_processes(_rank, task, count, start_method=START)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _rank(rank, count, folder, environment, function, arguments):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(count))
    torch.set_num_threads(1)
    connect(dist.FileStore(f"{folder}/store", count), rank, count)
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    dist.barrier()
    dist.destroy_process_group()
