"""A real Slurm cluster of one node on loopback: submit through torchx, be pre-empted, and finish."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest

from jobs import command, free_port

CONFIG = """
ClusterName=dinrec
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000 State=UNKNOWN
PartitionName=spare Nodes={host} Default=YES PriorityTier=1
PartitionName=urgent Nodes={host} PriorityTier=2
"""


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    (folder := tmp_path / "slurm").mkdir()
    host, ports = socket.gethostname().split(".")[0], [free_port(), free_port()]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    places = [
        f"--{option}={folder}/munge.{option.split('-')[0]}"
        for option in ("socket", "key-file", "pid-file", "seed-file")
    ]
    with ExitStack() as daemons:
        for words in (
            ["munged", "--foreground", "--force", *places],
            ["slurmctld", "-D"],
            ["slurmd", "-D", "-N", host],
        ):
            log = daemons.enter_context((folder / f"{words[0]}.log").open("w"))
            daemons.callback(daemons.enter_context(subprocess.Popen(words, stdout=log, stderr=log)).terminate)
            until((folder / "munge.socket").exists, 10)
        until(lambda: "idle" in command("sinfo").stdout, 60)
        yield
        command("scancel", "--user=root")
        until(lambda: not command("squeue", "--noheader").stdout, 60)


def test_a_preempted_job_is_requeued_and_finishes(slurm, job_file, tmp_path):
    run, settings = tmp_path / "run", "train.epochs=40,train.patience=99"
    component = ["dinrec.train", "--config", job_file, "--out", run, "-j", "1x2", "--set", settings]
    # Without Slurm's accounting torchx can't follow the job that it has submitted, and exits 1.
    submitted = command("torchx", "run", "-s", "slurm", "--workspace", "", *component, cwd=tmp_path)
    assert command("squeue", "--noheader").stdout, submitted.stderr
    until(lambda: any(run.glob("checkpoints/step-*")))
    command("sbatch", "--partition=urgent", "--exclusive", "--wait", "--wrap=true", cwd=tmp_path, check=True)
    assert not (run / "metrics.json").exists()
    assert "Restarts=1" in command("scontrol", "show", "job").stdout
    until((run / "metrics.json").exists)
    result = json.loads((run / "metrics.json").read_text())["train"]
    assert 0 < result["resumed_from"] < result["steps"] == 240
    assert "Resuming from" in "".join(log.read_text() for log in tmp_path.glob("slurm-*.err"))
