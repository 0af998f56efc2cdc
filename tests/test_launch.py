"""The commands, as real processes."""

import json
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
import yaml

from dinrec.launch.component import train as train_component
from dinrec.launch.local import spawn  # noqa: F401
from dinrec.trainer import load_job, train
from dinrec.trainer.job.loading import parse_overrides
from jobs import changed, command, contents, free_port, rows, write_job
from ranks import GPU

WITHOUT_TORCH = """
import sys, dinrec.launch.cli, dinrec.trainer.run.folder
dinrec.trainer.load_job(sys.argv[1], {"model.name": "dpn", "model.dpn.patterns": 3})
assert "torch" not in sys.modules
"""


def succeed(*words, **options):
    done = command(*words, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


@pytest.fixture(scope="module")
def expected(job_file, tmp_path_factory):
    return pytest.approx(train(load_job(job_file), tmp_path_factory.mktemp("one"))["test"], abs=2e-3)


def test_two_jobs_at_once_then_evaluate_and_predict(job_file, tmp_path, expected):
    runs = [tmp_path / "a", tmp_path / "b"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda run: succeed("dinrec", "train", job_file, "--out", run, "--nproc", 2), runs))
    assert [metrics(run)["test"] for run in runs] == [expected] * 2
    assert json.loads(succeed("dinrec", "evaluate", runs[0], "--nproc", 2)) == expected
    succeed("dinrec", "predict", runs[0], job_file.parent / "test.parquet", "--out", tmp_path / "scores.parquet")
    assert pq.read_table(tmp_path / "scores.parquet").shape == (80, 1)


def test_torchrun_shows_a_mistake_once(tmp_path):
    job = write_job(tmp_path, train=changed(rows(3), label=[0, 1, 2]))
    done = command(
        "torchrun", "--standalone", "--nproc-per-node=2", "-m", "dinrec.trainer", job, "--out", tmp_path / "run"
    )
    assert done.returncode
    assert done.stderr.count("column 'label', row 3") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("shape", ["1x2", "2x1"])
def test_torchx_trains_locally(job_file, tmp_path, expected, shape):
    component = [
        "dinrec.train",
        "--config",
        job_file,
        "--out",
        tmp_path / "run",
        "-j",
        shape,
        "--set",
        "model.head_layers=[12,6],train.patience=7",
    ]
    succeed("torchx", "run", "-s", "local_cwd", *component, "--rdzv_port", free_port(), cwd=tmp_path)
    assert metrics(tmp_path / "run")["test"] == expected
    assert metrics(tmp_path / "run")["train"]["world_size"] == 2
    assert load_job(tmp_path / "run/job.toml").train.patience == 7


def dry_run(folder, *scheduler, more=()):
    component = ["dinrec.train", "--config", "/jobs/my job.toml", "--out", "/runs/a", "-j", "2x4", "--gpu", 4, *more]
    done = command("torchx", "run", "--dryrun", "--workspace", "", "-s", *scheduler, *component, cwd=folder)
    assert done.returncode == 0, done.stderr
    return (done.stderr + done.stdout).split("=== SCHEDULER REQUEST ===")[1]


def test_the_slurm_dry_run_is_a_valid_script(tmp_path):
    script = re.search(r"#!/bin/bash.*", dry_run(tmp_path, "slurm"), re.DOTALL)[0]
    assert command("bash", "-n", input=script).returncode == 0
    assert script.count("-m dinrec.trainer") == len(re.findall(r"#SBATCH.*--gpus-per-\w+=4", script)) == 2
    assert script.count("--cpus-per-task=20 --mem=81920") == 2
    assert script.count("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600") == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("a.b=[200,80], a.c=dpn", {"a.b": [200, 80], "a.c": "dpn"}),
        ('a={kind="id",hash=7},b=[[1,2],[3]]', {"a": {"kind": "id", "hash": 7}, "b": [[1, 2], [3]]}),
        ('a=", b=1",c=,,d=s3://x/day=1', {"a": ", b=1", "c": ",", "d": "s3://x/day=1"}),
    ],
)
def test_the_components_settings_keep_their_commas(text, expected):
    words = shlex.split(train_component("job.toml", "run", set=text).roles[0].args[-1])
    assert parse_overrides(word.removeprefix("--set=") for word in words if word.startswith("--set=")) == expected


