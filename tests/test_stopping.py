"""When ranks stop and save, and how long they wait for each other."""

import os
import signal
import time
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from dinrec.trainer import evaluate, load_job, train
from dinrec.trainer.distributed.process import Stopped
from dinrec.trainer.evaluation.evaluator import Evaluator
from dinrec.trainer.run.checkpoint.reading import Checkpoint
from dinrec.trainer.training import loop
from dinrec.trainer.training.step import Stepper
from jobs import changed, last_checkpoint, rows, write_job
from ranks import on_ranks

EXACTLY = {"atol": 1e-4, "rtol": 1e-3} if torch.cuda.is_available() else {"atol": 0, "rtol": 0}


def after_each_step(action):
    run = Stepper.run

    def watched(self, start, stop):
        steps = run(self, start, stop)
        try:
            for step, loss in enumerate(steps, start + 1):
                action(step)
                yield loss
        finally:
            steps.close()

    return patch.object(Stepper, "run", watched)


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def stop_among_slow_steps_then_save_by_the_clock(job_file, folder):
    """Only rank 1 gets the signal, finds its steps slow, and finds a checkpoint overdue."""
    mine = dist.get_rank() == 1
    train(load_job(job_file), folder / "straight")

    def slow_step(step):
        if mine:
            time.sleep(0.02)
        if mine and step == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    with patch.object(loop, "_SECONDS_PER_REPORT", 0.01), after_each_step(slow_step), pytest.raises(Stopped):
        train(load_job(job_file), folder / "run")
    stopped_at, saves, save = saved_steps(folder / "run"), [], loop.Training.save

    def noting(self, stage):
        saves.append(self.progress.steps[stage])
        save(self, stage)
        self.checkpoints.wait()

    overdue = patch.object(loop.Checkpoints, "idle_seconds", return_value=601 if mine else 0)
    with patch.object(loop.Training, "save", noting), overdue:
        train(load_job(job_file), folder / "run")
    return stopped_at, saves


def test_ranks_agree_to_stop_after_a_slow_step_and_to_save_by_the_clock(job_file, tmp_path):
    first, second = on_ranks(2, stop_among_slow_steps_then_save_by_the_clock, job_file, tmp_path)
    stopped_at, saves = first
    assert first == second
    assert stopped_at == [3]
    assert {4, 6, 12} <= set(saves)  # only 6 and 12 are validations
    assert_close(last_checkpoint(tmp_path / "run"), last_checkpoint(tmp_path / "straight"), **EXACTLY)


def test_fast_steps_are_not_reported_one_by_one(job_file, tmp_path, monkeypatch):
    reported = []
    monkeypatch.setattr(loop, "_SECONDS_PER_REPORT", 1e6)
    monkeypatch.setattr(loop, "_STEPS_PER_REPORT", {"cpu": 5, "cuda": 5})
    monkeypatch.setattr(loop.Monitor, "steps", lambda self, stage, step, *figures: reported.append(step))
    train(load_job(job_file), tmp_path)
    assert reported == [1, 5, 6, 10, 12]


@pytest.mark.parametrize("at", [6, 12])
def test_a_signal_does_not_wait_for_a_validation_and_the_next_start_makes_it_up(job_file, tmp_path, at):
    job, run = load_job(job_file), tmp_path / "run"
    with (
        after_each_step(lambda step: step == at and os.kill(os.getpid(), signal.SIGTERM)),
        patch.object(Evaluator, "_load", autospec=True, side_effect=Evaluator._load) as scored,
        pytest.raises(Stopped, match=f"saved at train step {at}"),
    ):
        train(job, run)
    assert scored.call_count == at // 6 - 1
    resumed, straight = train(job, run), train(job, tmp_path / "straight")
    assert resumed["validations"] == [pytest.approx(v, abs=EXACTLY["atol"]) for v in straight["validations"]]
    assert resumed["train"]["best_step"] == straight["train"]["best_step"]
    assert saved_steps(run) == saved_steps(tmp_path / "straight")
    assert_close(last_checkpoint(run), last_checkpoint(tmp_path / "straight"), **EXACTLY)


def test_collectives_wait_longer_than_a_step_may_take_and_the_callers_timeout_comes_back(job_file, tmp_path, alone):
    options, during = dist.group.WORLD._get_backend(alone.device).options, []
    before = options._timeout
    with after_each_step(lambda step: during.append(options._timeout)):
        train(load_job(job_file, {"train.timeout": 1000, "train.max_steps": 1}), tmp_path)
    assert during == [timedelta(seconds=5060)]
    assert options._timeout == before


def load_slowly_on_one_rank(job, run):
    """Returns the checkpoints that were loaded."""
    load, loads = Checkpoint.load, []

    def slowly(self, state):
        loads.append(self.folder.name)
        load(self, state)
        if dist.get_rank() == 1:
            time.sleep(0.3)
        (run.parent / f"loaded-{len(loads)}-{dist.get_rank()}").touch()

    def all_have_loaded(method):
        def checked(*arguments):
            assert (run.parent / f"loaded-{len(loads)}-1").exists()
            return method(*arguments)

        return checked

    Checkpoint.load, Stepper.run, Evaluator.measure = (
        slowly,
        all_have_loaded(Stepper.run),
        all_have_loaded(Evaluator.measure),
    )
    train(job, run)
    evaluate(run)
    return loads


def test_no_rank_goes_on_before_all_have_loaded_a_checkpoint(tmp_path):
    """The valid rows reward the opposite of what training learns, so the best checkpoint is loaded at the end."""
    table = changed(rows(300), label=[item % 2 for item in rows(300)["item"].to_pylist()])
    job_file = write_job(tmp_path, table, changed(table, label=[1 - label for label in table["label"].to_pylist()]))
    train(load_job(job_file, {"train.validate_every": 2, "train.max_steps": 2}), tmp_path / "run")
    job = load_job(job_file, {"train.validate_every": 2})
    assert on_ranks(2, load_slowly_on_one_rank, job, tmp_path / "run") == [["step-000000002"] * 3] * 2
