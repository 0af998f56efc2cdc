"""Whatever stops a run, the same command again finishes it as if nothing had happened."""

import multiprocessing
import os
import random
import resource
import signal
import subprocess
import tempfile
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from dinrec.inputs.errors import UserError
from dinrec.trainer import evaluate, load_job, train
from dinrec.trainer.distributed.process import run_rank
from dinrec.trainer.run.checkpoint import reading, writing
from dinrec.trainer.training.stages import ClickStage
from jobs import last_checkpoint, rows, write_job
from ranks import START, on_ranks

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="GPUs add up gradients in no fixed order")
EXACTLY = {"atol": 0, "rtol": 0}


def as_rank(work, folder, rank, ranks, environment):
    os.environ.update(environment, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    os.dup2(os.open(f"{folder}/errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    run_rank(work, dist.FileStore(f"{folder}/store", ranks), rank, ranks)


class Ranks:
    """Processes that a test can signal."""

    def __init__(self, count, work):
        self.folder, context = tempfile.TemporaryDirectory(), multiprocessing.get_context(START)
        tasks = [(work, self.folder.name, rank, count, dict(os.environ)) for rank in range(count)]
        self.processes = [context.Process(target=as_rank, args=task) for task in tasks]

    def __enter__(self):
        for process in self.processes:
            process.start()
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.folder.cleanup()

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            assert any(process.is_alive() for process in self.processes) or condition(), self.errors()
            time.sleep(0.001)

    def exit_code(self, rank):
        self.processes[rank].join(60)
        return self.processes[rank].exitcode

    def errors(self):
        with open(f"{self.folder.name}/errors") as file:  # noqa: PTH123
            return file.read()


def newest(run):
    return max((path.name for path in run.glob("checkpoints/step-*")), default="")


@pytest.fixture(scope="module")
def long_job(tmp_path_factory):
    settings = {"model.name": "dpn", "model.dpn.pretrain_epochs": 0.5, "train.epochs": 3, "train.patience": 9}
    settings |= {"train.checkpoint_every": 2, "train.warmup_steps": 20, "embeddings.mba": 0.1}
    return load_job(write_job(tmp_path_factory.mktemp("long"), rows(1000)), settings)


@pytest.fixture(scope="module")
def left_alone(long_job, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    return on_ranks(2, train, long_job, run)[0], last_checkpoint(run)


@on_cpu
@pytest.mark.parametrize("counts", [[2], [1, 2, 3]], ids=["the same ranks", "changing ranks"])
def test_ten_kills_lose_and_repeat_nothing(long_job, left_alone, tmp_path, counts):
    dice, run, kills = random.Random(0), tmp_path / "run", []
    if counts != [2]:  # Rounding can flip DPN's choices, and which steps run on which ranks depends on timing.
        long_job = long_job.model_copy(update={"model": long_job.model.model_copy(update={"name": "din"})})
        left_alone = train(long_job, tmp_path / "alone"), last_checkpoint(tmp_path / "alone")
    for kill in range(10):
        before = newest(run)
        with Ranks(dice.choice(counts), partial(train, long_job, run)) as ranks:
            ranks.until(lambda before=before: newest(run) != before)
            if kill % 2:
                ranks.until((run / "checkpoints/draft/__0_0.distcp").exists)
            else:
                time.sleep(dice.uniform(0, 0.04))
        kills.append((newest(run), (run / "checkpoints/draft").exists()))
    assert not (run / "metrics.json").exists()
    assert {"pretrain" in name for name, _ in kills} == {counts == [2], False}
    assert any(while_saving for _, while_saving in kills)
    result, *_ = on_ranks(2, train, long_job, run)
    assert_close(last_checkpoint(run), left_alone[1], **(EXACTLY if counts == [2] else {"atol": 2e-3, "rtol": 2e-3}))
    assert result["test"] == pytest.approx(left_alone[0]["test"], abs=0 if counts == [2] else 2e-3)


@on_cpu
def test_sigterm_on_one_rank_saves_and_stops_all(long_job, left_alone, tmp_path):
    job = long_job.model_copy(update={"train": long_job.train.model_copy(update={"checkpoint_every": 1000})})
    with Ranks(2, partial(train, job, tmp_path)) as ranks:
        ranks.until(lambda: newest(tmp_path))
        os.kill(ranks.processes[1].pid, signal.SIGTERM)
        assert [ranks.exit_code(rank) for rank in (0, 1)] == [143, 143]
        assert ranks.errors().count("Stopped and saved") == 1
    on_ranks(2, train, job, tmp_path)
    assert_close(last_checkpoint(tmp_path), left_alone[1], **EXACTLY)


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)], ids=["SIGTERM", "Ctrl-C"]
)
def test_the_command_saves_when_it_is_told_to_stop(job_file, tmp_path, send, number):
    words = f"dinrec train {job_file} --out {tmp_path} --nproc 2 --set train.epochs=9999 --set train.patience=9999"
    with subprocess.Popen(words.split(), stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            next(line for line in process.stderr if line.startswith("valid"))
        finally:
            send(process.pid, number)
        (last,) = [line for line in process.stderr if not line.startswith(("valid", "train"))]
    assert process.returncode == 128 + number
    assert last.startswith(f"Stopped and saved at train step {int(newest(tmp_path).removeprefix('step-'))}.")


def train_with_a_stuck_loader(job, run):
    load = ClickStage.load
    ClickStage.load = lambda self, step: time.sleep(1000) if (step, dist.get_rank()) == (9, 1) else load(self, step)
    train(job, run)


@pytest.mark.parametrize("frozen", [True, False], ids=["a frozen process", "a stuck loader"])
def test_a_hung_rank_ends_the_job_and_is_named(job_file, tmp_path, frozen):
    job = load_job(job_file, {"train.timeout": 5, "train.compile": False, "train.epochs": 9999, "train.patience": 9999})
    with Ranks(3, partial(train if frozen else train_with_a_stuck_loader, job, tmp_path)) as ranks:
        ranks.until(lambda: newest(tmp_path))
        if frozen:
            os.kill(ranks.processes[1].pid, signal.SIGSTOP)
        assert ranks.exit_code(0) == ranks.exit_code(2) == 3
        assert ranks.errors().count("error: rank 1 has given no sign" if frozen else "error: rank 1 hangs") == 1


def train_on_a_full_disk(job, run):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    with pytest.raises(UserError, match=r"a checkpoint can't be written: .*File too large"):
        train(job, run)


@on_cpu
@pytest.mark.parametrize("fault", ["a full disk", "a flipped bit", "a cut file", "a lost file", "a bad marker"])
def test_the_last_good_checkpoint_stands(job_file, tmp_path, fault):
    job, run = load_job(job_file, {"train.checkpoint_every": 2}), tmp_path / "run"
    train(load_job(job_file, {"train.checkpoint_every": 2, "train.max_steps": 4}), run)
    data = run / "checkpoints/step-000000004/__0_0.distcp"
    content = bytearray(data.read_bytes())
    content[len(content) // 2] ^= 1
    {
        "a full disk": lambda: on_ranks(1, train_on_a_full_disk, job, run),
        "a flipped bit": lambda: data.write_bytes(content),
        "a cut file": lambda: os.truncate(data, 1000),
        "a lost file": data.with_name(".metadata").unlink,
        "a bad marker": lambda: data.with_name("checkpoint.json").write_text("{"),
    }[fault]()
    assert evaluate(run)["rows"] == 80
    assert train(job, run)["train"]["resumed_from"] == (4 if fault == "a full disk" else 2)
    train(job, tmp_path / "straight")
    assert_close(last_checkpoint(run), last_checkpoint(tmp_path / "straight"), **EXACTLY)


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_over(job_file, tmp_path):
    train(load_job(job_file, {"train.max_steps": 1}), tmp_path)
    next(tmp_path.rglob("*.distcp")).write_text("")
    with pytest.raises(UserError, match="every checkpoint is damaged"):
        train(load_job(job_file), tmp_path)


def largest_tensor_while(function, *arguments):
    """In floats, over every allocation that torch makes."""
    writing.PIECE_BYTES, load, largest = 100_000, torch.load, [0]

    def noting(*arguments, **options):
        largest.append((tensor := load(*arguments, **options)).numel())
        return tensor

    reading.torch.load = noting
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*arguments)
    return max(
        *largest, *(event.cpu_memory_usage // 4 for event in profile.events() if event.name.startswith("aten::"))
    )


@on_cpu
def test_no_rank_ever_holds_a_whole_sharded_table(job_file, tmp_path):
    table, settings = 300_000 * 12, {"features.city.hash": 300_000, "embeddings.sharding": "row_wise"}
    for ranks, steps, out in [(3, 1, "fresh"), (1, 1, "run"), (3, 2, "run")]:
        job = load_job(job_file, settings | {"train.max_steps": steps})
        largest = max(on_ranks(ranks, largest_tensor_while, train, job, tmp_path / out))
        assert table / ranks <= largest < 1.2 * table / ranks


def test_torchrun_restarts_from_the_last_checkpoint(job_file, tmp_path):
    words = f"torchrun --standalone --nproc-per-node=2 --max-restarts=1 -m dinrec.trainer {job_file} --out {tmp_path}"
    with subprocess.Popen(
        [*words.split(), "--set", "train.epochs=12", "train.patience=99"], stderr=subprocess.PIPE, text=True
    ) as agent:
        try:
            next(line for line in agent.stderr if line.startswith("valid at step 18"))
            with open(f"/proc/{agent.pid}/task/{agent.pid}/children") as children:  # noqa: PTH123
                os.kill(int(children.read().split()[-1]), signal.SIGKILL)
            errors = agent.communicate(timeout=200)[1]
        finally:
            agent.terminate()
    assert agent.returncode == 0, errors
    assert "Resuming from" in errors
