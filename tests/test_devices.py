"""Which device and how many threads a rank gets. Where a test needs GPUs, torch's answers about them are replaced."""

import os
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist

from dinrec.embeddings.probe import has_kernels_for
from dinrec.inputs.errors import UserError
from dinrec.trainer.distributed import devices
from dinrec.trainer.distributed.ranks import joined
from jobs import command
from ranks import on_ranks


def gpus(count, available=True, **answers):
    answers |= {"device_count": count, "is_available": available, "set_device": None}
    return patch.multiple(torch.cuda, **{name: Mock(return_value=answer) for name, answer in answers.items()})


def fbgemm(build):
    return patch.object(devices, "installed", lambda: {build: "1.8.0"})


@pytest.mark.parametrize(
    ("driver", "message"),
    [((12, 4), "CUDA 13.0, which needs NVIDIA driver 580 or later.*ends at CUDA 12.4"), ((13, 0), "nvidia-smi")],
)
def test_a_gpu_that_cant_start_is_refused_with_the_reason(monkeypatch, driver, message):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "driver_cuda_version", lambda: driver)
    with gpus(8, available=False), fbgemm("fbgemm-gpu"), pytest.raises(UserError, match=message), joined():
        pass
    assert not dist.is_initialized()


def test_a_build_that_starts_is_accepted_whatever_the_driver(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(devices, "driver_cuda_version", lambda: (12, 2))
    with gpus(1), fbgemm("fbgemm-gpu"):
        assert devices.local_device() == torch.device("cuda", 0)


@pytest.mark.parametrize("available", [True, False])
def test_fbgemms_cpu_build_gets_the_cpu_and_gloo_beside_any_gpu(available):
    with gpus(8, available), fbgemm("fbgemm-gpu-cpu"), joined() as ranks:
        assert (ranks.device.type, dist.get_backend()) == ("cpu", "gloo")


def test_a_gpu_without_kernels_is_refused_and_other_errors_pass(alone):
    assert has_kernels_for(alone.device)
    with gpus(1, get_device_name="Tesla T4", get_device_capability=(7, 5)), patch.object(torch, "zeros") as launch:
        launch.side_effect = RuntimeError("CUDA error: no kernel image is available for execution on the device")
        with pytest.raises(UserError, match=r"no kernels for Tesla T4 \(sm_75\)"):
            devices.activate(torch.device("cuda", 0))
        launch.side_effect = RuntimeError("CUDA error: out of memory")
        with pytest.raises(RuntimeError, match="out of memory"):
            devices.activate(torch.device("cuda", 0))


def gpus_in_a_callers_group(cases):
    found, rank = [], dist.get_rank()
    for current, has_local_rank in cases:
        os.environ["LOCAL_RANK"] = str(rank)
        if not has_local_rank:
            del os.environ["LOCAL_RANK"]
        with (
            gpus(4, current_device=current[rank]),
            fbgemm("fbgemm-gpu"),
            patch("dinrec.embeddings.probe.has_kernels_for", return_value=True),
            joined() as ranks,
        ):
            torch.cuda.set_device.assert_called_once_with(ranks.device)
            found.append(ranks.device.index)
    return found


@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks would have real GPUs")
def test_a_callers_ranks_keep_the_gpus_that_it_chose():
    expected = {((2, 3), False): (2, 3), ((0, 0), False): (0, 0), ((1, 0), True): (1, 0), ((0, 0), True): (0, 1)}
    assert list(zip(*on_ranks(2, gpus_in_a_callers_group, list(expected)), strict=True)) == list(expected.values())


THREADS = """
import os, torch
from dinrec.trainer.distributed.devices import share_cores
from dinrec.inputs.system import limits

os.sched_getaffinity, limits._cpu_quotas = lambda _: range(64), lambda: [12]
share_cores(2)
os.write(1, f"{torch.get_num_threads()} ".encode())
"""


@pytest.mark.parametrize(("asked", "threads"), [({}, "6"), ({"OMP_NUM_THREADS": "1"}, "1")])
def test_torchruns_ranks_share_the_cores_unless_the_user_says_otherwise(tmp_path, monkeypatch, asked, threads):
    (tmp_path / "threads.py").write_text(THREADS)
    monkeypatch.delenv("OMP_NUM_THREADS")
    done = command("torchrun", "--standalone", "--nproc-per-node=2", tmp_path / "threads.py", env=os.environ | asked)
    assert done.stdout.split() == [threads] * 2, done.stderr
