"""Checking that torch, FBGEMM and TorchRec belong together, before importing them fails obscurely."""

import ctypes
from collections.abc import Mapping
from importlib.metadata import distributions
from itertools import islice

from dinrec.inputs.errors import UserError

RELEASES = {"2.11": ("1.6.0", "1.6.1"), "2.13": ("1.8.0", "1.8.0"), "2.14": ("1.9.0", "1.9.2")}
"""The FBGEMM and TorchRec that go with each torch."""

_PACKAGES = ("torch", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")


def installed() -> dict[str, str]:
    """Of several copies on the path, the first is the one imported."""
    return {name: found.version for name in _PACKAGES for found in islice(distributions(name=name), 1)}


def check_versions() -> None:
    versions = installed()
    if problem := mismatch(versions, driver="fbgemm-gpu" in versions and driver_cuda_version() is not None):
        raise UserError(problem)


def mismatch(versions: Mapping[str, str], *, driver: bool) -> str | None:
    """What is wrong with these installed versions, and the command that repairs it."""
    if "torch" not in versions:
        return 'Training needs torch. In a clone of dinrec, run:\n  pip install ".[cpu]"    # or ".[cuda]"'
    if _series(versions["torch"]) not in RELEASES:
        return None  # An untried torch: there is no pairing to hold it to.
    fbgemm, torchrec = RELEASES[_series(versions["torch"])]
    cuda_works = driver and "+cpu" not in versions["torch"]
    builds = [name for name in versions if name.startswith("fbgemm")]
    problems = [
        f"{name} {versions[name]} doesn't go with torch {versions['torch']}"
        for name, wanted in (*((build, fbgemm) for build in builds), ("torchrec", torchrec))
        if name in versions and _series(versions[name]) != _series(wanted)
    ]
    if len(builds) > 1:
        problems.append("the CPU and CUDA builds of FBGEMM overwrite each other")
    elif builds == ["fbgemm-gpu"] and not cuda_works:
        problems.append("fbgemm-gpu is the CUDA build, which needs an NVIDIA driver and torch for CUDA")
    problems += [
        f"{name} is missing" for name, there in (("FBGEMM", builds), ("torchrec", "torchrec" in versions)) if not there
    ]
    if not problems:
        return None
    build = "fbgemm-gpu" if cuda_works else "fbgemm-gpu-cpu"
    return (
        f"This installation can't train: {'; '.join(problems)}. To repair it, run:\n"
        f"  pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && pip install --no-deps {build}=={fbgemm} torchrec=={torchrec}"
    )


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver supports, if there is a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])
