"""Whole runs in one process."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import xxhash
from filelock import FileLock
from sklearn.metrics import log_loss, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from dinrec.inputs.errors import UserError
from dinrec.trainer import evaluate, load_job, predict, train
from dinrec.trainer.training.stages import ClickStage
from jobs import changed, contents, last_checkpoint, rows, scores, write_job

EXACTLY = {"atol": 1e-4, "rtol": 1e-3} if torch.cuda.is_available() else {"atol": 0, "rtol": 0}


@pytest.fixture(scope="module", params=["din", "dpn"])
def run(request, job_file, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param) / "run"
    train(load_job(job_file, {"model.name": request.param}), out)
    return out


def test_metrics_evaluation_and_predictions_agree(run):
    reported, table = json.loads((run / "metrics.json").read_text()), rows(80, seed=2)
    assert evaluate(run) == pytest.approx(reported["test"])
    score = scores(run, table.drop_columns(["label", "weight", "user"]))
    for name, metric in {"auc": roc_auc_score, "logloss": log_loss}.items():
        assert reported["test"][name] == pytest.approx(metric(table["label"], score, sample_weight=table["weight"]))
    assert (reported["train"]["steps"], reported["train"]["samples"]) == (12, 502)
    assert len(EventAccumulator(str(run / "tensorboard")).Reload().Scalars("valid/auc")) == 2


def test_a_row_scores_the_same_alone_in_any_batch_and_among_other_candidates(run):
    table = rows(30, seed=7)
    together = scores(run, table)
    np.testing.assert_allclose(scores(run, table.take(list(range(29, -1, -1))))[::-1], together, atol=1e-6)
    np.testing.assert_allclose(scores(run, table.slice(4, 1)), together[4], atol=1e-6)
    request = changed(table.take([4] * 5), item=[1, 2, table["item"][4].as_py(), 3, 4])
    np.testing.assert_allclose(scores(run, request)[2], together[4], atol=1e-6)
    assert len(scores(run, table.slice(0, 0))) == 0


def test_the_id_zero_is_an_id_and_a_null_history_is_empty(run):
    zero, empty, null = scores(run, changed(rows(1).take([0] * 3), bought=[[0], [], None]))
    assert empty == pytest.approx(null, abs=1e-7)
    assert abs(zero - empty) > 1e-6


def test_unseen_ids_share_a_row_that_learnt_from_the_rare_ones(tmp_path):
    """Items that occur once are clicked on, and the others are not."""
    rare = np.arange(2000) % 2
    table = changed(rows(2000), item=np.where(rare, 1000 + np.arange(2000), np.arange(2000) % 20), label=rare)
    unseen = changed(rows(1).take([0] * 3), item=[-1, -2, 4])
    result = train(
        load_job(write_job(tmp_path, table, test=unseen), {"data.valid": None, "train.epochs": 5}), tmp_path / "run"
    )
    first, second, common = scores(tmp_path / "run", unseen)
    assert first == pytest.approx(second, abs=1e-7)
    assert first > 0.7 > 0.3 > common
    assert result["test"]["unseen_candidates/item"] == pytest.approx(2 / 3)
    row = unseen.to_pylist()[0]
    ids = 2 + len(row["tags"]) + 2 * len(row["clicked"][-12:]) + len(row["bought"])
    assert result["test"]["unseen_share"] == pytest.approx(2 / (3 * ids))


def test_the_best_checkpoint_outlives_overfitting(tmp_path):
    """The valid rows reward the opposite of what training learns, so the first validation is the best."""
    table = changed(rows(1000), label=np.array(rows(1000)["item"]) % 2)
    opposite = changed(table, label=1 - np.array(table["label"]))
    settings = {"train.epochs": 50, "train.validate_every": 2, "train.patience": 4}
    result = train(load_job(write_job(tmp_path, table, opposite, opposite), settings), tmp_path / "run")
    first, *_, last = result["validations"]
    assert (result["train"]["best_step"], result["train"]["steps"]) == (2, 10)
    assert first["auc"] == result["valid"]["auc"] == result["test"]["auc"] > last["auc"]
    assert evaluate(tmp_path / "run")["auc"] == pytest.approx(first["auc"])
    auc = roc_auc_score(opposite["label"], scores(tmp_path / "run", opposite), sample_weight=table["weight"])
    assert auc == pytest.approx(first["auc"])
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 3


def test_random_labels_give_an_auc_near_one_half(tmp_path):
    random = np.random.default_rng(0)
    splits = [
        changed(rows(count, seed), label=random.integers(2, size=count)) for seed, count in enumerate([1000, 100, 3000])
    ]
    assert train(load_job(write_job(tmp_path, *splits)), tmp_path / "run")["test"]["auc"] == pytest.approx(
        0.5, abs=0.04
    )


@pytest.mark.parametrize(
    "harmless",
    [
        {"train.validate_every": 4, "train.patience": 9},
        {"histories.purchases.max_length": 5000},
        {"train.checkpoint_every": 5},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_that_must_not_change_the_weights(job_file, run, tmp_path, harmless):
    train(load_job(job_file, {"model.name": load_job(run / "job.toml").model.name} | harmless), tmp_path / "run")
    assert_close(last_checkpoint(tmp_path / "run"), last_checkpoint(run), **EXACTLY)


def test_rows_of_weight_zero_change_nothing(run, tmp_path):
    table = pa.concat_tables([changed(rows(40, seed=9, items=500), weight=np.zeros(40)), rows(251)])
    train(load_job(write_job(tmp_path, table), {"model.name": load_job(run / "job.toml").model.name}), tmp_path / "run")
    assert_close(last_checkpoint(tmp_path / "run"), last_checkpoint(run), **EXACTLY)


def test_five_and_five_steps_equal_ten(job_file, tmp_path):
    def until(steps, out):
        return train(
            load_job(job_file, {"train.max_steps": steps, "train.warmup_steps": 8, "train.decay": "cosine"}), out
        )

    straight, _, resumed = until(10, tmp_path / "a"), until(5, tmp_path / "b"), until(10, tmp_path / "b")
    assert_close(last_checkpoint(tmp_path / "b"), last_checkpoint(tmp_path / "a"), **EXACTLY)
    assert [v["step"] for v in resumed["validations"]] == [v["step"] for v in straight["validations"]] == [6, 10]
    assert resumed["train"]["resumed_from"] == 5
    assert until(10, tmp_path / "b")["test"] == resumed["test"]


def test_the_refiner_learns_and_is_then_frozen(tmp_path):
    """Histories count upwards, so noise is easy to tell. Chance has a loss of 3 ln 5 = 4.83, the best 3 ln 3 = 3.30."""
    clicked = [[(start + i) % 60 for i in range(8)] for start in range(3000)]
    categories = [[f"c{i // 6}" for i in ids] for ids in clicked]
    table = changed(rows(3000), clicked=clicked, clicked_category=categories)
    settings = {"model.name": "dpn", "model.dpn.pretrain_epochs": 8, "train.batch_size": 100}
    job_file, states = write_job(tmp_path, table), []
    for epochs in (1, 2):
        train(load_job(job_file, settings | {"train.epochs": epochs}), tmp_path / "run")
        states.append({k: v for k, v in last_checkpoint(tmp_path / "run").items() if "refiner" in k})
    assert EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("pretrain/loss")[-1].value < 4.2
    assert_close(*states, atol=0, rtol=0)


def test_a_nan_loss_names_its_step_and_keeps_the_last_good_checkpoint(job_file, tmp_path, monkeypatch):
    load = ClickStage.load

    def poisoned(self, step):
        loaded = load(self, step)
        loaded.targets[0][0] *= torch.nan if step == 8 else 1
        return loaded

    monkeypatch.setattr(ClickStage, "load", poisoned)
    with pytest.raises(UserError, match="the loss became NaN or infinite at step 9"):
        train(load_job(job_file), tmp_path / "run")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000000006"]
    assert np.isfinite(evaluate(tmp_path / "run")["logloss"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="Adam works on a GPU")
def test_adam_on_a_cpu_is_refused_with_what_to_do(job_file, tmp_path):
    with pytest.raises(UserError, match='use "rowwise_adagrad"'):
        train(load_job(job_file, {"embeddings.optimizer": "adam"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_folder_is_never_overwritten_or_mixed(tmp_path):
    job_file, out = write_job(tmp_path), tmp_path / "run"
    train(load_job(job_file, {"train.max_steps": 2}), out)
    before = contents(out)
    with pytest.raises(UserError, match=r"holds another job: model.dim was 12 and is now 8"):
        train(load_job(job_file, {"model.dim": 8}), out)
    with FileLock(out / "lock"), pytest.raises(UserError, match="in use"):
        train(load_job(job_file), out)
    with pytest.raises(UserError, match="not a run folder"):
        train(load_job(job_file), tmp_path)
    pq.write_table(rows(251, seed=4), tmp_path / "train.parquet")
    with pytest.raises(UserError, match=r"its train rows changed"):
        train(load_job(job_file), out)
    assert contents(out) == before


def test_predicting_loses_no_file(run, tmp_path):
    data, out = tmp_path / "rows.parquet", tmp_path / "scores.parquet"
    pq.write_table(changed(rows(3), price=[1, np.inf, 2]), data)
    out.write_text("earlier scores")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="would overwrite"):
        predict(run, data, data)
    with pytest.raises(UserError, match="row 2"):
        predict(run, data, out)
    assert contents(tmp_path) == before


def test_opening_a_run_executes_nothing_from_it(job_file, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    train(load_job(job_file, {"train.max_steps": 1}), tmp_path / "run")
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    (checkpoint / ".metadata").write_bytes(payload := pickle.dumps(Payload()))
    marker = json.loads((checkpoint / "checkpoint.json").read_text())
    marker["checksums"][".metadata"] = xxhash.xxh3_64_hexdigest(payload)
    (checkpoint / "checkpoint.json").write_text(json.dumps(marker))
    with pytest.raises(UserError, match="mkdir"):
        evaluate(tmp_path / "run")
    assert not Path(tmp_path / "executed").exists()


@pytest.mark.parametrize("attention", ["concat", "outer"])
def test_compiling_changes_no_result_and_needs_no_cxx_compiler(job_file, tmp_path, monkeypatch, attention):
    monkeypatch.setenv("CXX", "no-such-compiler")
    for compiled in (False, True):
        settings = {"train.compile": compiled, "model.name": "dpn", "model.attention": attention}
        train(load_job(job_file, settings), tmp_path / str(compiled))
    assert_close(last_checkpoint(tmp_path / "True"), last_checkpoint(tmp_path / "False"), atol=2e-4, rtol=1e-3)
