"""Data at a URL, on an S3 server that the test starts on loopback."""

import os
from uuid import uuid4

import fsspec
import pytest
from moto.server import ThreadedMotoServer

from dinrec.inputs.errors import UserError
from dinrec.inputs.prepare import prepare
from dinrec.trainer import evaluate, load_job, storage, train
from ranks import on_ranks


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        yield fsspec.filesystem("s3")
    server.stop()


def test_files_on_s3_read_like_local_ones_and_changes_are_noticed(s3, job_file):
    s3.mkdir(bucket := uuid4().hex)
    s3.put(str(job_file.parent / "train.parquet"), f"{bucket}/train/part-0.parquet")
    s3.put(str(job_file.parent / "valid.parquet"), f"{bucket}/valid.parquet")
    job = load_job(job_file, {"data.train": f"s3://{bucket}/train", "data.valid": f"s3://{bucket}/v*.parquet"})
    assert prepare(job).digests() == prepare(load_job(job_file)).digests()
    s3.put(str(job_file.parent / "test.parquet"), f"{bucket}/train/part-0.parquet")
    assert len(prepare(job).splits["train"]) == 80
    with pytest.raises(UserError, match="no such file"):
        prepare(load_job(job_file, {"data.train": f"s3://{bucket}/nothing"}))


def test_a_run_at_a_url_resumes_on_other_ranks_and_is_held_by_one_job(s3, job_file, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LEASE_SECONDS", 0.3)
    s3.mkdir(bucket := uuid4().hex)
    run, job = f"s3://{bucket}/runs/a", load_job(job_file, {"train.checkpoint_every": 2})
    on_ranks(2, train, load_job(job_file, {"train.max_steps": 5}), run)
    with storage.exclusive(storage.location(run) / "lock"), pytest.raises(UserError, match="in use"):
        train(job, run)
    s3.pipe(f"{run}/lock", b"left by a job that was killed")
    result = train(job, run)
    assert result["train"]["resumed_from"] == 5
    assert result["test"] == pytest.approx(train(job, tmp_path / "run")["test"], abs=1e-3)
    assert evaluate(run) == pytest.approx(result["test"])
    assert len(s3.ls(f"{run}/checkpoints", refresh=True)) <= 3
    assert s3.ls(f"{run}/tensorboard", refresh=True)
