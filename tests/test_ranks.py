"""Whole runs don't depend on the number of ranks."""

from functools import cache

import numpy as np
import pyarrow.parquet as pq
import pytest
from torch.testing import assert_close

from dinrec.trainer import evaluate, load_job, predict, train
from jobs import last_checkpoint, rows, write_job
from ranks import on_ranks

OPTIMIZERS = {"auto": "rowwise_adagrad", "row_wise": "rowwise_adagrad", "table_wise": "sgd", "column_wise": "adagrad"}
CLOSE = {"atol": 2e-4, "rtol": 1e-3}


def job_for(job_file, name, sharding, **more):
    settings = {"model.name": name, "embeddings": {"sharding": sharding, "optimizer": OPTIMIZERS[sharding], "mba": 0.1}}
    return load_job(job_file, settings | more)


@pytest.fixture(scope="module")
def on_one_rank(job_file, tmp_path_factory):
    @cache
    def run(name, sharding):
        out = tmp_path_factory.mktemp("one") / "run"
        return out, train(job_for(job_file, name, sharding), out)

    return run


@pytest.mark.parametrize(
    ("name", "sharding", "ranks"),
    [  # every pair of two choices occurs
        ("din", "auto", 2),
        ("dpn", "auto", 3),
        ("din", "row_wise", 3),
        ("dpn", "row_wise", 2),
        ("din", "table_wise", 3),
        ("dpn", "table_wise", 2),
        ("din", "column_wise", 2),
        ("dpn", "column_wise", 3),
    ],
)
def test_ranks_train_the_same_model(job_file, tmp_path, on_one_rank, name, sharding, ranks):
    """251 rows in batches of 50: shares are uneven, and the last batch leaves all ranks but one without a row."""
    one, expected = on_one_rank(name, sharding)
    results = on_ranks(ranks, train, job_for(job_file, name, sharding), tmp_path / "run")
    assert_close(last_checkpoint(tmp_path / "run"), last_checkpoint(one), **CLOSE)
    assert results[0]["test"] == pytest.approx(expected["test"], abs=2e-3)
    assert results[0]["test"] == results[-1]["test"]
    assert results[0]["train"]["world_size"] == ranks
    tables = results[0]["tables"].values()
    assert {rank for table in tables for rank in table["ranks"]} == set(range(ranks)) or sharding == "column_wise"
    assert sharding == "auto" or {table["sharding"] for table in tables} == {sharding}


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_run_resumes_on_other_ranks_under_another_plan(job_file, tmp_path, on_one_rank, ranks):
    on_ranks(2, train, job_for(job_file, "din", "auto", **{"train.max_steps": 5}), tmp_path / "run")
    result, *_ = on_ranks(ranks, train, job_for(job_file, "din", "row_wise"), tmp_path / "run")
    assert result["train"]["resumed_from"] == 5
    assert_close(last_checkpoint(tmp_path / "run"), last_checkpoint(on_one_rank("din", "auto")[0]), **CLOSE)


def score(run, data, out):
    predict(run, data, out)
    return evaluate(run, data)


@pytest.mark.parametrize(("count", "ranks"), [(3, 4), (10, 3)])
def test_few_rows_score_the_same_on_many_ranks(job_file, tmp_path, count, ranks):
    run, data = tmp_path / "run", tmp_path / "rows.parquet"
    on_ranks(2, train, job_for(job_file, "dpn", "row_wise"), run)
    pq.write_table(rows(count, seed=5), data)
    expected = score(run, data, tmp_path / "one.parquet")
    assert on_ranks(ranks, score, run, data, tmp_path / "many.parquet") == [pytest.approx(expected, abs=1e-6)] * ranks
    one, many = (pq.read_table(tmp_path / f"{name}.parquet")["score"] for name in ("one", "many"))
    assert len(many) == expected["rows"] == count
    np.testing.assert_allclose(many, one, atol=1e-6)


@pytest.mark.parametrize("count", [1, 1000])
def test_one_row_group_feeds_four_ranks(tmp_path, count):
    """With one row, some tables also have fewer rows than there are ranks."""
    job = job_for(write_job(tmp_path, train=rows(count)), "dpn", "row_wise", train={"epochs": 1, "bf16": False})
    result, *_ = on_ranks(4, train, job, tmp_path / "run")
    assert result["train"]["samples"] == count
    assert result["test"] == pytest.approx(train(job, tmp_path / "one")["test"], abs=2e-3)