def test_the_kubernetes_dry_run_is_a_valid_manifest(tmp_path):
    more = [
        "--cpu",
        "8",
        "--memMB",
        "4096",
        "--image",
        "mine:1",
        "--env",
        "A=1",
        "--mounts",
        "type=volume,src=runs,dst=/runs",
        "--max_retries",
        "3",
    ]
    tasks = yaml.safe_load(dry_run(tmp_path, "kubernetes", "-cfg", "queue=default", more=more))["spec"]["tasks"]
    assert [task["maxRetry"] for task in tasks] == [4, 4]  # Volcano counts the first start
    for (container,) in (task["template"]["spec"]["containers"] for task in tasks):
        assert shlex.split(container["command"][-1])[-5:] == [
            "-m",
            "dinrec.trainer",
            "/jobs/my job.toml",
            "--out",
            "/runs/a",
        ]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": "4", "cpu": "8000m", "memory": "4096M"}
        assert container["image"] == "mine:1"
        assert {"name": "A", "value": "1"} in container["env"]
        assert "/runs" in [mount["mountPath"] for mount in container["volumeMounts"]]


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    train(load_job(write_job(folder), {"train.max_steps": 1}), folder / "run")
    pq.write_table(changed(rows(2), label=[0, 3]), folder / "bad.parquet")
    return folder


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train job.toml --out run --set train.epocs=1", "did you mean epochs"),
        ("train job.toml --out run --set data.test=bad.parquet --nproc 2", "bad.parquet: column 'label', row 2"),
        ("train job.toml --out run --set train.seed=1", "holds another job"),
        ("train missing.toml --out run", "missing.toml: No such file"),
        ("evaluate .", "not a run folder"),
        ("predict run missing.parquet --out scores.parquet", "missing.parquet: no such file"),
        ("evaluate run --data bad.parquet --nproc 2", "bad.parquet: column 'label', row 2"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_leaves_the_run_alone(begun, words, message):
    before = contents(begun)
    done = command("dinrec", *words.split(), cwd=begun)
    assert (done.returncode, done.stderr.count(message), "Traceback" in done.stderr) == (2, 1, False)
    assert contents(begun) == before


def fail_on_one_rank():
    if dist.get_rank() == 1:
        raise ZeroDivisionError("only here")
    dist.barrier()


def test_an_error_on_one_rank_ends_all_and_is_shown_once():
    program = "import test_launch as t; raise SystemExit(t.spawn(t.fail_on_one_rank, 3))"
    done = command(sys.executable, "-c", program, cwd=Path(__file__).parent)
    assert (done.returncode, done.stderr.count("Traceback"), done.stderr.count("ZeroDivisionError: only here")) == (
        1,
        1,
        1,
    )


def test_reading_a_job_needs_no_torch(job_file):
    succeed(sys.executable, "-c", WITHOUT_TORCH, job_file)


def test_scoring_on_one_cpu_needs_no_torchrec(begun):
    program = "import sys, dinrec.launch.report.page, dinrec.trainer as t; t.export; t.explain('run', 'test.parquet')"
    done = succeed(sys.executable, "-c", f"{program}; print('torchrec' in sys.modules)", cwd=begun)
    assert done.strip() == str(GPU)


def test_doctor():
    assert "two ranks: ok" in succeed("dinrec", "doctor")


def test_demo(tmp_path):
    shown = succeed("dinrec", "demo", "--out", tmp_path)
    auc = {name: metrics(tmp_path / name)["test"]["auc"] for name in ("base", "din", "dpn")}
    assert all(f"{value:.4f}" in shown for value in auc.values())
    assert f"{auc['dpn']:.4f}" in (tmp_path / "report.html").read_text()
    assert min(auc["din"], auc["dpn"]) > auc["base"]
