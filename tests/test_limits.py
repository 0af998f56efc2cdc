"""Jobs keep within the memory and cores of their cgroup, here described by files like the kernel's."""

import os

import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close

from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.files import find
from dinrec.inputs.sources.events.sorting import SortedLog
from dinrec.inputs.system import limits
from dinrec.trainer import load_job, train
from jobs import clicks, last_checkpoint, log_job
from ranks import on_ranks

GIB = 2**30


def write_proc(folder, cgroup, mounts, files):
    """A machine with 512 GiB, of which 500 are free. `mounts` has each one's root, folder, type and options."""
    lines = [f"36 27 0:32 {root} {folder / at} rw shared:9 - {kind} cgroup {rest}" for root, at, kind, rest in mounts]
    files = files | {
        "proc/meminfo": f"MemTotal: {512 * 2**20} kB\nMemAvailable: {500 * 2**20} kB\nHugePages_Total: 0",
        "proc/self/cgroup": cgroup,
        "proc/self/mountinfo": "\n".join(["20 1 8:1 / / rw - ext4 /dev/sda rw", *lines]),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")
    return folder / "proc"


def container(folder, memory, used=0, cores=64):
    files = {"cg/memory.max": memory, "cg/memory.current": used, "cg/cpu.max": f"{cores * 100_000} 100000"}
    return write_proc(folder, "0::/", [("/", "cg", "cgroup2", "rw")], files)


V2_LIMITED_ABOVE = (
    "0::/job/step",
    [("/", "cg", "cgroup2", "rw,nsdelegate")],
    {
        "cg/job/step/memory.max": "max",
        "cg/job/step/cpu.max": "max 100000",
        "cg/job/memory.max": 8 * GIB,
        "cg/job/memory.current": 5 * GIB,
        "cg/job/memory.stat": f"anon {3 * GIB}\nactive_file {GIB}\ninactive_file {GIB}",
        "cg/job/cpu.max": "250000 100000",
    },
)
V1_IN_DOCKER = (
    "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
    [("/docker/abc", "memory", "cgroup", "rw,memory"), ("/docker/abc", "cpu", "cgroup", "rw,cpu,cpuacct")],
    {
        "memory/memory.limit_in_bytes": 8 * GIB,
        "memory/memory.usage_in_bytes": 5 * GIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_active_file {GIB}\ntotal_inactive_file {GIB}",
        "cpu/cpu.cfs_quota_us": 300_000,
        "cpu/cpu.cfs_period_us": 100_000,
    },
)
V1_UNLIMITED = (
    "4:memory:/\n2:cpu:/",
    [("/", "memory", "cgroup", "rw,memory"), ("/", "cpu", "cgroup", "rw,cpu")],
    {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000},
)


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(pa, "cpu_count", lambda: 64)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (V2_LIMITED_ABOVE, (8, 5, 3)),
        (V1_IN_DOCKER, (8, 5, 3)),
        (V1_UNLIMITED, (512, 500, 64)),
        (("", [], {}), (512, 500, 64)),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, many_cores, layout, expected):
    monkeypatch.setattr(limits, "PROC", write_proc(tmp_path, *layout))
    assert (limits.memory_limit() / GIB, limits.available_memory() / GIB, limits.cpu_count()) == expected


def test_tables_that_fit_the_machine_but_not_the_container_are_refused(job_file, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROC", container(tmp_path, memory=10**7))
    job = load_job(job_file, {"features.city.hash": 300_000, "embeddings.memory": "host"})
    with pytest.raises(UserError, match="of host memory"):
        train(job, tmp_path / "run")


@pytest.mark.parametrize(("memory", "cores", "threads"), [(64 * GIB, 2, 2), (GIB, 64, 2), (GIB // 4, 64, 1)])
def test_duckdb_keeps_within_the_container(tmp_path, monkeypatch, many_cores, memory, cores, threads):
    monkeypatch.setattr(limits, "PROC", container(tmp_path, memory, cores=cores))
    job = log_job(clicks(), tmp_path)
    log = SortedLog(job, {"path": find(job.events.path)}, tmp_path, exact=True)
    settings = dict(log._db.sql("SELECT name, value FROM duckdb_settings()").fetchall())
    assert int(settings["threads"]) == threads
    assert float(settings["max_memory"].removesuffix(" MiB")) <= memory / 2 / 2**20
    assert sum(map(len, log.blocks())) == len(clicks())


def peak_while_training(job, run, proc):
    """The most bytes that torch has allocated on the host at one time."""
    limits.PROC = proc
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        train(job, run)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares host memory and exact weights")
def test_without_room_for_a_copy_a_checkpoint_is_written_from_the_tables_themselves(job_file, tmp_path):
    settings = {"features.city.hash": 800_000, "embeddings.sharding": "row_wise", "embeddings.mba": 0}
    job = load_job(job_file, settings | {"train.max_steps": 2, "train.checkpoint_every": 1})
    shard, peaks = 400_000 * 13 * 4, {}
    for name, used in {"roomy": 0, "tight": int(0.83 * GIB)}.items():
        proc = container(tmp_path / name, GIB, used)
        peaks[name] = max(on_ranks(2, peak_while_training, job, tmp_path / name / "run", proc))
    assert peaks["tight"] < 1.3 * shard < 2 * shard < peaks["roomy"]
    assert_close(last_checkpoint(tmp_path / "tight/run"), last_checkpoint(tmp_path / "roomy/run"), atol=0, rtol=0)
