"""A whole job under its own settings, on the rows in $ROWS or else on generated ones."""

import os
from pathlib import Path

import numpy as np
import pytest

from dinrec.serving import Scorer
from dinrec.trainer import evaluate, export, load_job, predict, train
from jobs import JOB, rows, write_job
from ranks import GPU, GPUS, on_nodes


@pytest.fixture(scope="module")
def given_job(tmp_path_factory):
    if os.environ.get("ROWS"):
        (job_file,) = Path(os.environ["ROWS"]).glob("*.toml")
        return job_file
    tables = [rows(count, seed) for seed, count in enumerate([30_000, 3000, 3000])]
    return write_job(tmp_path_factory.mktemp("rows"), *tables, job=JOB.partition("[model]")[0])


@pytest.mark.parametrize("name", ["din", "dpn"])
@pytest.mark.parametrize("ranks", [1, max(2, GPUS)], ids=["one", "several"])
def test_a_job_trains_and_scores(given_job, tmp_path, record_property, name, ranks):
    job, run = load_job(given_job, {"model.name": name, "train.strict": True}), tmp_path / "run"
    metrics, *_ = on_nodes(ranks, train, job, run)
    held_out = metrics["test"] or metrics["valid"]
    record_property("figures", f"AUC {held_out['auc']:.4f} after {metrics['train']['steps']} steps")
    assert held_out["auc"] > 0.55
    assert metrics["path"]["captured"]["used"] == GPU
    assert evaluate(run)["auc"] == pytest.approx(held_out["auc"], abs=1e-4)
    export(run, tmp_path / "model")
    files = job.data.test or job.data.valid
    differences = np.abs(predict(run, files) - Scorer(tmp_path / "model").score(files))
    assert np.quantile(differences, 0.99) < 1e-4, "rounding may flip a few of DPN's choices"
