"""What a rank computes on: its GPU, if that can run the installed builds, and its share of the cores."""

import os
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import torch

from dinrec.inputs.errors import UserError
from dinrec.inputs.system.limits import cpu_count
from dinrec.trainer.distributed.versions import driver_cuda_version, installed

_FIRST_DRIVERS = {12: 525, 13: 580}
"""The oldest NVIDIA driver for each major version of CUDA."""
_OR_CPU = "or set CUDA_VISIBLE_DEVICES= (empty) to run on the CPU."


def uses_gpus() -> bool:
    """Refuses GPUs that are there but can't start: the job would crawl on the CPU while it holds them."""
    # torch counts GPUs without starting CUDA, so it also finds those whose driver is too old.
    if not torch.cuda.device_count() or "fbgemm-gpu-cpu" in installed():
        return False
    if not torch.cuda.is_available():
        raise UserError(f"{_why_cuda_fails()}, {_OR_CPU}")
    return True


def local_device() -> torch.device:
    """The GPU that the launcher means this rank to have. Where there are too few, ranks take them in turn."""
    if not uses_gpus():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def activate(device: torch.device) -> None:
    """Make a GPU the current one, where NCCL's object collectives and Triton's launches go, and check that it works."""
    if device.type == "cpu":
        return
    from dinrec.embeddings.probe import has_kernels_for  # the process that only starts ranks needs no FBGEMM

    torch.cuda.set_device(device)
    if not has_kernels_for(device):
        raise UserError(
            f"the installed torch or FBGEMM has no kernels for {describe_gpu(device.index)}. FBGEMM from PyPI runs on "
            f"sm_80 to sm_89, sm_90 and sm_100. Use such a GPU, or install builds for this one, {_OR_CPU}"
        )


def describe_gpu(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    return f"{torch.cuda.get_device_name(index)} (sm_{major}{minor})"


def share_cores(local_ranks: int) -> None:
    """Give this rank its share of the node's cores, unless the user has set OMP_NUM_THREADS."""
    if _torchrun_limited_threads():
        torch.set_num_threads(max(1, cpu_count() // local_ranks))
        pa.set_cpu_count(cpu_count())  # Arrow obeys the variable too, and one rank prepares the data for all
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cpu_count()) // local_ranks))


def _torchrun_limited_threads() -> bool:
    """torchrun sets OMP_NUM_THREADS=1 if the user has not. Then it is missing from what torchrun was started with."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        with suppress(OSError):  # a container may forbid this
            variables = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
            return b"OMP_NUM_THREADS=1" not in variables
    return False


def _why_cuda_fails() -> str:
    needed, supported = int(str(torch.version.cuda or 0).partition(".")[0]), driver_cuda_version()
    if not supported or supported[0] >= needed:
        return "this machine has a GPU, but CUDA can't start on it. See what nvidia-smi says"
    driver = f"NVIDIA driver {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else "a newer NVIDIA driver"
    return (
        f"this torch is built for CUDA {torch.version.cuda}, which needs {driver}; the installed one ends at CUDA "
        f"{supported[0]}.{supported[1]}. Update it, or install torch and FBGEMM built for CUDA {supported[0]}"
    )
