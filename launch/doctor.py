"""`dinrec doctor`"""

import logging
import os
import platform
import shutil
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from dinrec import trainer
from dinrec.inputs.system.limits import cpu_count, memory_limit
from dinrec.launch.clicks import write_click_job
from dinrec.trainer.distributed.versions import check_versions, driver_cuda_version, installed


def examine() -> int:
    """Print what was checked, and return the exit code."""
    versions = {"dinrec": version("dinrec"), "Python": platform.python_version(), **installed()}
    print("versions:", ", ".join(f"{name} {number}" for name, number in versions.items()), flush=True)
    check_versions()
    import torch

    from dinrec.launch.local import spawn
    from dinrec.trainer.distributed.devices import describe_gpu, uses_gpus

    gpus = [describe_gpu(index) for index in range(torch.cuda.device_count())] if uses_gpus() else []
    no_gpu = "no GPU, since FBGEMM is the CPU build" if torch.cuda.device_count() else "no GPU"
    print(f"devices: {cpu_count()} CPU cores, {memory_limit() / 2**30:.0f} GiB of memory, {', '.join(gpus) or no_gpu}")
    if gpus and (driver := driver_cuda_version()):
        print(f"CUDA: torch is built for {torch.version.cuda}, and the driver for {driver[0]}.{driver[1]}")
    if gpus:
        print("compiler:", shutil.which(os.environ.get("CXX", "g++")) or "none, so towers run uncompiled")
    with tempfile.TemporaryDirectory(prefix="dinrec-") as folder:
        code = spawn(partial(_step, write_click_job(Path(folder), users=64)), 2)
    print(
        "two ranks:",
        "failed" if code else "ok; they trained sharded tables, saved a checkpoint and evaluated",
    )
    return code


def _step(job_file: Path) -> None:
    logging.getLogger("dinrec").setLevel(logging.WARNING)
    job = trainer.load_job(job_file, {"train.max_steps": 2, "embeddings.sharding": "row_wise"})
    trainer.train(job, job_file.parent / "run")
