"""The torchx component `dinrec.train`."""

# torchx reads the signature below as text, and understands only the older way to write these types.
# ruff: noqa: UP006, UP035, UP045
from typing import Dict, List, Optional

import torchx.components.dist
from torchx import specs


def train(
    config: str,
    out: str,
    j: str = "1x1",
    set: Optional[List[str]] = None,
    image: str = "dinrec:latest",
    gpu: int = 0,
    cpu: int = 2,
    memMB: int = 8192,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 0,
    max_restarts: int = 0,
    rdzv_port: int = 29500,
) -> specs.AppDef:
    """Train a dinrec job under torchrun.

    Args:
        config: the job's TOML file, as every node sees it
        out: the run folder, on a disk that every node shares or at a URL
        j: NODESxRANKS, with one rank per GPU, or FEWEST:NODESxRANKS for a number of nodes that may change
        set: changes to the job, such as model.name=dpn,train.epochs=3
        image: the container image, for schedulers that use one
        gpu: GPUs per node
        cpu: CPU cores per node
        memMB: memory per node, in MB
        env: environment variables, such as A=1,B=2
        mounts: volumes, such as type=volume,src=runs,dst=/runs
        max_retries: how often the scheduler starts a failed job again; it resumes from its last checkpoint
        max_restarts: how often torchrun starts the ranks again within one job, after a rank or a node fails
        rdzv_port: the port on the first node where several nodes meet

    Returns:
        The job, for any scheduler.
    """
    torchrun = {"PET_MAX_RESTARTS": str(max_restarts)}
    if ":" in j:  # With the store that it shares by default, torchrun hangs when a node joins.
        torchrun["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    return torchx.components.dist.ddp(
        config,
        "--out",
        out,
        *(f"--set={setting}" for setting in set or []),
        m="dinrec.trainer",
        name="dinrec",
        j=j,
        image=image,
        gpu=gpu,
        cpu=cpu,
        memMB=memMB,
        env=torchrun | (env or {}),
        mounts=mounts,
        max_retries=max_retries,
        rdzv_port=rdzv_port,
    )
