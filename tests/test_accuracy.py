"""Seeded gates on generated data, under default settings: each part of the models must go on earning its place."""

import numpy as np
import pyarrow as pa
import pytest

from benchmarks import patterns
from dinrec.inputs.reading.files import files_of
from dinrec.launch.clicks import click_log, write_click_job
from dinrec.trainer import load_job, train
from dinrec.trainer.evaluation.evaluate import held_out_rows, opened
from dinrec.trainer.evaluation.explain import explain_sample, row_of
from dinrec.trainer.run.folder import Run

QUICK = {"model.dim": 16, "train.compile": True}


def test_attention_helps_and_scores_are_calibrated(tmp_path):
    job_file, test = write_click_job(tmp_path, users=3000), click_log(8000, seed=9)
    base, din = (
        train(load_job(job_file, QUICK | {"model.name": name, "data.test": test}), tmp_path / name)["test"]
        for name in ("base", "din")
    )
    assert din["auc"] > base["auc"] + 0.03
    assert din["calibration"] == pytest.approx(1, abs=0.02)


def test_scores_are_corrected_for_down_sampled_negatives(tmp_path):
    rows = click_log(8000, seed=0)
    kept = rows.filter(np.array(rows["clicked"], bool) | (np.random.default_rng(0).random(len(rows)) < 0.25))
    settings = {"data.train": kept, "data.test": click_log(8000, seed=9), "data.kept_negatives": 0.25}
    result = train(load_job(write_click_job(tmp_path, users=3000), QUICK | settings), tmp_path / "run")
    assert result["test"]["calibration"] == pytest.approx(1, abs=0.02)


def test_mba_holds_off_the_collapse_after_the_first_epoch(tmp_path):
    """Each page is in two rows, and can only be learnt by heart."""
    rows = click_log(2500, seed=0)
    rows, test = (
        t.append_column("page", pa.array(np.arange(len(t)) % 12_500)) for t in (rows, click_log(1000, seed=9))
    )
    settings = QUICK | {"data.train": rows, "data.valid": None, "data.test": test, "features.page.kind": "id"}
    job_file = write_click_job(tmp_path, users=80)
    with_mba, without = (
        train(load_job(job_file, settings | {"embeddings.mba": mba}), tmp_path / str(mba))["test"]["auc"]
        for mba in (None, 0)
    )
    assert with_mba > without + 0.03


def test_dpn_finds_planted_patterns_that_din_cannot(tmp_path):
    job_file = patterns.write_job(tmp_path, 30_000)
    settings = QUICK | {"train.batch_size": 256, "train.epochs": 2}
    din, dpn = (
        train(load_job(job_file, settings | {"model.name": name}), tmp_path / name)["test"]["auc"]
        for name in ("din", "dpn")
    )
    assert dpn > 0.9 > 0.7 > din
    run, found, cleaned = Run(tmp_path / "dpn"), [], []
    with opened(run) as evaluator:
        chunks, job = list(held_out_rows(run, evaluator)), run.job()
        for row, planted in enumerate(patterns.planted_rows(60, seed=2)["run"].to_pylist()):
            sample = row_of(chunks, row)
            (raw,) = evaluator.featurizer.raw_ids(files_of(job.data.test), {row: sample})
            shown = explain_sample(evaluator.model, sample, raw)
            matching = [pattern for pattern in shown["patterns"] if pattern["retrieved"][-1] == planted[-1]]
            found.append(bool(matching))
            cleaned += [pattern["kept"] == planted for pattern in matching]
    assert np.mean(found) > 0.9, "retrieval finds the run; by chance it would in a fifth of the rows"
    assert np.mean(cleaned) > 0.6, "refinement drops the noise; by chance it would in a sixth"
