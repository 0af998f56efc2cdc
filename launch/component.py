"""The torchx components `dinrec.train` and `dinrec.prepare`."""

# torchx reads the signature below as text, and understands only the older way to write these types.
# ruff: noqa: UP006, UP035, UP045
import re
import tomllib
from typing import Dict, List, Optional

import torchx.components.dist
from torchx import specs

_CPUS_PER_GPU, _MB_PER_GPU = 5, 20_480
_CPUS_WITHOUT_GPUS, _MB_WITHOUT_GPUS = 2, 8192
_SECONDS_TO_SAVE = 600
_MB_PER_WORKER = 2048


def train(
    config: str,
    out: str,
    j: str = "1x1",
    set: str = "",
    image: str = "dinrec:latest",
    gpu: int = 0,
    cpu: int = 0,
    memMB: int = 0,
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
            (Slurm always waits for all NODES, and ends the job if it loses one)
        set: changes to the job, such as model.name=dpn,model.head_layers=[200,80]
        image: the container image, for schedulers that use one
        gpu: GPUs per node
        cpu: CPU cores per node; 0 means 5 for each GPU, or 2 without GPUs
        memMB: memory per node, in MB; 0 means 20480 for each GPU, or 8192 without GPUs
        env: environment variables, such as A=1,B=2
        mounts: volumes, such as type=volume,src=runs,dst=/runs
        max_retries: how often the scheduler starts a failed job again, at least; it resumes from its last checkpoint
        max_restarts: how often torchrun starts the ranks again within one job, after a rank or a node fails
        rdzv_port: the port on the first node where several nodes meet

    Returns:
        The job, for any scheduler.
    """
    torchrun = {"PET_MAX_RESTARTS": str(max_restarts), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_SECONDS_TO_SAVE)}
    if ":" in j:  # With the store that it shares by default, torchrun hangs when a node joins.
        torchrun["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    return torchx.components.dist.ddp(
        config,
        "--out",
        out,
        *(f"--set={setting}" for setting in _split_settings(set)),
        m="dinrec.trainer",
        name="dinrec",
        j=j,
        image=image,
        gpu=gpu,
        cpu=cpu or _CPUS_PER_GPU * gpu or _CPUS_WITHOUT_GPUS,
        memMB=memMB or _MB_PER_GPU * gpu or _MB_WITHOUT_GPUS,
        env=torchrun | (env or {}),
        mounts=mounts,
        max_retries=_starts(max_retries),
        rdzv_port=rdzv_port,
    )


def prepare(
    config: str,
    j: str = "1x1",
    set: str = "",
    image: str = "dinrec:latest",
    memMB: int = 0,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 0,
    rdzv_port: int = 29500,
) -> specs.AppDef:
    """Encode a dinrec job's data on CPU nodes, into a `cache` that all of them and the training nodes share.

    Args:
        config: the job's TOML file, as every node sees it
        j: NODESxWORKERS, where each worker gets a core
        set: changes to the job, such as data.cache=/shared/cache
        image: the container image, for schedulers that use one
        memMB: memory per node, in MB; 0 means 2048 for each worker
        env: environment variables, such as A=1,B=2
        mounts: volumes, such as type=volume,src=cache,dst=/cache
        max_retries: how often the scheduler starts a failed job again, at least; it goes on from its finished parts
        rdzv_port: the port on the first node where several nodes meet

    Returns:
        The job, for any scheduler.
    """
    _, _, workers, _ = torchx.components.dist.parse_nnodes(j)
    return torchx.components.dist.ddp(
        "prepare",
        config,
        *(f"--set={setting}" for setting in _split_settings(set)),
        m="dinrec.launch",
        name="dinrec-prepare",
        j=j,
        image=image,
        cpu=workers,
        memMB=memMB or _MB_PER_WORKER * workers,
        env=env,
        mounts=mounts,
        max_retries=_starts(max_retries),
        rdzv_port=rdzv_port,
    )


def _starts(retries: int) -> int:
    """Volcano counts the first start as a retry. A component isn't told its scheduler, so the others get one more."""
    return retries + 1 if retries else 0


def _split_settings(text: str) -> list[str]:
    """At each comma before a `KEY=`, unless it is inside a list, a table or a quoted string."""
    settings: list[str] = []
    for piece in re.split(r",(?=[^,=]+=)", text) if text else []:
        if settings and _is_unfinished(settings[-1]):
            settings[-1] += f",{piece}"
        else:
            settings.append(piece)
    return settings


def _is_unfinished(setting: str) -> bool:
    value = setting.partition("=")[2].strip()
    try:
        tomllib.loads(f"value = {value}")
    except tomllib.TOMLDecodeError:
        return value.startswith(("[", "{", '"', "'"))  # anything else is a bare word
    return False
