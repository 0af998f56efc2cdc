"""Time scoring 500 candidates for a history of 100 on one core, in process and over HTTP, and the commands around it.

python -m benchmarks.serving
"""

import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.commands import show, timed
from benchmarks.shapes import CATEGORIES, DIM, SHAPES, write_job
from benchmarks.stock import Tower
from dinrec.serving import Scorer

CANDIDATES, EVENTS = 500, 100
IDS = np.random.default_rng(0).integers(10**6, size=CANDIDATES + EVENTS).tolist()
REQUEST = {
    "history": {"items": IDS[:EVENTS], "categories": [item % CATEGORIES for item in IDS[:EVENTS]]},
    "candidates": [{"item": item, "category": item % CATEGORIES} for item in IDS[EVENTS:]],
    "context": {"user": 7},
}


def milliseconds(call: Callable[[], object], times: int) -> list[float]:
    took = []
    for _ in range(times + 3):
        began = time.perf_counter()
        call()
        took.append(1e3 * (time.perf_counter() - began))
    return took[3:]


@torch.no_grad()
def padded_pytorch() -> float:
    """With its vectors looked up already."""
    tower, events = Tower(padded=True).eval(), torch.randn(EVENTS, 2 * DIM).expand(CANDIDATES, -1, -1)
    inputs = torch.randn(CANDIDATES, DIM), torch.randn(CANDIDATES, 2 * DIM), events, torch.ones(CANDIDATES, EVENTS)
    return statistics.median(milliseconds(lambda: tower(*inputs, torch.ones(CANDIDATES)), 15))


def over_http(model: Path, requests: int) -> str:
    """One client, a request at a time."""

    def post() -> None:
        connection.request("POST", "/rank", body, {"content-type": "application/json"})
        response = connection.getresponse()
        if len(json.load(response)["scores"]) != CANDIDATES:
            raise RuntimeError(response.status)

    def resident_mib() -> int:
        return int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) // 256

    began, body = time.perf_counter(), json.dumps(REQUEST)
    with subprocess.Popen(
        [sys.executable, "-m", "dinrec.launch", "serve", model, "--port=0"], stdout=subprocess.PIPE
    ) as server:
        try:
            connection = http.client.HTTPConnection(
                "127.0.0.1", int(server.stdout.readline().split(b":")[2].split(b";")[0])
            )
            post()
            start_up, _, before = time.perf_counter() - began, milliseconds(post, 20), resident_mib()
            p50, p99 = np.percentile(milliseconds(post, requests), [50, 99])
            return f"p50 {p50:.1f} ms, p99 {p99:.1f} ms, {before} to {resident_mib()} MiB, up in {start_up:.1f} s"
        finally:
            server.terminate()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=300)
    options, cores, lines = parser.parse_args(), os.sched_getaffinity(0), []
    torch.set_num_threads(1)
    print("| command | seconds | peak GiB |\n|---|---|---|")
    for name, items in (("din", 10_000), ("dpn", 10_000), ("din", 10_000_000)):
        with tempfile.TemporaryDirectory() as scratch:
            folder, what = Path(scratch), f"{name}, {items:,} items"
            job, run, model, data = (
                write_job(SHAPES["small"]._replace(items=items), 100, folder),
                folder / "run",
                folder / "model",
                folder / "train.parquet",
            )
            settings = f"model.name={name}", "train.max_steps=2", "features.user.hash=1000"
            timed("train", job, "--out", run, *(f"--set={setting}" for setting in settings))
            show(f"`export`, {what}", "export", run, "--out", model)
            show(f"`predict MODEL`, 102,400 rows, {what}", "predict", model, data, "--out", folder / "scores.parquet")
            (run / "job.toml").write_text((run / "job.toml").read_text().replace("[data]", f'[data]\ntest = "{data}"'))
            show(f"`report`, 102,400 rows, {what}", "report", run)
            os.sched_setaffinity(0, {min(cores)})
            scorer = Scorer(model)
            ours = statistics.median(milliseconds(lambda scorer=scorer: scorer.rank(**REQUEST), 40))
            served = over_http(model, options.requests)
            lines.append(f"{what}: {ours:.1f} ms, padded PyTorch DIN {padded_pytorch():.1f} ms; HTTP {served}")
            os.sched_setaffinity(0, cores)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
