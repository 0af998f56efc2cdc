"""Two nodes in network namespaces of this machine, with a link that gets cut."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest
from test_slurm import until
from torch.testing import assert_close

from dinrec.trainer import load_job, train
from jobs import command, last_checkpoint
from ranks import on_ranks

NODES = [f"dinrec-{os.getpid()}-{node}" for node in (0, 1)]
ADDRESSES = ["10.213.0.1", "10.213.0.2"]
SETTINGS = {"train.epochs": 30, "train.patience": 99, "train.timeout": 5}


def ip(node, *words):
    command("ip", "-n", node, *words, check=True)


@pytest.fixture
def link():
    with ExitStack() as namespaces:
        for node in NODES:
            command("ip", "netns", "add", node, check=True)
            namespaces.callback(command, "ip", "netns", "delete", node)
        ip(NODES[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", NODES[1])
        for node, address in zip(NODES, ADDRESSES, strict=True):
            ip(node, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip(node, "link", "set", device, "up")
        yield lambda state: ip(NODES[1], "link", "set", "wire", state)


def start(stack, job_file, run):
    agents = []
    for rank, node in enumerate(NODES):
        words = f"ip netns exec {node} torchrun --nnodes=2 --node-rank={rank} --master-addr={ADDRESSES[0]}".split()
        words += ["-m", "dinrec.trainer", job_file, "--out", run, "--set", *(f"{k}={v}" for k, v in SETTINGS.items())]
        log = stack.enter_context((run.parent / f"{rank}.log").open("w"))
        agents.append(
            stack.enter_context(subprocess.Popen(words, stderr=log, env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"}))
        )
        stack.callback(agents[-1].terminate)
    return agents


def test_a_cut_link_ends_the_job_and_the_same_command_recovers(link, job_file, tmp_path):
    run = tmp_path / "run"
    with ExitStack() as stack:
        agents = start(stack, job_file, run)
        until(lambda: any(run.glob("checkpoints/step-*")))
        link("down")
        assert all(agent.wait(60) for agent in agents)
    assert "rank 1 has given no sign of life" in (tmp_path / "0.log").read_text()
    assert "rank 1 has been cut off" in (tmp_path / "1.log").read_text()
    link("up")
    with ExitStack() as stack:
        assert not any(agent.wait(200) for agent in start(stack, job_file, run))
    assert json.loads((run / "metrics.json").read_text())["train"]["resumed_from"]
    on_ranks(2, train, load_job(job_file, SETTINGS), tmp_path / "alone")
    assert_close(last_checkpoint(run), last_checkpoint(tmp_path / "alone"), atol=0, rtol=0)
